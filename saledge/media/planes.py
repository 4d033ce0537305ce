"""A frame as layers, so that one effect serves images (BGR) and video (YUV)."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.media.frame import Frame
from saledge.media.pixel_formats import get_yuv_to_rgb_matrix

Plane = NDArray[np.uint8]
Box = tuple[slice, slice]
"""Rows and columns."""

TILE_PIXELS = 2**18
"""A tile of this size stays in the CPU cache across several passes."""


def is_planar(frame: Frame) -> bool:
    """Whether its layers are Y, U and V. Any other frame has one layer, of BGR."""
    return frame.pixel_format == "i420" and not frame.on_gpu


def split_i420_planes(pixels: NDArray[np.uint8]) -> list[Plane]:
    """uint8 (H * 3 / 2, W) -> views of Y (H, W), U and V (H / 2, W / 2)."""
    height, width = pixels.shape[0] * 2 // 3, pixels.shape[1]
    return [pixels[:height], *pixels[height:].reshape(2, height // 2, width // 2)]


def get_layers(frame: Frame) -> list[Plane]:
    """The frame's uint8 layers, largest first. They may be views of its pixels."""
    return split_i420_planes(frame.pixels) if is_planar(frame) else [frame.to_bgr()]


def allocate_like(template: Frame) -> Frame:
    """Return an uninitialised frame whose layers have the shapes of `template`'s."""
    if is_planar(template):
        return replace(template, pixels=np.empty(template.pixels.shape, np.uint8))
    pixels = np.empty((template.height, template.width, 3), np.uint8)
    return replace(template, pixels=pixels, pixel_format="bgr")


def split_channels(*arrays: Plane) -> list[Plane]:
    """The (h, w) planes of these layers."""
    return [plane for a in arrays for plane in (cv2.split(a) if a.ndim == 3 else [a])]  # type: ignore[misc]


def convert_bgr_to_layers(bgr: NDArray[np.uint8], template: Frame) -> list[Plane]:
    """uint8 (h, w, 3) BGR -> layers in `template`'s colour space, each of height h and width w."""
    if not is_planar(template):
        return [bgr]
    return split_channels(
        cast(
            Plane, cv2.transform(bgr, _get_bgr_to_yuv_matrix(template.matrix, template.full_range))
        )
    )


def iterate_tiles(height: int, width: int, columns: int | None = None) -> Iterator[Box]:
    """Yield boxes of about `TILE_PIXELS` that cover an image, `columns` wide or full width."""
    columns = min(width, columns or width)
    rows = max(1, TILE_PIXELS // columns)
    for top in range(0, height, rows):
        for left in range(0, width, columns):
            yield slice(top, top + rows), slice(left, left + columns)


def _get_bgr_to_yuv_matrix(matrix: str, full_range: bool) -> NDArray[Any]:
    forward = np.vstack([get_yuv_to_rgb_matrix(matrix, full_range)[::-1], (0, 0, 0, 1)])
    return np.linalg.inv(forward)[:3]
