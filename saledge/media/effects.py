"""Compositing effects: cutout, overlay, background blur and background replacement.

`alpha` is uint8 (H, W) from `matte`; 255 is the object. An I420 frame returns an I420 frame, so
that video is never converted to RGB; any other returns BGR. The input is not modified.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.arrays import get_shape, to_host
from saledge.media.frame import Frame, as_frame
from saledge.media.matte import compute_guided_matte
from saledge.media.planes import (
    Plane,
    allocate_like,
    convert_bgr_to_layers,
    get_layers,
    iterate_tiles,
    split_channels,
)

TINT_BGR = (80, 220, 40)
TINT_STRENGTH = 0.45
BLUR_SIDE = 240  # The background is downscaled to this longer side before the blur.
BLUR_SIGMA = 3.0  # In pixels at BLUR_SIDE, so that the blur is independent of resolution.
MAX_UNTILED_BYTES = 2**21  # A layer of up to this size fits in the cache and is not tiled.
TILE_COLUMNS = 512  # Most tiles of a larger layer contain no edge, and are copied, not blended.


def matte(frame: Frame, coarse: NDArray[np.uint8]) -> Plane:
    """The network's uint8 (S, S) map -> uint8 (H, W) alpha, aligned with the frame's edges."""
    return compute_guided_matte(get_layers(frame), coarse)


def cutout(frame: Frame, alpha: Plane, *, clear: bool = False) -> NDArray[np.uint8]:
    """Return uint8 (H, W, 4): RGBA for an `rgb` or `rgba` frame, else BGRA.

    The frame's own alpha is multiplied in. `clear` zeroes the colour of fully transparent pixels,
    so that the background cannot be recovered from a file.
    """
    has_alpha = frame.pixel_format in ("bgra", "rgba")
    colour = to_host(frame.pixels) if has_alpha or frame.pixel_format == "rgb" else frame.to_bgr()
    result = np.empty((frame.height, frame.width, 4), np.uint8)
    for box in iterate_tiles(frame.height, frame.width):
        part = result[box]
        opacity: Any = alpha[box]
        if has_alpha:
            part[:] = colour[box]
            opacity = cv2.multiply(cv2.extractChannel(part, 3), opacity, scale=1 / 255)
        else:
            cv2.cvtColor(colour[box], cv2.COLOR_BGR2BGRA, part)
        cv2.mixChannels([opacity], [part], [0, 3])
        if clear:
            packed_pixels = part.view(np.uint32)[:, :, 0]
            packed_pixels *= opacity > 0
    return result


def overlay(frame: Frame, alpha: Plane) -> Frame:
    """Return the frame with the object tinted green."""
    source = get_layers(frame)
    tints = [
        np.column_stack([np.eye(tint.size) * (1 - TINT_STRENGTH), tint.ravel() * TINT_STRENGTH])
        for tint in convert_bgr_to_layers(np.array([[TINT_BGR]], np.uint8), frame)
    ]
    return _composite_layers(allocate_like(frame), source, source, alpha, tints)


def blur(frame: Frame, alpha: Plane) -> Frame:
    """Return the frame with its background blurred, without a halo of the object's colours."""
    source, result = get_layers(frame), allocate_like(frame)
    scale = min(1.0, BLUR_SIDE / max(alpha.shape))
    size = (max(1, round(frame.width * scale)), max(1, round(frame.height * scale)))
    sigma = BLUR_SIGMA * max(size) / BLUR_SIDE
    # A high power down-weights the cells along the edge, which contain some of the object's colour.
    weight = np.square(np.square(1.01 - _downscale_layer(alpha, size).astype(np.float32) / 255))
    coverage = cv2.GaussianBlur(weight, (0, 0), sigma)
    for layer, target in zip(source, get_layers(result), strict=True):
        blurred_planes: list[Any] = [
            cv2.GaussianBlur(plane * weight, (0, 0), sigma) / coverage
            for plane in split_channels(_downscale_layer(layer, size))
        ]
        cv2.resize(cv2.convertScaleAbs(cv2.merge(blurred_planes)), target.shape[1::-1], target)
    return _composite_layers(result, source, get_layers(result), alpha)


def replace(frame: Frame, alpha: Plane, background: "Background") -> Frame:
    """Return the object composited over `background`."""
    return _composite_layers(
        allocate_like(frame), get_layers(frame), background.get_layers(frame), alpha
    )


