"""The range table: the JSON file that defines one model's INT8 quantization."""

import copy
import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from onnx import ModelProto

from saledge.core.bundled import get_bundled_directory
from saledge.core.errors import ModelError
from saledge.core.files import write_atomically
from saledge.core.model_info import UNUSED_SUFFIX
from saledge.core.versioned import FileFormat

RANGE_TABLE_FORMAT = FileFormat(
    "is not a range table: make one with `saledge calibrate`",
    required_keys=("format_version", "model_sha256"),
    error_type=ModelError,
)


@dataclass(frozen=True)
class RangeTable:
    model_sha256: str
    sizes: tuple[int, ...]
    """The input sizes at which its accuracy was measured."""
    method: str
    float_layers: tuple[str, ...]
    ranges: dict[str, tuple[float, float]]
    """The least and the greatest value kept, by tensor, with the gains applied."""
    gains: dict[str, tuple[float, ...]]
    """A gain for each channel, by the first of the tensors that share them."""
    measured: dict[str, Any] = field(default_factory=dict)
    """The calibration's measurements. Informational only."""
    format_version: int = RANGE_TABLE_FORMAT.version


def compute_model_hash(model: ModelProto) -> str:
    """Of the graph and its weights. Metadata and unused nodes do not invalidate a table."""
    graph = copy.copy(model.graph)
    while graph.node and graph.node[-1].output[0].endswith(UNUSED_SUFFIX):
        graph.node.pop()
    return hashlib.sha256(graph.SerializeToString(deterministic=True)).hexdigest()


def write_ranges(table: RangeTable, path: Path) -> None:
    """One line a tensor, so that two tables can be diffed."""

    def format_entry(key: str, value: Any, depth: int) -> str:
        text = json.dumps(value)
        if isinstance(value, dict) and value and depth == 1:
            text = "{\n" + ",\n".join(format_entry(*item, 2) for item in value.items()) + "\n  }"
        return f"{'  ' * depth}{json.dumps(key)}: {text}"

    fields = asdict(table)
    order = sorted(fields, key=lambda key: key in ("ranges", "gains"))
    lines = ",\n".join(format_entry(key, fields[key], 1) for key in order)
    write_atomically(path, f"{{\n{lines}\n}}\n".encode())


def read_ranges(path: Path) -> RangeTable:
    table = RANGE_TABLE_FORMAT.read_record(RangeTable, path)
    for name, (low, high) in table.ranges.items():
        if not -math.inf < low <= high < math.inf:
            raise ModelError(
                f"{path}: the range of {name!r} must be finite with low <= high, got {[low, high]}"
            )
    for name, gains in table.gains.items():
        if not all(0 < gain < math.inf for gain in gains):
            raise ModelError(
                f"{path}: the gains of {name!r} must be finite and above 0, got {gains}"
            )
    return table


def load_range_table(model: ModelProto, size: int, calibration: Path | None) -> RangeTable:
    """The table at `calibration`, or else the bundled one, if it matches model and size."""
    digest = compute_model_hash(model)
    if calibration is None:
        bundled = map(read_ranges, sorted(get_bundled_directory("calibration").glob("[!.]*.json")))
        table = next((table for table in bundled if table.model_sha256 == digest), None)
        if table is None:
            raise ModelError(
                "INT8 needs a range table for this model: run `saledge calibrate MODEL DATA -o "
                "ranges.json`, and pass that file as `calibration`"
            )
    elif (table := read_ranges(calibration)).model_sha256 != digest:
        raise ModelError(
            f"{calibration} was made for another model ({table.model_sha256[:12]}, and this one "
            f"is {digest[:12]}): run `saledge calibrate` on this one"
        )
    if size not in table.sizes:
        raise ModelError(
            f"{calibration or 'the bundled range table'} was made for size "
            f"{', '.join(map(str, table.sizes))}, not {size}: use that size, or run "
            f"`saledge calibrate --size {size}`"
        )
    return table
