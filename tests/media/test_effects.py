import cv2
import numpy as np
import pytest
from hypothesis import given

from saledge.core.errors import SaledgeError
from saledge.media import effects, matte, planes
from saledge.media.frame import Frame
from saledge.media.resize import enlarge, resize_to_square
from tests.media.test_frame import draw_strided_pixels

RED, BLUE = (30, 30, 220), (200, 90, 20)


def draw_scene(height=720, width=1280, front=RED, back=BLUE):
    """A disc on a plain background, its true mask, and the soft map that a network would give."""
    truth = np.zeros((height, width), np.uint8)
    cv2.circle(truth, (width // 2, height // 2), height // 3, 255, -1)
    image = np.where(truth[..., None] > 0, np.uint8(front), np.uint8(back))
    return image, truth, cv2.GaussianBlur(resize_to_square(truth, 320), (0, 0), 1.5)


def as_i420(bgr):
    return Frame(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420), "i420")


def compute_mean_error(alpha, truth):
    return cv2.absdiff(alpha, truth).mean()


@pytest.mark.parametrize("create_frame", [Frame, as_i420])
def test_matte_aligns_with_image_edges(create_frame):
    image, truth, coarse = draw_scene()
    coarse = np.roll(coarse, 1, axis=1)
    alpha = effects.matte(create_frame(image), coarse)
    assert (
        compute_mean_error(alpha, truth)
        < compute_mean_error(enlarge(coarse, *truth.shape), truth) / 3
    )


def test_matte_detects_an_edge_between_colours_of_equal_luma():
    image, truth, coarse = draw_scene(front=(0, 0, 200), back=(0, 102, 0))
    alpha = effects.matte(as_i420(image), coarse)
    assert (
        compute_mean_error(alpha, truth)
        < compute_mean_error(enlarge(coarse, *truth.shape), truth) / 3
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 700), (701, 3), (33, 47), (255, 257)])
@pytest.mark.parametrize("level", [0, 128, 255])
def test_every_effect_accepts_any_size(shape, level):
    frame = Frame(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    alpha = effects.matte(frame, np.full((160, 160), level, np.uint8))
    assert alpha.shape == shape
    assert np.abs(alpha.astype(int) - level).max() <= 2
    green = effects.Background.parse("#00ff00")
    outputs = effects.overlay(frame, alpha), effects.blur(frame, alpha)
    for result in (*outputs, effects.replace(frame, alpha, green)):
        assert result.pixels.shape == frame.pixels.shape


def test_blur_keeps_the_object_and_leaves_no_halo():
    image, truth, _ = draw_scene()
    noisy = cv2.add(image, np.random.default_rng(0).integers(0, 30, image.shape, np.uint8))
    blurred = effects.blur(Frame(noisy), truth).pixels
    assert np.array_equal(blurred[truth > 0], noisy[truth > 0])
    assert np.abs(blurred[truth == 0] - (np.array(BLUE) + 14.5)).max() < 8


def test_overlay_tints_only_the_object():
    image, truth, _ = draw_scene()
    tinted = effects.overlay(Frame(image), truth).pixels
    assert np.array_equal(tinted[truth == 0], image[truth == 0])
    assert tinted[360, 640].tolist() == pytest.approx([52, 116, 139], abs=1)


@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("full_range", [False, True])
def test_background_colour_is_equal_in_every_yuv_encoding(matrix, full_range):
    frame = Frame(np.full((24, 16), 128, np.uint8), "i420", matrix, full_range)
    transparent = np.zeros((16, 16), np.uint8)
    replaced = effects.replace(frame, transparent, effects.Background.parse("#c83214"))
    assert replaced.pixel_format == "i420"
    assert replaced.to_bgr()[8, 8].tolist() == pytest.approx([20, 50, 200], abs=2)


def test_background_colour_is_blended_in_a_two_pixel_wide_video():
    frame = Frame(np.full((9, 2), 128, np.uint8), "i420")
    half = np.full((6, 2), 128, np.uint8)
    _, u, v = planes.get_layers(effects.replace(frame, half, effects.Background.parse("#ff0000")))
    assert [*u.ravel(), *v.ravel()] == pytest.approx([109] * 3 + [184] * 3, abs=1)


def test_background_image_is_cropped_to_keep_its_aspect_ratio(tmp_path):
    wide = np.zeros((10, 30, 3), np.uint8)
    wide[:, 10:20] = RED
    cv2.imwrite(str(tmp_path / "wide.png"), wide)
    background = effects.Background.parse(str(tmp_path / "wide.png"))
    for side in (8, 40):
        frame = Frame(np.zeros((side, side, 3), np.uint8))
        replaced = effects.replace(frame, np.zeros((side, side), np.uint8), background)
        assert (replaced.pixels == RED).all()


def test_missing_background_error_names_the_file():
    with pytest.raises(SaledgeError, match=r"beach\.jpg"):
        effects.Background.parse("beach.jpg")


@pytest.mark.parametrize("create_frame", [Frame, as_i420])
def test_matte_is_independent_of_box_size(create_frame, monkeypatch):
    image, _, coarse = draw_scene(300, 518)
    whole = effects.matte(create_frame(image), coarse)
    monkeypatch.setattr(matte, "BOX_PIXELS", 500)
    assert compute_mean_error(effects.matte(create_frame(image), coarse), whole) < 0.05


@given(draw_strided_pixels())
def test_tiled_effects_match_the_reference_in_any_format_and_layout(case):
    frame = Frame(case[1], case[0])
    ramp = np.add.outer(np.arange(frame.height), np.arange(frame.width)) * 9 - 200
    alpha = ramp.clip(0, 255).astype(np.uint8)
    background = effects.Background(draw_scene(9, 13)[0])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planes, "TILE_PIXELS", 40)
        patch.setattr(effects, "MAX_UNTILED_BYTES", 900)
        patch.setattr(effects, "TILE_COLUMNS", 9)
        replaced = effects.replace(frame, alpha, background)
        cut, cleared = (effects.cutout(frame, alpha, clear=clear) for clear in (False, True))
    layers = planes.get_layers(replaced), planes.get_layers(frame), background.get_layers(frame)
    for mixed, front, back in zip(*layers, strict=True):
        weight = cv2.resize(alpha, front.shape[1::-1], interpolation=cv2.INTER_AREA) / 255
        weight = weight if front.ndim == 2 else weight[..., None]
        assert np.abs(mixed - (front * weight + back * (1 - weight))).max() <= 1
    is_kept = frame.pixel_format in ("rgb", "rgba", "bgra")
    assert np.array_equal(cut[..., :3], frame.pixels[..., :3] if is_kept else frame.to_bgr())
    source_alpha = frame.pixels[..., 3] / 255 if frame.pixel_format in ("rgba", "bgra") else 1.0
    assert np.abs(cut[..., 3] - alpha * source_alpha).max() <= 0.51
    assert np.array_equal(cleared, cut * (cut[..., 3:] > 0))
