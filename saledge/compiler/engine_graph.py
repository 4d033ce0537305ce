"""Conversion of a model file to TensorRT's input graph."""

from pathlib import Path

from onnx import ModelProto

from saledge.compiler.fp16 import convert_to_fp16
from saledge.compiler.graph import build_static_graph, cut_at_cues
from saledge.compiler.int8.graphs import build_tensorrt_graph
from saledge.core.errors import InputError


def engine_graph(
    model: ModelProto,
    size: int,
    precision: str,
    calibration: Path | None = None,
    batch: int = 1,
) -> ModelProto:
    """`cues` [and `depth`] -> `saliency`, all NCHW, and FP16 unless `precision` is fp32."""
    if precision == "int8":
        return build_tensorrt_graph(model, size, calibration, batch)
    network = cut_at_cues(build_static_graph(model, size, batch))
    if precision == "fp32":
        return network
    if precision == "fp16":
        return convert_to_fp16(network)
    raise InputError(f"precision must be 'fp32', 'fp16' or 'int8', got {precision!r}")
