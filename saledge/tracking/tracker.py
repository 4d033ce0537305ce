"""`Tracker`, which holds all state across the frames of one source, and its result."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.detection.objects import SalientObject
from saledge.detection.protocol import FrameDetector
from saledge.detection.saliency import DEFAULT_THRESHOLD, MIN_AREA_FRACTION, Saliency
from saledge.media.frame import Frame
from saledge.media.video.info import VideoInfo
from saledge.runtime import tracking as object_ids
from saledge.tracking.smoothing import Smoother, check_timestamp


@dataclass(frozen=True)
class InferenceRequest:
    """The frame to run the detector on, and its position in the source."""

    frame: Frame
    index: int
    timestamp_s: float


class StreamResult(Saliency):
    """A `Saliency` with object ids and its position in a source."""

    key: Any = 0
    """The source's key in the dict, or its index in the list, that was passed to `stream`."""
    index: int
    """The frame's index in its source. Dropped frames are counted."""
    timestamp_s: float
    dropped: int
    """The number of this source's frames that have been dropped so far."""
    video_info = VideoInfo()
    tracked_objects: list[SalientObject]

    @cached_property
    def frame(self) -> NDArray[np.uint8]:
        """uint8 (H, W, 3) BGR, upright, converted from `source` on first use."""
        return self.source.to_bgr()

    def objects(
        self, threshold: float = DEFAULT_THRESHOLD, *, min_area_fraction: float = MIN_AREA_FRACTION
    ) -> list[SalientObject]:
        """As `Saliency.objects`, with ids. Objects are tracked at the default arguments."""
        if (threshold, min_area_fraction) == (DEFAULT_THRESHOLD, MIN_AREA_FRACTION):
            return list(self.tracked_objects)
        objects = super().objects(threshold, min_area_fraction=min_area_fraction)
        return object_ids.transfer_ids(objects, self.tracked_objects)


class Tracker:
    """Smooths the maps and assigns object ids across the frames of one source.

    Use one for each source, from one thread at a time. Several trackers may share a detector.
    A call runs `prepare_request`, the detector and `update_state`. Call those separately to batch
    the inference of several sources.
    """

    def __init__(self, detector: FrameDetector, smooth: bool = True) -> None:
        if not hasattr(detector, "as_frame"):
            raise InputError(f"detector must come from saledge.load(), got {detector!r}")
        self._detector = detector
        self._smoother = Smoother() if smooth else None
        self._id_matcher = object_ids.Tracker()
        self._start_s: float | None = None
        self._next_index = self._result_count = 0

    def __call__(
        self,
        frame: Any,
        depth: Any = None,
        *,
        timestamp_s: float | None = None,
        **format_options: Any,
    ) -> StreamResult:
        """Detect in the source's next frame. The result borrows `frame` and `depth`.

        Args:
            frame, depth: As in a call of the detector.
            timestamp_s: The capture time. The default is the time since the first call.
            format_options: The detector's `pixel_format`, `matrix` and `full_range`.
        """
        request = self.prepare_request(frame, depth, timestamp_s=timestamp_s, **format_options)
        return self.update_state(request, self._detector(request.frame))

    def prepare_request(
        self,
        frame: Any,
        depth: Any = None,
        *,
        timestamp_s: float | None = None,
        index: int | None = None,
        **format_options: Any,
    ) -> InferenceRequest:
        """Validate the next frame, and return the request for it.

        `index` defaults to the previous request's plus 1. A skipped index, or a request that never
        reaches `update_state`, counts as a dropped frame.
        """
        if timestamp_s is None:
            now_s = time.monotonic()
            if self._start_s is None:
                self._start_s = now_s
            timestamp_s = now_s - self._start_s
        check_timestamp(timestamp_s)
        if index is None:
            index = self._next_index
        elif index < self._next_index:
            raise InputError(f"index must be at least {self._next_index}, got {index!r}")
        validated_frame = self._detector.as_frame(frame, depth, **format_options)
        self._next_index = index + 1
        return InferenceRequest(validated_frame, index, timestamp_s)

    def update_state(self, request: InferenceRequest, saliency: Saliency) -> StreamResult:
        """Apply the detector's result for `request.frame`. Pass the requests in index order."""
        if self._smoother:
            saliency = self._smoother(saliency, request.timestamp_s)
            if self._smoother.at_cut:
                self._id_matcher.forget()
        result = StreamResult(saliency.source, saliency.prediction)
        result.index, result.timestamp_s = request.index, request.timestamp_s
        result.dropped = request.index - self._result_count
        objects = Saliency.objects(result)
        result.tracked_objects = self._id_matcher.update(objects, request.timestamp_s)
        self._result_count += 1
        return result
