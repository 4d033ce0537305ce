"""colour.cu against prepare_image and ColourCues."""

import platform

import numpy as np
import pytest

from saledge.backends.gpu.prepare import MAX_FRAMES, ColourKernel
from saledge.core.cues import CUE_MEAN, CUE_STD
from saledge.media.frame import Frame, prepare_image
from saledge.media.pixel_formats import PIXEL_FORMATS, YUV
from tests.kernels.inputs import LAYOUTS, allocate_poisoned, create_noise_frame, upload_view


def run_kernel(gpu, frames, size, dtype=np.float32):
    cues = allocate_poisoned(gpu, (len(frames) + 1, 6, size, size), dtype)
    pixels = [upload_view(gpu, frame.pixels) for frame in frames]
    ColourKernel(gpu)(frames, pixels, cues)
    *written, guard = gpu.download(cues)
    assert np.isnan(guard).all()
    return np.stack(written)


def extract_image(cues):
    """The uint8 RGB image that a frame's cues hold."""
    levels = (cues[:3].transpose(1, 2, 0) * CUE_STD[:3] + CUE_MEAN[:3]) * 255
    return np.rint(levels).astype(np.uint8)


def assert_matches_cpu(gpu, frames, size):
    for frame, cues in zip(frames, run_kernel(gpu, frames, size), strict=True):
        # OpenCV rounds ties its own way in NV12's two-channel chroma, and on each kind of CPU.
        difference = np.abs(extract_image(cues).astype(int) - prepare_image(frame, size))
        is_exact = platform.machine() == "x86_64" and frame.pixel_format not in YUV
        assert difference.max() <= (4 if frame.pixel_format in YUV else 2)
        assert difference.mean() <= (0.002 if is_exact else 0.8)


@pytest.mark.parametrize("pixel_format", ["bgr", "gray", "nv12"])
def test_cues_match_the_model_for_the_resized_image(gpu, pixel_format):
    torch = pytest.importorskip("torch")
    from saledge.models.colour import ColourCues

    bright = create_noise_frame(0, 64, 64, pixel_format)
    for cues in run_kernel(gpu, [bright, Frame(bright.pixels // 100, pixel_format)], 64):
        expected = ColourCues()(torch.from_numpy(extract_image(cues))[None])[0]
        np.testing.assert_allclose(cues, expected, atol=1e-5)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
def test_every_format_layout_and_size_matches_the_cpu(gpu, pixel_format):
    sizes = [(2, 2), (6, 10), (40, 40), (80, 80), (58, 132), (180, 322)]
    frames = [
        create_noise_frame(seed, *size, pixel_format, layout)
        for seed, size in enumerate(sizes)
        for layout in LAYOUTS
    ]
    assert_matches_cpu(gpu, frames, 40)


@pytest.mark.parametrize("pixel_format", ["bgr", "rgba", "gray"])
def test_odd_and_tiny_sizes_match_the_cpu(gpu, pixel_format):
    sizes = [(1, 1), (1, 4), (7, 1), (3, 5), (33, 31), (1, 301), (299, 4)]
    assert_matches_cpu(gpu, [create_noise_frame(0, *size, pixel_format) for size in sizes], 32)


@pytest.mark.parametrize("pixel_format", ["bgr", "bgra", "gray", "i420"])
def test_every_sample_count_matches_the_cpu(gpu, pixel_format):
    widths = [32, 36, 128, 132, 260, 516, 2052]
    assert_matches_cpu(
        gpu, [create_noise_frame(width, 150, width, pixel_format) for width in widths], 16
    )


@pytest.mark.parametrize("pixel_format", ["bgr", "nv12"])
def test_1080p_matches_the_cpu(gpu, pixel_format):
    assert_matches_cpu(gpu, [create_noise_frame(0, 1080, 1920, pixel_format)], 320)


@pytest.mark.parametrize("pixel_format", YUV)
def test_each_frame_of_a_batch_has_its_own_matrix_and_range(gpu, pixel_format):
    frames = [
        create_noise_frame(0, 48, 64, pixel_format, matrix=matrix, full_range=full_range)
        for matrix in ("bt601", "bt709")
        for full_range in (False, True)
    ]
    assert_matches_cpu(gpu, frames, 32)


@pytest.mark.parametrize(
    ("matrix", "full_range", "yuv"),
    [
        ("bt601", False, (81, 90, 240)),
        ("bt709", False, (63, 102, 240)),
        ("bt601", True, (76, 85, 255)),
    ],
)
def test_reference_yuv_red_converts_to_rgb_red(gpu, matrix, full_range, yuv):
    y, u, v = yuv
    frame = Frame(np.array([[y, y], [y, y], [u, v]], np.uint8), "nv12", matrix, full_range)
    assert np.abs(extract_image(run_kernel(gpu, [frame], 8)[0]) - np.array([255, 0, 0])).max() <= 1


def test_fp16_is_fp32_rounded_even_for_black_white_and_saturated_frames(gpu):
    flat = [Frame(np.full((9, 12, 3), bgr, np.uint8)) for bgr in (0, 255, (0, 0, 255))]
    frames = [*flat, *(create_noise_frame(seed, 30, 50) for seed in range(MAX_FRAMES - len(flat)))]
    half = run_kernel(gpu, frames, 32, np.float16)
    assert np.isfinite(half).all()
    np.testing.assert_allclose(half, run_kernel(gpu, frames, 32), rtol=5e-4, atol=1e-6)
