import cv2
import numpy as np
import pytest

import saledge
from saledge.backends.protocol import HostPrediction
from saledge.media.frame import Frame
from saledge.media.resize import resize_to_square


def make_saliency(bgr, coarse):
    coarse = np.full((160, 160), coarse, np.uint8) if np.isscalar(coarse) else coarse
    return saledge.Saliency(Frame(bgr), HostPrediction(coarse, *bgr.shape[:2]))


def test_flicker_on_a_noisy_static_scene_is_at_least_halved(detector, photo):
    random, smoother = np.random.default_rng(0), saledge.Smoother()
    scene, raw, smoothed = cv2.resize(photo, (320, 300)), [], []
    for index in range(20):
        result = detector((scene + random.normal(0, 8, scene.shape)).clip(0, 255).astype(np.uint8))
        raw.append(result.coarse)
        smoothed.append(smoother(result, index / 30).coarse)
    flicker = [np.abs(np.diff(np.float32(maps), axis=0)).mean() for maps in (raw, smoothed)]
    assert flicker[1] <= flicker[0] / 2


@pytest.mark.parametrize("step", [3, 12])
def test_the_map_follows_a_moving_object_without_lag(photo, step):
    smoother, background = saledge.Smoother(), cv2.flip(photo, 0) // 2
    for index in range(10):
        frame, ground_truth = background.copy(), np.zeros(photo.shape[:2], np.uint8)
        region = np.s_[150:310, 40 + step * index : 200 + step * index]
        frame[region], ground_truth[region] = photo[40:200, 150:310], 255
        smoothed = smoother(make_saliency(frame, resize_to_square(ground_truth, 160)), index / 30)
    mask = smoothed.mask()
    assert (mask & (ground_truth > 0)).sum() / (mask | (ground_truth > 0)).sum() > 0.93


@pytest.mark.parametrize("fps", [10, 30, 120])
def test_memory_is_in_seconds_not_frames(photo, fps):
    smoother = saledge.Smoother(memory_s=0.2)
    smoother(make_saliency(photo, 185), 0)
    for index in range(1, fps // 5 + 1):
        smoothed = smoother(make_saliency(photo, 128), index / fps)
    log_odds = np.log(185 / 70) / np.e
    assert smoothed.map.mean() == pytest.approx(255 / (1 + np.exp(-log_odds)), abs=1)


@pytest.mark.parametrize("change", ["scene", "black", "size", "rewind"])
def test_a_scene_cut_discards_the_previous_map(photo, change):
    smoother = saledge.Smoother()
    smoother(make_saliency(photo, 255), 1.0)
    frames = {"scene": cv2.flip(photo, 0), "black": photo * 0, "size": photo[1:], "rewind": photo}
    smoothed = smoother(make_saliency(frames[change], 0), 0.0 if change == "rewind" else 1.03)
    assert smoother.at_cut and smoothed.map.max() == 0


def test_reset_discards_state_and_earlier_results_are_unchanged(photo):
    smoother = saledge.Smoother()
    results = [smoother(make_saliency(photo, level), level / 3000) for level in (0, 100, 200)]
    assert not smoother.at_cut
    assert [result.map.max() for result in results] == sorted({r.map.min() for r in results})
    smoother.reset()
    assert smoother(make_saliency(photo, 7)).map.max() == 7


def test_errors_name_the_invalid_argument(photo):
    smoother = saledge.Smoother()
    with pytest.raises(saledge.InputError, match="result must be a Saliency, got ndarray"):
        smoother(photo)
    with pytest.raises(saledge.InputError, match="timestamp_s"):
        smoother(make_saliency(photo, 0), float("nan"))
    with pytest.raises(saledge.InputError, match="memory_s"):
        saledge.Smoother(0)
    smoother(make_saliency(photo, 0), 0)
    with pytest.raises(saledge.BackendError, match="map_gpu"):
        _ = smoother(make_saliency(photo, 0), 0.1).map_gpu
