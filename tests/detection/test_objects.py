import json

import cv2
import numpy as np
import pytest

from saledge import Frame, InputError, Saliency
from saledge.backends.protocol import HostPrediction


def make_saliency(coarse_map, height=None, width=None, **frame_options):
    coarse_map = np.asarray(coarse_map, np.uint8)
    height, width = height or coarse_map.shape[0], width or coarse_map.shape[1]
    pixels = np.zeros((height, width), np.uint8)
    return Saliency(
        Frame(pixels, "gray", **frame_options), HostPrediction(coarse_map, height, width)
    )


def generate_blob_map(seed, sigma):
    noise = np.random.default_rng(seed).normal(size=(160, 160))
    smooth = cv2.GaussianBlur(noise, (0, 0), sigma)
    return np.uint8(np.clip(smooth / smooth.std() * 300 - 200, 0, 255))


def test_objects_are_sorted_by_descending_area():
    small, large = make_saliency(
        [
            [255, 0, 0, 0, 0],
            [0, 0, 204, 204, 0],
            [0, 0, 204, 204, 127],
        ]
    ).objects()[::-1]
    assert (large.box_xyxy, large.centroid_xy, large.area_px) == ((2, 1, 4, 3), (2.5, 1.5), 4)
    assert large.score == pytest.approx(0.8)
    assert (small.box_xyxy, small.area_px, small.score) == ((0, 0, 1, 1), 1, 1)
    assert large.distance_m is None


def test_an_empty_map_has_no_objects():
    assert make_saliency(np.zeros((8, 8))).objects() == []


def test_min_area_fraction_filters_small_regions():
    coarse_map = np.zeros((100, 100))
    coarse_map[10, 10] = coarse_map[50:60, 50:60] = 255
    result = make_saliency(coarse_map)
    assert [item.area_px for item in result.objects()] == [100]
    assert [item.area_px for item in result.objects(min_area_fraction=0)] == [100, 1]


@pytest.mark.parametrize("sigma", [2, 12])
def test_objects_in_a_small_frame_are_exactly_the_masks_regions(sigma):
    result = make_saliency(generate_blob_map(0, sigma), 301, 403)
    stats = cv2.connectedComponentsWithStats(result.mask().view(np.uint8))[2][1:]
    expected = [((x, y, x + w, y + h), area) for x, y, w, h, area in stats.tolist()]
    actual = [(item.box_xyxy, item.area_px) for item in result.objects(min_area_fraction=0)]
    assert sorted(actual) == sorted(expected)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("size", [(1080, 1920), (2001, 777)])
def test_objects_in_a_large_frame_agree_with_its_mask(seed, size):
    result = make_saliency(generate_blob_map(seed, 14), *size)
    _, _, stats, centroids = cv2.connectedComponentsWithStats(result.mask().view(np.uint8))
    label = 1 + np.argmax(stats[1:, 4])
    x, y, width, height, area = stats[label]
    largest = result.objects()[0]
    assert largest.box_xyxy == pytest.approx((x, y, x + width, y + height), abs=1)
    assert largest.area_px == pytest.approx(area, rel=0.02)
    assert largest.centroid_xy == pytest.approx(centroids[label], abs=2)


@pytest.mark.parametrize(
    ("dtype", "values", "depth_scale", "expected"),
    [
        (np.uint16, [0, 0, 0, 1000, 2000, 9000], None, 2.0),
        (np.uint16, [0, 0, 0, 5000, 10000, 45000], 1 / 5000, 2.0),
        (np.uint16, [0, 0, 0, 0, 60000, 62000], None, 61.0),
        (np.float32, [np.nan, np.inf, -1, 1, 2, 9], None, 2.0),
        (np.float32, [0, 0, 0, 1000, 2000, 9000], 0.001, 2.0),
        (np.uint16, [0] * 6, None, None),
        (np.uint8, [9] * 6, None, None),
        (np.uint8, [9] * 6, 0.001, None),
    ],
)
def test_distance_is_the_median_of_valid_metric_depth(dtype, values, depth_scale, expected):
    depth = np.array([values, [77] * 6], dtype).repeat(2, 0).repeat(2, 1)
    (item,) = make_saliency([[255] * 6, [0] * 6], depth=depth, depth_scale=depth_scale).objects()
    assert item.distance_m == pytest.approx(expected)
    assert json.loads(json.dumps(item.to_dict()))["distance_m"] == expected


@pytest.mark.parametrize(
    ("threshold", "expected"), [(0, 5), (0.2, 4), (np.float32(0.2), 4), (0.5, 2), (1, 1)]
)
def test_the_mask_threshold_is_inclusive(threshold, expected):
    assert make_saliency([[0, 51, 127, 128, 255]]).mask(threshold).sum() == expected


@pytest.mark.parametrize("threshold", [128, -0.1, float("nan"), "0.5", None])
def test_a_threshold_outside_0_to_1_is_rejected(threshold):
    with pytest.raises(InputError, match=r"threshold must be in \[0, 1\], got"):
        make_saliency([[0]]).mask(threshold)
