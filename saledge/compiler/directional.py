"""Directional attention in the fused kernel's format: packed weights, and one node a block."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from saledge.compiler.graph import Constants, get_attribute, get_constants, rebuild_graph
from saledge.core.errors import ModelError

PLUGIN_NAME = "SaledgeDirectionalAttention"
PLUGIN_VERSION = "1"
"""Engines store it. Raise it when the packing changes."""

HIDDEN_WIDTHS = (8, 16)
LENGTHS = (7, 9)
"""The kernel is compiled for each pair of these. Smaller blocks are padded with zeros."""
SLAB = 32
"""The channels that the kernel takes in one pass."""


@dataclass(frozen=True)
class Strip:
    """A strip convolution with its normalisation folded in, and the LeakyReLU after it."""

    weight: NDArray[Any]
    """(out, in, 1, length) or (out, in, length, 1)."""
    bias: NDArray[Any]
    slope: float


Branch = tuple[Strip, Strip]


@dataclass(frozen=True)
class PackedAttention:
    """One block's weights. Branch 0 runs along rows first, and branch 1 along columns."""

    filters: NDArray[np.float16]
    """(2, slabs, length, hidden, SLAB): the first strips."""
    parameters: NDArray[np.float32]
    """(2, hidden * (length + 1) + 3): the second strip as (hidden, length), the first strip's
    bias, the second's, and their two slopes."""


def pack_attention(rows_first: Branch, columns_first: Branch) -> PackedAttention | None:
    """The kernel's weights, or None for a block whose shape it does not cover."""
    hidden, channels, _, length = rows_first[0].weight.shape
    shapes = [strip.weight.shape for strip in (*rows_first, *columns_first)]
    is_crossed = shapes == [
        (hidden, channels, 1, length),
        (1, hidden, length, 1),
        (hidden, channels, length, 1),
        (1, hidden, 1, length),
    ]
    is_supported = hidden <= HIDDEN_WIDTHS[-1] and length <= LENGTHS[-1] and length % 2 == 1
    if not is_crossed or not is_supported or channels % 8:
        return None
    padded_width = min(width for width in HIDDEN_WIDTHS if width >= hidden)
    padded_length = min(size for size in LENGTHS if size >= length)
    hidden_padding, tap_padding = (0, padded_width - hidden), ((padded_length - length) // 2,) * 2
    filters, parameters = [], []
    for first, second in (rows_first, columns_first):
        weight = first.weight.reshape(hidden, channels, length)
        weight = np.pad(weight, (hidden_padding, (0, -channels % SLAB), tap_padding))
        filters.append(weight.reshape(padded_width, -1, SLAB, padded_length).transpose(1, 3, 0, 2))
        taps = np.pad(second.weight.reshape(hidden, length), (hidden_padding, tap_padding))
        biases = (*np.pad(first.bias, hidden_padding), *second.bias)
        parameters.append([*taps.ravel(), *biases, first.slope, second.slope])
    return PackedAttention(
        np.ascontiguousarray(filters, np.float16), np.array(parameters, np.float32)
    )


def insert_plugin_nodes(fp16_graph: ModelProto) -> ModelProto:
    """An FP16 engine graph with one plugin node for each directional attention block.

    The weights are inputs of the node, so TensorRT keeps them on the GPU and in the engine.
    """
    constants = get_constants(fp16_graph)
    producers = {name: node for node in fp16_graph.graph.node for name in node.output}
    nodes = [_fuse_block(node, producers, constants) or node for node in fp16_graph.graph.node]
    if not any(node.op_type == PLUGIN_NAME for node in nodes):
        raise ModelError(
            "this model has no FP16 directional attention that the plugin covers: "
            "leave out --plugin"
        )
    fused = rebuild_graph(fp16_graph, nodes, constants)
    fused.opset_import.append(helper.make_opsetid("saledge", 1))
    return fused


def _fuse_block(
    node: NodeProto, producers: Mapping[str, NodeProto], constants: Constants
) -> NodeProto | None:
    """The plugin node for `x * sigmoid(branch(x) + branch(x))`, if `node` is that product."""
    if node.op_type != "Mul":
        return None
    features, gate = node.input
    sigmoid = _find_producer(gate, ["Sigmoid"], producers)
    total = sigmoid and _find_producer(sigmoid.input[0], ["Add"], producers)
    if not total:
        return None
    rows_first, columns_first = (
        _match_branch(output_name, features, producers, constants) for output_name in total.input
    )
    packed = pack_attention(rows_first, columns_first) if rows_first and columns_first else None
    if packed is None or rows_first is None or rows_first[0].weight.dtype != np.float16:
        return None
    weights: Constants = {
        f"{gate}.filters": packed.filters,
        f"{gate}.parameters": packed.parameters,
    }
    constants.update(weights)
    return helper.make_node(
        PLUGIN_NAME,
        [features, *weights],
        node.output,
        node.name,
        domain="saledge",
        plugin_version=PLUGIN_VERSION,
    )


def _match_branch(
    output_name: str, features: str, producers: Mapping[str, NodeProto], constants: Constants
) -> Branch | None:
    strips = []
    for _ in range(2):
        activation = _find_producer(output_name, ["Relu", "LeakyRelu"], producers)
        conv = _find_producer(
            activation.input[0] if activation else output_name, ["Conv"], producers
        )
        if conv is None or not _is_centred_strip(conv, constants):
            return None
        strips.append(
            Strip(constants[conv.input[1]], constants[conv.input[2]], _get_slope(activation))
        )
        output_name = conv.input[0]
    return (strips[1], strips[0]) if output_name == features else None


def _find_producer(
    name: str, op_types: Sequence[str], producers: Mapping[str, NodeProto]
) -> NodeProto | None:
    return producers[name] if name in producers and producers[name].op_type in op_types else None


def _is_centred_strip(conv: NodeProto, constants: Constants) -> bool:
    if len(conv.input) < 3 or not all(name in constants for name in conv.input[1:]):
        return False
    centred = [side // 2 for side in constants[conv.input[1]].shape[2:]] * 2
    steps = {*get_attribute(conv, "strides", [1]), *get_attribute(conv, "dilations", [1])}
    return (get_attribute(conv, "pads"), steps, get_attribute(conv, "group", 1)) == (
        centred,
        {1},
        1,
    )


def _get_slope(activation: NodeProto | None) -> float:
    if activation is None:
        return 1
    return (
        float(get_attribute(activation, "alpha", 0.01)) if activation.op_type == "LeakyRelu" else 0
    )
