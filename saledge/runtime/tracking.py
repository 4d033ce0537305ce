"""The id matcher behind `saledge.Tracker`: it associates objects across frames by their boxes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from saledge.detection.objects import SalientObject

TRACK_TIMEOUT_S = 1.0
"""How long an unmatched track keeps its id."""
MAX_EXTRAPOLATION_S = 0.5
"""How far ahead a track's velocity is extrapolated."""
BOX_MARGIN = 0.5
"""Boxes are expanded by this fraction on each side before matching, for small, fast objects."""
MIN_IOU = 0.1

Boxes = NDArray[np.float64]


@dataclass
class _Track:
    id: int
    box: Sequence[float]
    velocity_xy: list[float]
    last_match_s: float

    def predict_box(self, time_s: float) -> list[float]:
        elapsed_s = min(time_s - self.last_match_s, MAX_EXTRAPOLATION_S)
        return [edge + self.velocity_xy[i % 2] * elapsed_s for i, edge in enumerate(self.box)]

    def update_box(self, box: Sequence[float], time_s: float) -> None:
        for axis in (0, 1):
            # Only the displacement common to both edges is motion. The rest is a change of size.
            shift = sorted((0, box[axis] - self.box[axis], box[axis + 2] - self.box[axis + 2]))[1]
            velocity = shift / max(time_s - self.last_match_s, 1e-3)
            self.velocity_xy[axis] = (self.velocity_xy[axis] + velocity) / 2
        self.box, self.last_match_s = box, time_s


class Tracker:
    """Matches each frame's objects to the tracks' predicted boxes. Ids are never reused."""

    def __init__(self) -> None:
        self._tracks: list[_Track] = []
        self._ids = itertools.count(1)
        self._last_update_s = -np.inf

    def forget(self) -> None:
        """End all tracks, as at a scene cut."""
        self._tracks = []

    def update(self, objects: Sequence[SalientObject], time_s: float) -> list[SalientObject]:
        """Return `objects`, in the same order, with ids."""
        # The previous frame's tracks remain candidates at any frame interval.
        oldest_s, self._last_update_s = min(time_s - TRACK_TIMEOUT_S, self._last_update_s), time_s
        tracks = self._tracks = [track for track in self._tracks if track.last_match_s >= oldest_s]
        boxes = _stack_boxes(objects)
        predicted_boxes = np.reshape([track.predict_box(time_s) for track in tracks], (-1, 4))
        matches = _match_boxes(boxes, predicted_boxes)
        for index, box in enumerate(boxes.tolist()):
            if index in matches:
                tracks[matches[index]].update_box(box, time_s)
            else:
                matches[index] = len(tracks)
                tracks.append(_Track(next(self._ids), box, [0.0, 0.0], time_s))
        return [replace(item, id=tracks[matches[index]].id) for index, item in enumerate(objects)]


def transfer_ids(
    objects: Sequence[SalientObject], tracked: Sequence[SalientObject]
) -> list[SalientObject]:
    """Return `objects`, each with the id of the `tracked` object that it overlaps, if any."""
    matches = _match_boxes(_stack_boxes(objects), _stack_boxes(tracked))
    return [
        replace(item, id=tracked[matches[index]].id) if index in matches else item
        for index, item in enumerate(objects)
    ]


def _stack_boxes(objects: Sequence[SalientObject]) -> Boxes:
    return np.array([item.box_xyxy for item in objects], np.float64).reshape(-1, 4)


def _match_boxes(boxes: Boxes, candidates: Boxes) -> dict[int, int]:
    """Map indices in `boxes` to those in `candidates`, one to one, greedily by IoU."""
    ious = _compute_iou(_expand_boxes(boxes)[:, None], _expand_boxes(candidates)[None])
    matches = {}
    for _ in range(min(ious.shape)):
        row, column = divmod(int(ious.argmax()), len(candidates))
        if ious[row, column] < MIN_IOU:
            break
        matches[row] = column
        ious[row] = ious[:, column] = 0
    return matches


def _expand_boxes(boxes: Boxes) -> Boxes:
    margin = (boxes[:, 2:] - boxes[:, :2]) * BOX_MARGIN
    return boxes + np.hstack([-margin, margin])


def _compute_iou(first: Boxes, second: Boxes) -> NDArray[np.float64]:
    top_left = np.maximum(first[..., :2], second[..., :2])
    bottom_right = np.minimum(first[..., 2:], second[..., 2:])
    intersection = np.maximum(bottom_right - top_left, 0).prod(axis=-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) for boxes in (first, second)]
    return intersection / (areas[0] + areas[1] - intersection)
