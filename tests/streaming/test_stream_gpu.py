"""Streams over the GPU pipeline: emulated, and real where there is a GPU."""

from dataclasses import replace

import numpy as np
import pytest

from saledge.api.detector import Detector
from saledge.core.errors import InputError
from saledge.tracking import smoothing
from tests.backends.gpu.plane_network import SIZE, assert_is_map_of, create_plane_backend
from tests.backends.gpu.test_zero_copy import FRAME, enqueue_delayed_copy
from tests.emulation.fake_cupy import Machine
from tests.kernels.inputs import create_noise_frame


def test_a_reused_gpu_buffer_is_copied_and_smoothed_maps_are_uploaded(cupy, detector):
    frames = [create_noise_frame(seed, 48, 64) for seed in (0, 0, 1, 2)]

    def refill_buffer():
        buffer = cupy.asarray(np.zeros_like(frames[0].pixels))
        for frame in frames:
            buffer[...] = cupy.asarray(frame.pixels)
            yield buffer

    with Detector(create_plane_backend()[0], detector.info, SIZE) as gpu_detector:
        for result, frame in zip(
            list(gpu_detector.stream(refill_buffer(), False)), frames, strict=True
        ):
            assert_is_map_of(result.map, frame)
        for result in gpu_detector.stream(frames):
            assert np.array_equal(result.map_gpu.get(), result.map)


@pytest.fixture
def gpu_detector(cupy, detector):
    with Detector(create_plane_backend()[0], detector.info, SIZE) as gpu_detector:
        yield gpu_detector


def test_the_reader_waits_for_the_callers_cupy_stream(cupy, gpu_detector):
    with cupy.cuda.Stream(non_blocking=True):
        pixels, _source = enqueue_delayed_copy(cupy)
        (result,) = gpu_detector.stream([pixels])
    assert_is_map_of(result.map, FRAME)


def test_the_reader_waits_for_the_callers_pytorch_stream(emulated_cupy, fake_torch_cuda, detector):
    import torch

    from tests.emulation.fake_torch_cuda import Tensor

    depth = Tensor(emulated_cupy.asarray(np.full((48, 64), 2, np.float32)), requires_grad=True)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        with stream.queue:
            pixels, _source = enqueue_delayed_copy(emulated_cupy)
        gpu_detector = Detector(create_plane_backend()[0], detector.info, SIZE)
        (result,) = gpu_detector.stream([(Tensor(pixels), depth)])
    assert_is_map_of(result.map, FRAME)
    assert result.objects()[0].distance_m == 2


@pytest.mark.gpu
def test_real_tensors_from_a_side_stream_with_depth_that_requires_grad(detector):
    torch = pytest.importorskip("torch")
    source = torch.from_numpy(FRAME.pixels).cuda()
    depth = torch.full((48, 64), 2.0, device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    with Detector(create_plane_backend()[0], detector.info, SIZE) as gpu_detector:
        for _ in range(2):
            with torch.cuda.stream(torch.cuda.Stream()):
                pixels = torch.zeros_like(source)
                torch.cuda._sleep(100_000_000)
                pixels.copy_(source)
                (result,) = gpu_detector.stream([(pixels, depth)])
            assert_is_map_of(result.map, FRAME)
            assert result.objects()[0].distance_m == 2


def test_a_failed_dlpack_export_is_an_input_error(emulated_cupy, detector):
    def raise_buffer_error(stream):
        raise BufferError("it is sparse")

    pixels = emulated_cupy.asarray(FRAME.pixels)
    pixels.__dlpack__ = raise_buffer_error
    with pytest.raises(InputError, match="DLPack: it is sparse"):
        list(detector.stream([pixels]))


@pytest.mark.parametrize("pixel_format", ["bgr", "rgba", "gray", "nv12", "yuyv"])
@pytest.mark.parametrize("width", [200, 600, 1100])
def test_the_smoother_resizes_gpu_and_host_frames_alike(cupy, gpu_detector, pixel_format, width):
    frame = create_noise_frame(0, 150, width, pixel_format)
    result = gpu_detector(replace(frame, pixels=cupy.asarray(frame.pixels)))
    actual = smoothing._resize_to_grey(result.source, result.prediction.gpu_operations)
    assert np.abs(actual.astype(int) - smoothing._resize_to_grey(frame, None)).mean() < 0.8


def test_the_smoother_does_not_download_a_gpu_frame(emulated_cupy, detector):
    pixels = emulated_cupy.asarray(create_noise_frame(0, 720, 1280).pixels)
    result = Detector(create_plane_backend()[0], detector.info, SIZE)(pixels)
    before = Machine.copied_bytes
    smoothing.Smoother()(result)
    assert Machine.copied_bytes - before < pixels.view.nbytes / 10
