"""The records that planning, execution and the caller's callbacks exchange."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from saledge.core.errors import SaledgeError


@dataclass(eq=False)
class Job:
    """One image or video, its output file and, after execution, its outcome."""

    source: str = field(repr=False)
    """A URL may contain credentials: log `name` instead."""
    name: str
    """`source` without credentials, unique among the jobs."""
    output_path: Path | None
    """None for stdout."""
    depth_paths: tuple[Path, ...] | None = None
    """The depth files that match an image, or None if `depth` was not given."""
    frame_count: int = 0
    """The number of frames written: 1 for an image."""
    dropped_frame_count: int = 0
    is_interrupted: bool = False
    """Whether `stop` ended a video before its last frame."""
    error: SaledgeError | None = None


@dataclass(frozen=True)
class Progress:
    """The state of one task: all the images, or one video."""

    name: str
    """The video's `Job.name`, or "images"."""
    unit: Literal["images", "frames"]
    completed_count: int
    total_count: int | None
    """None if the length is unknown."""
    is_finished: bool = False


def raise_error(error: SaledgeError) -> None:
    raise error


def ignore_progress(progress: Progress) -> None:
    pass


@dataclass(frozen=True)
class Callbacks:
    """The callbacks run on the thread that executes the plan. Any thread may set `stop`."""

    on_progress: Callable[[Progress], object] = ignore_progress
    on_error: Callable[[SaledgeError], object] = raise_error
    stop: threading.Event = field(default_factory=threading.Event)
