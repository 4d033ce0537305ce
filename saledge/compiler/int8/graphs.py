"""Conversion of a model file and its range table to the INT8 graph for each target."""

from pathlib import Path

from onnx import ModelProto

from saledge.compiler.fp16 import convert_to_fp16
from saledge.compiler.graph import build_static_graph, cut_at_cues
from saledge.compiler.int8.equalise import equalise_channels
from saledge.compiler.int8.integer import convert_to_integer
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.qdq import insert_qdq
from saledge.compiler.int8.table import RangeTable, load_range_table
from saledge.core.errors import ModelError


def build_cpu_graph(model: ModelProto, size: int, calibration: Path | None = None) -> ModelProto:
    """`image` [and `depth`] -> `saliency` for one frame, in ONNX Runtime's integer operators."""
    table = load_range_table(model, size, calibration)
    return convert_to_integer(
        _build_equalised_network(model, table, size, 1), table.ranges, table.float_layers
    )


def build_tensorrt_graph(
    model: ModelProto, size: int, calibration: Path | None = None, batch: int = 1
) -> ModelProto:
    """FP16 `cues` [and `depth`] -> `saliency`, with Q/DQ pairs around the INT8 layers."""
    table = load_range_table(model, size, calibration)
    network = _build_equalised_network(model, table, size, batch)
    return convert_to_fp16(cut_at_cues(insert_qdq(network, table.ranges, table.float_layers)))


def _build_equalised_network(
    model: ModelProto, table: RangeTable, size: int, batch: int
) -> Network:
    network = Network(build_static_graph(model, size, batch))
    for name in sorted({*table.float_layers} - {layer.name for layer in network.layers}):
        raise ModelError(
            f"the range table keeps {name!r} in float_layers, but the model has no such layer"
        )
    channels = {name: network.count_channels(name) for name in network.list_quantizable_tensors()}
    mismatched = [name for name in channels if name not in table.ranges]
    mismatched += [name for name, gains in table.gains.items() if len(gains) != channels.get(name)]
    if mismatched:
        raise ModelError(
            f"the range table does not fit tensor {mismatched[0]!r}: run `saledge calibrate` again"
        )
    return Network(equalise_channels(network, table.gains))
