"""The public entry point, which plans the jobs and executes them."""

import os
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from saledge.core.errors import SaledgeError
from saledge.outputs.jobs import Callbacks, Job, Progress, ignore_progress, raise_error
from saledge.outputs.registry import DEFAULT_KIND, DEFAULT_THRESHOLD

if TYPE_CHECKING:
    from saledge.api.detector import Detector

SourceName = str | int | os.PathLike[str]


def write_outputs(
    detector: "Detector",
    sources: SourceName | Iterable[SourceName],
    destination: str | os.PathLike[str],
    kind: str = DEFAULT_KIND,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    background: str | os.PathLike[str] | None = None,
    depth: str | os.PathLike[str] | None = None,
    smooth: bool = True,
    overwrite: bool = False,
    worker_count: int | None = None,
    on_progress: Callable[[Progress], object] | None = None,
    on_error: Callable[[SaledgeError], object] | None = None,
    stop: threading.Event | None = None,
) -> list[Job]:
    """Write the files that `saledge predict` writes, and return one `Job` per image or video.

    Args:
        detector: A detector from `saledge.load`.
        sources: One or several images, directories of images, videos, URLs or camera indices.
        destination: A directory; a file, for one source; or "-" for JSON Lines on stdout.
        kind: `map`, `mask`, `cutout`, `overlay`, `blur`, `replace`, `json`, or a registered name.
        threshold: The minimum probability of an object's pixel, for `mask` and `json`.
        background: For `replace`: `#rrggbb` or the path of an image. The default is green.
        depth: For images: a depth file, or a directory with the images' layout and stems.
        smooth: Whether to smooth a video's maps over time.
        overwrite: Whether files in a directory that saledge cannot regenerate may be replaced.
        worker_count: The number of images processed concurrently. The default is one per core.
        on_progress: Called with a `Progress` before, during and after each task.
        on_error: Called with a failed source's error; the other sources then continue. Without
            it, the first error is raised. Invalid arguments, a full disk and a failed video
            output are always raised.
        stop: When set, ends the run. A partly written video is finalised and playable.
    """
    from saledge.outputs.execution import execute_plan
    from saledge.outputs.planning import create_plan

    callbacks = Callbacks(
        on_progress or ignore_progress, on_error or raise_error, stop or threading.Event()
    )
    plan = create_plan(
        sources,
        destination,
        kind,
        threshold=threshold,
        background=background,
        depth=depth,
        overwrite=overwrite,
    )
    for error in plan.source_errors:
        callbacks.on_error(error)
    execute_plan(plan, detector, callbacks, smooth=smooth, worker_count=worker_count)
    return plan.jobs
