"""FP16 graph conversion: a strongly typed TensorRT build takes its precision from the graph."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from saledge.compiler.graph import get_constants, rebuild_graph
from saledge.core.errors import ModelError

_FP16_INFO = np.finfo(np.float16)
_LAYER_NORM = "LayerNormalization"
_RESIZE_SCALES = 2
"""The one input in these models that ONNX allows only as FP32."""


def convert_to_fp16(static_graph: ModelProto) -> ModelProto:
    """A static graph with each FP32 tensor in FP16, including inputs, outputs and Q/DQ scales.

    Layer normalisation alone stays in FP32, between casts: its sum of squares can overflow FP16,
    and a strongly typed build computes it in the type of its input.
    Call `cut_at_cues` first: the colour conversion requires FP32.
    """
    float_constants = {
        node.input[_RESIZE_SCALES]
        for node in static_graph.graph.node
        if node.op_type == "Resize" and len(node.input) > _RESIZE_SCALES
    }
    norms = [node for node in static_graph.graph.node if node.op_type == _LAYER_NORM]
    float_constants.update(name for node in norms for name in node.input[1:])
    constants = get_constants(static_graph)
    for name, value in constants.items():
        if value.dtype == np.float32 and name not in float_constants:
            constants[name] = _cast_to_fp16(name, value)
    fp16_graph = rebuild_graph(static_graph, static_graph.graph.node, constants)
    for tensor in (*fp16_graph.graph.input, *fp16_graph.graph.value_info, *fp16_graph.graph.output):
        if tensor.type.tensor_type.elem_type == TensorProto.FLOAT:
            tensor.type.tensor_type.elem_type = TensorProto.FLOAT16
    for node in fp16_graph.graph.node:
        for entry in node.attribute:
            if (node.op_type, entry.name, entry.i) == ("Cast", "to", TensorProto.FLOAT):
                entry.i = TensorProto.FLOAT16
    nodes = [new for node in fp16_graph.graph.node for new in _keep_layer_norm_in_fp32(node)]
    del fp16_graph.graph.node[:]
    fp16_graph.graph.node.extend(nodes)
    return fp16_graph


def _keep_layer_norm_in_fp32(node: NodeProto) -> list[NodeProto]:
    """A LayerNormalization between casts to and from FP32. Any other node is returned alone."""
    if node.op_type != _LAYER_NORM:
        return [node]
    source, output = node.input[0], node.output[0]
    fp32_input, fp32_output = f"{output}.fp32_input", f"{output}.fp32"
    node.input[0], node.output[0] = fp32_input, fp32_output
    return [
        helper.make_node("Cast", [source], [fp32_input], fp32_input, to=TensorProto.FLOAT),
        node,
        helper.make_node("Cast", [fp32_output], [output], f"{output}.fp16", to=TensorProto.FLOAT16),
    ]


def _cast_to_fp16(name: str, value: NDArray[Any]) -> NDArray[np.float16]:
    largest = np.abs(value[np.isfinite(value)]).max(initial=0)
    if largest > _FP16_INFO.max:
        raise ModelError(
            f"tensor {name} holds {largest:.3g}, above the FP16 maximum: use precision='fp32'"
        )
    if value.ndim <= 1:
        # An epsilon or a quantisation scale that underflows would cause a division by zero.
        value = np.sign(value) * np.maximum(np.abs(value), _FP16_INFO.smallest_subnormal)
    return value.astype(np.float16)
