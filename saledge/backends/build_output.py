"""A whole run of `saledge build`: from a model's name to an engine in the cache or a file."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from saledge.backends.protocol import LoadOptions
from saledge.compiler.cache import CacheWriteWarning
from saledge.compiler.sidecar import write_engine
from saledge.compiler.targets import load_target
from saledge.core.errors import InputError
from saledge.core.model_file import is_engine, open_model

if TYPE_CHECKING:
    from saledge.backends.building import BuildResult


def build_and_store_engine(
    model: str,
    options: LoadOptions,
    target_name: str | None = None,
    output_path: Path | None = None,
    *,
    batch: int = 1,
    plugin: bool = False,
) -> "BuildResult":
    """Without `output_path`, the cache is the only copy, so failing to write it is an error."""
    if output_path is not None and (not is_engine(output_path) or output_path.is_dir()):
        raise InputError(f"--out must be a file that ends in .engine, got {output_path}")
    target = None if target_name is None else load_target(target_name)
    model_file = open_model(model)

    from saledge.backends.building import build_engine  # Loads TensorRT, which is slow.

    with warnings.catch_warnings():
        if output_path is None:
            warnings.simplefilter("error", CacheWriteWarning)
        result = build_engine(model_file, options, target, batch=batch, plugin=plugin)
    if output_path is not None:
        write_engine(result.engine, output_path)
    return result
