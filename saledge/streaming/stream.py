"""The implementation of `Detector.stream`: ordered results from one or several sources."""

import atexit
import math
import os
import threading
import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from saledge.core.errors import InputError, SaledgeError
from saledge.detection.protocol import FrameDetector
from saledge.media.arrays import get_shape, is_array
from saledge.media.frame import Frame
from saledge.media.source_names import is_video
from saledge.streaming.feed import Feed
from saledge.streaming.iterable import IterableSource
from saledge.streaming.registry import create_source
from saledge.streaming.scheduler import Scheduler
from saledge.streaming.source import DamagedVideoWarning, Source
from saledge.tracking.tracker import StreamResult, Tracker


@dataclass(frozen=True)
class StreamOptions:
    smooth: bool
    live: bool | None
    fps: float
    timeout_s: float
    reconnect_s: float
    on_error: Callable[[Any, SaledgeError], object] | None
    stop: threading.Event | None

    def __post_init__(self) -> None:
        for name, value in (("fps", self.fps), ("timeout_s", self.timeout_s)):
            if not (isinstance(value, Real) and 0 < value < math.inf):
                raise InputError(f"{name} must be a positive finite number, got {value!r}")
        if not (isinstance(self.reconnect_s, Real) and self.reconnect_s >= 0):
            raise InputError(f"reconnect_s must be a number >= 0, got {self.reconnect_s!r}")


def create_stream(
    detector: FrameDetector, source: Any, options: StreamOptions, format_options: dict[str, Any]
) -> Generator[StreamResult, None, None]:
    """Validate the arguments now. The sources are opened on the first iteration."""
    to_frame = partial(detector.as_frame, **format_options)
    sources = {
        key: _resolve_source(item, to_frame, options) for key, item in _assign_keys(source).items()
    }
    for resolved in sources.values():
        if detector.info.needs_depth and not resolved.supports_depth:
            raise InputError(
                f"{detector.info.architecture} is an RGB-D model, and source {resolved.name} has "
                "no depth: stream (frame, depth) pairs, or use an RGB model"
            )
    return _generate_results(detector, sources, to_frame, options)


def _assign_keys(source: Any) -> Mapping[Hashable, Any]:
    if isinstance(source, Mapping):
        return source
    if isinstance(source, list | tuple) and _is_source_list(source):
        return dict(enumerate(source))
    return {0: source}


def _is_source_list(items: Sequence[Any]) -> bool:
    """One recognised source suffices, since another video may have an unlisted suffix."""
    return all(isinstance(item, str | int | os.PathLike | Source) for item in items) and any(
        is_video(item) or isinstance(item, Source) for item in items
    )


def _resolve_source(item: Any, to_frame: Callable[..., Frame], options: StreamOptions) -> Source:
    if isinstance(item, str | int | os.PathLike):
        return create_source(item, options.live, options.timeout_s)
    if isinstance(item, Source):
        return item
    if not isinstance(item, Iterable) or (is_array(item) and len(get_shape(item)) < 3):
        raise InputError(
            "source must be a video path, a camera index, a URL, a GStreamer pipeline, a "
            f"saledge.Source or an iterable of frames, got {type(item).__name__}"
        )
    return IterableSource(item, to_frame, bool(options.live), options.fps)


def _generate_results(
    detector: FrameDetector,
    sources: dict[Hashable, Source],
    to_frame: Callable[..., Frame],
    options: StreamOptions,
) -> Generator[StreamResult, None, None]:
    if any(source.live is not False for source in sources.values()):
        # Warm up: the first two inferences allocate memory, which would delay the live frames.
        for _ in range(2):
            detector(np.zeros((2, 2, 3), np.uint8), np.ones((2, 2), np.uint16))
    stop = options.stop or threading.Event()
    scheduler = Scheduler(detector, stop)
    # A thread that is still inside FFmpeg at interpreter shutdown can crash the process.
    atexit.register(scheduler.close)
    try:
        keys = {}
        for key, source in sources.items():
            tracker = Tracker(detector, options.smooth)
            feed = Feed(
                source, to_frame, scheduler.condition, options.timeout_s, options.reconnect_s
            )
            scheduler.add_feed(feed, tracker)
            keys[feed] = key
        for feed, result in scheduler.generate_events():
            if stop.is_set():
                return
            if result is None:
                _report_feed_end(feed, keys[feed], options)
            else:
                result.key, result.video_info = keys[feed], feed.source.video_info
                yield result
    finally:
        atexit.unregister(scheduler.close)
        scheduler.close()


def _report_feed_end(feed: Feed, key: Hashable, options: StreamOptions) -> None:
    if isinstance(feed.error, SaledgeError) and options.on_error:
        options.on_error(key, feed.error)
    elif feed.error:
        raise feed.error
    elif feed.source.damage and not feed.source.live:
        warnings.warn(f"{feed.source.name} {feed.source.damage}", DamagedVideoWarning, 3)
