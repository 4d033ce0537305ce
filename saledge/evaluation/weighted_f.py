"""The weighted F-measure (Margolin et al., CVPR 2014), the one metric that needs geometry."""

import math
from itertools import product

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.evaluation.metrics import EPS, check_pair

RADIUS = 3
KERNEL = cv2.getGaussianKernel(2 * RADIUS + 1, 5, cv2.CV_32F)
HALF_DISTANCE_PX = 5
"""A false positive's weight rises from 1 at the object's edge towards 2, and is 1.5 here."""
MAX_OFFSET = 4
"""No pixel under the kernel is further than this, along an axis, from its nearest object pixel."""


def _build_offset_table() -> NDArray[np.intp]:
    """(19, 8, 2): the (row, column) steps of each squared length up to 18, padded with (0, 0).

    The leftmost, then the topmost, comes first, which is how SciPy breaks ties.
    """
    table = np.zeros((2 * RADIUS**2 + 1, 8, 2), np.intp)
    steps = [(row, column) for column, row in product(range(-MAX_OFFSET, MAX_OFFSET + 1), repeat=2)]
    for squared, offsets in enumerate(table):
        matches = [step for step in steps if step[0] ** 2 + step[1] ** 2 == squared]
        offsets[: len(matches)] = np.reshape(matches, (-1, 2))
    return table


OFFSETS = _build_offset_table()


def compute_weighted_f(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> float:
    """0..1, for a uint8 (H, W) map and a bool (H, W) mask; 0 where the mask is empty."""
    check_pair(saliency, mask)
    area = np.count_nonzero(mask)
    if not area:
        return 0.0
    # The distance transform is most of the cost, and where map and mask are both 0 it adds nothing.
    box = _find_bounding_box(saliency | mask)
    saliency, mask = saliency[box], mask[box]
    outside = (~mask).astype(np.uint8)
    distance = cv2.distanceTransform(outside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    true_positives = (
        area - _sum_object_error(saliency, mask, np.asarray(distance, np.float32)) / 255
    )
    weights = 2 - np.exp(distance * np.float32(-math.log(2) / HALF_DISTANCE_PX))
    false_positives = cv2.sumElems(weights * (saliency * outside))[0] / 255
    recall, precision = (
        true_positives / area,
        true_positives / (true_positives + false_positives + EPS),
    )
    return float(2 * recall * precision / (recall + precision + EPS))


def _find_bounding_box(plane: NDArray[np.uint8]) -> tuple[slice, slice]:
    """The rows and columns that are not all 0, and the kernel's radius around them."""
    left, top, width, height = cv2.boundingRect(plane)
    return (
        slice(max(top - RADIUS, 0), top + height + RADIUS),
        slice(max(left - RADIUS, 0), left + width + RADIUS),
    )


def _sum_object_error(
    saliency: NDArray[np.uint8], mask: NDArray[np.bool_], distance: NDArray[np.float32]
) -> float:
    """The error on the object, in levels: each pixel's own, or its neighbourhood's if less."""
    box = _find_bounding_box(mask.view(np.uint8))
    inside = mask[box]
    error = ~saliency[box] * inside
    propagated = _propagate_nearest_error(error, inside, distance[box])
    smooth = cv2.sepFilter2D(propagated, cv2.CV_32F, KERNEL, KERNEL, borderType=cv2.BORDER_CONSTANT)
    return cv2.sumElems(np.minimum(smooth, error))[0]


def _propagate_nearest_error(
    error: NDArray[np.uint8], inside: NDArray[np.bool_], distance: NDArray[np.float32]
) -> NDArray[np.uint8]:
    """Give the background pixels that the kernel reads the error of their nearest object pixel."""
    rows, columns = np.divmod(
        np.flatnonzero((distance < math.sqrt(len(OFFSETS) - 0.5)) & ~inside), inside.shape[1]
    )
    squared = np.rint(distance[rows, columns] ** 2).astype(np.intp)
    stride = inside.shape[1] + 2 * MAX_OFFSET
    band = (rows + MAX_OFFSET) * stride + columns + MAX_OFFSET
    candidates = (OFFSETS @ (stride, 1))[squared] + band[:, None]
    first = _pad_plane(inside.view(np.uint8)).take(candidates).argmax(axis=1)
    propagated = _pad_plane(error)
    propagated.put(band, propagated.take(candidates[np.arange(len(band)), first]))
    return propagated[MAX_OFFSET:-MAX_OFFSET, MAX_OFFSET:-MAX_OFFSET]


def _pad_plane(plane: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(
        cv2.copyMakeBorder(
            plane, MAX_OFFSET, MAX_OFFSET, MAX_OFFSET, MAX_OFFSET, cv2.BORDER_CONSTANT
        )
    )
