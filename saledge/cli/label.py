"""`saledge label`."""

from pathlib import Path
from typing import Annotated

import typer

import saledge
from saledge.cli import options
from saledge.cli.extras import require_train_extra
from saledge.core.bundled import DEFAULT_MODEL


def run_label(
    footage: Annotated[Path, typer.Argument(help="A directory of photos, or a video file.")],
    data: Annotated[Path, typer.Option(help="A labelled set, from which the teacher learns.")],
    output_directory: Annotated[
        Path, options.declare_output("A new directory for images/ and masks/.")
    ],
    recipe: Annotated[
        str, typer.Option(help="The recipe that names the teacher and splits the labelled set.")
    ] = "mcsnet-lite",
    epochs: Annotated[int, typer.Option(min=1, help="Training epochs of the teacher's head.")] = 6,
    model: options.Model = DEFAULT_MODEL,
    backend: options.Backend = "auto",
    size: options.Size = None,
) -> None:
    """Label footage with a DINOv2 teacher, to train a small model on your own scenes."""
    from saledge.training.recipe import load_recipe

    settings = load_recipe(recipe)
    with require_train_extra(), saledge.load(model, backend=backend, size=size) as detector:
        from saledge.training.labelling import masks as labelling

        image_count = labelling.label_footage(
            footage, data, output_directory, settings, detector, epochs
        )
    print(f"{output_directory}: {image_count} model-labelled images")
