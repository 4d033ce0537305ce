"""A reader thread and a bounded frame queue for one source."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from saledge.core.errors import InputError
from saledge.media.arrays import as_cupy, is_on_gpu
from saledge.media.frame import Frame
from saledge.streaming.source import Source

QUEUE_CAPACITY = 4
MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S = 0.1, 5.0
MAX_DRIFT_S = 2.0
"""A live timestamp whose step differs from the local clock's by more is a discontinuity."""

logger = logging.getLogger("saledge")


@dataclass(frozen=True)
class QueuedFrame:
    frame: Frame
    index: int
    timestamp_s: float
    arrival_s: float
    """On the clock of `time.monotonic`."""


class Feed:
    """A non-live source blocks on a full queue. A live one keeps one frame, and reconnects.

    `queue`, `has_ended` and `error` are guarded by `condition`, which a stream's feeds share.
    """

    def __init__(
        self,
        source: Source,
        to_frame: Callable[[Any], Frame],
        condition: threading.Condition,
        timeout_s: float,
        reconnect_s: float,
    ) -> None:
        self.source = source
        self.queue: deque[QueuedFrame] = deque()
        self.has_ended = False
        self.error: BaseException | None = None
        self.frame_interval_s = 1 / 30
        """The moving average of the time between a live source's frames."""
        self._to_frame, self._condition = to_frame, condition
        self._timeout_s, self._reconnect_s = timeout_s, reconnect_s
        self._stop = threading.Event()
        self._frame_count = 0
        self._last_popped_index = -1
        self._last_timestamp_s, self._last_arrival_s = -math.inf, time.monotonic()
        self._clock_offset_s: float | None = None
        self._thread = threading.Thread(target=self._run_reader, name="saledge-read", daemon=True)
        self._thread.start()

    def pop_frame(self) -> QueuedFrame:
        queued = self.queue.popleft()
        self._last_popped_index = queued.index
        return queued

    def wait_for_newer_frame(self) -> None:
        """If the consumer is already dropping frames, wait for one that is nearly due.

        RTSP already adds one frame of latency: the H.264 parser buffers each until the next starts.
        """
        queued = self.queue[0]
        age_in_frames = (time.monotonic() - queued.arrival_s) / self.frame_interval_s
        if queued.index - self._last_popped_index > 2 and 1 / 3 < age_in_frames < 1.5:
            self._condition.wait_for(
                lambda: self.has_ended or self.queue[0] is not queued, self.frame_interval_s
            )

    def stop(self) -> None:
        with self._condition:
            self._stop.set()
            self._condition.notify_all()

    def join(self) -> None:
        # A read cannot be interrupted. The built-in sources time out, but the caller's may block
        # indefinitely: its thread then exits when the read returns.
        if self._thread is not threading.current_thread():
            self._thread.join(2 * self._timeout_s + 1)

    def end_if_stalled(self) -> None:
        """End a live source that is blocked in a read, which its own thread cannot detect."""
        stall_timeout_s = self._timeout_s
        if self.source.can_reconnect:
            stall_timeout_s += 2 * self._timeout_s + self._reconnect_s
        idle_s = time.monotonic() - self._last_arrival_s
        if self.source.live and not self.has_ended and idle_s > stall_timeout_s:
            self.error = InputError(
                f"{self.source.name} sent no frame for {idle_s:.1f} s "
                f"(timeout_s={self._timeout_s:g})"
            )
            self.has_ended = True
            self._stop.set()

    def _run_reader(self) -> None:
        failure = None
        try:
            self._read_with_retries()
        except BaseException as error:  # re-raised on the consumer's thread, whatever its type
            failure = error
        with self._condition:
            self.error, self.has_ended = self.error or failure, True
            self._condition.notify_all()

    def _read_with_retries(self) -> None:
        source, delay_s, deadline_s = self.source, MIN_RETRY_DELAY_S, math.inf
        while not self._stop.is_set():
            previous_frame_count, reason = self._frame_count, "end of stream"
            try:
                self._enqueue_frames()
            except InputError as error:
                # Before the first frame, retries would hide a wrong address or password.
                if not (source.live and source.can_reconnect and self._frame_count):
                    raise
                reason = str(error)
            if self._stop.is_set() or not source.can_reconnect:
                return
            if not self._frame_count:
                raise InputError(f"{source.name} has no frames")
            if not source.live:
                return
            if self._frame_count > previous_frame_count:
                delay_s, deadline_s = MIN_RETRY_DELAY_S, time.monotonic() + self._reconnect_s
            wait_s = min(delay_s, deadline_s - time.monotonic())
            if wait_s <= 0:
                raise InputError(
                    f"lost {source.name}, and could not reconnect within "
                    f"reconnect_s={self._reconnect_s:g} ({reason})"
                )
            logger.warning("lost %s: trying again in %.1f s", source.name, wait_s)
            self._stop.wait(wait_s)
            delay_s = min(2 * delay_s, MAX_RETRY_DELAY_S)

    def _enqueue_frames(self) -> None:
        self._clock_offset_s = None
        with closing(self.source.read_frames(self._stop)) as items:
            for item in items:
                frame, source_timestamp_s = self._validate_item(item)
                now_s = time.monotonic()
                timestamp_s = self._map_timestamp(source_timestamp_s, now_s)
                with self._condition:
                    if self.source.live:
                        self.queue.clear()
                    self.queue.append(QueuedFrame(frame, self._frame_count, timestamp_s, now_s))
                    self._frame_count += 1
                    self._last_timestamp_s, self._last_arrival_s = timestamp_s, now_s
                    self._condition.notify_all()
                    self._condition.wait_for(
                        lambda: len(self.queue) < QUEUE_CAPACITY or self._stop.is_set()
                    )
                if self._stop.is_set():
                    return

    def _validate_item(self, item: object) -> tuple[Frame, float | None]:
        if not (isinstance(item, tuple) and len(item) == 2):
            raise InputError(
                f"read_frames of {self.source.name} must yield (frame, timestamp_s) pairs, "
                f"got {type(item).__name__}"
            )
        frame = self._to_frame(item[0])
        if self.source.reuses_buffers:
            frame = replace(frame, pixels=_copy_array(frame.pixels), depth=_copy_array(frame.depth))
        return frame, item[1]

    def _map_timestamp(self, source_timestamp_s: float | None, now_s: float) -> float:
        """Live timestamps start at 0, keep the source's spacing, and continue on reconnection."""
        if not self.source.live and source_timestamp_s is not None:
            return source_timestamp_s
        last_s = self._last_timestamp_s
        timestamp_s = last_s + max(now_s - self._last_arrival_s, 1e-4) if self._frame_count else 0.0
        if source_timestamp_s is not None:
            if self._clock_offset_s is not None:
                shifted_s = source_timestamp_s + self._clock_offset_s
                if shifted_s > last_s and abs(shifted_s - timestamp_s) < MAX_DRIFT_S:
                    timestamp_s = shifted_s
            self._clock_offset_s = timestamp_s - source_timestamp_s
        if self._frame_count:
            step_s = min(timestamp_s - last_s, 2 * self.frame_interval_s)
            self.frame_interval_s += (step_s - self.frame_interval_s) / 8
        return timestamp_s


def _copy_array(array: Any) -> Any:
    if array is None:
        return None
    if not is_on_gpu(array):
        return np.array(array, order="C")
    import cupy

    view = as_cupy(array)
    with view.device:
        copy = view.copy()
        cupy.cuda.get_current_stream().synchronize()
    return copy
