import pytest

from saledge.backends import registry
from saledge.compiler.sidecar import read_engine
from saledge.compiler.tensorrt import RTX, find_installed_module

needs_rtx = pytest.mark.skipif(find_installed_module() != RTX, reason="needs TensorRT-RTX")


@pytest.fixture(autouse=True)
def _hide_gpus(monkeypatch):
    monkeypatch.setattr(registry, "get_gpu_count", lambda: 0)


@needs_rtx
def test_cross_built_engine_is_saved_with_its_sidecar(cli, tmp_path):
    path = tmp_path / "model.engine"
    result = cli("build", "mcsnet-lite", "--target", "rtx-40", "--size", 160, "-o", path)
    assert (result.status, result.err) == (0, "")
    assert "Not run here" in result.out
    engine = read_engine(path)
    assert (engine.build.precision, engine.build.compute_capability) == ("fp16", "8.9")
    assert len(engine.plan) > 1e6 and engine.expected_map.shape == (160, 160)
    assert "Cache:" in cli("build", "mcsnet-lite", "--target", "rtx-40", "--size", 160).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "model.onnx"], "ends in .engine"),
        (["--target", "rtx-41"], "no target 'rtx-41'"),
        (["missing.onnx"], "no model 'missing.onnx'"),
        (["--precision", "fp8"], "unknown precision"),
        pytest.param([], "give --target", marks=needs_rtx),
        pytest.param(["--target", "orin-nano"], "with full TensorRT", marks=needs_rtx),
        pytest.param(["--target", "rtx-40", "--plugin"], "leave out --plugin", marks=needs_rtx),
        pytest.param(["--target", "rtx-40", "--batch", 0], "one of 1, 8, 32", marks=needs_rtx),
    ],
)
def test_invalid_argument_prints_one_error_line(cli, arguments, message):
    result = cli("build", *arguments)
    assert result.status == 1 and result.out == ""
    assert message in result.err and result.err.count("\n") == 1


@needs_rtx
def test_unwritable_cache_is_an_error(cli, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SALEDGE_CACHE", str(tmp_path / "file"))
    result = cli("build", "--target", "rtx-40", "--size", 160)
    assert result.status == 1 and result.err.startswith("error: the engine is not cached")
