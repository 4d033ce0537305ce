"""Conversion of a model file's graph to a static graph: fixed shapes, folded constants.

Every remaining tensor keeps its name from the model file, whatever the size and the batch,
so range tables can be keyed on those names. No function here mutates its argument.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TypeProto, ValueInfoProto, helper, numpy_helper

from saledge.core.errors import ModelError
from saledge.core.model_info import CUES, DIMENSIONS, IMAGE
from saledge.core.onnx_session import create_session

Constants = dict[str, NDArray[Any]]

_NEVER_FOLDED = ("QuantizeLinear", "DequantizeLinear")


def build_static_graph(model: ModelProto, size: int, batch: int = 1) -> ModelProto:
    """The whole model in FP32 at one shape, without weight casts, shape arithmetic or BatchNorm.

    `graph.value_info` holds the type and shape of every tensor inside it.
    """
    return fold_batch_norms(fold_constants(pin_dimensions(model, size, batch)))


def pin_dimensions(model: ModelProto, size: int, batch: int = 1) -> ModelProto:
    """Replace the symbolic batch, height and width of the inputs."""
    values = dict(zip(DIMENSIONS, (batch, size, size), strict=True))
    pinned = ModelProto()
    pinned.CopyFrom(model)
    for tensor in pinned.graph.input:
        for dimension in tensor.type.tensor_type.shape.dim:
            if dimension.dim_param in values:
                dimension.dim_value = values[dimension.dim_param]
    return pinned


def cut_at_cues(static_graph: ModelProto) -> ModelProto:
    """Remove the colour conversion from a static graph: the input `cues` replaces `image`."""
    infos_by_name = get_tensor_infos(static_graph)
    if CUES not in infos_by_name:
        raise ModelError(f"the model has no tensor named {CUES!r}: make it with `saledge export`")
    inputs = [infos_by_name[CUES], *(i for i in static_graph.graph.input if i.name != IMAGE)]
    nodes = [node for node in static_graph.graph.node if CUES not in node.output]
    return rebuild_graph(static_graph, nodes, get_constants(static_graph), inputs=inputs)


def fold_constants(model: ModelProto) -> ModelProto:
    """Evaluate each node that is independent of the inputs' values. Input shapes must be pinned."""
    # Measured on one core. ONNX Runtime's optimiser is as fast (0.14 s against 0.19 s for
    # mcsnet-lite), but rewrites operators: 48 of mcsnet-vit's 79 layers then cannot be quantized.
    # onnxscript's takes 0.5 s and 2.6 s to import, which each INT8 load and engine build would add.
    constants = get_constants(model)
    types = {tensor.name: tensor.type for tensor in model.graph.input}
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Shape":
            shape = _get_type_shape(types[node.input[0]]) if node.input[0] in types else None
            shape = constants[node.input[0]].shape if shape is None else shape
            span = slice(get_attribute(node, "start"), get_attribute(node, "end"))
            constants[node.output[0]] = np.array(shape[span], np.int64)
        elif node.op_type not in _NEVER_FOLDED and all(i in constants for i in node.input if i):
            constants.update(zip(node.output, _evaluate_node(node, constants, model), strict=True))
        else:
            types.update(_infer_output_types(node, types, constants, opset))
            nodes.append(node)
    infos_by_name = {
        name: helper.make_value_info(name, tensor_type) for name, tensor_type in types.items()
    }
    outputs = [infos_by_name[tensor.name] for tensor in model.graph.output]
    return rebuild_graph(model, nodes, constants, outputs=outputs, infos=infos_by_name.values())


def fold_batch_norms(model: ModelProto) -> ModelProto:
    """Merge each BatchNormalization into the preceding convolution, keeping its output name."""
    constants = get_constants(model)
    consumer_counts = Counter(name for node in model.graph.node for name in node.input)
    consumer_counts.update(tensor.name for tensor in model.graph.output)
    nodes: dict[str, NodeProto] = {}
    for node in model.graph.node:
        producer = nodes.get(node.input[0]) if node.op_type == "BatchNormalization" else None
        if (
            producer
            and consumer_counts[node.input[0]] == 1
            and _has_constant_conv_weights(producer, constants)
        ):
            del nodes[node.input[0]]
            node = _merge_batch_norm(producer, node, constants, consumer_counts)
        nodes[node.output[0]] = node
    return rebuild_graph(model, list(nodes.values()), constants)


