"""Writing a model as a self-describing ONNX file, checked against PyTorch."""

import copy
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnxscript import ir, opset19, optimizer
from torch import Tensor

from saledge.core.errors import InputError, ModelError
from saledge.core.files import write_atomically
from saledge.core.model_info import CUES, DIMENSIONS, IMAGE, SALIENCY, UNUSED_SUFFIX, ModelInfo
from saledge.core.onnx_session import create_session
from saledge.models.base import SaliencyModel
from saledge.models.int8_storage import SCALE_SUFFIX, dequantize_matrix, quantize_matrix
from saledge.models.weights import load_average

OPSET = 19
IR_VERSION = 9
"""The oldest that holds this opset; JetPack 6's ONNX Runtime rejects the newest."""
FLOAT_SUFFIX = ".float"
"""Ends the name of the float32 copy that the graph makes of an FP16 or int8 weight."""
TOLERANCE = 2e-3
"""The largest difference in probability from PyTorch: half a level of the uint8 map."""

op: Any = opset19  # Its annotations reject the result of `Constant` as an operand.


def export_checkpoints(checkpoints: Sequence[Path], path: Path) -> float:
    """`export_model` for the average of `checkpoints`."""
    if path.suffix.lower() != ".onnx":
        raise InputError(f"--out must end in .onnx, got {path}")
    for checkpoint in checkpoints:
        if path.exists() and checkpoint.exists() and path.samefile(checkpoint):
            raise InputError(f"--out {path} would overwrite the input {checkpoint}")
    return export_model(*load_average(checkpoints), path)


def export_model(model: SaliencyModel, info: ModelInfo, path: Path) -> float:
    """Write the file, and return its largest difference in probability from PyTorch.

    Convolution weights are stored as FP16 and the matrices of linear layers as int8, so PyTorch
    is compared with the same rounding.
    """
    model = copy.deepcopy(model).float().cpu().eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    state = model.state_dict()
    for weight in state.values():
        if weight.ndim == 4:
            weight.copy_(weight.half())
        elif weight.ndim == 2:
            weight.copy_(dequantize_matrix(*quantize_matrix(weight)))
    graph = _trace_model(model, info)
    _name_cues(graph.graph)
    _store_weights(graph.graph, state)
    helper.set_model_props(graph, info.to_metadata())
    onnx.checker.check_model(graph)
    data = graph.SerializeToString()
    difference = _measure_difference(model, info, data)
    if not difference <= TOLERANCE:
        raise ModelError(
            f"the exported model differs from PyTorch by {difference:.3g}, above {TOLERANCE}"
        )
    write_atomically(path, data)
    return difference


