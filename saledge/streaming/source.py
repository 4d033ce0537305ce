"""The protocol that every frame source implements."""

import threading
from collections.abc import Generator
from typing import Protocol, runtime_checkable

from saledge.media.frame import Frame
from saledge.media.video.info import VideoInfo

TimedFrames = Generator[tuple[Frame, float | None], None, None]
"""(frame, timestamp_s) pairs. A timestamp of None is replaced by the time of arrival."""


class DamagedVideoWarning(UserWarning):
    """A file is truncated or corrupt. Every frame that could be decoded has been delivered."""


@runtime_checkable
class Source(Protocol):
    """A frame source for `Detector.stream`. Subclass it, and implement `read_frames`.

    The attributes default to those of a camera. `live` and `video_info` may change until the
    first frame is yielded.
    """

    name: str = "camera"
    """Shown in errors and logs, so it must not contain credentials."""
    live: bool | None = True
    """Whether only the newest frame is kept. None means unknown until the source is open."""
    can_reconnect: bool = True
    """Whether `read_frames` is called again when a live source ends or raises `InputError`."""
    supports_depth: bool = True
    """If False, an RGB-D model rejects the source without opening it."""
    reuses_buffers: bool = True
    """Whether a yielded frame's arrays may be overwritten later. If so, the stream copies them."""
    video_info: VideoInfo = VideoInfo()
    damage: str | None = None
    """Set by a non-live source that lost data: the text after `name` in a `DamagedVideoWarning`."""

    def read_frames(self, stop: threading.Event) -> TimedFrames:
        """Open the source, yield its upright frames, and release it in a `finally` block.

        The generator runs on a reader thread, and is closed when the stream ends. `stop` is set
        at that time too, to interrupt a long wait. Report a failure by raising `InputError`.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement read_frames(stop)")
