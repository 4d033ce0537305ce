"""Extraction of connected objects from a saliency map."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.media.arrays import to_host
from saledge.media.depth import get_validity_mask, sample_nearest
from saledge.media.frame import Frame

MAX_LABELS_WITHOUT_STATS = 16
"""Up to this label count, one pass for each region is faster than connectedComponentsWithStats."""


@dataclass(frozen=True)
class SalientObject:
    """One connected salient region, in the frame's pixels."""

    box_xyxy: tuple[int, int, int, int]
    """Left, top, right, bottom: `frame[top:bottom, left:right]` contains the object."""
    centroid_xy: tuple[float, float]
    area_px: int
    score: float
    """The mean probability over the object, 0..1."""
    distance_m: float | None = None
    """The median of the object's valid metric depth."""
    id: int | None = None
    """Set by a `Tracker` or a stream, and constant for one object across frames."""

    def to_dict(self) -> dict[str, Any]:
        """JSON-serialisable values, rounded to their significant digits."""
        values = vars(self) | {
            "box_xyxy": list(self.box_xyxy),
            "centroid_xy": [round(value, 2) for value in self.centroid_xy],
            "score": round(self.score, 4),
            "distance_m": self.distance_m and round(self.distance_m, 4),
        }
        if self.id is None:
            del values["id"]
        return values


def find_objects(
    grid: NDArray[np.uint8], frame: Frame, level: int, min_area_fraction: float
) -> list[SalientObject]:
    """The 8-connected regions of at least `level`, largest first.

    `grid` is a uint8 map that spans the frame, at the frame's resolution or a coarser one.
    """
    scale_y, scale_x = frame.height / grid.shape[0], frame.width / grid.shape[1]
    metres_per_unit = frame.metres_per_unit
    depth = sample_nearest(to_host(frame.depth), *grid.shape) if metres_per_unit else None
    objects = []
    for rows, columns, mask in _find_regions(grid >= level, min_area_fraction * grid.size):
        moments = cv2.moments(mask.view(np.uint8))
        area = moments["m00"]
        centre_x = columns.start + moments["m10"] / area
        centre_y = rows.start + moments["m01"] / area
        left, right = _measure_extent(grid[rows], mask, columns.start, level, frame.width)
        top, bottom = _measure_extent(grid[:, columns].T, mask.T, rows.start, level, frame.height)
        distance_m = None
        if depth is not None:
            distance_m = _compute_median_distance(depth[rows, columns][mask], metres_per_unit)
        objects.append(
            SalientObject(
                box_xyxy=(left, top, right, bottom),
                centroid_xy=((centre_x + 0.5) * scale_x - 0.5, (centre_y + 0.5) * scale_y - 0.5),
                area_px=max(1, round(area * scale_x * scale_y)),
                score=cv2.mean(grid[rows, columns], mask.view(np.uint8))[0] / 255,
                distance_m=distance_m,
            )
        )
    return sorted(objects, key=lambda item: -item.area_px)


def _find_regions(
    mask: NDArray[np.bool_], min_area: float
) -> Iterator[tuple[slice, slice, NDArray[np.bool_]]]:
    """Yield each region's bounding rows and columns, and its mask within that box."""
    label_count, labels = cv2.connectedComponents(mask.view(np.uint8))
    if label_count <= MAX_LABELS_WITHOUT_STATS:
        label_masks = {label: (labels == label).view(np.uint8) for label in range(1, label_count)}
        boxes = {
            label: cv2.boundingRect(label_mask)
            for label, label_mask in label_masks.items()
            if np.count_nonzero(label_mask) >= min_area
        }
    else:
        _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
        large_labels = 1 + np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= min_area)
        boxes = {label: stats[label, :4].tolist() for label in large_labels.tolist()}
    for label, (x, y, width, height) in boxes.items():
        rows, columns = slice(y, y + height), slice(x, x + width)
        yield rows, columns, labels[rows, columns] == label


def _measure_extent(
    band: NDArray[np.uint8], mask: NDArray[np.bool_], start: int, level: int, length: int
) -> tuple[int, int]:
    """An object's half-open range of frame pixels along axis 1 of `band`, its rows of the grid.

    The upsampled map stays above `level` for a fraction of a cell beyond the outermost cells.
    """
    cell_count, last = band.shape[1], start + mask.shape[1] - 1
    if cell_count == length:
        return start, last + 1

    def find_crossing(cell: int, neighbour: int) -> float:
        if not 0 <= neighbour < cell_count:
            return 0.5
        edge_rows = mask[:, cell - start]
        inner, outer = band[edge_rows, cell].astype(np.float32), band[edge_rows, neighbour]
        return float(((inner - (level - 0.5)) / (inner - outer)).max())

    scale = length / cell_count
    low = math.ceil((start - find_crossing(start, start - 1) + 0.5) * scale - 0.5)
    high = math.floor((last + find_crossing(last, last + 1) + 0.5) * scale - 0.5) + 1
    low = min(low, length - 1)
    return low, max(high, low + 1)


def _compute_median_distance(depths: NDArray[Any], metres_per_unit: Any) -> float | None:
    valid = depths[get_validity_mask(depths)]
    return float(np.median(valid) * np.float64(metres_per_unit)) if valid.size else None