def _create_example_inputs(
    info: ModelInfo, batch: int, height: int, width: int
) -> tuple[Tensor, ...]:
    """Coloured blocks, which unlike noise give a trained model something to find."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.rand(batch, 5, 3, 3, generator=generator)
    planes = torch.nn.functional.interpolate(blocks, (height, width))
    image = (planes[:, :3] * 256).byte().permute(0, 2, 3, 1).contiguous()
    return (image, planes[:, 3:].contiguous())[: len(info.inputs)]


def _trace_model(model: SaliencyModel, info: ModelInfo) -> onnx.ModelProto:
    dynamic = torch.export.Dim.DYNAMIC
    axes = [(0, 1, 2) if name == IMAGE else (0, 2, 3) for name in info.inputs]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            model,
            _create_example_inputs(info, 2, 64, 96),
            input_names=info.inputs,
            output_names=[SALIENCY],
            dynamic_shapes=[dict.fromkeys(dims, dynamic) for dims in axes],
            opset_version=OPSET,
            custom_translation_table={
                torch.ops.aten.gelu.default: _translate_gelu,
                torch.ops.aten.scaled_dot_product_attention.default: _translate_attention,
            },
            optimize=False,  # The optimiser would fold BatchNorm, and the weights' names with it.
            verbose=False,
        )
    assert program is not None
    names = model.state_dict().keys()
    optimizer.fold_constants(
        program.model,
        should_fold=lambda node: False if any(v and v.name in names for v in node.inputs) else None,
    )
    optimizer.remove_unused_nodes(program.model)
    proto: onnx.ModelProto = ir.to_proto(program.model)
    proto.ir_version = IR_VERSION
    _strip_debug_metadata(proto)
    graph_values = [*proto.graph.input, *proto.graph.output]
    for graph_value, dims in zip(graph_values, [*axes, (0, 2, 3)], strict=True):
        for axis, name in zip(dims, DIMENSIONS, strict=True):
            graph_value.type.tensor_type.shape.dim[axis].dim_param = name
    return proto


def _translate_gelu(x: Any) -> Any:
    """Exact GELU, with its products in the order that ONNX Runtime fuses into one kernel."""
    one, half, root_two = (op.Constant(value_float=value) for value in (1.0, 0.5, 2**0.5))
    return op.Mul(op.Mul(x, op.Add(op.Erf(op.Div(x, root_two)), one)), half)


def _translate_attention(query: Any, key: Any, value: Any) -> Any:
    """Unmasked attention over (N, heads, tokens, head_dim), in the form that TensorRT fuses.

    PyTorch's own translation reshapes the key twice and scales it at run time. Scaling the query
    before the product keeps the scores small in FP16.
    """
    scaled_query = op.Mul(query, op.Constant(value_float=query.shape[-1] ** -0.5))
    scores = op.MatMul(scaled_query, op.Transpose(key, perm=[0, 1, 3, 2]))
    return op.MatMul(op.Softmax(scores, axis=-1), value)


def _strip_debug_metadata(proto: onnx.ModelProto) -> None:
    """Remove the exporter's stack traces, which hold the paths of the author's files."""
    graph = proto.graph
    graph.ClearField("value_info")
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")


def _name_cues(graph: onnx.GraphProto) -> None:
    """The colour maths ends by adding its shift."""
    last = next(node for node in graph.node if "colour.shift" in node.input)
    old_name, last.output[0] = last.output[0], CUES
    for node in graph.node:
        node.input[:] = [CUES if name == old_name else name for name in node.input]


def _store_weights(graph: onnx.GraphProto, state: Mapping[str, Tensor]) -> None:
    """Store every weight under its PyTorch name, those that only training uses too.

    The nodes that restore float32 read constants alone, so runtimes evaluate them once, at load.
    """
    constants = [tensor for tensor in graph.initializer if tensor.name not in state]
    used = {name for node in graph.node for name in node.input}
    stored = {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}
    fp16_names = [name for name in state if state[name].ndim == 4]
    for node in graph.node:
        node.input[:] = [name + FLOAT_SUFFIX if name in fp16_names else name for name in node.input]
    nodes = [_make_cast(name, name + FLOAT_SUFFIX) for name in fp16_names if name in used]
    nodes += graph.node
    for name, tensor in state.items():
        if tensor.ndim == 4:
            stored[name] = tensor.half()
        elif tensor.ndim == 2:
            stored[name], stored[name + SCALE_SUFFIX] = quantize_matrix(tensor)
            nodes = _rewrite_linear_layer(nodes, name, state)
    # ONNX Runtime warns of each initializer that no node reads, but drops an unread node silently.
    nodes += [
        helper.make_node("Identity", [name], [name + UNUSED_SUFFIX])
        for name in stored
        if name in state and name not in used
    ]
    weights = [numpy_helper.from_array(tensor.numpy(), name) for name, tensor in stored.items()]
    graph.CopyFrom(
        helper.make_graph(nodes, "saledge", graph.input, graph.output, [*constants, *weights])
    )


def _make_cast(source: str, output: str) -> NodeProto:
    return helper.make_node("Cast", [source], [output], f"{source}.cast", to=TensorProto.FLOAT)


def _rewrite_linear_layer(
    nodes: list[NodeProto], weight: str, state: Mapping[str, Tensor]
) -> list[NodeProto]:
    """Make a linear layer read its int8 `weight`, and fold the layer scale after it, if any.

    A linear layer on tokens is traced as Transpose (of the weight), MatMul and Add (of the bias).
    """

    def find_reader(tensor: str, op_type: str) -> NodeProto | None:
        readers = [node for node in nodes if tensor in node.input]
        return readers[0] if [node.op_type for node in readers] == [op_type] else None

    transpose = find_reader(weight, "Transpose")
    matmul = transpose and find_reader(transpose.output[0], "MatMul")
    add = matmul and find_reader(matmul.output[0], "Add")
    if not (transpose and matmul and add and add.input[1] in state):
        raise ModelError(f"cannot export {weight}: it must belong to one nn.Linear with a bias")
    scales, bias, output = weight + SCALE_SUFFIX, add.input[1], add.output[0]
    integers, matrix = f"{weight}.integers", weight + FLOAT_SUFFIX
    replaced, layer = [transpose, matmul, add], [transpose, _make_cast(matmul.input[1], integers)]
    multiply = find_reader(output, "Mul")
    if multiply and (gamma := multiply.input[1]) in state and state[gamma].ndim == 1:
        replaced.append(multiply)
        layer += [_make_node("Mul", [name, gamma], f"{name}.folded") for name in (scales, bias)]
        scales, bias, output = f"{scales}.folded", f"{bias}.folded", multiply.output[0]
    layer += [
        _make_node("Mul", [integers, scales], matrix),
        _make_node("MatMul", [matmul.input[0], matrix], matmul.output[0]),
        _make_node("Add", [matmul.output[0], bias], output),
    ]
    replacements: dict[int, list[NodeProto]] = {id(node): [] for node in replaced}
    replacements[id(replaced[-1])] = layer
    return [new for node in nodes for new in replacements.get(id(node), [node])]


def _make_node(op_type: str, inputs: list[str], output: str) -> NodeProto:
    return helper.make_node(op_type, inputs, [output], output)


def _measure_difference(model: SaliencyModel, info: ModelInfo, data: bytes) -> float:
    session = create_session(data, torch.get_num_threads())

    def measure_at_size(batch: int, size: int) -> float:
        example = _create_example_inputs(info, batch, size, size)
        feed = {name: tensor.numpy() for name, tensor in zip(info.inputs, example, strict=True)}
        actual: NDArray[np.float32] = session.run(None, feed)[0]
        with torch.no_grad():
            return float(np.abs(model(*example).numpy() - actual).max())

    return float(
        np.max([measure_at_size(1, info.default_size), measure_at_size(3, min(info.sizes))])
    )
