"""Saved engines: a plain TensorRT plan, and beside it a JSON file with all that loading needs."""

import base64
import hashlib
import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import ModelError
from saledge.core.files import stage_atomic_write
from saledge.core.model_info import METADATA_KEY, ModelInfo
from saledge.core.versioned import FileFormat

SIDECAR_FORMAT = FileFormat(error_type=ModelError)


@dataclass(frozen=True)
class BuildRecord:
    """What an engine was built as, for and with."""

    size: int
    batch: int
    precision: str
    plugin: bool
    target: str
    compute_capability: str
    library: str
    library_version: str
    saledge_version: str


@dataclass(frozen=True)
class SavedEngine:
    info: ModelInfo
    build: BuildRecord
    plan: bytes = field(repr=False)
    expected_map: NDArray[np.uint8] = field(repr=False, compare=False)
    """uint8 (size, size): the CPU's map of the probe frame."""


@dataclass(frozen=True)
class _Sidecar:
    format_version: int
    build: BuildRecord
    model: dict[str, Any]
    engine_sha256: str
    probe_answer: str
    """`SavedEngine.expected_map`, deflated, in Base64."""


def get_sidecar_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def write_engine(engine: SavedEngine, path: Path) -> None:
    sidecar = _Sidecar(
        SIDECAR_FORMAT.version,
        engine.build,
        asdict(engine.info),
        hashlib.sha256(engine.plan).hexdigest(),
        base64.b64encode(zlib.compress(engine.expected_map.tobytes())).decode(),
    )
    # Both are written before either replaces an older pair.
    with stage_atomic_write(get_sidecar_path(path)) as text, stage_atomic_write(path) as plan:
        text.write_text(SIDECAR_FORMAT.to_json(sidecar) + "\n", encoding="utf-8")
        plan.write_bytes(engine.plan)


def read_engine(path: Path) -> SavedEngine:
    """Read an engine and its sidecar, and check that they belong together. Needs no TensorRT."""
    sidecar_path = get_sidecar_path(path)
    sidecar = _read_sidecar(sidecar_path)
    try:
        plan = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    if hashlib.sha256(plan).hexdigest() != sidecar.engine_sha256:
        raise ModelError(
            f"{path} is truncated, or is not the engine that {sidecar_path.name} describes: "
            "copy both again, or run `saledge build`"
        )
    if sidecar.build.precision not in ("fp32", "fp16", "int8") or sidecar.build.batch < 1:
        raise ModelError(
            f"{sidecar_path}: precision must be fp32, fp16 or int8 and batch >= 1, got "
            f"{sidecar.build.precision!r} and {sidecar.build.batch}: run `saledge build`"
        )
    try:
        map_bytes = zlib.decompress(base64.b64decode(sidecar.probe_answer))
        expected = np.frombuffer(map_bytes, np.uint8).reshape(
            sidecar.build.size, sidecar.build.size
        )
    except (ValueError, zlib.error) as error:
        raise ModelError(
            f"{sidecar_path} has a corrupt probe_answer: run `saledge build`"
        ) from error
    info = ModelInfo.from_metadata({METADATA_KEY: json.dumps(sidecar.model)}, str(sidecar_path))
    return SavedEngine(info, sidecar.build, plan, expected)


def _read_sidecar(path: Path) -> _Sidecar:
    if not path.exists():
        raise ModelError(
            f"{path} is missing: `saledge build -o` writes it beside the engine, so copy both"
        )
    return SIDECAR_FORMAT.read_record(_Sidecar, path)
