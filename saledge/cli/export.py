"""`saledge export`."""

from pathlib import Path
from typing import Annotated

import typer

from saledge.cli import options
from saledge.cli.extras import require_train_extra


def run_export(
    checkpoints: Annotated[
        list[Path],
        typer.Argument(help="A .safetensors file of `saledge train`; or several, to average."),
    ],
    output_path: Annotated[Path, options.declare_output("The .onnx file to write.")],
) -> None:
    """Write a checkpoint as a self-describing ONNX model, checked against PyTorch."""
    with require_train_extra():
        from saledge.models.export import export_checkpoints

        difference = export_checkpoints(checkpoints, output_path)
    print(f"{output_path}: within {difference:.1e} of PyTorch")
