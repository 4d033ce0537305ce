"""`saledge calibrate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from saledge.calibration.recipe import (
    DEFAULT_DISAGREEMENT,
    DEFAULT_S_DROP,
    CalibrationRecipe,
    read_recipe,
)
from saledge.cli import options
from saledge.core.errors import InputError

_MAX_DROP_HELP = (
    f"The budget: S-measure lost where DATA has masks (default {DEFAULT_S_DROP}), else the mean "
    f"absolute difference from the FP32 model (default {DEFAULT_DISAGREEMENT})."
)


def run_calibrate(
    model: Annotated[str, typer.Argument(help="A bundled model's name, or an .onnx file.")],
    data: Annotated[
        Path, typer.Argument(help="A directory of images, a data set, or a video file.")
    ],
    output_path: Annotated[
        Path,
        options.declare_output("The table, .json. The .html report gets the same stem."),
    ],
    max_drop: Annotated[float | None, typer.Option(help=_MAX_DROP_HELP)] = None,
    min_int8: Annotated[
        float | None,
        typer.Option(
            help=f"The minimum fraction of INT8 MACs (default {CalibrationRecipe.min_int8})."
        ),
    ] = None,
    frames: Annotated[
        int | None,
        typer.Option(help=f"The maximum frame count (default {CalibrationRecipe.frames})."),
    ] = None,
    size: Annotated[
        list[int] | None, typer.Option(help="An input size. Repeat it for several.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(help="A TOML file of settings, which these options override.")
    ] = None,
    depth_scale: options.DepthScale = None,
    threads: options.Threads = None,
) -> None:
    """Find INT8 ranges on your own footage, and measure the accuracy loss."""
    from saledge.calibration.output import calibrate_to_file

    settings = options.apply_overrides(
        read_recipe(recipe) if recipe else CalibrationRecipe(),
        max_drop=max_drop,
        min_int8=min_int8,
        frames=frames,
        sizes=tuple(size) if size else None,
        depth_scale=depth_scale,
    )
    if recipe and output_path.resolve() == recipe.resolve():
        raise InputError(f"--out {output_path} is also the --recipe file: choose another name")
    result, report = calibrate_to_file(model, data, settings, output_path, threads, _print_stage)
    print(f"{result.format_summary()}\nwrote {output_path} and {report}")


def _print_stage(stage: str) -> None:
    print(f"{stage}...", file=sys.stderr)
