"""The salient-object metrics of one map against one mask.

A map is uint8 (H, W), probability x 255, and is never stretched; a mask is bool (H, W).
A map has only 256 levels, so every metric here is a function of how many background and object
pixels have each level. The pixels are read once, to count them.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError

Floats = NDArray[np.float64]

EPS = float(np.spacing(1))
LEVELS = np.arange(256) / 255
BETA_SQUARED = 0.3
"""The F-measure's weight on precision, as in every saliency paper."""
MAX_EXACT_COUNT = 2**24
"""OpenCV returns counts as float32, which is exact up to here."""


class Confusion(NamedTuple):
    """Pixel counts, float64 (256,), when levels >= the index are classified as salient."""

    true_positives: Floats
    false_positives: Floats
    false_negatives: Floats
    true_negatives: Floats

    @property
    def precision(self) -> Floats:
        return _divide_counts(self.true_positives, self.true_positives + self.false_positives)

    @property
    def recall(self) -> Floats:
        return _divide_counts(self.true_positives, self.true_positives + self.false_negatives)

    @property
    def false_positive_rate(self) -> Floats:
        return _divide_counts(self.false_positives, self.false_positives + self.true_negatives)

    @property
    def iou(self) -> Floats:
        return _divide_counts(
            self.true_positives, self.true_positives + self.false_positives + self.false_negatives
        )

    @property
    def f_measure(self) -> Floats:
        precision, recall = self.precision, self.recall
        return _divide_counts(
            (1 + BETA_SQUARED) * precision * recall, BETA_SQUARED * precision + recall
        )

    @property
    def e_measure(self) -> Floats:
        """Enhanced alignment (Fan et al., IJCAI 2018)."""
        counts = np.array(self)
        area = counts[:, 0].sum()
        truth_mean = self.true_positives[0] / area
        if truth_mean in (0, 1):
            agreement = self.true_positives + self.true_negatives
        else:
            predicted = (
                np.array([[1], [1], [0], [0]]) - (self.true_positives + self.false_positives) / area
            )
            truth = np.array([[1], [0], [1], [0]]) - truth_mean
            alignment = 2 * predicted * truth / (predicted**2 + truth**2 + EPS)
            agreement = (counts * (alignment + 1) ** 2 / 4).sum(axis=0)
        return np.asarray(agreement / max(area - 1, 1))


class LevelHistogram:
    """The counts of each level in the background (row 0) and on the object (row 1)."""

    def __init__(self, saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> None:
        check_pair(saliency, mask)
        row, column = _find_split_point(mask)
        self.quadrants = [
            count_levels(saliency[rows, columns], mask[rows, columns])
            for rows in (slice(row), slice(row, None))
            for columns in (slice(column), slice(column, None))
            if mask[rows, columns].size
        ]
        self.counts: Floats = np.sum(self.quadrants, axis=0)
        self.area = mask.size

    def compute_mae(self) -> float:
        return float(self.counts[0] @ LEVELS + self.counts[1] @ (1 - LEVELS)) / self.area

    def compute_s_measure(self) -> float:
        """Structure measure (Fan et al., ICCV 2017), with equal object and region terms."""
        background, foreground = self.counts
        if not (background.any() and foreground.any()):
            return 1 - self.compute_mae()
        objects = _compute_object_score(foreground) + _compute_object_score(background[::-1])
        regions = sum(_compute_region_score(quadrant) for quadrant in self.quadrants)
        return max(0.0, (objects + regions) / (2 * self.area))

    def compute_confusion(self) -> Confusion:
        false_positives, true_positives = self.counts[:, ::-1].cumsum(axis=1)[:, ::-1]
        return Confusion(
            true_positives,
            false_positives,
            true_positives[0] - true_positives,
            false_positives[0] - false_positives,
        )

    def compute_adaptive_level(self) -> int:
        """The lowest level that is at least twice the map's mean."""
        total = int(self.counts.sum(axis=0) @ np.arange(256))
        return min(-(-2 * total // self.area), 255)


def compute_mae(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> float:
    """Mean absolute error, 0..1."""
    check_pair(saliency, mask)
    return cv2.norm(saliency, mask * np.uint8(255), cv2.NORM_L1) / (255 * mask.size)


def compute_s_measure(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> float:
    """Structure measure, 0..1."""
    return LevelHistogram(saliency, mask).compute_s_measure()


def count_levels(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> Floats:
    """float64 (2, 256): how many pixels have each level, off and on the mask."""
    counts = np.zeros((2, 256))
    rows = max(1, MAX_EXACT_COUNT // mask.shape[1])
    for top in range(0, len(mask), rows):
        planes = [_convert_to_uint8(mask[top : top + rows]), saliency[top : top + rows]]
        counts += cv2.calcHist(planes, [0, 1], None, [2, 256], [0, 2, 0, 256])
    return counts


def check_pair(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> None:
    is_typed = saliency.dtype == np.uint8 and mask.dtype == np.bool_
    if not (is_typed and saliency.shape == mask.shape and mask.ndim == 2 and mask.size):
        raise InputError(
            "saliency and mask must be a uint8 map and a bool mask of one shape (H, W), got "
            f"{saliency.dtype} {saliency.shape} and {mask.dtype} {mask.shape}"
        )


def _find_split_point(mask: NDArray[np.bool_]) -> tuple[int, int]:
    """The row and column just past the object's centroid."""
    moments = cv2.moments(_convert_to_uint8(mask))
    area = max(moments["m00"], 1)
    return round(moments["m01"] / area) + 1, round(moments["m10"] / area) + 1


def _compute_mean_and_variance(counts: Floats) -> tuple[float, float]:
    # Integer levels keep the variance of a flat region at exactly 0, which the region score tests.
    levels, total = np.arange(256), counts.sum()
    mean = counts @ levels / total
    return mean / 255, counts @ (levels - mean) ** 2 / max(total - 1, 1) / 255**2


def _compute_object_score(counts: Floats) -> float:
    """The object-aware similarity of the levels, times their count."""
    mean, variance = _compute_mean_and_variance(counts)
    return float(counts.sum() * 2 * mean / (mean**2 + 1 + variance**0.5 + EPS))


def _compute_region_score(counts: Floats) -> float:
    """One quadrant's structural similarity, times its area."""
    area, inside = counts.sum(), counts[1].sum()
    mean, variance = _compute_mean_and_variance(counts.sum(axis=0))
    truth = inside / area
    truth_variance = inside * (1 - truth) / max(area - 1, 1)
    covariance = counts[1] @ np.arange(256) * area - counts.sum(axis=0) @ np.arange(256) * inside
    covariance /= 255 * area * max(area - 1, 1)
    agreement = 4 * mean * truth * covariance
    denominator = (mean**2 + truth**2) * (variance + truth_variance)
    return float(area * (agreement / (denominator + EPS) if agreement else denominator == 0))


def _divide_counts(numerator: Floats, denominator: Floats) -> Floats:
    """The quotient of counts, with 0 / 0 as 0."""
    return numerator / np.where(denominator == 0, 1, denominator)


def _convert_to_uint8(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    # Not a view: Pillow's bool arrays hold 255 for true.
    return mask.astype(np.uint8)
