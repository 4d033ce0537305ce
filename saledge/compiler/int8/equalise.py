"""Per-channel activation ranges on hardware that has one scale a tensor.

A convolution can multiply each of its output channels by a gain, and the convolutions that read
them can divide it out again. The float result is the same, but a low-magnitude channel then
uses all 8 bits. A linear layer's input gets its gains from the LayerNormalization
that produces it, or else from a Mul (Xiao et al., SmoothQuant, 2023).
"""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, helper

from saledge.compiler.graph import get_tensor_infos, rebuild_graph
from saledge.compiler.int8.network import GAIN_SUFFIX, Floats, Layer, LinearLayer, Network

HARD_SWISH_KNEE = 3.0


def find_channel_groups(network: Network) -> list[list[str]]:
    """The sets of tensors that can carry gains, and must share them, in topological order.

    Each producer and consumer of a group's tensors is a layer, or commutes with gains. The input
    of a linear layer is a separate group, whatever its producer.
    """
    groups = {name: [name] for name in network.list_quantizable_tensors()}
    produced = {layer.output for layer in network.layers if layer.activation != "HardSigmoid"}
    produced |= _find_linear_inputs(network)
    consumed = [layer.input for layer in network.layers]
    for node in network.nodes:
        propagated = _get_propagated_inputs(network, node)
        if propagated and groups.keys() >= {*propagated, node.output[0]}:
            produced.add(node.output[0])
            consumed += propagated
            merged = {name for tensor in (*propagated, node.output[0]) for name in groups[tensor]}
            ordered = [name for name in groups if name in merged]
            groups.update((name, ordered) for name in merged)

    def accepts_gains(name: str) -> bool:
        all_consumed = (
            consumed.count(name) == len(network.consumers[name]) and name not in network.outputs
        )
        return name in produced and all_consumed and network.count_channels(name) > 1

    return [
        group
        for name, group in groups.items()
        if name == group[0] and all(map(accepts_gains, group))
    ]


def _find_linear_inputs(network: Network) -> set[str]:
    """The inputs of linear layers that are the only output of their producer."""
    inputs = {layer.input for layer in network.layers if isinstance(layer, LinearLayer)}
    return {node.output[0] for node in network.nodes if len(node.output) == 1} & inputs


def get_gains_by_tensor(
    network: Network, gains: Mapping[str, Sequence[float]]
) -> dict[str, Floats]:
    """Each group's gains, under the name of every tensor in it."""
    return {
        name: np.array(gains[group[0]], np.float32)
        for group in find_channel_groups(network)
        if group[0] in gains
        for name in group
    }


def equalise_channels(network: Network, gains: Mapping[str, Sequence[float]]) -> ModelProto:
    """A numerically equivalent static graph whose tensors are multiplied by `gains`."""
    tensor_gains = get_gains_by_tensor(network, gains)
    constants, infos = dict(network.constants), get_tensor_infos(network.model)
    linear_inputs = _find_linear_inputs(network) & tensor_gains.keys()
    nodes: list[NodeProto] = []
    for node in network.nodes:
        layer = network.layers_by_output.get(node.output[0])
        if layer is None:
            nodes.append(node)
        elif node is not layer.main_node:
            continue
        elif isinstance(layer, LinearLayer):
            nodes += _equalise_linear_layer(layer, tensor_gains, constants)
        else:
            nodes += _equalise_convolution(layer, tensor_gains, constants)
        output = nodes[-1].output[0]
        if output in linear_inputs:
            nodes += _scale_output(nodes.pop(), tensor_gains[output], constants)
        if nodes[-1].input[-1].endswith(GAIN_SUFFIX):
            unscaled = nodes[-1].input[0]
            infos[unscaled] = helper.make_value_info(unscaled, infos[output].type)
    return rebuild_graph(network.model, nodes, constants, infos=infos.values())


def _equalise_linear_layer(
    layer: LinearLayer, tensor_gains: Mapping[str, Floats], constants: dict[str, Floats]
) -> list[NodeProto]:
    matmul, add = layer.nodes
    matrix = f"{layer.name}.weight"
    constants[matrix] = (layer.weight / tensor_gains.get(layer.input, np.float32(1))).T
    return [helper.make_node("MatMul", [layer.input, matrix], matmul.output, matmul.name), add]


def _scale_output(node: NodeProto, gain: Floats, constants: dict[str, Floats]) -> list[NodeProto]:
    """Nodes that compute the (N, tokens, C) output of `node` times `gain` (C,), under its name."""
    output, scaled = node.output[0], copy.deepcopy(node)
    if node.op_type == "LayerNormalization" and all(name in constants for name in node.input[1:]):
        for index, name in enumerate(node.input[1:], 1):
            scaled.input[index] = f"{name}.{output}"
            constants[scaled.input[index]] = constants[name] * gain
        return [scaled]
    scaled.output[0], factor = f"{output}.plain", output + GAIN_SUFFIX
    constants[factor] = gain
    return [scaled, helper.make_node("Mul", [scaled.output[0], factor], [output], factor)]


def _equalise_convolution(
    layer: Layer, tensor_gains: Mapping[str, Floats], constants: dict[str, Floats]
) -> list[NodeProto]:
    weight, bias, nodes = layer.weight, layer.bias, list(layer.nodes)
    if layer.input in tensor_gains:
        weight = weight / tensor_gains[layer.input].reshape(
            (-1, 1, 1, 1) if layer.is_depthwise else (-1, 1, 1)
        )
    gain = tensor_gains.get(layer.output)
    if gain is not None and layer.activation == "HardSwish":
        # Unlike ReLU, hard-swish does not commute with a gain.
        unscaled, factor = f"{layer.output}.plain", layer.name + GAIN_SUFFIX
        constants[factor] = gain.reshape(1, -1, 1, 1)
        nodes[1:] = [
            helper.make_node("HardSwish", layer.main_node.output, [unscaled], nodes[1].name),
            helper.make_node("Mul", [unscaled, factor], [layer.output], factor),
        ]
    elif gain is not None:
        weight, bias = weight * gain.reshape(-1, 1, 1, 1), bias * gain
    names = [f"{layer.name}.weight", f"{layer.name}.weight.bias"]
    constants.update(zip(names, (weight, bias), strict=True))
    nodes[0] = helper.make_node(
        "Conv", [layer.input, *names], layer.main_node.output, layer.main_node.name
    )
    nodes[0].attribute.extend(layer.main_node.attribute)
    return nodes


def _get_propagated_inputs(network: Network, node: NodeProto) -> list[str]:
    """The inputs whose gains `node` propagates unchanged to its output."""
    kind, inputs = network.classify_intermediate_node(node), network.get_variable_inputs(node)
    if kind in ("Relu", "LeakyRelu", "Pool", "Resize"):
        return inputs
    if kind == "Add" and len({network.shapes[name][1] for name in inputs}) == 1:
        return inputs
    if kind == "Mul":
        features = [name for name in inputs if not is_gate(network, name)]
        if len(features) == 1 and network.shapes[features[0]] == network.shapes[node.output[0]]:
            return features
    return []


def is_gate(network: Network, tensor: str) -> bool:
    producer = network.producers.get(tensor)
    return producer is not None and producer.op_type in ("Sigmoid", "HardSigmoid")
