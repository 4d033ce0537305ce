"""Running a plan's jobs: images on a thread pool, then videos through `Detector.stream`."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

from saledge.api.detector import Detector
from saledge.backends.cpu import get_default_thread_count
from saledge.core.errors import InputError, OutputError, SaledgeError
from saledge.media.source_names import classify_source
from saledge.outputs.jobs import Callbacks, Job, Progress
from saledge.outputs.planning import Plan
from saledge.outputs.registry import Renderer
from saledge.outputs.sinks import JsonLinesSink, VideoSink, write_image_result

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


def divide_threads(plan: Plan, thread_count: int | None) -> tuple[int, int | None]:
    """Return `worker_count` for `execute_plan` and `threads` for `saledge.load`.

    One image per core has a higher throughput than all cores on one image.
    """
    core_count = get_default_thread_count() if thread_count is None else thread_count
    worker_count = 1 if plan.video_jobs else min(core_count, len(plan.image_jobs))
    return (worker_count, core_count // worker_count) if worker_count > 1 else (1, thread_count)


def execute_plan(
    plan: Plan,
    detector: Detector,
    callbacks: Callbacks,
    *,
    smooth: bool = True,
    worker_count: int | None = None,
) -> None:
    """Write the outputs, and record each job's outcome in it."""
    if worker_count is None:
        worker_count = get_default_thread_count()
    if not isinstance(worker_count, int) or worker_count < 1:
        raise InputError(f"worker_count must be a positive integer, got {worker_count!r}")
    if detector.info.needs_depth and any(job.depth_paths is None for job in plan.jobs):
        raise InputError(
            f"model {detector.info.architecture} is an RGB-D model and requires depth (--depth)"
        )
    if plan.image_jobs:
        _process_images(detector, plan.image_jobs, plan.renderer, callbacks, worker_count)
    # Files run sequentially. The other sources may never end, so they run concurrently.
    file_jobs = [job for job in plan.video_jobs if classify_source(job.source) == "file"]
    live_jobs = [job for job in plan.video_jobs if job not in file_jobs]
    for jobs in [*([job] for job in file_jobs), live_jobs]:
        if jobs and not callbacks.stop.is_set():
            _process_videos(detector, jobs, plan.renderer, callbacks, smooth)


def _process_images(
    detector: Detector, jobs: list[Job], renderer: Renderer, callbacks: Callbacks, worker_count: int
) -> None:
    def process_image(job: Job) -> Job:
        try:
            write_image_result(job, renderer, detector(Path(job.source), _get_depth_path(job)))
            job.frame_count = 1
        except SaledgeError as error:
            if _is_fatal_output_error(error, job):
                raise
            # Only the message is kept: a traceback would keep the decoded image in memory.
            job.error = type(error)(
                str(error) if job.name in str(error) else f"{job.name}: {error}"
            )
        return job

    def report_progress(completed_count: int, is_finished: bool = False) -> None:
        callbacks.on_progress(Progress("images", "images", completed_count, len(jobs), is_finished))

    # Decoding, inference and encoding all release the GIL, so the workers overlap, and memory
    # holds one image per worker.
    completed_count = 0
    report_progress(completed_count)
    with ThreadPoolExecutor(worker_count) as pool:
        try:
            for job in () if callbacks.stop.is_set() else pool.map(process_image, jobs):
                if job.error:
                    callbacks.on_error(job.error)
                completed_count += 1
                report_progress(completed_count)
                if callbacks.stop.is_set():
                    break
        finally:
            pool.shutdown(cancel_futures=True)
    report_progress(completed_count, is_finished=True)


def _get_depth_path(job: Job) -> Path | None:
    if job.depth_paths is None:
        return None
    if len(job.depth_paths) != 1:
        matches = " and ".join(map(str, job.depth_paths)) or "none"
        raise InputError(f"depth must contain one file with the image's stem, got {matches}")
    return job.depth_paths[0]


def _is_fatal_output_error(error: SaledgeError, job: Job) -> bool:
    """Whether the remaining jobs would fail with the same error."""
    if not isinstance(error, OutputError) or job.output_path is None:
        return False
    is_disk_full = getattr(error.__cause__, "errno", None) in DISK_FULL_ERRNOS
    return is_disk_full or not os.access(job.output_path.parent, os.W_OK)


def _process_videos(
    detector: Detector, jobs: list[Job], renderer: Renderer, callbacks: Callbacks, smooth: bool
) -> None:
    total_counts: dict[Job, int | None] = dict.fromkeys(jobs)

    def report_error(job: Job, error: SaledgeError) -> None:
        job.error = error
        callbacks.on_error(error)

    def report_progress(job: Job, is_finished: bool = False) -> None:
        progress = Progress(job.name, "frames", job.frame_count, total_counts[job], is_finished)
        callbacks.on_progress(progress)

    try:
        sources = {job: job.source for job in jobs}
        results = detector.stream(sources, smooth, on_error=report_error, stop=callbacks.stop)
    except InputError as error:
        return report_error(jobs[0], error)
    sink_class = JsonLinesSink if renderer.kind.content == "json" else VideoSink
    sinks = {job: sink_class(job, renderer) for job in jobs}
    with ExitStack() as stack:
        for job, sink in sinks.items():
            job.is_interrupted = True  # Until the loop ends, so that it holds after an exception.
            stack.callback(sink.close)
            report_progress(job)
        for result in stack.enter_context(closing(results)):
            job = result.key
            sinks[job].write(result)
            job.frame_count, job.dropped_frame_count = job.frame_count + 1, result.dropped
            total_counts[job] = result.video_info.frame_count
            report_progress(job)
        for job in jobs:
            job.is_interrupted = callbacks.stop.is_set()
    for job in jobs:
        report_progress(job, is_finished=True)
