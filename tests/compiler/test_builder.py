"""Real engines, built by TensorRT-RTX, which needs no GPU for that."""

import re
from dataclasses import replace

import pytest

from saledge.compiler.tensorrt import RTX, find_installed_module

if find_installed_module() != RTX:
    pytest.skip("needs TensorRT-RTX", allow_module_level=True)
pytest.importorskip("onnxscript")

from saledge.compiler import graph
from saledge.compiler.directional import PLUGIN_NAME, insert_plugin_nodes
from saledge.compiler.engine_graph import engine_graph
from saledge.compiler.targets import list_bundled_targets, load_target
from saledge.compiler.tensorrt import RTX_CAPABILITIES, builder
from saledge.core.errors import BackendError
from saledge.core.model_file import open_model
from saledge.models.registry import ARCHITECTURES
from tests.compiler.graphs import parse_graph
from tests.emulation.fake_tensorrt import find_parser_violations

RTX_40 = load_target("rtx-40")
TINY = parse_graph("f (float16[1, 8] x) => (float16[1, 8] y) { y = Relu(x) }")


def get_convolution_types(network):
    """For each convolution, the types that enter and leave the engine's layers that hold it."""
    log = builder.build_plan(network, RTX_40, describe_layers=True).log
    layers = [line for line in log.partition("Layers:")[2].splitlines() if "LayerType" in line]
    types = {}
    for node in network.graph.node:
        if node.op_type == "Conv":
            matching_layers = "".join(
                line for line in layers if f"[ONNX Layer: {node.name}]" in line
            )
            tensors = "".join(re.findall(r"(?:Inputs|Outputs): \[.*?}\]", matching_layers))
            types[node.name] = set(re.findall(r"Datatype: (\w+)", tensors))
    return types


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_builds_with_half_convolutions(name, model_path):
    model = open_model(model_path(name))
    network = engine_graph(model.graph, min(model.info.sizes), "fp16")
    assert find_parser_violations(network) == []
    types = get_convolution_types(network)
    assert len(types) > 30
    assert {name: kinds for name, kinds in types.items() if kinds != {"Half"}} == {}


def test_fp32_builds_with_float_convolutions():
    types = get_convolution_types(engine_graph(open_model("mcsnet-lite").graph, 160, "fp32"))
    assert set().union(*types.values()) == {"Float"}


def test_a_batch_builds():
    network = engine_graph(open_model("mcsnet-lite").graph, 160, "fp16", batch=32)
    assert len(builder.build_plan(network, RTX_40).data) > 1e6


@pytest.mark.parametrize("name", ["mcsnet-lite", "mcsnet"])
def test_every_directional_block_becomes_a_plugin_which_rtx_rejects(name, model_path):
    model = open_model(model_path(name))
    fused = insert_plugin_nodes(engine_graph(model.graph, min(model.info.sizes), "fp16"))
    assert any(node.op_type == PLUGIN_NAME for node in fused.graph.node)
    assert not any("rows_first" in weight for weight in graph.get_constants(fused))
    with pytest.raises(BackendError, match="TensorRT-RTX cannot run"):
        builder.build_plan(fused, RTX_40)


@pytest.mark.parametrize("name", list_bundled_targets())
def test_each_target_builds_or_requires_full_tensorrt(name):
    target = load_target(name)
    if target.compute_capability in RTX_CAPABILITIES:
        assert builder.build_plan(TINY, target).data
    else:
        with pytest.raises(BackendError, match="on that device, with full TensorRT"):
            builder.build_plan(TINY, target)


def test_the_first_error_is_reported_on_one_line():
    mixed = parse_graph("f (float16[8] x, float[8] z) => (float[8] y) { y = Add(x, z) }")
    with pytest.raises(BackendError, match=r"(?i)could not .*types?") as caught:
        builder.build_plan(mixed, RTX_40)
    assert "\n" not in str(caught.value) and "cudaError" not in str(caught.value)


def test_the_key_changes_with_all_that_an_engine_depends_on(monkeypatch):
    other = parse_graph("f (float16[2, 8] x) => (float16[2, 8] y) { y = Relu(x) }")
    keys = [
        builder.compute_engine_key(TINY, RTX_40, "A"),
        builder.compute_engine_key(other, RTX_40, "A"),
        builder.compute_engine_key(TINY, load_target("rtx-30"), "A"),
        builder.compute_engine_key(TINY, replace(RTX_40, workspace_mib=64), "A"),
        builder.compute_engine_key(TINY, replace(RTX_40, optimization_level=5), "A"),
    ]
    assert builder.compute_engine_key(TINY, RTX_40, "B") == keys[0]
    for name, value in [("VERSION", "99"), ("LIBRARY", "tensorrt"), ("IS_RTX", False)]:
        monkeypatch.setattr(builder, name, value)
        keys.append(builder.compute_engine_key(TINY, RTX_40, "A"))
    keys.append(builder.compute_engine_key(TINY, RTX_40, "B"))
    assert len(set(keys)) == len(keys)
