"""The options of each part of the sweep, and the rows that it returns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.result_files import Row

Size = tuple[int, int]
"""Width and height."""
Column = dict[str, Any]
"""Cells, by their row's name."""


@dataclass(frozen=True)
class Options:
    sizes: list[Size]
    counts: list[int]
    largest: Size
    work: Path
    models: list[str]
    """Parts that time a single model use the first."""


def format_size(size: Size) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, size))


def create_cell(elapsed: float, baseline: float, scale: float = 1000) -> list[float]:
    """From seconds; by default to milliseconds."""
    return [round(elapsed * scale, 3), round(baseline * scale, 3)]


def transpose_columns(heading: str, columns: Mapping[str, Column]) -> list[Row]:
    """`heading` is that of the first column, which holds the row names."""
    names = dict.fromkeys(name for column in columns.values() for name in column)
    return [{heading: name} | {key: columns[key].get(name) for key in columns} for name in names]


def measure_each_size(
    heading: str, options: Options, measure: Callable[[Size], Column]
) -> list[Row]:
    return transpose_columns(heading, {format_size(size): measure(size) for size in options.sizes})
