"""The caller's iterable of frames or (frame, depth) pairs, as a source."""

import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any

from saledge.media.arrays import CurrentStreams
from saledge.media.frame import Frame
from saledge.streaming.source import Source, TimedFrames


class IterableSource(Source):
    name = "the iterable of frames"
    can_reconnect = False

    def __init__(
        self, items: Iterable[Any], to_frame: Callable[..., Frame], live: bool, fps: float
    ) -> None:
        self._items, self._to_frame, self._fps = items, to_frame, fps
        self.live = live
        self._caller_streams = CurrentStreams()

    def read_frames(self, stop: threading.Event) -> TimedFrames:
        # The reader thread's default CUDA streams are not ordered after the caller's pending work.
        self._caller_streams.make_current()
        items = iter(self._items)
        try:
            for index, item in enumerate(items):
                is_pair = isinstance(item, tuple | list) and len(item) == 2
                frame = self._to_frame(*item) if is_pair else self._to_frame(item)
                yield frame, None if self.live else index / self._fps
        finally:
            if isinstance(items, Generator):
                items.close()
