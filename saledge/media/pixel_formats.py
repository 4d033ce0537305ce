"""The pixel formats, in OpenCV's shapes, and their conversion to RGB on the CPU."""

from functools import cache
from typing import Any, Literal, get_args

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.resize import resize_to_square

PixelFormat = Literal["bgr", "rgb", "bgra", "rgba", "gray", "nv12", "i420", "yuyv", "uyvy"]
Matrix = Literal["bt601", "bt709"]
Pixels = NDArray[Any]

PIXEL_FORMATS: tuple[PixelFormat, ...] = get_args(PixelFormat)
PLANAR_YUV = ("nv12", "i420")
PACKED_YUV = ("yuyv", "uyvy")
YUV = PLANAR_YUV + PACKED_YUV
CHANNELS = {"bgr": 3, "rgb": 3, "bgra": 4, "rgba": 4, "yuyv": 2, "uyvy": 2}
"""The length of the last axis. The other formats have two axes."""

RED_BLUE_WEIGHTS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
TO_RGB = {
    "bgr": cv2.COLOR_BGR2RGB,
    "bgra": cv2.COLOR_BGRA2RGB,
    "rgba": cv2.COLOR_RGBA2RGB,
    "gray": cv2.COLOR_GRAY2RGB,
}
TO_BGR = {
    "rgb": cv2.COLOR_RGB2BGR,
    "bgra": cv2.COLOR_BGRA2BGR,
    "rgba": cv2.COLOR_RGBA2BGR,
    "gray": cv2.COLOR_GRAY2BGR,
    "nv12": cv2.COLOR_YUV2BGR_NV12,
    "i420": cv2.COLOR_YUV2BGR_I420,
    "yuyv": cv2.COLOR_YUV2BGR_YUYV,
    "uyvy": cv2.COLOR_YUV2BGR_UYVY,
}
"""OpenCV's own YUV conversions are all BT.601 limited range."""


def get_frame_size(shape: tuple[int, ...], pixel_format: str) -> tuple[int, int]:
    """Validate an array shape against `pixel_format`, and return (height, width) in pixels."""
    if pixel_format not in PIXEL_FORMATS:
        raise InputError(
            f"pixel_format must be one of {', '.join(PIXEL_FORMATS)}, got {pixel_format!r}"
        )
    channels = (CHANNELS[pixel_format],) if pixel_format in CHANNELS else ()
    if len(shape) < 2 or shape[2:] != channels:
        rows = "H * 3 / 2" if pixel_format in PLANAR_YUV else "H"
        expected = ", ".join([rows, "W", *map(str, channels)])
        raise InputError(
            f"pixel_format={pixel_format!r} requires shape ({expected}), got {shape}: "
            f"{_suggest_shape_fix(shape)}"
        )
    height, width = shape[:2]
    if height == 0 or width == 0:
        raise InputError(f"frame must not be empty, got shape {shape}")
    if pixel_format in PACKED_YUV and width % 2:
        raise InputError(f"pixel_format={pixel_format!r} requires an even width, got shape {shape}")
    if pixel_format not in PLANAR_YUV:
        return height, width
    if height % 3 or width % 2:
        raise InputError(
            f"pixel_format={pixel_format!r} requires shape (H * 3 / 2, W) with H and W even, "
            f"got {shape}"
        )
    return height * 2 // 3, width


def _suggest_shape_fix(shape: tuple[int, ...]) -> str:
    if len(shape) == 4:
        return "pass one frame, or pass several to detector.batch()"
    if len(shape) == 3 and shape[0] in (1, 3, 4) and shape[2] > 4:
        return "the array is channel-first, so move axis 0 to the end"
    matching_formats = [
        repr(name)
        for name in PIXEL_FORMATS
        if len(shape) >= 2 and shape[2:] == ((CHANNELS[name],) if name in CHANNELS else ())
    ]
    return (
        f"pass pixel_format={' or '.join(matching_formats)}" if matching_formats else "reshape it"
    )


