import cv2
import numpy as np
import pytest

from saledge.media.depth import prepare_depth
from saledge.training.augmentation import depth_faults
from saledge.training.augmentation.camera import corrupt_lighting

MASK = cv2.circle(np.zeros((64, 64), np.uint8), (32, 32), 14, 255, -1)
PREPARED = prepare_depth(np.where(MASK, 500, 2000).astype(np.uint16), 64)


def degrade_with_seeds(prepared, count):
    rngs = map(np.random.default_rng, range(count))
    return np.stack([depth_faults.degrade_depth(prepared, MASK, rng) for rng in rngs])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prepared", [PREPARED, np.zeros_like(PREPARED)], ids=["disc", "holes"])
def test_faulty_depth_is_still_prepared_depth(prepared):
    depths = degrade_with_seeds(prepared, 200)
    values, valid = depths[:, 0], depths[:, 1]
    assert depths.dtype == np.float32 and np.abs(values).max() <= 3
    assert np.isin(valid, (0, 1)).all() and not values[valid == 0].any()


def test_faults_include_both_polarities_holes_and_uninformative_depth():
    depths = degrade_with_seeds(PREPARED, 400)
    agreement = (depths[:, 0] * PREPARED[0]).mean((1, 2))
    assert 0.3 < np.mean(agreement > 0.5) < 0.5 and 0.3 < np.mean(agreement < -0.5) < 0.5
    assert np.mean(np.abs(agreement) < 0.2) > 0.04
    valid = depths[:, 1].mean((1, 2))
    assert np.mean(valid < 0.9) > 0.1 and np.mean(valid < 0.2) > 0.01


def test_a_distractor_is_near_and_does_not_overlap_the_object():
    flat = np.zeros((64, 64), np.float32)
    rngs = map(np.random.default_rng, range(50))
    depths = np.stack([depth_faults._add_near_distractor(flat, MASK, rng) for rng in rngs])
    assert np.mean(depths.min((1, 2)) <= -1) > 0.8
    assert np.mean(depths[:, MASK > 0] != 0) < 0.01
    assert all(np.ptp(depth[depth != 0]) > 0 for depth in depths if np.count_nonzero(depth) > 1)


def test_corrupt_lighting_darkens_the_image_and_keeps_its_shape():
    image = np.dstack([MASK] * 3)
    frames = np.stack([corrupt_lighting(image, np.random.default_rng(seed)) for seed in range(20)])
    assert (frames.shape[1:], frames.dtype) == (image.shape, np.uint8)
    assert 40 < frames[:, MASK > 0].mean() < 200
