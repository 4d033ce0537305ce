"""The INT8 graph for ONNX Runtime's CPU provider: integer operators on packed features.

ONNX Runtime fuses Q/DQ pairs around convolutions alone, and leaves float nodes and transposes
between them that cost more than INT8 saves. Here features stay packed from layer to layer, and
are unpacked only for a node that has no integer form. A transformer's tokens stay in float, and
are quantized only at the input of each linear layer.

Measured on mcsnet-lite at 288, on one AVX2 core and 100 ECSSD images: this graph takes 13.5 ms with
int8 weights and 17.5 ms with uint8 weights, against 16.1 and 19.1 ms for the graph from ONNX
Runtime's `quantize_static`. That graph, with its own min-max ranges and no equalisation, also
differs four times as much from FP32: 0.011 against 0.003 in mean probability.
"""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, helper

from saledge.compiler.graph import get_attribute, rebuild_graph
from saledge.compiler.int8.equalise import HARD_SWISH_KNEE, is_gate
from saledge.compiler.int8.network import Floats, Layer, LinearLayer, Network
from saledge.compiler.int8.packed import (
    OPSET,
    PackedGraphBuilder,
    PackedTensor,
    detect_int16_saturation,
)
from saledge.compiler.int8.quantization import QuantizationParameters, Range

_UNIT_INTERVAL = QuantizationParameters.from_range(0, 1)
_SIGMOID_INPUT_LIMIT = 6.5
"""Beyond it, a sigmoid rounds to 0 or to 255."""


def convert_to_integer(
    network: Network, ranges: Mapping[str, Range], float_layers: Collection[str]
) -> ModelProto:
    """An equalised network with its INT8 layers, and the nodes between them, in integers."""
    int8_inputs = {layer.input for layer in network.layers if layer.name not in float_layers}
    writer = _IntegerGraphWriter(network, ranges, int8_inputs)
    for node in network.nodes:
        layer = network.layers_by_output.get(node.output[0])
        if layer is None or layer.name in float_layers:
            writer.write_node(node)
        elif node is not layer.main_node:
            continue
        elif isinstance(layer, LinearLayer):
            writer.write_linear_layer(layer)
        else:
            writer.write_layer(layer)
    for name in network.outputs:
        writer.ensure_float(name)
    model = rebuild_graph(network.model, writer.graph.nodes, writer.graph.constants)
    model.opset_import.append(OPSET)
    return model


