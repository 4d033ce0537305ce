"""upsample.cu against media.resize.enlarge."""

import platform

import numpy as np
import pytest

from saledge.backends.gpu.results import Readout
from saledge.media.resize import enlarge

GUARD = 64


def assert_matches_cpu(gpu, size, *shapes):
    coarse_maps = np.random.default_rng(0).integers(0, 256, (len(shapes), size, size), np.uint8)
    source = gpu.upload(coarse_maps)
    targets = [gpu.upload(np.full(h * w + GUARD, 77, np.uint8)) for h, w in shapes]
    tasks = [
        (source.get_slice(i).address, targets[i].address, *shapes[i]) for i in range(len(shapes))
    ]
    Readout(gpu).upsample_maps(tasks, size, gpu.stream)
    for coarse, target, shape in zip(coarse_maps, targets, shapes, strict=True):
        written, guard = np.split(gpu.download(target), [-GUARD])
        assert (guard == 77).all()
        difference = np.abs(written.reshape(shape).astype(int) - enlarge(coarse, *shape))
        assert difference.max() <= 1
        assert difference.mean() <= (0.002 if platform.machine() == "x86_64" else 0.3)


@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 9), (7, 2), (32, 32), (64, 64), (67, 131), (480, 642), (1080, 1920)]
)
def test_every_frame_size_matches_the_cpu(gpu, shape):
    assert_matches_cpu(gpu, 64, shape)


def test_one_launch_makes_32_maps_of_different_sizes(gpu):
    assert_matches_cpu(gpu, 32, *[(301, 5), (3, 520), (70, 131), (1, 1)] * 8)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_probabilities_become_rounded_levels(gpu, dtype):
    probabilities = np.random.default_rng(0).random((3, 1, 17, 17)).astype(dtype)
    probabilities[0, 0, 0, :5] = 0, 1, 0.5, 1.001, np.nan
    saliency = gpu.upload(probabilities)
    levels = gpu.download(Readout(gpu).quantise_maps(saliency, 2))
    assert levels[0, 0, :5].tolist() == [0, 255, 128, 255, 0]
    expected = np.rint(probabilities[:2, 0, 1:].astype(np.float32) * 255)
    np.testing.assert_array_equal(levels[:, 1:], expected)