def rebuild_graph(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    constants: Mapping[str, NDArray[Any]],
    *,
    inputs: Sequence[ValueInfoProto] | None = None,
    outputs: Sequence[ValueInfoProto] | None = None,
    infos: Iterable[ValueInfoProto] | None = None,
) -> ModelProto:
    """`model` with new nodes (in topological order) and constants, without the unused ones."""
    inputs = model.graph.input if inputs is None else inputs
    outputs = model.graph.output if outputs is None else outputs
    infos = model.graph.value_info if infos is None else infos
    needed, kept = {tensor.name for tensor in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            kept.append(node)
    intermediate_names = {name for node in kept for name in node.output} - {
        tensor.name for tensor in outputs
    }
    graph = helper.make_graph(
        kept[::-1],
        model.graph.name,
        inputs,
        outputs,
        [numpy_helper.from_array(v, name) for name, v in constants.items() if name in needed],
        value_info=[tensor for tensor in infos if tensor.name in intermediate_names],
    )
    rebuilt = helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=model.ir_version
    )
    rebuilt.metadata_props.extend(model.metadata_props)
    return rebuilt


def get_constants(model: ModelProto) -> Constants:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def get_tensor_infos(model: ModelProto) -> dict[str, ValueInfoProto]:
    """The inputs, intermediate tensors and outputs of a static graph, by name."""
    graph = model.graph
    return {tensor.name: tensor for tensor in (*graph.input, *graph.value_info, *graph.output)}


def get_shape(tensor: ValueInfoProto) -> tuple[int, ...]:
    return _get_type_shape(tensor.type)


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(found, default)


def _get_type_shape(tensor_type: TypeProto) -> tuple[int, ...]:
    return tuple(dimension.dim_value for dimension in tensor_type.tensor_type.shape.dim)


def _evaluate_node(node: NodeProto, constants: Constants, model: ModelProto) -> list[NDArray[Any]]:
    """On ONNX Runtime: ONNX's own evaluator resizes a position embedding very slowly in 1.16."""
    if node.op_type == "Cast":
        # There is one for every weight, and a session takes a millisecond to set up.
        dtype = helper.tensor_dtype_to_np_dtype(get_attribute(node, "to"))
        return [constants[node.input[0]].astype(dtype)]
    feeds = {name: constants[name] for name in node.input if name}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
    single_node_model = helper.make_model(
        helper.make_graph([node], "constant", inputs, outputs),
        opset_imports=model.opset_import,
        ir_version=model.ir_version,
    )
    return list(create_session(single_node_model).run(None, feeds))


def _infer_output_types(
    node: NodeProto, types: Mapping[str, TypeProto], constants: Constants, opset: int
) -> dict[str, TypeProto]:
    data = {i: numpy_helper.from_array(constants[i], i) for i in node.input if i in constants}
    input_types = {
        name: helper.make_tensor_type_proto(t.data_type, t.dims) for name, t in data.items()
    }
    input_types |= {name: types[name] for name in node.input if name in types}
    input_types[""] = TypeProto()  # Placeholder for an omitted optional input.
    schema = onnx.defs.get_schema(node.op_type, opset)
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, input_types, data)
    for name in node.output:
        if name not in inferred or 0 in _get_type_shape(inferred[name]):
            raise ModelError(f"the shape of tensor {name!r} depends on the input's values")
    return inferred


def _has_constant_conv_weights(node: NodeProto, constants: Constants) -> bool:
    return node.op_type == "Conv" and all(name in constants for name in node.input[1:])


def _merge_batch_norm(
    conv: NodeProto, norm: NodeProto, constants: Constants, consumer_counts: Mapping[str, int]
) -> NodeProto:
    gain, offset, mean, variance = (constants[name].astype(np.float64) for name in norm.input[1:])
    scale = gain / np.sqrt(variance + get_attribute(norm, "epsilon", 1e-5))
    weight = constants[conv.input[1]]
    bias = constants[conv.input[2]] if len(conv.input) > 2 else 0
    # Weights that two convolutions share get a copy for each.
    weight_name = (
        conv.input[1]
        if consumer_counts[conv.input[1]] == 1
        else f"{conv.input[1]}.{norm.output[0]}"
    )
    per_filter = scale.reshape(-1, *[1] * (weight.ndim - 1))
    constants[weight_name] = (weight * per_filter).astype(weight.dtype)
    constants[f"{weight_name}.bias"] = ((bias - mean) * scale + offset).astype(weight.dtype)
    merged = helper.make_node(
        "Conv", [conv.input[0], weight_name, f"{weight_name}.bias"], norm.output, conv.name
    )
    merged.attribute.extend(conv.attribute)
    return merged
