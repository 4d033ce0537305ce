import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saledge import Frame, InputError
from saledge.media.frame import as_frame, prepare_image
from saledge.media.pixel_formats import PIXEL_FORMATS, YUV
from tests.media.encoding import encode_pixels

COLOUR_FORMATS = [name for name in PIXEL_FORMATS if name != "gray"]


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@pytest.mark.parametrize("pixel_format", COLOUR_FORMATS)
def test_every_format_decodes_to_the_same_image(photo, pixel_format, matrix, full_range):
    smooth = cv2.GaussianBlur(photo[::2, ::2], (0, 0), 3)
    layout = pixel_format, matrix, full_range
    frame = Frame(encode_pixels(smooth, *layout), *layout)
    assert (frame.height, frame.width) == smooth.shape[:2]
    assert cv2.absdiff(frame.to_bgr(), smooth).mean() < 1.2
    assert cv2.absdiff(prepare_image(frame, 64), prepare_image(Frame(smooth), 64)).mean() < 1.0


@pytest.mark.parametrize(
    ("matrix", "full_range", "yuv"),
    [
        ("bt601", False, (81, 90, 240)),
        ("bt709", False, (63, 102, 240)),
        ("bt601", True, (76, 85, 255)),
    ],
)
def test_reference_yuv_red_converts_to_rgb_red(matrix, full_range, yuv):
    y, u, v = yuv
    frame = Frame(np.uint8([[y, y], [y, y], [u, v]]), "nv12", matrix, full_range)
    assert np.abs(prepare_image(frame, 2).astype(int) - (255, 0, 0)).max() <= 1


@st.composite
def draw_strided_pixels(draw):
    """A format, and random pixels in it with a non-contiguous memory layout."""
    pixel_format = draw(st.sampled_from(PIXEL_FORMATS))
    step = 2 if pixel_format in YUV else 1
    size = [step * draw(st.integers(1, 70)) for _ in range(2)]
    random = np.random.default_rng(draw(st.integers(0, 99)))
    pixels = encode_pixels(random.integers(0, 256, (*size, 3), np.uint8), pixel_format)
    view = draw(
        st.sampled_from(
            [
                lambda a: np.concatenate([a, a], 1)[:, : a.shape[1]],
                lambda a: a.repeat(2, 0)[::2],
                lambda a: a.repeat(2, 1)[:, ::2],
                lambda a: a[::-1, ::-1],
                lambda a: a[..., ::-1],
                lambda a: np.broadcast_to(a[:1], a.shape),
                np.asfortranarray,
            ]
        )
    )(pixels)
    view.flags.writeable = False
    return pixel_format, view


@pytest.mark.parametrize("matrix", ["bt601", "bt709"])
@given(draw_strided_pixels())
def test_result_is_independent_of_memory_layout(matrix, case):
    pixel_format, view = case
    frame, contiguous = Frame(view, pixel_format, matrix), Frame(view.copy(), pixel_format, matrix)
    assert prepare_image(frame, 32).shape == (32, 32, 3)
    assert np.array_equal(prepare_image(frame, 32), prepare_image(contiguous, 32))
    assert np.array_equal(frame.to_bgr(), contiguous.to_bgr())


def create_zeros(*shape):
    return np.zeros(shape, np.uint8)


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), {}, "dtype float32"),
        (np.zeros((8, 8, 3), np.uint16), {}, "dtype uint16"),
        (create_zeros(3, 8, 8), {}, "channel-first"),
        (create_zeros(2, 8, 8, 3), {}, "batch"),
        (create_zeros(8, 8), {}, "pixel_format='gray'"),
        (create_zeros(8, 8, 4), {}, "pixel_format='bgra' or 'rgba'"),
        (create_zeros(8), {"pixel_format": "gray"}, r"shape \(H, W\)"),
        (create_zeros(0, 8, 3), {}, "empty"),
        (create_zeros(8, 8), {"pixel_format": "nv12"}, "even"),
        (create_zeros(8, 7, 2), {"pixel_format": "yuyv"}, "even width"),
        (
            create_zeros(8, 8, 3),
            {"pixel_format": "hsv"},
            "pixel_format must be one of .* got 'hsv'",
        ),
        (
            create_zeros(8, 8, 3),
            {"matrix": "bt2020"},
            "matrix must be bt601 or bt709, got 'bt2020'",
        ),
        (np.broadcast_to(create_zeros(3), (20000, 20000, 3)), {}, "limit"),
        (None, {}, "failed read"),
        ([[1, 2, 3]], {}, "got list"),
        ("absent.jpg", {}, "cannot read absent.jpg: No such file"),
    ],
)
def test_invalid_frame_raises_input_error(source, keywords, message):
    with pytest.raises(InputError, match=message):
        as_frame(source, **keywords)


def test_as_frame_keeps_a_frame_and_its_depth_scale():
    depth = np.ones((4, 4), np.uint16)
    frame = Frame(create_zeros(4, 4, 3), depth=depth, depth_scale=0.01)
    assert as_frame(frame, depth_scale=0.5) is frame
    assert as_frame(Frame(frame.pixels, depth=depth), depth_scale=0.5).metres_per_unit == 0.5
    assert as_frame(Frame(frame.pixels), depth).metres_per_unit == 0.001


def test_host_tensor_is_accepted():
    torch = pytest.importorskip("torch")
    frame = as_frame(torch.ones(4, 6, 3, dtype=torch.uint8), torch.ones(2, 3))
    assert not frame.on_gpu
    assert prepare_image(frame, 2).tolist() == [[[1] * 3] * 2] * 2
    with pytest.raises(InputError, match="dtype float32"):
        as_frame(torch.ones(3, 4, 6))
