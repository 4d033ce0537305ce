import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from saledge.core.errors import ModelError
from saledge.core.model_file import find_model, list_bundled_models
from saledge.media.resize import resize_to_square
from saledge.models.mobilenet import MobileNetV3
from saledge.models.weights import load_model, write_tensors

BUNDLED = find_model("mcsnet-lite")


def test_the_module_loaded_from_the_bundled_file_matches_onnx_runtime(detector, photo):
    model, _ = load_model(BUNDLED)
    square = np.ascontiguousarray(resize_to_square(photo, detector.size)[..., ::-1])
    with torch.no_grad():
        expected = model(torch.from_numpy(square)[None])[0, 0].numpy() * 255
    assert np.abs(detector(photo).coarse - expected).max() <= 1


def test_bundled_files_fit_the_budget_and_hold_no_path():
    files = list(BUNDLED.parent.glob("*.onnx"))
    assert sum(file.stat().st_size for file in files) <= 40 * 2**20
    for file in files:
        assert b"site-packages" not in file.read_bytes()
        onnx.checker.check_model(file)


def test_a_checkpoint_that_lacks_a_weight_names_it(tmp_path):
    model, info = load_model(BUNDLED)
    state = model.state_dict()
    del state["head.bias"]
    write_tensors(tmp_path / "cut.safetensors", state, info.to_metadata())
    with pytest.raises(ModelError, match=r"no tensor head\.bias"):
        load_model(tmp_path / "cut.safetensors")


@pytest.mark.parametrize("name", ["missing.safetensors", "junk.safetensors", "junk.onnx", "a.pth"])
def test_export_rejects_an_invalid_checkpoint_in_one_line(name, cli, tmp_path):
    if "missing" not in name:
        (tmp_path / name).write_bytes(b"\x80\x04junk" * 9)
    finished = cli("export", tmp_path / name, "-o", tmp_path / "model.onnx")
    assert finished.status == 1
    assert name in finished.err and finished.err.count("\n") == 1
    assert not (tmp_path / "model.onnx").exists()


def test_the_backbone_matches_timm(monkeypatch):
    import timm

    reference = timm.create_model("mobilenetv3_large_100")
    image = torch.randn(4, 3, 64, 64)
    for _ in range(30):  # Without real statistics, random features fade to nothing.
        reference(image)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: reference)
    model = MobileNetV3()
    model.load_pretrained("any")
    reference.eval()
    expected = reference.blocks[:6](reference.bn1(reference.conv_stem(image)))
    assert expected.std() > 0.1
    torch.testing.assert_close(model.eval()(image)[-1], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", list_bundled_models())
def test_a_plain_onnx_runtime_session_logs_no_warning(name, capfd):
    onnxruntime.InferenceSession(find_model(name))
    assert "initializer" not in capfd.readouterr().err
