"""Errors, warnings and progress, which all go to stderr."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import typer

if TYPE_CHECKING:
    from saledge.outputs import Progress

T = TypeVar("T")


def print_error(message: object) -> None:
    _print_line(f"error: {message}")


def print_warning(message: object) -> None:
    _print_line(f"warning: {message}")


def _print_line(text: str) -> None:
    # A file name may contain line breaks or terminal escape sequences.
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), file=sys.stderr)


def exit_on_failures(failures: Iterable[object]) -> None:
    """Print each failure, and exit with status 1 if there is any."""
    failures = list(failures)
    for failure in failures:
        print_error(failure)
    if failures:
        raise typer.Exit(1)


@contextmanager
def print_warnings() -> Iterator[set[type[Warning]]]:
    """Print each Python warning as one line, and yield the set of the categories printed."""
    categories: set[type[Warning]] = set()

    def show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        print_warning(message)
        categories.add(category)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield categories


def _create_progress_bar(*columns: Any) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(
        *columns, console=console, refresh_per_second=4, transient=True, redirect_stdout=False
    )


def track_progress(items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Yield `items`, with a progress bar if there are several and stderr is a terminal."""
    if total < 2 or not sys.stderr.isatty():
        yield from items
        return
    with _create_progress_bar() as bar:
        yield from bar.track(items, total, description=description)


class ProgressDisplay:
    """One progress bar for each running task of `saledge.outputs`, if stderr is a terminal."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty()
        self._bar: Any = None
        self._task_ids: dict[str, int] = {}

    def update(self, progress: "Progress") -> None:
        if not self._is_terminal or (progress.unit, progress.total_count) == ("images", 1):
            return
        if self._bar is None:
            from rich.progress import BarColumn, TextColumn, TimeRemainingColumn

            self._bar = _create_progress_bar(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                TextColumn(f"{{task.completed:.0f}} {progress.unit}"),
                TimeRemainingColumn(),
            )
            self._bar.start()
        if progress.name not in self._task_ids:
            self._task_ids[progress.name] = self._bar.add_task(progress.name, total=None)
        task_id = self._task_ids[progress.name]
        self._bar.update(task_id, completed=progress.completed_count, total=progress.total_count)
        if progress.is_finished:
            del self._task_ids[progress.name]
            if not self._task_ids:
                self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None
