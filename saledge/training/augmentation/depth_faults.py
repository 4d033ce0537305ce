"""Simulated depth sensor faults.

Each fault takes and gives float32 (S, S) depth of about unit deviation, with NaN at holes.
"""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from saledge.media.depth import prepare_depth
from saledge.training.augmentation.empty_scenes import generate_smooth_noise

Depth = NDArray[Any]

UNINFORMATIVE_SHARE = 0.1
DISTRACTOR_SHARE = 0.3


def degrade_depth(
    prepared: NDArray[np.float32], mask: NDArray[np.uint8], rng: Generator
) -> NDArray[np.float32]:
    """(2, S, S) prepared depth, with faults. The mask only keeps a distractor off the object."""
    depth = np.where(prepared[1] > 0, prepared[0], np.float32("nan"))
    if rng.random() < UNINFORMATIVE_SHARE:
        depth = _create_uninformative_depth(depth, rng)
    if rng.random() < DISTRACTOR_SHARE:
        depth = _add_near_distractor(depth, mask, rng)
    for probability, fault in _FAULTS:
        if rng.random() < probability:
            depth = fault(depth, rng)
    return prepare_depth(np.exp(depth), len(depth))


def _create_uninformative_depth(depth: Depth, rng: Generator) -> Depth:
    """Another scene's depth, a failed stereo match, or a flat picture of the scene."""
    kind = rng.integers(3)
    if kind == 0:
        return np.ascontiguousarray(np.rot90(depth, int(rng.integers(1, 4))))
    if kind == 1:
        return generate_smooth_noise(len(depth), int(rng.integers(3, 24)), rng)
    return _add_tilt(np.zeros_like(depth), rng)


def _add_near_distractor(depth: Depth, mask: NDArray[np.uint8], rng: Generator) -> Depth:
    """A shape that stands out from all the rest, where the colour frame shows nothing salient.

    It has relief of its own, or a model would learn that whatever is flat is background.
    """
    size = len(depth)
    relief = float(rng.uniform(0, 0.8)) * _add_tilt(np.nan_to_num(depth[::-1]).clip(-2, 2), rng) / 2
    for _ in range(6):
        shape = np.zeros((size, size), np.uint8)
        corners = rng.uniform(0, size, 2) + rng.normal(0, rng.uniform(0.06, 0.2, 2) * size, (9, 2))
        cv2.fillConvexPoly(shape, cv2.convexHull(corners.astype(np.int32)), (1,))
        if np.count_nonzero(shape & (mask > 127)) < 0.002 * size**2:
            return np.where(shape, relief + float(rng.uniform(-3, -1.2)), depth)
    return depth


def _add_tilt(depth: Depth, rng: Generator) -> Depth:
    row_ramp, column_ramp = (rng.normal(0, 0.5, (2, 1)) * np.linspace(-1, 1, len(depth))).astype(
        np.float32
    )
    tilted: Depth = depth + row_ramp[:, None] + column_ramp
    return tilted


def _distort_scale(depth: Depth, rng: Generator) -> Depth:
    """Relative maps hold disparity, or depth itself, where metric ones hold its logarithm."""
    curve = float(rng.choice([-1, 1]) * rng.uniform(0.2, 0.7))
    distorted: Depth = np.expm1(curve * depth.clip(-3, 3)) / curve
    return distorted


def _sharpen_edges(depth: Depth, rng: Generator) -> Depth:
    """Turn steep gradients into steps, as a stereo matcher does."""
    filled, kernel = np.nan_to_num(depth), np.ones((2 * int(rng.integers(2, 6)) + 1,) * 2, np.uint8)
    low, high = cv2.erode(filled, kernel), cv2.dilate(filled, kernel)
    is_edge = high - low > 0.3
    stepped: Depth = np.where(is_edge, np.where(2 * filled < low + high, low, high), filled)
    return stepped + 0 * depth


def _dilate_foreground(depth: Depth, rng: Generator) -> Depth:
    """A matcher's window dilates near objects over their background, and blurs them."""
    kernel_size = 1 + int(len(depth) * rng.uniform(0, 0.04))
    dilated = cv2.erode(np.nan_to_num(depth), np.ones((kernel_size | 1,) * 2, np.uint8))
    blurred: Depth = cv2.GaussianBlur(dilated, (0, 0), len(depth) * rng.uniform(0.002, 0.015))
    return blurred + 0 * depth


def _misalign_depth(depth: Depth, rng: Generator) -> Depth:
    size, scale = len(depth), rng.normal(1, 0.015)
    x, y = size * (rng.normal(0, (0.015, 0.008)) + (1 - scale) / 2)
    return cv2.warpAffine(
        depth,
        np.array([[scale, 0, x], [0, scale, y]]),
        (size, size),
        flags=cv2.INTER_NEAREST,
        borderValue=(np.nan,),
    )


def _add_noise(depth: Depth, rng: Generator) -> Depth:
    cells = int(len(depth) * 2 ** rng.uniform(-4, -1)) + 2
    noisy: Depth = depth + float(rng.uniform(0.02, 0.25)) * generate_smooth_noise(
        len(depth), cells, rng
    )
    return noisy


def _add_shadows(depth: Depth, rng: Generator) -> Depth:
    """A projector cannot light what lies just beside a near edge."""
    shifted = np.roll(depth, rng.choice([-1, 1]) * rng.integers(1, 2 + len(depth) // 50), 1)
    return np.where(depth - shifted > 0.3, np.float32("nan"), depth)


def _add_holes(depth: Depth, rng: Generator) -> Depth:
    patches = generate_smooth_noise(len(depth), int(rng.integers(4, 40)), rng)
    return np.where(patches > rng.uniform(-1.5, 2), np.float32("nan"), depth)


def _drop_far_pixels(depth: Depth, rng: Generator) -> Depth:
    return np.where(depth > rng.uniform(0.3, 1.5), np.float32("nan"), depth)


def _drop_near_pixels(depth: Depth, rng: Generator) -> Depth:
    return np.where(depth < rng.uniform(-1.5, -0.3), np.float32("nan"), depth)


def _invert_depth(depth: Depth, rng: Generator) -> Depth:
    return -depth


_FAULTS = (
    (0.5, _sharpen_edges),
    (0.2, _dilate_foreground),
    (0.25, _add_tilt),
    (0.15, _add_shadows),
    (0.1, _drop_far_pixels),
    (0.04, _drop_near_pixels),
    (0.4, _distort_scale),
    (0.3, _misalign_depth),
    (0.35, _add_noise),
    (0.2, _add_holes),
    (0.5, _invert_depth),
)
