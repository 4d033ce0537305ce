"""`saledge add-depth`."""

from pathlib import Path
from typing import Annotated

import typer

from saledge.cli import options
from saledge.cli.extras import require_train_extra


def run_add_depth(
    labelled: Annotated[Path, typer.Argument(help="A set with images/ and masks/.")],
    pairs: Annotated[Path, typer.Option(help="Real images/ and depths/, with or without masks.")],
    output_directory: Annotated[Path, options.declare_output("A new directory for the RGB-D set.")],
    recipe: Annotated[
        str, typer.Option(help="The recipe that names the teacher, and the excluded images.")
    ] = "mcsnet-lite",
    epochs: Annotated[int, typer.Option(min=1, help="Training epochs of the depth head.")] = 30,
) -> None:
    """Estimate depth for a labelled set, so that it can train an RGB-D model."""
    from saledge.training.recipe import load_recipe

    settings = load_recipe(recipe)
    with require_train_extra():
        from saledge.training.labelling import depth_estimates

        image_count = depth_estimates.add_depth(labelled, pairs, output_directory, settings, epochs)
    print(f"{output_directory}: {image_count} images with estimated depth")
