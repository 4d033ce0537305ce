from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saledge.calibration.ranges import choose_range, collect_extrema, find_candidates
from saledge.compiler.graph import build_static_graph, get_constants
from saledge.compiler.int8 import integer
from saledge.compiler.int8.equalise import equalise_channels, find_channel_groups
from saledge.compiler.int8.integer import convert_to_integer
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.qdq import insert_qdq
from saledge.compiler.int8.quantization import QuantizationParameters, quantize_weight
from saledge.core.onnx_session import create_session
from tests.int8_models import SHAPES, SIZE, build_tiny_model, create_feeds

FRAMES = create_feeds(12)
LAYERS = ["stem", *SHAPES]


def calibrate_model(model):
    network = Network(build_static_graph(model, SIZE))
    candidates = find_candidates(network, lambda: FRAMES)
    return Network(equalise_channels(network, candidates.gains)), candidates.ranges["minmax"]


def predict_maps(graph):
    session = create_session(graph)
    return np.stack([session.run(None, frame)[0] for frame in FRAMES])


@pytest.fixture(scope="module")
def calibrated():
    return calibrate_model(build_tiny_model())


@pytest.fixture(scope="module")
def expected_maps():
    maps = predict_maps(build_tiny_model())
    assert maps.std() > 0.05
    return maps


def test_multiply_adds_are_counted_by_layer(calibrated):
    counts = {layer.name: layer.multiply_adds for layer in calibrated[0].layers}
    assert list(counts) == LAYERS
    assert (counts["stem"], counts["depthwise"]) == (16 * 16 * 12 * 27, 16 * 16 * 12 * 9)
    assert calibrated[0].compute_int8_fraction(["stem"]) == pytest.approx(
        1 - counts["stem"] / sum(counts.values())
    )


def test_gains_are_shared_through_sums_and_gates_but_stop_at_a_concatenation():
    assert find_channel_groups(Network(build_static_graph(build_tiny_model(), SIZE))) == [
        ["swished", "project", "sum", "merged"],
        ["features", "pooled", "gated"],
        ["squeezed"],
    ]


def test_equalising_changes_nothing_in_float(calibrated, expected_maps):
    np.testing.assert_allclose(predict_maps(calibrated[0].model), expected_maps, atol=1e-5)


@pytest.mark.parametrize("form", [convert_to_integer, insert_qdq])
def test_equalising_reduces_error_with_an_outlier_channel(form, expected_maps):
    model = build_tiny_model(channel_gain=300)
    network = Network(build_static_graph(model, SIZE))
    extrema = collect_extrema(network, FRAMES)
    ranges = {name: (float(x.low.min()), float(x.high.max())) for name, x in extrema.items()}
    without = np.abs(predict_maps(form(network, ranges, ())) - expected_maps).mean()
    assert (
        np.abs(predict_maps(form(*calibrate_model(model), ())) - expected_maps).mean() < without / 2
    )


@pytest.mark.parametrize("form", [convert_to_integer, insert_qdq])
@given(float_layers=st.sets(st.sampled_from(LAYERS)))
def test_any_mix_of_float_and_int8_layers_matches_fp32(
    form, calibrated, expected_maps, float_layers
):
    error = np.abs(predict_maps(form(*calibrated, float_layers)) - expected_maps).mean()
    assert error < (1e-5 if len(float_layers) == len(LAYERS) else 0.012)


@pytest.mark.parametrize("float_layer", LAYERS)
def test_the_cpu_back_end_computes_what_calibration_measures(calibrated, float_layer):
    graph = convert_to_integer(*calibrated, {float_layer})
    deployed = create_session(graph, 1, SIZE)
    assert np.array_equal([deployed.run(None, frame)[0] for frame in FRAMES], predict_maps(graph))


def test_the_cpu_form_stays_in_integers_from_the_first_layer_to_the_last(calibrated):
    kinds = Counter(node.op_type for node in convert_to_integer(*calibrated, ()).graph.node)
    assert not kinds.keys() & {"Conv", "Relu", "HardSwish", "HardSigmoid", "Sigmoid", "ReduceMean"}
    assert kinds["Transpose"] == 3  # the model's own, then one in and one out


def test_saturating_cpus_get_unsigned_weights_with_equal_output(calibrated, monkeypatch):
    native = predict_maps(convert_to_integer(*calibrated, ()))
    monkeypatch.setattr(integer, "detect_int16_saturation", lambda: True)
    graph = convert_to_integer(*calibrated, ())
    assert np.int8 not in [value.dtype for value in get_constants(graph).values()]
    np.testing.assert_allclose(predict_maps(graph), native, atol=1e-6)


def test_qdq_is_symmetric_and_only_on_int8_inputs_and_skips(calibrated):
    graph = insert_qdq(*calibrated, ["depthwise", "head"])
    onnx.checker.check_model(graph, full_check=True)
    constants, nodes = get_constants(graph), {node.output[0]: node for node in graph.graph.node}
    for node in nodes.values():
        if node.op_type.endswith("uantizeLinear"):
            assert constants[node.input[2]].dtype == np.int8
            assert not constants[node.input[2]].any()
    quantized = {node.input[0] for node in nodes.values() if node.op_type == "QuantizeLinear"}
    assert quantized == {"seen", "swished", "pooled", "squeezed", "gated", "merged", "joined"}
    assert nodes["sum"].input == ["project", "swished.dq"]
    assert nodes["depthwise"].input[0] == "swished"


@pytest.mark.parametrize("form", [convert_to_integer, insert_qdq])
def test_zero_filter_keeps_its_bias(form):
    model = build_tiny_model()
    weight = next(t for t in model.graph.initializer if t.name == "head.weight")
    weight.raw_data = bytes(len(weight.raw_data))
    np.testing.assert_allclose(
        predict_maps(form(*calibrate_model(model), ())), predict_maps(model), atol=0.003
    )


@given(st.integers(0, 999), st.sampled_from([(4, 1, 3, 3), (3, 40, 1, 1), (2, 5, 1, 7)]))
def test_weights_round_to_a_neighbour_and_keep_their_sums(seed, shape):
    weight = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    values, scales = quantize_weight(weight)
    errors = values - weight / scales.reshape(-1, 1, 1, 1)
    assert np.array_equal(scales, scales.astype(np.float16))
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((1, 2, 3) if shape[2:] == (1, 1) else (2, 3))).max() <= 0.501


def test_quantization_represents_zero_exactly():
    assert QuantizationParameters.from_range(-1, 4.1) == (pytest.approx(0.02), 50)
    assert QuantizationParameters.from_range(2, 5.1) == (pytest.approx(0.02), 0)
    assert QuantizationParameters.from_range(0, 0).scale > 0


@pytest.mark.parametrize(
    ("method", "minimum", "maximum"),
    [("minmax", 40, 40), ("percentile", 4.3, 4.5), ("entropy", 2.5, 7), ("mse", 4, 12)],
)
def test_each_method_on_a_gaussian_with_an_outlier(method, minimum, maximum):
    counts = 1e7 * np.exp(-(np.linspace(0, 40, 2048) ** 2) / 2).round(7)
    counts[-1] = 100
    low, high = choose_range(method, (-1, 40), counts)
    assert low == -1
    assert minimum <= high <= maximum


def test_ranges_do_not_depend_on_the_order_of_the_frames():
    network = Network(build_static_graph(build_tiny_model(), SIZE))
    assert find_candidates(network, lambda: FRAMES) == find_candidates(
        network, lambda: FRAMES[::-1]
    )
