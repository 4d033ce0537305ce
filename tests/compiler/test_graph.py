import numpy as np
import onnx
import pytest

from saledge.compiler import graph
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.fp16 import convert_to_fp16
from saledge.core.errors import ModelError
from saledge.core.model_file import list_bundled_models, open_model
from saledge.media.depth import prepare_depth
from saledge.media.frame import Frame, prepare_image
from saledge.runtime.probe import create_probe_frame
from tests.compiler.graphs import parse_graph, run_graph

SIZE = 160


@pytest.fixture(scope="module", params=list_bundled_models())
def model(request):
    return open_model(request.param).graph


def create_feeds(images):
    depth = prepare_depth(create_probe_frame().depth, SIZE)
    return {"image": np.stack(images), "depth": np.stack([depth] * len(images))}


def compute_cues(static_graph, feeds):
    outputs = [graph.get_tensor_infos(static_graph)["cues"]]
    front = graph.rebuild_graph(
        static_graph, static_graph.graph.node, graph.get_constants(static_graph), outputs=outputs
    )
    return run_graph(front, **feeds)[0]


def test_static_graph_matches_the_model_and_is_fully_folded(model, photo):
    before = model.SerializeToString()
    static_graph = graph.build_static_graph(model, SIZE, batch=2)
    feeds = create_feeds([prepare_image(Frame(pixels), SIZE) for pixels in (photo, photo[::-1])])
    onnx.checker.check_model(static_graph, full_check=True)
    np.testing.assert_allclose(
        run_graph(static_graph, **feeds)[0], run_graph(model, **feeds)[0], atol=1e-3
    )
    assert not {node.op_type for node in static_graph.graph.node} & {"Shape", "BatchNormalization"}
    assert model.SerializeToString() == before


def test_tensor_names_are_stable_across_sizes_and_batches(model):
    small, large = (
        graph.build_static_graph(model, SIZE),
        graph.build_static_graph(model, 256, batch=8),
    )
    assert graph.get_tensor_infos(small).keys() == graph.get_tensor_infos(large).keys()
    assert graph.get_shape(large.graph.output[0]) == (8, 1, 256, 256)


def test_fp16_is_finite_throughout_and_close_on_extreme_frames(model, photo):
    colours = [(0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 0, 255)]
    flat = [np.full((SIZE, SIZE, 3), colour, np.uint8) for colour in colours]
    noise = np.random.default_rng(0).integers(0, 2, (SIZE, SIZE, 3), np.uint8) * 255
    feeds = create_feeds([*flat, noise, prepare_image(Frame(photo), SIZE)])
    static_graph = graph.build_static_graph(model, SIZE, batch=8)
    half = engine_graph(model, SIZE, "fp16", batch=8)
    onnx.checker.check_model(half, full_check=True)
    # ONNX Runtime computes in FP32, and rounds a tensor to FP16 only where it is an output.
    half.graph.output.extend(half.graph.value_info)
    cues, depth = compute_cues(static_graph, feeds), feeds["depth"]
    saliency, *inner = run_graph(half, cues=cues.astype(np.float16), depth=depth.astype(np.float16))
    assert saliency.dtype == np.float16
    assert all(np.abs(tensor.astype(np.float32)).max() < 65504 / 8 for tensor in inner)
    assert (
        np.abs(saliency - run_graph(static_graph, **feeds)[0]).mean(axis=(1, 2, 3)).max() < 2 / 255
    )


def test_norms_fold_only_where_nothing_else_needs_the_convolution():
    random = np.random.default_rng(0)
    statistics = {name: random.uniform(0.5, 2, 2).astype(np.float32) for name in "gbmvc"}
    model = parse_graph(
        """f (float[batch, 2, height, width] x) => (float[batch, 2, height, width] y) {
            one = Conv(x, w, c)
            folded = BatchNormalization<epsilon = 0.1>(one, g, b, m, v)
            two = Conv(folded, w)
            kept = BatchNormalization(two, g, b, m, v)
            y = Add(kept, two)
        }""",
        w=random.normal(size=(2, 2, 1, 1)).astype(np.float32),
        **statistics,
    )
    static_graph, x = (
        graph.build_static_graph(model, 3),
        random.normal(size=(1, 2, 3, 3)).astype(np.float32),
    )
    assert [node.output[0] for node in static_graph.graph.node] == ["folded", "two", "kept", "y"]
    np.testing.assert_allclose(run_graph(static_graph, x=x)[0], run_graph(model, x=x)[0], rtol=1e-4)


def test_fp16_rejects_overflow_and_keeps_epsilon_positive():
    text = "f (float[1] x) => (float[1] y) { y = Add(x, term) }"
    with pytest.raises(ModelError, match=r"term holds 1e\+05"):
        convert_to_fp16(parse_graph(text, term=np.float32(1e5)))
    assert (
        graph.get_constants(convert_to_fp16(parse_graph(text, term=np.float32(1e-12))))["term"] > 0
    )
    assert graph.get_constants(convert_to_fp16(parse_graph(text, term=np.float32(0))))["term"] == 0


def test_model_without_cues_raises():
    model = parse_graph("f (float[1] x) => (float[1] y) { y = Relu(x) }")
    with pytest.raises(ModelError, match="no tensor named 'cues'"):
        engine_graph(model, SIZE, "fp16")