@cache
def get_yuv_to_rgb_matrix(matrix: str, full_range: bool) -> NDArray[np.float32]:
    """float32 (3, 4), which takes (Y, U, V, 1) to (R, G, B), all in 0..255 and unclipped."""
    red, blue = RED_BLUE_WEIGHTS[matrix]
    green = 1 - red - blue
    from_v, from_u = 2 * (1 - red), 2 * (1 - blue)
    gains = (1, 1, 1) if full_range else (255 / 219, 255 / 224, 255 / 224)
    linear = np.array(gains) * np.array(
        [[1, 0, from_v], [1, -from_u * blue / green, -from_v * red / green], [1, from_u, 0]]
    )
    offset = -linear @ np.array([0 if full_range else 16, 128, 128])
    return np.column_stack([linear, offset]).astype(np.float32)


def _split_yuv_planes(pixels: Pixels, pixel_format: str) -> list[Pixels]:
    """Y, U and V, each at its own size. OpenCV resizes planes faster than pairs of channels."""
    if pixel_format in PACKED_YUV:
        luma, chroma = cv2.split(pixels)[:: 1 if pixel_format == "yuyv" else -1]
        return [luma, *cv2.split(chroma.reshape(len(chroma), -1, 2))]
    height = len(pixels) * 2 // 3
    luma, chroma = pixels[:height], pixels[height:]
    if pixel_format == "nv12":
        return [luma, *cv2.split(chroma.reshape(height // 2, -1, 2))]
    return [luma, *chroma.reshape(2, height // 2, -1)]


def _resize_yuv_planes(pixels: Pixels, pixel_format: str, size: int, samples: int) -> list[Pixels]:
    """Return Y, U and V as (size, size), all resized with the sample count of Y."""
    if pixel_format in PLANAR_YUV:
        return [
            resize_to_square(plane, size, samples)
            for plane in _split_yuv_planes(pixels, pixel_format)
        ]
    # OpenCV is fast on one channel or four, but slow on two, and rounds their means differently.
    luma_index = 0 if pixel_format == "yuyv" else 1
    luma: Pixels = cv2.extractChannel(pixels, luma_index)
    pairs = resize_to_square(pixels.reshape(len(pixels), -1, 4), size, samples)
    return [resize_to_square(luma, size, samples), *cv2.split(pairs)[1 - luma_index :: 2]]


def to_rgb_square(
    pixels: Pixels, pixel_format: str, matrix: str, full_range: bool, size: int, samples: int
) -> NDArray[np.uint8]:
    """Any format -> uint8 (size, size, 3) RGB. Colour is converted after the resize."""
    if pixel_format in YUV:
        squares = _resize_yuv_planes(pixels, pixel_format, size, samples)
        return _transform_planes(squares, get_yuv_to_rgb_matrix(matrix, full_range))
    square: Pixels = resize_to_square(pixels, size, samples)
    return square if pixel_format == "rgb" else _convert_colour(square, TO_RGB[pixel_format])


def to_bgr(pixels: Pixels, pixel_format: str, matrix: str, full_range: bool) -> NDArray[np.uint8]:
    """Any format -> uint8 (H, W, 3) BGR. A BGR array is returned as it is."""
    if pixel_format == "bgr":
        return pixels
    if pixel_format not in YUV or (matrix == "bt601" and not full_range):
        return _convert_colour(pixels, TO_BGR[pixel_format])
    luma, *chroma = _split_yuv_planes(pixels, pixel_format)
    planes = [luma, *(cv2.resize(plane, luma.shape[::-1]) for plane in chroma)]
    return _transform_planes(planes, get_yuv_to_rgb_matrix(matrix, full_range)[::-1])


def _transform_planes(planes: list[Pixels], transform: NDArray[np.float32]) -> Pixels:
    return cv2.transform(cv2.merge(planes), transform)


def _convert_colour(pixels: Pixels, code: int) -> Pixels:
    return cv2.cvtColor(pixels, code)
