"""depth.cu against prepare_depth."""

import numpy as np
import pytest

from saledge.backends.gpu.prepare import DepthKernel
from saledge.media.depth import DEFAULT_SCALES, prepare_depth
from tests.kernels.inputs import LAYOUTS, allocate_poisoned, apply_layout, upload_view


def assert_matches_cpu(gpu, depths, size, dtype=np.float32, tolerance=5e-4):
    prepared = allocate_poisoned(gpu, (len(depths), 2, size, size), dtype)
    arrays = [upload_view(gpu, depth) for depth in depths]
    DepthKernel(gpu)(arrays, prepared)
    expected = [prepare_depth(depth, size) for depth in depths]
    np.testing.assert_allclose(gpu.download(prepared), expected, atol=tolerance)


def create_depth_map(height, width, dtype):
    random = np.random.default_rng(height)
    depth = random.uniform(20, 250, (height, width)).astype(dtype)
    holes = [0, -1, np.nan, np.inf, -np.inf] if depth.dtype.kind == "f" else [0]
    is_hole = random.random(depth.shape) < 0.2
    depth[is_hole] = random.choice(holes, is_hole.sum())
    return depth


def test_batch_accepts_every_dtype_and_layout(gpu):
    pairs = zip(DEFAULT_SCALES, LAYOUTS, strict=True)
    assert_matches_cpu(
        gpu, [apply_layout(create_depth_map(45, 61, dtype), layout) for dtype, layout in pairs], 40
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-4), (np.float16, 2e-3)])
def test_vga_depth_matches_the_cpu(gpu, dtype, tolerance):
    assert_matches_cpu(gpu, [create_depth_map(480, 640, np.uint16)], 96, dtype, tolerance)


def test_degenerate_depth_maps_match_the_cpu(gpu):
    wall = np.random.default_rng(0).integers(59990, 60010, (30, 30), np.uint16)
    outlier = np.full((32, 32), 2.0, np.float32)
    outlier[5, 5] = 1e30
    assert_matches_cpu(
        gpu, [np.full((1, 1), 7, np.uint8), np.zeros((5, 9), np.uint16), wall, outlier], 32
    )
