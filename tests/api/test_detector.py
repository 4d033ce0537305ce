import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import saledge
from saledge.core.bundled import PACKAGE, WEIGHTS


def test_a_path_a_pillow_image_and_an_array_return_the_same_map(detector, photo_path):
    with Image.open(photo_path) as image:
        bgr = np.asarray(image)[:, :, ::-1]
        results = detector.batch([image, photo_path, str(photo_path)])
    assert all(np.array_equal(result.map, detector(bgr).map) for result in results)


def test_a_cutout_keeps_the_frames_channel_order(detector, photo):
    rgb = photo[:, :, ::-1]
    for result, colour in [
        (detector(photo), photo),
        (detector(rgb, pixel_format="rgb"), rgb),
        (detector(Image.fromarray(rgb)), rgb),
        (detector(photo[:, :, :1], pixel_format="gray"), photo[:, :, [0, 0, 0]]),
    ]:
        assert np.array_equal(result.cutout(), np.dstack([colour, result.map]))


def test_a_cutout_keeps_alpha_and_does_not_modify_the_frame(detector, photo):
    bgra = np.dstack([photo, np.full(photo.shape[:2], 51, np.uint8)])
    result = detector(bgra, pixel_format="bgra")
    assert np.array_equal(result.cutout()[:, :, 3], np.round(result.map / 5))
    assert (bgra[:, :, 3] == 51).all()


def test_the_detectors_depth_scale_is_used(photo):
    result = saledge.load(size=160, depth_scale=1 / 5000)(
        photo, np.full((15, 16), 10000, np.uint16)
    )
    assert result.objects()[0].distance_m == pytest.approx(2)


@pytest.mark.parametrize("frames", ["a.jpg", None, np.zeros((8, 8, 3), np.uint8)])
def test_batch_rejects_a_single_frame(detector, frames):
    with pytest.raises(saledge.InputError, match="list of frames"):
        detector.batch(frames)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "mcsnet"}, "saledge train mcsnet"),
        ({"model": "hanet"}, "use hanet-lite.*saledge train hanet "),
        ({"precision": "int8", "calibration": 3}, "calibration must be a file path, got 3"),
        ({"size": np.array([160, 160])}, "no size"),
        ({"model": "u2net"}, "no model 'u2net'.*mcsnet-lite"),
        ({"model": None}, "a name or a path"),
        ({"model": __file__}, "not an ONNX file"),
        ({"backend": "tpu"}, "unknown backend"),
        ({"precision": "int4"}, "unknown precision"),
        ({"backend": "cpu", "precision": "fp16"}, "runs fp32 or int8, not fp16"),
        ({"calibration": "ranges.json"}, "requires precision='int8'"),
        ({"size": 100}, "no size 100"),
        ({"threads": 0}, "threads"),
        ({"device": "cuda:0"}, "device"),
        ({"depth_scale": 0}, "depth_scale"),
        ({"depth_scale": float("nan")}, "depth_scale"),
    ],
)
def test_invalid_arguments_raise_a_one_line_error(arguments, message):
    with pytest.raises(saledge.SaledgeError, match=message) as raised:
        saledge.load(**arguments)
    assert "\n" not in str(raised.value)


def set_future_format_version(model):
    entry = model.metadata_props[0]
    entry.value = entry.value.replace('"format_version": 1', '"format_version": 99')


@pytest.mark.parametrize(
    ("corrupt_model", "message"),
    [
        (set_future_format_version, "format version 99"),
        (lambda model: model.ClearField("metadata_props"), "no saledge metadata"),
        (lambda model: model.graph.ClearField("initializer"), "ONNX Runtime cannot load"),
    ],
)
def test_an_invalid_model_raises_a_model_error(tmp_path, corrupt_model, message):
    model = onnx.load(WEIGHTS / "mcsnet-lite.onnx")
    corrupt_model(model)
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(saledge.ModelError, match=message):
        saledge.load(tmp_path / "model.onnx", backend="cpu")


def test_a_truncated_model_raises_a_model_error(tmp_path):
    (tmp_path / "cut.onnx").write_bytes((WEIGHTS / "mcsnet-lite.onnx").read_bytes()[:100_000])
    with pytest.raises(saledge.ModelError, match="is truncated"):
        saledge.load(tmp_path / "cut.onnx")


def run_python(code):
    subprocess.run([sys.executable, "-c", code], check=True, cwd=PACKAGE.parent)


def test_prediction_imports_no_optional_dependency(tmp_path, photo_path):
    run_python(f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "timm", "onnx", "av", "matplotlib", "cupy"]))
import saledge
assert "numpy" not in sys.modules
assert saledge.load()({str(photo_path)!r}).map.shape == (480, 512)
from saledge.cli.app import main
assert main(["predict", {str(photo_path)!r}, "-o", {str(tmp_path)!r}]) == 0
assert main(["--help"]) == 0
""")


def test_frame_rejects_a_non_array():
    with pytest.raises(saledge.InputError, match="pixels must be a uint8 array, got str"):
        saledge.Frame("photo.jpg")


def test_a_multithreaded_batch_preserves_order_and_errors(detector, photo, photo_path):
    frames = [photo_path, photo[::-1], (photo[:99], np.ones((99, 512), np.uint16)), photo[:, :50]]
    with saledge.load(backend="cpu", size=detector.size, threads=2) as threaded:
        for parallel, serial in zip(threaded.batch(frames), detector.batch(frames), strict=True):
            assert np.array_equal(parallel.map, serial.map)
            assert parallel.objects() == serial.objects()
        assert list(threaded.runner.time_stages([serial.source] * 4)) == [
            "prepare",
            "network",
            "upsample",
        ]
        with pytest.raises(saledge.InputError, match="absent"):
            threaded.batch([*frames, "absent.jpg"])
        for _ in range(5):
            with Image.open(photo_path) as lazy_image:
                first, second = threaded.batch([lazy_image, lazy_image])
            assert np.array_equal(first.map, second.map)


def test_onnx_runtimes_telemetry_is_off(tmp_path):
    """With telemetry enabled, a session leaves a device id in the home directory."""
    env = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "SALEDGE_CACHE": ""}
    del env["ORT_DISABLE_TELEMETRY"]
    code = "import os, saledge; assert os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    code += "; saledge.load(backend='cpu', size=160)"
    subprocess.run([sys.executable, "-c", code], env=env, check=True)
    assert not list(tmp_path.iterdir())