class _IntegerGraphWriter:
    def __init__(
        self, network: Network, ranges: Mapping[str, Range], int8_inputs: set[str]
    ) -> None:
        self.network, self.ranges, self.int8_inputs = network, ranges, int8_inputs
        self.graph = PackedGraphBuilder(network.constants, detect_int16_saturation())
        self.integer_outputs: dict[str, PackedTensor] = {}
        self.packed_copies: dict[str, PackedTensor] = {}
        """Packed copies of float tensors."""
        self.unpacked: set[str] = set()

    def write_layer(self, layer: Layer) -> None:
        x = self._get_packed(layer.input)
        if layer.activation == "HardSwish":
            y = self._write_hard_swish(x, layer)
        elif layer.activation == "HardSigmoid":
            slope = get_attribute(layer.nodes[1], "alpha", 0.2)
            offset = get_attribute(layer.nodes[1], "beta", 0.5)
            y = self._write_conv(
                x, layer, layer.weight * slope, layer.bias * slope + offset, _UNIT_INTERVAL
            )
        else:
            # After a ReLU the range starts at 0, so saturation is the activation.
            y = self._write_conv(
                x, layer, layer.weight, layer.bias, self._get_qparams(layer.output)
            )
        self.integer_outputs[layer.output] = y

    def write_linear_layer(self, layer: LinearLayer) -> None:
        qparams = self._get_qparams(layer.input)
        self.graph.multiply_matrix(layer.input, qparams, layer.weight, layer.bias, layer.output)

    def write_node(self, node: NodeProto) -> None:
        kind = self.network.classify_intermediate_node(node)
        inputs = self.network.get_variable_inputs(node)
        features = [name for name in inputs if kind != "Mul" or not is_gate(self.network, name)]
        if kind == "Concat" and not self._can_concatenate(inputs):
            kind = None
        packed = [name in self.integer_outputs for name in features or inputs]
        # One float operand is packed early where the result would be rounded in any case.
        if kind and (all(packed) or (any(packed) and self._is_read_in_int8(node.output[0]))):
            self.integer_outputs[node.output[0]] = self._write_intermediate_node(
                kind, node, [*map(self._get_packed, inputs)]
            )
            return
        for name in inputs:
            self.ensure_float(name)
        self.graph.nodes.append(node)

    def ensure_float(self, name: str) -> None:
        if name in self.integer_outputs and name not in self.unpacked:
            self.graph.unpack(self.integer_outputs[name], self.network.shapes[name], name)
            self.unpacked.add(name)

    def _is_read_in_int8(self, name: str) -> bool:
        consumer = self.network.get_single_consumer(name)
        return (
            consumer.output[0] if consumer and consumer.op_type == "Relu" else name
        ) in self.int8_inputs

    def _get_packed(self, name: str) -> PackedTensor:
        if name not in self.integer_outputs and name not in self.packed_copies:
            # Dense convolutions take any multiple of 4, so the input needs less padding.
            consumers = [
                self.network.layers_by_output.get(n.output[0]) for n in self.network.consumers[name]
            ]
            is_dense = all(layer and not layer.is_depthwise for layer in consumers)
            shape, multiple = self.network.shapes[name], 4 if is_dense else 16
            self.packed_copies[name] = self.graph.pack(
                name, shape, self._get_qparams(name), multiple
            )
        return self.integer_outputs.get(name) or self.packed_copies[name]

    def _get_qparams(self, name: str) -> QuantizationParameters:
        """Covers only the part of the tensor's range that affects its consumer's output."""
        consumer = self.network.get_single_consumer(name)
        low, high = (0, 1) if is_gate(self.network, name) else self.ranges[name]
        if consumer and consumer.op_type == "Relu":
            return self._get_qparams(consumer.output[0])
        if consumer and consumer.op_type == "Sigmoid":
            low, high = max(low, -_SIGMOID_INPUT_LIMIT), min(high, _SIGMOID_INPUT_LIMIT)
        return QuantizationParameters.from_range(low, high)

    def _write_conv(
        self,
        x: PackedTensor,
        layer: Layer,
        weight: Floats,
        bias: Floats,
        qparams: QuantizationParameters,
    ) -> PackedTensor:
        attributes = {a.name: helper.get_attribute_value(a) for a in layer.main_node.attribute}
        return self.graph.add_conv(x, weight, bias, qparams, **attributes)

    def _write_hard_swish(self, x: PackedTensor, layer: Layer) -> PackedTensor:
        """`y * clip(y / 6 + 1/2, 0, 1)`, in half the time of a look-up table.

        A 1x1 depthwise convolution makes the gate, and divides out each channel's gain.
        """
        gain = np.ones(len(layer.weight), np.float32)
        if layer.nodes[-1].op_type == "Mul":
            gain = self.network.constants[layer.nodes[-1].input[1]].ravel()
        per_filter = gain.reshape(-1, 1, 1, 1)
        knee = HARD_SWISH_KNEE * float(gain.max())
        # A 2% margin, so that the gate is still 0 at the rounded lower limit.
        input_qparams = QuantizationParameters.from_range(
            -knee * 1.02, max(self.ranges[layer.output][1], knee)
        )
        y = self._write_conv(x, layer, layer.weight * per_filter, layer.bias * gain, input_qparams)
        half = np.full_like(gain, 0.5)
        gate = self.graph.add_conv(
            y, np.float32(1 / 6) / per_filter, half, _UNIT_INTERVAL, group=len(gain)
        )
        return self.graph.add_operator("QLinearMul", [y, gate], self._get_qparams(layer.output))

    def _can_concatenate(self, parts: list[str]) -> bool:
        """Whether the packed `parts` can be concatenated without repacking."""
        widths = [self.network.shapes[name][1] for name in parts]
        return all(width % 16 == 0 for width in widths)

    def _write_intermediate_node(
        self, kind: str, node: NodeProto, operands: list[PackedTensor]
    ) -> PackedTensor:
        graph, qparams, x = self.graph, self._get_qparams(node.output[0]), operands[0]
        if kind == "Relu" and x.qparams.zero_point == 0:
            return x
        if kind in ("Relu", "LeakyRelu"):
            slope = get_attribute(node, "alpha", 0.01) if kind == "LeakyRelu" else 0.0
            return graph.add_operator("QLinearLeakyRelu", operands, qparams, alpha=slope)
        if kind == "Pool":
            return graph.add_operator(
                "QLinearGlobalAveragePool", operands, qparams, channels_last=1
            )
        if kind == "Resize":
            return self._write_resize(node, x)
        if kind == "Concat":
            inputs = graph.add_qparams(qparams) + [
                name for x in operands for name in graph.add_operand(x)
            ]
            channels = sum(x.channels for x in operands)
            return PackedTensor(
                graph.add_node("QLinearConcat", inputs, axis=3), qparams, channels, channels
            )
        if kind == "Mul" and self.network.shapes[node.input[1]] == (1, x.channels, 1, 1):
            return graph.scale_channels(x, operands[1], qparams)
        return graph.add_operator(f"QLinear{kind}", operands, qparams)

    def _write_resize(self, node: NodeProto, x: PackedTensor) -> PackedTensor:
        """In float: twice as fast as the uint8 kernel, which also truncates instead of rounding."""
        graph = self.graph
        scales = graph.add_constant(self.network.constants[node.input[2]][[0, 2, 3, 1]], np.float32)
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        name = graph.add_node("DequantizeLinear", graph.add_operand(x))
        name = graph.add_node("Resize", [name, "", scales], **attributes)
        return x._replace(
            name=graph.add_node("QuantizeLinear", [name, *graph.add_qparams(x.qparams)])
        )
