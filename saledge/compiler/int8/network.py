"""A static graph as quantizable layers (convolution or linear) and intermediate nodes."""

import math
import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from saledge.compiler.graph import get_attribute, get_constants, get_shape, get_tensor_infos

Floats = NDArray[np.float32]

GAIN_SUFFIX = ".gain"
"""Ends the name of the per-channel constant by which equalisation multiplies a tensor."""

_FUSED_ACTIVATIONS = ("Relu", "HardSwish", "HardSigmoid")
_ELEMENTWISE = ("Relu", "LeakyRelu", "Sigmoid")


@dataclass(frozen=True)
class Layer:
    """A dense or depthwise convolution, with its fused activation."""

    name: str
    """Its PyTorch module's name."""
    nodes: tuple[NodeProto, ...]
    """The convolution, then its activation and its gain where it has them."""
    weight: Floats
    """(out, in, rows, columns), or (channels, 1, rows, columns) if depthwise."""
    bias: Floats
    multiply_adds: int

    @property
    def main_node(self) -> NodeProto:
        return self.nodes[0]

    @property
    def input(self) -> str:
        return str(self.main_node.input[0])

    @property
    def output(self) -> str:
        return str(self.nodes[-1].output[0])

    @property
    def activation(self) -> str | None:
        return self.nodes[1].op_type if len(self.nodes) > 1 else None

    @property
    def is_depthwise(self) -> bool:
        return bool(get_attribute(self.main_node, "group", 1) > 1)


class LinearLayer(Layer):
    """A linear layer on (N, tokens, channels): a MatMul with a constant, then the Add of a bias.

    `weight` is (out, in). Only its input is quantized; its output stays in float.
    """

    @property
    def activation(self) -> None:
        return None