class Background:
    """A uint8 (h, w, 3) BGR image, scaled and centre-cropped to cover each frame."""

    def __init__(self, bgr: NDArray[np.uint8]) -> None:
        self.bgr = bgr
        self._cache: tuple[object, list[Plane]] = (None, [])

    @classmethod
    def parse(cls, text: str) -> "Background":
        """Create a background from a colour, `#rrggbb`, or the path of an image."""
        if re.fullmatch("#[0-9a-fA-F]{6}", text):
            return cls(np.array([[list(bytes.fromhex(text[1:]))[::-1]]], np.uint8))
        if not Path(text).suffix and not Path(text).exists():
            raise InputError(f"background must be #rrggbb or an image path, got {text!r}")
        return cls(as_frame(Path(text)).to_bgr())

    def get_layers(self, frame: Frame) -> list[Plane]:
        """Return layers that broadcast to the frame's, cached while its size and format repeat."""
        key = (get_shape(frame.pixels), frame.pixel_format, frame.matrix, frame.full_range)
        cached = self._cache
        if cached[0] != key:
            rows = 1 if self.bgr.size == 3 else frame.height  # A solid colour needs one row.
            first, *chroma = convert_bgr_to_layers(
                _resize_to_cover(self.bgr, rows, frame.width), frame
            )
            half = max(1, rows // 2), frame.width // 2
            colours = [first, *(_resize_by_area(plane, *half) for plane in chroma)]
            cached = self._cache = (key, colours)
        return cached[1]


def _resize_to_cover(bgr: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    scale = min(bgr.shape[0] / height, bgr.shape[1] / width)
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (bgr.shape[0] - rows) // 2, (bgr.shape[1] - columns) // 2
    method = cv2.INTER_AREA if scale > 1 else cv2.INTER_LINEAR
    crop = bgr[top : top + rows, left : left + columns]
    return cast(Plane, cv2.resize(crop, (width, height), interpolation=method))


def _resize_by_area(layer: Plane, height: int, width: int) -> Plane:
    """(height, width) is the layer's size or half of it."""
    if layer.shape[:2] == (height, width):
        return layer
    return cast(Plane, cv2.resize(layer, (width, height), interpolation=cv2.INTER_AREA))


def _downscale_layer(layer: Plane, size: tuple[int, int]) -> Plane:
    # Four bilinear samples a pixel are sufficient before a blur, and faster than INTER_AREA alone.
    return _resize_by_area(cast(Plane, cv2.resize(layer, (2 * size[0], 2 * size[1]))), *size[::-1])


def _composite_layers(
    canvas: Frame,
    front_layers: list[Plane],
    back_layers: list[Plane],
    alpha: Plane,
    tints: Sequence[Any] = (),
) -> Frame:
    """Composite `front_layers`, transformed by `tints` if given, over `back_layers`."""
    for index, target in enumerate(get_layers(canvas)):
        height, width = target.shape[:2]
        alpha = _resize_by_area(alpha, height, width)
        back = np.broadcast_to(back_layers[index], target.shape)
        is_large = target.size > MAX_UNTILED_BYTES
        for box in iterate_tiles(height, width, TILE_COLUMNS) if is_large else [np.s_[:, :]]:
            min_alpha, max_alpha, _, _ = cv2.minMaxLoc(alpha[box])
            if max_alpha == 0:
                target[box] = back[box]
                continue
            front_tile: Any = front_layers[index][box]
            front_tile = cv2.transform(front_tile, tints[index]) if tints else front_tile
            if min_alpha == 255:
                target[box] = front_tile
            else:
                _blend_tile(front_tile, back[box], alpha[box], target[box])
    return canvas


def _blend_tile(front_tile: Plane, back: Plane, alpha: Any, target: Plane) -> None:
    if front_tile.ndim == 3:
        alpha = cv2.cvtColor(alpha, cv2.COLOR_GRAY2BGR)
    if not back.strides[0]:  # OpenCV would misread one broadcast column.
        back = back.copy()
    weighted_front = cv2.multiply(front_tile, alpha, scale=1 / 255)
    cv2.add(weighted_front, cv2.multiply(back, ~alpha, scale=1 / 255), target)
