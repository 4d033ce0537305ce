"""A transformer in each precision, on ONNX Runtime and on TensorRT-RTX."""

import re
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest

from saledge.calibration.ranges import find_candidates
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.fp16 import convert_to_fp16
from saledge.compiler.graph import build_static_graph, cut_at_cues, get_constants, get_tensor_infos
from saledge.compiler.int8.equalise import equalise_channels
from saledge.compiler.int8.integer import convert_to_integer
from saledge.compiler.int8.network import LinearLayer, Network
from saledge.compiler.int8.qdq import insert_qdq
from saledge.compiler.targets import load_target
from saledge.core.model_info import DIMENSIONS
from saledge.core.onnx_session import create_session
from tests.int8_models import create_feeds

SIZE = 64
FRAMES = create_feeds(4, SIZE)
BLOCK_COUNT = 2
LINEAR_LAYERS = [
    f"backbone.blocks.{index}.{name}"
    for index in range(BLOCK_COUNT)
    for name in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
]


def predict_maps(graph):
    session = create_session(graph)
    return np.stack([session.run(None, frame)[0] for frame in FRAMES])


def describe_engine_layers(graph):
    """One line of TensorRT-RTX's build log for each layer of the engine."""
    pytest.importorskip("tensorrt_rtx")
    from saledge.compiler.tensorrt.builder import build_plan

    log = build_plan(graph, load_target("rtx-40"), describe_layers=True).log
    return [line for line in log.partition("Layers:")[2].splitlines() if "LayerType" in line]


@pytest.fixture(scope="module")
def model(small_vit):
    return onnx.load(small_vit[1])


@pytest.fixture(scope="module")
def expected(model):
    return predict_maps(model)


@pytest.fixture(scope="module")
def calibrated(model):
    """The equalised network and its ranges."""
    network = Network(build_static_graph(model, SIZE))
    candidates = find_candidates(network, lambda: FRAMES)
    return Network(equalise_channels(network, candidates.gains)), candidates.ranges["minmax"]


def test_onnx_runtime_folds_the_weights_and_fuses_gelu_at_load(small_vit, tmp_path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    for name, length in zip(DIMENSIONS, (1, SIZE, SIZE), strict=True):
        options.add_free_dimension_override_by_name(name, length)
    onnxruntime.InferenceSession(small_vit[1], options, ["CPUExecutionProvider"])
    optimized = onnx.load(tmp_path / "optimized.onnx")
    names = get_constants(optimized).keys()
    assert [name for name in names if name.endswith((".weight.scale", "gamma", "pos_embed"))] == []
    counts = Counter(node.op_type for node in optimized.graph.node)
    assert counts["Gelu"] + counts["BiasGelu"] == BLOCK_COUNT


def test_layer_normalization_stays_in_fp32_in_the_fp16_graph(model):
    half = engine_graph(model, SIZE, "fp16")
    onnx.checker.check_model(half, full_check=True)
    infos = get_tensor_infos(onnx.shape_inference.infer_shapes(half))
    types = {
        (node.op_type, infos[node.output[0]].type.tensor_type.elem_type)
        for node in half.graph.node
        if node.op_type in ("LayerNormalization", "MatMul")
    }
    assert types == {
        ("LayerNormalization", onnx.TensorProto.FLOAT),
        ("MatMul", onnx.TensorProto.FLOAT16),
    }


def test_linear_layers_have_their_module_names_and_equalising_keeps_the_map(calibrated, expected):
    network = calibrated[0]
    assert [x.name for x in network.layers if isinstance(x, LinearLayer)] == LINEAR_LAYERS
    np.testing.assert_allclose(predict_maps(network.model), expected, atol=1e-4)
    # The gains of the other two inputs in each block are folded into a LayerNormalization.
    assert sum(name.endswith(".gain") for name in network.constants) == 2 * BLOCK_COUNT


@pytest.mark.parametrize("form", [convert_to_integer, insert_qdq])
@pytest.mark.parametrize("int8_layers", [LINEAR_LAYERS, LINEAR_LAYERS[1::3]], ids=len)
def test_int8_linear_layers_match_fp32(form, int8_layers, calibrated, expected):
    float_layers = {layer.name for layer in calibrated[0].layers} - {*int8_layers}
    graph = form(*calibrated, float_layers)
    assert sum(node.op_type == "QuantizeLinear" for node in graph.graph.node) == len(int8_layers)
    assert 1e-5 < np.abs(predict_maps(graph) - expected).mean() < 0.005


def test_cpu_matrices_cannot_saturate_a_16_bit_sum_of_two_products(calibrated):
    graph = convert_to_integer(*calibrated, ())
    constants = get_constants(graph)
    matrices = [constants[x.input[1]] for x in graph.graph.node if "MatMulInteger" in x.op_type]
    assert len(matrices) == len(LINEAR_LAYERS)
    assert 2 * 255 * max(int(np.abs(matrix).max()) for matrix in matrices) < 2**15


def test_tensorrt_rtx_fuses_attention_in_fp16(model):
    layers = describe_engine_layers(engine_graph(model, 192, "fp16"))
    assert sum("Name: _gemm_mha" in layer for layer in layers) == BLOCK_COUNT


def test_tensorrt_rtx_builds_each_linear_layer_in_int8(calibrated):
    layers = describe_engine_layers(convert_to_fp16(cut_at_cues(insert_qdq(*calibrated, ()))))
    in_int8 = {
        name
        for layer in layers
        if "LayerType: gemm" in layer and re.findall(r"Datatype: (\w+)", layer)[:2] == ["Int8"] * 2
        for name in re.findall(r"ONNX Layer: ([^\]]+)", layer)
    }
    assert in_int8 >= {*LINEAR_LAYERS}
