"""The plugin over full TensorRT's real classes, which .ci/check-tensorrt provides."""

import numpy as np
import pytest

import saledge
from saledge.backends.protocol import LoadOptions
from saledge.compiler.sidecar import write_engine
from saledge.compiler.tensorrt import FULL, find_installed_module
from saledge.core.errors import BackendError
from saledge.core.model_file import open_model

if find_installed_module() != FULL:
    pytest.skip("needs the bindings of full TensorRT", allow_module_level=True)

from saledge.backends import building
from saledge.backends.gpu import directional_plugin
from saledge.compiler.tensorrt.bindings import trt
from tests.emulation.fake_tensorrt import retain_plugin


@pytest.fixture
def emulated(emulated_tensorrt, monkeypatch):
    """The emulation, with a plugin registry and kernels that last for this test alone."""
    monkeypatch.setattr(building, "WARM_UP_RUNS", 0)
    monkeypatch.setattr(building, "TIMED_RUNS", 1)
    for name in ("_register_creator", "compile_kernels"):
        function = getattr(directional_plugin, name).__wrapped__
        monkeypatch.setattr(directional_plugin, name, directional_plugin.cache(function))
    return emulated_tensorrt


def build_plugin_engine():
    return building.build_engine(open_model("mcsnet-lite"), LoadOptions(size=160), plugin=True)


@pytest.mark.parametrize("device_kind", ["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_a_plugin_engine_is_compared_saved_and_loaded(
    device_kind, request, tmp_path, detector, photo
):
    if device_kind == "emulated":
        request.getfixturevalue("emulated")
    result = build_plugin_engine()
    assert result.engine.build.plugin and result.plain_ms > 0 and result.plugin_ms > 0
    write_engine(result.engine, tmp_path / "plugin.engine")
    with saledge.load(tmp_path / "plugin.engine") as engine:
        assert np.abs(engine(photo).map.astype(int) - detector(photo).map).mean() < 1


def test_wrong_plugin_output_fails_the_build(emulated, monkeypatch):
    monkeypatch.setattr(
        "tests.emulation.fake_tensorrt.run_plugin", lambda creator, arrays: -arrays[0]
    )
    with pytest.raises(BackendError, match="only the plugin engine fails"):
        build_plugin_engine()


def test_plugin_implements_the_tensorrt_interfaces():
    creator = directional_plugin.Creator()
    plugin = retain_plugin(
        creator.create_plugin("layer", creator.field_names, trt.TensorRTPhase.BUILD)
    )
    assert len(creator.field_names) == len(plugin.get_fields_to_serialize()) == 0
    assert (plugin.plugin_name, plugin.plugin_version) == (creator.name, creator.plugin_version)
    assert retain_plugin(plugin.clone()).num_outputs == 1
    assert plugin.get_output_data_types([trt.float16, trt.float16, trt.float32]) == [trt.float16]
    assert len(plugin.get_output_shapes([trt.DimsExprs(4), trt.DimsExprs(5)], [], None)[0]) == 4
    method_names = {name for name in vars(type(plugin)) if not name.startswith("_")}
    assert all(any(hasattr(base, name) for base in type(plugin).__bases__) for name in method_names)


@pytest.mark.parametrize(
    ("position", "kind", "layout", "is_supported"),
    [
        (0, "HALF", "HWC8", True),
        (0, "HALF", "LINEAR", False),
        (0, "FLOAT", "HWC8", False),
        (1, "HALF", "LINEAR", True),
        (1, "HALF", "HWC8", False),
        (2, "FLOAT", "LINEAR", True),
        (3, "HALF", "HWC8", True),
        (3, "HALF", "CHW32", False),
    ],
)
def test_only_the_kernels_layouts_are_accepted(position, kind, layout, is_supported):
    tensors = [trt.DynamicPluginTensorDesc() for _ in range(4)]
    tensors[position].desc.type = getattr(trt.DataType, kind)
    tensors[position].desc.format = getattr(trt.TensorFormat, layout)
    plugin = retain_plugin(directional_plugin.Plugin({}))
    assert plugin.supports_format_combination(position, tensors, 3) is is_supported
