"""The `saledge` command. Only the requested subcommand's module is imported."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Annotated

import typer

import saledge
from saledge.cli.console import print_error, print_warnings
from saledge.core.errors import SaledgeError
from saledge.media.source_names import redact_source_name

COMMANDS = (
    *("predict", "calibrate", "eval", "bench"),
    *("train", "label", "add-depth", "export", "build", "doctor"),
)
"""The command NAME is the function `run_NAME` in the module `saledge.cli.NAME`."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"saledge {saledge.__version__}")
        raise typer.Exit


def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Real-time salient object detection for the edge."""


def create_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_parse_global_options)
    for name in names:
        identifier = name.replace("-", "_")
        app.command(name)(resolve_name(f"saledge.cli.{identifier}:run_{identifier}"))
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    first_argument = sys.argv[1:2] if arguments is None else arguments[:1]
    app = create_app([name for name in first_argument if name in COMMANDS] or COMMANDS)
    with print_warnings():
        warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Also an InputError.
        try:
            return _run_app(app, arguments)
        except SaledgeError as error:
            print_error(error)
        except MemoryError:
            print_error("out of memory: use smaller inputs, or fewer --threads")
        except OSError as error:
            prefix = f"{redact_source_name(str(error.filename))}: " if error.filename else ""
            print_error(f"{prefix}{error.strerror or error}")
            _close_failed_stdout()
    return 1


def _run_app(app: typer.Typer, arguments: Sequence[str] | None) -> int:
    try:
        app(arguments, prog_name="saledge")  # Given None, it expands wildcards on Windows.
    except SystemExit as exit_request:
        sys.stdout.flush()
        return int(exit_request.code or 0)
    return 0


def _close_failed_stdout() -> None:
    """Close stdout if it cannot be flushed, so that Python does not fail again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()
