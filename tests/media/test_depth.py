import cv2
import numpy as np
import pytest
from PIL import Image

from saledge import Frame, InputError
from saledge.media.depth import prepare_depth, sample_nearest
from saledge.media.image.reading import read_depth

FRAME = np.zeros((480, 640, 3), np.uint8)
RAMP = np.linspace(1, 255, 64).astype(np.uint8)[None].repeat(48, 0)


@pytest.fixture
def millimetres():
    depth = np.random.default_rng(0).integers(500, 9000, (48, 64), np.uint16)
    depth[:, :16] = 0
    return depth


def test_depth_is_standardised_over_valid_pixels(millimetres):
    values, validity = prepare_depth(millimetres, 32)
    assert values.dtype == np.float32
    assert not validity[:, :8].any() and validity[:, 8:].all()
    assert not values[:, :8].any()
    assert (values[:, 8:].mean(), values[:, 8:].std()) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("hole", [0, np.nan, np.inf, -np.inf, -1])
def test_result_is_independent_of_unit_and_hole_value(millimetres, hole):
    expected = prepare_depth(millimetres, 32)
    metres = np.where(millimetres > 0, millimetres / 1000, hole)
    for depth in (millimetres * 5, metres, metres.astype(np.float32)):
        np.testing.assert_allclose(prepare_depth(depth, 32), expected, atol=1e-4)


def test_flat_surface_noise_is_not_amplified_and_outliers_are_clipped():
    wall = np.random.default_rng(0).integers(1998, 2003, (64, 64), np.uint16)
    assert np.abs(prepare_depth(wall, 64)[0]).max() < 0.1
    wall[0, 0] = 60000
    assert prepare_depth(wall, 64)[0].max() == 3


def test_all_holes_give_zeros():
    assert not prepare_depth(np.full((4, 4), np.nan), 8).any()


def test_relative_depth_is_linear():
    values = prepare_depth(np.uint8([[10, 20], [30, 40]]), 2)[0].ravel()
    assert np.diff(values) == pytest.approx([0.894] * 3, abs=1e-3)


def test_nearest_sampling_uses_pixel_centres():
    assert sample_nearest(np.arange(9)[None], 1, 3).tolist() == [[1, 4, 7]]
    assert sample_nearest(np.arange(2)[:, None], 4, 1).tolist() == [[0], [0], [1], [1]]


@pytest.mark.parametrize("shape", [(480, 640), (240, 320), (192, 256, 1), (7, 9), (48, 64, 3)])
def test_any_resolution_with_the_frame_aspect_ratio_is_accepted(shape):
    assert Frame(FRAME, depth=np.ones(shape, np.uint16)).depth.shape == shape[:2]


@pytest.mark.parametrize(
    ("depth", "message"),
    [
        (cv2.applyColorMap(RAMP, cv2.COLORMAP_JET), "colourised"),
        (cv2.applyColorMap(RAMP, cv2.COLORMAP_INFERNO), "colourised"),
        (np.ones((480, 848), np.uint16), "848x480 and the frame is 640x480"),
        (np.ones((640, 480), np.uint16), "aspect ratio"),
        (np.ones((48, 64), np.int32), "dtype int32"),
        (np.ones((1, 48, 64), np.float32), r"shape \(H, W\)"),
        (np.ones((0, 0), np.float32), r"shape \(H, W\)"),
        (1.5, "got float"),
    ],
)
def test_invalid_depth_raises_input_error(depth, message):
    with pytest.raises(InputError, match=message):
        Frame(FRAME, depth=depth)


def test_depth_files_keep_their_values(tmp_path, millimetres):
    metres = np.float32(millimetres / 1000)
    cv2.imwrite(str(tmp_path / "a.png"), millimetres)
    cv2.imwrite(str(tmp_path / "a.pgm"), millimetres)
    cv2.imwrite(str(tmp_path / "a.tiff"), metres)
    cv2.imwrite(str(tmp_path / "a.pfm"), metres)
    cv2.imwrite(str(tmp_path / "grey.png"), cv2.merge([RAMP] * 3))
    Image.fromarray(millimetres.astype(">u2")).save(tmp_path / "big-endian.tif")
    np.save(tmp_path / "a.npy", metres)
    for path in tmp_path.iterdir():
        is_float = path.suffix in (".tiff", ".npy", ".pfm")
        expected = RAMP if path.stem == "grey" else metres if is_float else millimetres
        np.testing.assert_array_equal(read_depth(path), expected, path.name, strict=True)


def test_three_channel_16_bit_depth_is_not_truncated(tmp_path, millimetres):
    for name in ("a.png", "a.tif"):
        cv2.imwrite(str(tmp_path / name), cv2.merge([millimetres] * 3))
        np.testing.assert_array_equal(read_depth(tmp_path / name), millimetres, strict=True)


def test_a_pickle_is_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([[{}]]), allow_pickle=True)
    with pytest.raises(InputError, match=r"cannot read .*a\.npy"):
        read_depth(tmp_path / "a.npy")
