"""`saledge eval`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

import saledge
from saledge.cli import options
from saledge.cli.console import exit_on_failures, print_warning, track_progress
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.errors import InputError

Data = Annotated[
    list[Path],
    typer.Argument(help="A directory with images/ and masks/, or a benchmark. Several are pooled."),
]
Maps = Annotated[
    Path | None, typer.Option("--maps", help="Score this directory of stored maps, not a model.")
]
OutputDirectory = Annotated[
    Path | None,
    options.declare_output("A directory for scores.json, curves.png and worst.png."),
]
Limit = Annotated[
    int | None, typer.Option("--limit", min=1, help="Score only this many, evenly spaced.")
]
Worst = Annotated[
    int, typer.Option("--worst", min=1, max=300, help="How many images worst.png shows.")
]


def run_eval(
    data: Data,
    maps: Maps = None,
    output_directory: OutputDirectory = None,
    limit: Limit = None,
    worst: Worst = 12,
    model: options.Model = DEFAULT_MODEL,
    backend: options.Backend = "auto",
    precision: options.Precision = "auto",
    size: options.Size = None,
    calibration: options.Calibration = None,
    depth_scale: options.DepthScale = None,
    device: options.Device = 0,
    as_json: options.Json = False,
) -> None:
    """Score a model, or a directory of maps, against a labelled set."""
    from saledge.evaluation.evaluate import EvaluationOptions, evaluate_detector, evaluate_maps
    from saledge.evaluation.score_report import SCORE_REPORT_FORMAT

    settings = EvaluationOptions(limit, output_directory, track_progress)
    model_options = (model, backend, precision, size, calibration)
    with ExitStack() as stack:
        if maps is None:
            detector = saledge.load(
                model,
                backend=backend,
                precision=precision,
                size=size,
                calibration=calibration,
                depth_scale=depth_scale,
                device=device,
                threads=1,  # One image per core is faster than all cores on one image.
            )
            report = evaluate_detector(stack.enter_context(detector), model, data, settings)
        elif len(data) > 1 or model_options != (DEFAULT_MODEL, "auto", "auto", None, None):
            raise InputError(
                f"--maps {maps} requires exactly one DATA (got {len(data)}) and no --model, "
                "--backend, --precision, --size or --calibration"
            )
        else:
            report = evaluate_maps(maps, data[0], settings)
        print(SCORE_REPORT_FORMAT.to_json(report.summary()) if as_json else report.format_text())
        if output_directory is not None:
            report.save(output_directory, worst)
    if report.scores.max_level == 1:
        print_warning("no map has a level above 1: maps are read as probability x 255")
    exit_on_failures(report.scores.failures)