class Network:
    """An index over a static graph."""

    def __init__(self, static_graph: ModelProto) -> None:
        self.model = static_graph
        self.nodes = list(static_graph.graph.node)
        self.constants = get_constants(static_graph)
        self.shapes = {
            name: get_shape(info) for name, info in get_tensor_infos(static_graph).items()
        }
        self.outputs = [tensor.name for tensor in static_graph.graph.output]
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)
        self.layers = [layer for node in self.nodes if (layer := self._match_layer(node))]
        self.layers_by_output = {
            node.output[0]: layer for layer in self.layers for node in layer.nodes
        }
        """By the output of any of a layer's nodes."""
        self.multiply_adds = sum(map(self._count_multiply_adds, self.nodes))

    def compute_int8_fraction(self, float_layers: Collection[str]) -> float:
        """The fraction of all multiply-adds, matrix products included, that runs in INT8."""
        in_int8 = (layer.multiply_adds for layer in self.layers if layer.name not in float_layers)
        return sum(in_int8) / self.multiply_adds

    def get_single_consumer(self, tensor: str) -> NodeProto | None:
        consumers = self.consumers[tensor]
        return consumers[0] if len(consumers) == 1 and tensor not in self.outputs else None

    def get_channel_axis(self, tensor: str) -> int:
        """1 for (N, C, H, W) features, and 2 for (N, tokens, C)."""
        return 2 if len(self.shapes[tensor]) == 3 else 1

    def count_channels(self, tensor: str) -> int:
        return self.shapes[tensor][self.get_channel_axis(tensor)]

    def get_variable_inputs(self, node: NodeProto) -> list[str]:
        """The node's inputs that depend on the frame."""
        return [name for name in node.input if name and name not in self.constants]

    def classify_intermediate_node(self, node: NodeProto) -> str | None:
        """The operation of a node between layers on (N, C, H, W), if it has an 8-bit form."""
        shapes = [self.shapes[name] for name in (*self.get_variable_inputs(node), node.output[0])]
        if node.output[0] in self.layers_by_output or any(len(shape) != 4 for shape in shapes):
            return None
        kind, has_constants = node.op_type, len(shapes) <= len(node.input)
        if kind in _ELEMENTWISE:
            return str(kind)
        if kind in ("GlobalAveragePool", "ReduceMean"):
            return "Pool" if shapes[1] == (*shapes[0][:2], 1, 1) else None
        if kind == "Resize":
            by_scales = len(node.input) == 3 and not get_attribute(node, "axes")
            is_linear = get_attribute(node, "mode") != b"cubic"
            return kind if by_scales and is_linear and shapes[0][:2] == shapes[1][:2] else None
        if kind == "Concat":
            return kind if get_attribute(node, "axis") == 1 and not has_constants else None
        return kind if kind in ("Add", "Mul") and not has_constants else None

    def list_quantizable_tensors(self) -> list[str]:
        """The tensors that any choice of float layers stores in 8 bits, in topological order."""
        tensors = {layer.input for layer in self.layers}
        tensors |= {layer.output for layer in self.layers if not isinstance(layer, LinearLayer)}
        for node in self.nodes:
            if self.classify_intermediate_node(node) and tensors.intersection(node.input):
                tensors.update(self.get_variable_inputs(node), node.output)
        return [
            name
            for name in (*(i.name for i in self.model.graph.input), *self.producers)
            if name in tensors
        ]

    def _match_layer(self, node: NodeProto) -> Layer | None:
        if (
            node.op_type not in ("Conv", "MatMul")
            or self.get_variable_inputs(node) != node.input[:1]
        ):
            return None
        return self._match_convolution(node) if node.op_type == "Conv" else self._match_linear(node)

    def _match_linear(self, matmul: NodeProto) -> LinearLayer | None:
        matrix, add = self.constants[matmul.input[1]], self.get_single_consumer(matmul.output[0])
        if not add or add.op_type != "Add" or len(self.shapes[matmul.input[0]]) != 3:
            return None
        bias = self.constants.get(add.input[1])
        if bias is None or matrix.ndim != 2 or bias.shape != matrix.shape[1:]:
            return None
        name = self._get_layer_name(matmul)
        return LinearLayer(name, (matmul, add), matrix.T, bias, self._count_multiply_adds(matmul))

    def _match_convolution(self, conv: NodeProto) -> Layer | None:
        weight, groups = self.constants[conv.input[1]], get_attribute(conv, "group", 1)
        if weight.ndim != 4 or (groups > 1 and weight.shape[:2] != (groups, 1)):
            return None
        nodes = [conv]
        consumer = self.get_single_consumer(conv.output[0])
        if consumer and consumer.op_type in _FUSED_ACTIVATIONS:
            nodes.append(consumer)
            consumer = self.get_single_consumer(consumer.output[0])
            if consumer and consumer.input[-1].endswith(GAIN_SUFFIX):
                nodes.append(consumer)
        bias: Any = self.constants[conv.input[2]] if len(conv.input) > 2 else np.zeros(len(weight))
        name = self._get_layer_name(conv)
        return Layer(
            name, tuple(nodes), weight, bias.astype(np.float32), self._count_multiply_adds(conv)
        )

    def _get_layer_name(self, node: NodeProto) -> str:
        name = re.sub(r"\.weight\b(\.float)?", "", node.input[1])
        if len(self.consumers[node.input[1]]) > 1:  # Shared weights: each use has its own ranges.
            name += f".{node.output[0]}"
        return name

    def _count_multiply_adds(self, node: NodeProto) -> int:
        def get_tensor_shape(name: str) -> tuple[int, ...]:
            return self.constants[name].shape if name in self.constants else self.shapes[name]

        if node.op_type in ("Conv", "ConvTranspose"):
            iterated = node.output[0] if node.op_type == "Conv" else node.input[0]
            return math.prod(get_tensor_shape(iterated)) * math.prod(
                get_tensor_shape(node.input[1])[1:]
            )
        if node.op_type in ("MatMul", "Gemm"):
            inner = get_tensor_shape(node.input[0])[0 if get_attribute(node, "transA") else -1]
            return math.prod(get_tensor_shape(node.output[0])) * inner
        return 0
