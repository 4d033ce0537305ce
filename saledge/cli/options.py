"""Options shared by several commands. Most mirror the arguments of `saledge.load`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from saledge.backends.registry import BACKENDS

T = TypeVar("T")
BACKEND_NAMES = ", ".join(BACKENDS)

Model = Annotated[
    str,
    typer.Option(
        "--model",
        metavar="MODEL",
        help="mcsnet-lite, mcsnet-vit, hanet-lite (RGB-D), or an .onnx or .engine file.",
    ),
]
Backend = Annotated[
    str,
    typer.Option("--backend", metavar="NAME", help=f"auto, or one of {BACKEND_NAMES}."),
]
Precision = Annotated[
    str,
    typer.Option(
        "--precision", metavar="NAME", help="fp32, fp16, int8, or auto: fp16 on a GPU, else fp32."
    ),
]
Size = Annotated[
    int | None,
    typer.Option("--size", help="An input size that the model supports. Smaller is faster."),
]
Calibration = Annotated[
    Path | None,
    typer.Option("--calibration", help="INT8 ranges from `saledge calibrate`."),
]
DepthScale = Annotated[
    float | None,
    typer.Option(
        "--depth-scale", help="Metres per unit of depth; else 16-bit is mm and float is metres."
    ),
]
Device = Annotated[int, typer.Option("--device", help="The GPU's index.")]
Threads = Annotated[int | None, typer.Option("--threads", help="The number of CPU threads.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]


def declare_output(description: str) -> Any:
    return typer.Option("--out", "-o", metavar="OUT", help=description)


def apply_overrides(recipe: T, **values: Any) -> T:
    """Return the dataclass `recipe` with the `values` that are not None."""
    return replace(recipe, **{k: v for k, v in values.items() if v is not None})  # type: ignore[type-var]
