"""The INT8 graph for TensorRT: symmetric QuantizeLinear / DequantizeLinear pairs.

A pair precedes each INT8 layer and the skip input of the sum that follows a convolution,
and nothing else. TensorRT then fuses convolution, sum and activation, with the next pair's first
half.
"""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper

from saledge.compiler.graph import rebuild_graph
from saledge.compiler.int8.network import Floats, Layer, LinearLayer, Network
from saledge.compiler.int8.quantization import Range, compute_symmetric_scale, quantize_weight


def insert_qdq(
    network: Network, ranges: Mapping[str, Range], float_layers: Collection[str]
) -> ModelProto:
    """An equalised network with its INT8 layers marked. All else in it is still FP32."""
    writer = _QdqGraphWriter(network, ranges, float_layers)
    for node in network.nodes:
        writer.write_node(node)
    return rebuild_graph(network.model, writer.nodes, writer.constants)


class _QdqGraphWriter:
    def __init__(
        self, network: Network, ranges: Mapping[str, Range], float_layers: Collection[str]
    ) -> None:
        self.network, self.ranges = network, ranges
        self.int8 = {
            layer.main_node.output[0]: layer
            for layer in network.layers
            if layer.name not in float_layers
        }
        self.order = {name: index for index, name in enumerate(network.producers)}
        self.nodes: list[NodeProto] = []
        self.constants = dict(network.constants)

    def write_node(self, original: NodeProto) -> None:
        node = NodeProto()
        node.CopyFrom(original)
        layer = self.int8.get(node.output[0])
        if isinstance(layer, LinearLayer):
            self._write_matmul(layer)
            return
        if layer:
            weight = quantize_weight(layer.weight)
            node.input[:2] = [
                self._quantize_activation(layer.input),
                self._dequantize_weight(layer, *weight),
            ]
            # The engine's build log then uses the table's layer names.
            node.name = layer.name
        elif (
            self.network.classify_intermediate_node(node) == "Add"
            and (skip := self._find_skip_input(node)) is not None
        ):
            node.input[skip] = self._quantize_activation(node.input[skip])
        self.nodes.append(node)

    def _write_matmul(self, layer: LinearLayer) -> None:
        """The weight is dequantized with one scale, and a Mul then corrects each output channel.

        TensorRT-RTX stores the product in FP16 before it applies per-channel scales, and a product
        that lacks its weight's scale can exceed 65504. The Mul adds no kernel.
        """
        values, scales = quantize_weight(layer.weight)
        shared_scale = np.array(2 ** np.ceil(np.log2(scales.max())), np.float32)
        output = layer.main_node.output[0]
        product, factors = f"{output}.unscaled", f"{layer.name}.weight.factors"
        self.constants[factors] = scales / shared_scale
        x = self._quantize_activation(layer.input)
        weight = self._dequantize_weight(layer, values.T, shared_scale)
        self.nodes += [
            helper.make_node("MatMul", [x, weight], [product], layer.name),
            helper.make_node("Mul", [product, factors], [output], factors),
        ]

    def _find_skip_input(self, add: NodeProto) -> int | None:
        """Which input of a sum is added to an INT8 convolution's accumulator."""
        first, second = add.input
        fusible = [
            name
            for name in add.input
            if name in self.int8 and self.network.get_single_consumer(name)
        ]
        if not fusible or self.network.shapes[first] != self.network.shapes[second]:
            return None
        return int(max(fusible, key=self.order.__getitem__) == first)

    def _quantize_activation(self, name: str) -> str:
        scale, zero_point, quantized, dequantized = (
            f"{name}.{part}" for part in ("step", "zero", "q", "dq")
        )
        if scale not in self.constants:
            self.constants[scale] = np.array(compute_symmetric_scale(self.ranges[name]), np.float32)
            self.constants[zero_point] = np.array(0, np.int8)
            self.nodes += [
                helper.make_node(
                    "QuantizeLinear", [name, scale, zero_point], [quantized], quantized
                ),
                helper.make_node(
                    "DequantizeLinear", [quantized, scale, zero_point], [dequantized], dequantized
                ),
            ]
        return dequantized

    def _dequantize_weight(self, layer: Layer, values: NDArray[np.int8], scales: Floats) -> str:
        names = [f"{layer.name}.weight.{part}" for part in ("q", "step", "zero")]
        self.constants.update(
            zip(names, (values, scales, np.zeros_like(scales, np.int8)), strict=True)
        )
        dequantized = f"{layer.name}.weight.dq"
        self.nodes.append(
            helper.make_node("DequantizeLinear", names, [dequantized], dequantized, axis=0)
        )
        return dequantized
