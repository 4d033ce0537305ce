import numpy as np
import pytest

from saledge.media.resize import count_axis_samples, enlarge, resize_to_square


@pytest.mark.parametrize(
    ("height", "width", "samples"),
    [(1, 1, 1), (480, 640, 1), (720, 1280, 2), (1080, 1920, 2), (2160, 3840, 4), (4320, 7680, 8)],
)
def test_sample_count_grows_with_frame_size(height, width, samples):
    assert count_axis_samples(height, width, 320) == samples


@pytest.mark.parametrize(("height", "width"), [(480, 640), (720, 1280), (1080, 1920), (2160, 3840)])
def test_subpixel_stripes_average_to_grey(height, width):
    stripes = np.tile(np.array([0, 255], np.uint8), (height, width // 2))
    assert np.abs(resize_to_square(stripes, 320) - 127.5).max() <= 1


@pytest.mark.parametrize(("height", "width"), [(97, 211), (481, 643), (1081, 1919)])
def test_resize_round_trip_preserves_the_centroid(height, width):
    y, x = np.mgrid[:height, :width]
    centre = np.array([0.3 * height, 0.7 * width])
    blob = 255 * np.exp(-((y - centre[0]) ** 2 + (x - centre[1]) ** 2) / (height / 12) ** 2)
    back = enlarge(resize_to_square(blob.round().astype(np.uint8), 160), height, width)
    assert [np.average(axis, weights=back) for axis in (y, x)] == pytest.approx(centre, abs=0.1)
