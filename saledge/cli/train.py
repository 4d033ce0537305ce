"""`saledge train`."""

from pathlib import Path
from typing import Annotated

import typer

from saledge.cli import options
from saledge.cli.extras import require_train_extra


def run_train(
    recipe: Annotated[str, typer.Argument(help="A bundled recipe's name, or a TOML file.")],
    data: Annotated[Path, typer.Option(help="images/ and masks/, or a data set's own layout.")],
    output_directory: Annotated[Path, options.declare_output("The run's directory.")],
    extra: Annotated[
        list[Path] | None,
        typer.Option(help="An additional data set to train on, such as `label` writes."),
    ] = None,
    start_from: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="A model to fine-tune.")
    ] = None,
    epochs: Annotated[int | None, typer.Option(help="Overrides the recipe's value.")] = None,
    seed: Annotated[int | None, typer.Option(help="Overrides the recipe's value.")] = None,
    workers: Annotated[int, typer.Option(min=0, help="Processes that prepare batches.")] = 0,
    cache_gb: Annotated[float, typer.Option(min=0, help="Memory for decoded images.")] = 1,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from saledge.training.recipe import load_recipe

    settings = options.apply_overrides(
        load_recipe(recipe), start_from=start_from, epochs=epochs, seed=seed
    )
    with require_train_extra():
        from saledge.training import loop

        print(
            loop.train_model(
                settings,
                data,
                output_directory,
                extra=extra or (),
                workers=workers,
                cache_gb=cache_gb,
            )
        )
