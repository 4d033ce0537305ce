"""`saledge predict`."""

import warnings
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated

import typer

import saledge
from saledge.cli import options
from saledge.cli.console import ProgressDisplay, print_error, print_warning, print_warnings
from saledge.core.bundled import DEFAULT_MODEL
from saledge.outputs.jobs import Callbacks, Job
from saledge.outputs.registry import DEFAULT_KIND, DEFAULT_THRESHOLD, OUTPUT_KINDS


def _check_kind(name: str) -> str:
    if name not in OUTPUT_KINDS:
        raise typer.BadParameter(f"must be one of {', '.join(OUTPUT_KINDS)}, got {name!r}")
    return name


Sources = Annotated[
    list[str],
    typer.Argument(metavar="SOURCE", help="Images, directories, videos, URLs or camera indices."),
]
Destination = Annotated[
    str,
    options.declare_output("A directory; a file, for one source; or - to print JSON Lines."),
]
Kind = Annotated[
    str,
    typer.Option("--output", metavar="KIND", callback=_check_kind, help=", ".join(OUTPUT_KINDS)),
]
Depth = Annotated[
    Path | None, typer.Option(help="A depth file, or a directory with the images' file stems.")
]
Threshold = Annotated[float, typer.Option(help="The minimum probability for mask and json.")]
Background = Annotated[
    str | None,
    typer.Option(metavar="#RRGGBB|IMAGE", help="For --output replace. The default is green."),
]
Smooth = Annotated[bool, typer.Option(help="Smooth a video's maps over time.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="In a directory, also replace files not from saledge.")
]


def run_predict(
    sources: Sources,
    destination: Destination,
    kind: Kind = DEFAULT_KIND,
    depth: Depth = None,
    threshold: Threshold = DEFAULT_THRESHOLD,
    background: Background = None,
    smooth: Smooth = True,
    overwrite: Overwrite = False,
    model: options.Model = DEFAULT_MODEL,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    size: options.Size = None,
    calibration: options.Calibration = None,
    depth_scale: options.DepthScale = None,
    device: options.Device = 0,
    threads: options.Threads = None,
) -> None:
    """Find the salient objects in images, directories and video."""
    from saledge.cli.signals import stop_on_signals
    from saledge.outputs.execution import divide_threads, execute_plan
    from saledge.outputs.planning import create_plan
    from saledge.streaming.source import DamagedVideoWarning

    plan = create_plan(
        sources,
        destination,
        kind,
        threshold=threshold,
        background=background,
        depth=depth,
        overwrite=overwrite,
        protected_paths=(model, calibration),
    )
    for error in plan.source_errors:
        print_error(error)
    if not plan.jobs:
        raise typer.Exit(1)
    worker_count, network_thread_count = divide_threads(plan, threads)
    detector = saledge.load(
        model,
        backend=backend,
        precision=precision,
        size=size,
        calibration=calibration,
        depth_scale=depth_scale,
        device=device,
        threads=network_thread_count,
    )
    with detector, print_warnings() as categories, closing(ProgressDisplay()) as display:
        warnings.simplefilter("always", DamagedVideoWarning)
        callbacks = Callbacks(display.update, print_error)
        with stop_on_signals(callbacks.stop) if plan.video_jobs else nullcontext():
            execute_plan(plan, detector, callbacks, smooth=smooth, worker_count=worker_count)
    for job in plan.video_jobs:
        _print_video_warnings(job)
    if callbacks.stop.is_set():
        raise KeyboardInterrupt
    if plan.source_errors or DamagedVideoWarning in categories or any(j.error for j in plan.jobs):
        raise typer.Exit(1)


def _print_video_warnings(job: Job) -> None:
    if job.dropped_frame_count:
        print_warning(f"dropped {job.dropped_frame_count} frames of {job.name}")
    if job.is_interrupted and job.frame_count and job.output_path:
        print_warning(f"stopped early: {job.output_path} has the first {job.frame_count} frames")
