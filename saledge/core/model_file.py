"""From a model's name or path to its file and metadata."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from saledge.core.bundled import WEIGHTS
from saledge.core.errors import ModelError
from saledge.core.model_info import ModelInfo

if TYPE_CHECKING:
    from onnx import ModelProto

NOT_BUNDLED = ("mcsnet", "hanet")
"""The papers' full-size models, which are too large to ship."""
METADATA_FIELD = 14
"""The number of `ModelProto.metadata_props` in ONNX's schema."""


@dataclass(frozen=True)
class ModelFile:
    path: Path
    info: ModelInfo
    data: bytes = field(repr=False)

    @cached_property
    def graph(self) -> "ModelProto":
        import onnx

        try:
            return onnx.load_model_from_string(self.data)
        except DecodeError as error:
            raise ModelError(f"{self.path} is damaged: {error}") from error


def list_bundled_models() -> list[str]:
    return sorted(path.stem for path in WEIGHTS.glob("*.onnx"))


def find_model(model: str | os.PathLike[str]) -> Path:
    """The `.onnx` or `.engine` file that a bundled name or a path refers to."""
    if not isinstance(model, str | os.PathLike):
        raise ModelError(f"model must be a name or a path, got {type(model).__name__}")
    if model in list_bundled_models():
        return WEIGHTS / f"{model}.onnx"
    if model in NOT_BUNDLED:
        raise ModelError(
            f"saledge has no weights for {model}: use {model}-lite, or run `saledge "
            f"train {model} --data DIR -o RUN` and `saledge export`, then load the .onnx file"
        )
    path = Path(model)
    if not os.path.isfile(path):  # noqa: PTH113, since Path.is_file raises on an unreadable directory
        raise ModelError(
            f"there is no model {str(model)!r}: give the path of an .onnx or .engine file, or one "
            f"of {', '.join(list_bundled_models())}"
        )
    if path.suffix.lower() == ".safetensors":
        raise ModelError(f"{path} is a checkpoint: run `saledge export` on it first")
    return path


def is_engine(path: Path) -> bool:
    return path.suffix.lower() == ".engine"


def open_model(model: str | os.PathLike[str]) -> ModelFile:
    """Read an ONNX model, given its bundled name or its path."""
    path = find_model(model)
    if is_engine(path):
        raise ModelError(f"{path} is an engine: this needs the .onnx file that it was built from")
    try:
        data = path.read_bytes()
        metadata = _read_metadata(data)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, KeyError, TypeError, UnicodeDecodeError) as error:
        raise ModelError(f"{path} is not an ONNX file, or it is truncated") from error
    return ModelFile(path, ModelInfo.from_metadata(metadata, str(path)), data)


def _read_metadata(data: bytes) -> dict[str, str]:
    """Parse `metadata_props` without importing the onnx package.

    For mcsnet-lite this takes 11 ms of CPU time against 60 ms with onnx. The difference is 7% of a
    one-image `saledge predict`.
    """

    def parse_fields(message: bytes) -> list[tuple[int, Any]]:
        return [
            (item.field_number, item.data) for item in UnknownFieldSet(Empty.FromString(message))
        ]

    entries = [
        dict(parse_fields(value))
        for number, value in parse_fields(data)
        if number == METADATA_FIELD
    ]
    return {str(entry[1], "utf-8"): str(entry.get(2, b""), "utf-8") for entry in entries}
