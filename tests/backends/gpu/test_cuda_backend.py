"""The `cuda` back end, through `saledge.load`."""

import numpy as np
import pytest

import saledge
from saledge.backends.gpu.prepare import ColourKernel
from saledge.backends.validation import TOLERANCES
from saledge.core.errors import BackendError

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_map_matches_the_cpu(cupy, torch_device, detector, photo, precision):
    flat = [np.full((30, 40, 3), bgr, np.uint8) for bgr in (0, 255, (0, 0, 255))]
    generator = torch.random.get_rng_state()
    with saledge.load(backend="cuda", precision=precision, size=detector.size) as loaded:
        assert (loaded.backend, loaded.precision) == ("cuda", precision)
        results = [loaded(frame) for frame in (cupy.asarray(photo), *flat)]
    assert torch.equal(torch.random.get_rng_state(), generator)
    for result, frame in zip(results, (photo, *flat), strict=True):
        assert (
            np.abs(result.map.astype(int) - detector(frame).map).mean() < TOLERANCES[precision][0]
        )
        np.testing.assert_array_equal(result.map_gpu.get(), result.map)
    np.testing.assert_array_equal(results[0].cutout()[..., :3], photo)


def test_a_batch_runs_in_one_batched_network(torch_device, detector, photo):
    frames = [photo, photo[::2, ::-1], photo[100:, 50:]]
    with saledge.load(backend="cuda", precision="fp32", size=detector.size) as loaded:
        results = loaded.batch(frames)
        assert list(loaded.runner._pipeline._networks_by_batch) == [1, 8]
    for result, frame in zip(results, frames, strict=True):
        assert np.abs(result.map.astype(int) - detector(frame).map).mean() < TOLERANCES["fp32"][0]


def test_a_wrong_kernel_is_an_error_at_load(torch_device, monkeypatch):
    launch = ColourKernel.__call__

    def launch_flipped(self, frames, pixels, cues):
        (array,) = pixels
        last_row = array.get_slice(array.shape[0] - 1).address
        strides = (-array.strides[0], *array.strides[1:])
        launch(self, frames, [array._replace(address=last_row, strides=strides)], cues)

    monkeypatch.setattr(ColourKernel, "__call__", launch_flipped)
    with pytest.raises(BackendError, match="disagrees with the CPU"):
        saledge.load(backend="cuda", precision="fp32", size=160)


def test_pytorch_without_cuda_raises(monkeypatch):
    from saledge.backends.gpu.torch_graph import get_torch_device

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BackendError, match="install a CUDA build"):
        get_torch_device(0)


@pytest.mark.parametrize("pixel_format", ["bgra", "gray", "nv12", "i420", "uyvy"])
def test_a_wrong_sampler_of_any_format_is_an_error_at_load(torch_device, monkeypatch, pixel_format):
    describe = ColourKernel.describe_frame

    def repeat_first_row(frame, pixels, *rest):
        if frame.pixel_format == pixel_format:
            pixels = pixels._replace(strides=(0, *pixels.strides[1:]))
        return describe(frame, pixels, *rest)

    monkeypatch.setattr(ColourKernel, "describe_frame", staticmethod(repeat_first_row))
    with pytest.raises(BackendError, match=f"load check failed.* {pixel_format} frame.*gpu_check"):
        saledge.load(backend="cuda", precision="fp32", size=160)


def test_load_succeeds_inside_inference_mode(torch_device, detector, photo):
    with torch.inference_mode():
        loaded = saledge.load(backend="cuda", size=detector.size)
    with loaded:
        difference = np.abs(loaded(photo).map.astype(int) - detector(photo).map)
    assert difference.mean() < TOLERANCES["fp16"][0]
