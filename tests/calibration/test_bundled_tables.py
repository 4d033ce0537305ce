"""The tables in calibration/, with the weights that they were made for."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

import saledge
from saledge.calibration.recipe import read_recipe
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.graph import build_static_graph, get_tensor_infos
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.table import compute_model_hash, read_ranges
from saledge.compiler.targets import load_target
from saledge.core.bundled import get_bundled_directory
from saledge.core.model_file import list_bundled_models, open_model
from saledge.core.onnx_session import create_session
from saledge.media.frame import as_frame, prepare_image

TABLE_DIRECTORY = get_bundled_directory("calibration")


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_table_matches_model_hash(name):
    model, table = open_model(name), read_ranges(TABLE_DIRECTORY / f"{name}.json")
    recipe = read_recipe(TABLE_DIRECTORY / f"{name}.toml")
    assert table.model_sha256 == compute_model_hash(model.graph), f"remake it as {name}.toml says"
    assert sorted(table.sizes) == sorted(recipe.sizes) == sorted(model.info.sizes)
    assert table.measured["budget"] == recipe.max_drop
    network = Network(build_static_graph(model.graph, model.info.default_size))
    assert network.compute_int8_fraction(table.float_layers) >= 0.8


@pytest.mark.parametrize("size", [160, 320])
def test_bundled_int8_matches_fp32(photo, size):
    ours, exact = (
        saledge.load(backend="cpu", precision=precision, size=size, threads=1)(photo).map
        for precision in ("int8", "fp32")
    )
    assert 0 < np.abs(ours - exact.astype(int)).mean() / 255 < 0.03


@pytest.mark.skipif(
    onnxruntime.__version__.startswith("1.23."), reason="its FP16 QuantizeLinear truncates"
)
def test_batched_tensorrt_graph_matches_fp32(photo):
    model = open_model("mcsnet-lite").graph
    graph, plain = engine_graph(model, 160, "int8", batch=2), build_static_graph(model, 160, 2)
    onnx.checker.check_model(graph, full_check=True)
    plain.graph.output.append(get_tensor_infos(plain)["cues"])
    images = np.stack([prepare_image(as_frame(x), 160) for x in (photo, photo[:, ::-1])])
    exact, cues = create_session(plain).run(None, {"image": images})
    (ours,) = create_session(graph).run(None, {"cues": cues.astype(np.float16)})
    assert ours.dtype == np.float16
    assert 0 < np.abs(ours - exact).mean() < 0.03


@pytest.mark.parametrize("name", list_bundled_models())
def test_tensorrt_rtx_layer_precisions_match_the_table(name):
    pytest.importorskip("tensorrt_rtx")
    from saledge.compiler.tensorrt.builder import build_plan

    model = open_model(name).graph
    graph = engine_graph(model, 192, "int8")
    log = build_plan(graph, load_target("rtx-40"), describe_layers=True).log
    products = re.findall(
        r"LayerType: (?:correlation|gemm), Inputs: .*?Datatype: (\w+).*Metadata: (.*)", log
    )
    layers = {layer.name for layer in Network(build_static_graph(model, 192)).layers}
    in_int8 = {
        layer
        for datatype, sources in products
        for layer in re.findall(r"ONNX Layer: ([^\]]+)", sources)
        if datatype == "Int8" and layer in layers
    }
    assert in_int8 == layers - {*read_ranges(TABLE_DIRECTORY / f"{name}.json").float_layers}
    assert {datatype for datatype, _ in products} <= {"Int8", "Half"}
