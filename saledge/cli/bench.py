"""`saledge bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from saledge.cli import options
from saledge.cli.console import exit_on_failures, track_progress
from saledge.core.bundled import DEFAULT_MODEL


def _declare_list_option(flag: str, choices: str) -> Any:
    return typer.Option(flag, metavar="A,B", help=choices)


Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model", metavar="MODEL", help="A bundled name or a file. Repeat it to compare."
    ),
]
Backends = Annotated[
    str | None, _declare_list_option("--backend", f"auto, all, or any of {options.BACKEND_NAMES}.")
]
Precisions = Annotated[
    str | None, _declare_list_option("--precision", "auto, all, or any of fp32, fp16, int8.")
]
Sizes = Annotated[
    str | None, _declare_list_option("--size", "auto, all, or sizes that the model supports.")
]
Frames = Annotated[str, _declare_list_option("--frame", "WIDTHxHEIGHT, 720p, 1080p, 4k or 8k.")]
Batches = Annotated[str, _declare_list_option("--batch", "Frames per call.")]
Runs = Annotated[int, typer.Option("--runs", min=1, help="Timed calls.")]
WarmUp = Annotated[int, typer.Option("--warm-up", min=0, help="Calls before the timed ones.")]
Data = Annotated[Path | None, typer.Option("--data", help="A labelled set, to add accuracy.")]
Limit = Annotated[int | None, typer.Option("--limit", min=1, help="Score only this many images.")]
Budget = Annotated[
    float | None,
    typer.Option(
        "--budget-ms",
        help="Name the most accurate configuration with a p99 within this, or fail. Back end, "
        "precision and size then default to all.",
    ),
]
Baseline = Annotated[
    Path | None, typer.Option("--baseline", help="Fail on a regression from this JSON report.")
]
Tolerance = Annotated[
    float, typer.Option("--tolerance", min=0, help="A slowdown under this fraction always passes.")
]
OutputDirectory = Annotated[
    Path | None, options.declare_output("A directory for bench.json and bench.png.")
]


def run_bench(
    model: Models = None,
    backend: Backends = None,
    precision: Precisions = None,
    size: Sizes = None,
    frame: Frames = "1080p",
    batch: Batches = "1",
    runs: Runs = 200,
    warm_up: WarmUp = 20,
    data: Data = None,
    limit: Limit = None,
    budget_ms: Budget = None,
    baseline: Baseline = None,
    tolerance: Tolerance = 0.1,
    output_directory: OutputDirectory = None,
    calibration: options.Calibration = None,
    depth_scale: options.DepthScale = None,
    device: options.Device = 0,
    threads: options.Threads = None,
    as_json: options.Json = False,
) -> None:
    """Measure latency, load time and memory on this device."""
    from saledge.benchmarking import bench
    from saledge.benchmarking.latency import Settings
    from saledge.benchmarking.report import BENCH_REPORT_FORMAT
    from saledge.benchmarking.sweep import Sweep

    default_choice = "auto" if budget_ms is None else "all"
    models = model or [DEFAULT_MODEL]
    sweep = Sweep(
        models,
        backend or default_choice,
        precision or default_choice,
        size or default_choice,
        frame,
        batch,
    )
    settings = Settings(runs, warm_up, calibration, depth_scale, device, threads)
    checks = bench.Checks(budget_ms, baseline, tolerance)
    report = bench.run_bench(sweep, settings, checks, data, limit, output_directory, track_progress)
    print(BENCH_REPORT_FORMAT.to_json(report) if as_json else report.format_text())
    if output_directory is not None:
        report.save(output_directory)
    exit_on_failures(report.failures)
