"""The benchmarks' results: one JSON file in benchmarks/results/ per table of docs/benchmarks.md.

A file maps a run's key to its `command`, `hardware` and `rows`. Saving a run replaces the run with
the same key and keeps the others, so each model can be measured separately.
"""

import argparse
import json
import platform
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2
import onnxruntime

from saledge.benchmarking.report import get_cpu_name
from saledge.compiler.int8.packed import detect_int16_saturation
from saledge.core.bundled import DEFAULT_MODEL

RESULTS_DIRECTORY = Path(__file__).with_name("results")

Row = Mapping[str, Any]
"""Cells by column heading. A cell is a string, a rounded number, None, `[time, baseline time]` or
`[mean, lower bound, upper bound]`."""


def create_parser(description: str, model: str | None = DEFAULT_MODEL) -> argparse.ArgumentParser:
    """A parser with `--save`, and with `--model` unless the default `model` is None."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--save", action="store_true", help="write to benchmarks/results/")
    if model:
        parser.add_argument("--model", default=model, help="a bundled name or an .onnx file")
    return parser


def get_model_name(model: str) -> str:
    return Path(model).name.removesuffix(".onnx")


def round_value(value: Any, decimals: int) -> float:
    """A JSON number from any scalar, without negative zero."""
    return round(float(value), decimals) + 0.0


def report_rows(
    table: str, key: str, rows: Iterable[Row], save: bool, packages: Sequence[str] = ()
) -> None:
    """Print `rows`. With `save`, also store them as the run `key` of `table`.

    The versions of `packages` are recorded with the hardware.
    """
    rows = list(rows)
    print(f"{table}\n\n{format_markdown(rows)}\n", flush=True)
    if save:
        hardware = ", ".join([_describe_hardware(), *(f"{x} {version(x)}" for x in packages)])
        run = {"command": _get_command(), "hardware": hardware, "rows": rows}
        write_runs(table, read_runs(table) | {key: run})


def read_runs(table: str) -> dict[str, dict[str, Any]]:
    path = RESULTS_DIRECTORY / f"{table}.json"
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def read_rows(table: str) -> list[Row]:
    return [row for run in read_runs(table).values() for row in run["rows"]]


def write_runs(table: str, runs: Mapping[str, Mapping[str, Any]]) -> None:
    text = json.dumps(runs, indent=1, ensure_ascii=False, allow_nan=False)
    text = re.sub(r"\n {4,}|\n {3}(?=})", " ", text)  # One line per row, for readable diffs.
    (RESULTS_DIRECTORY / f"{table}.json").write_text(f"{text}\n", encoding="utf-8")


def format_markdown(rows: Sequence[Row]) -> str:
    """A table without its empty columns. A column's numbers all get its largest decimal count."""
    columns = []
    for heading in dict.fromkeys(heading for row in rows for heading in row):
        cells = [row.get(heading) for row in rows]
        if any(cell is not None for cell in cells):
            decimals = max(map(_count_decimals, cells))
            columns.append([heading, "---", *(_format_cell(cell, decimals) for cell in cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def format_time(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _count_decimals(cell: Any) -> int:
    if isinstance(cell, list) and len(cell) == 3:
        return max(map(_count_decimals, cell))
    return max(0, -Decimal(str(cell)).as_tuple().exponent) if isinstance(cell, float) else 0


def _format_cell(cell: Any, decimals: int) -> str:
    match cell:
        case None | str():
            return cell or ""
        case [time, baseline]:
            return f"{format_time(time)} ({format_time(baseline)})"
        case [mean, low, high]:
            return f"{mean:+.{decimals}f} ({low:+.{decimals}f} to {high:+.{decimals}f})"
    return f"{cell:,.{decimals}f}"


def _get_command() -> str:
    """The running command, with each existing path reduced to its last component."""
    specification = sys.modules["__main__"].__spec__
    module = specification.name if specification else f"benchmarks.{Path(sys.argv[0]).stem}"
    arguments = [Path(text).name if Path(text).exists() else text for text in sys.argv[1:]]
    return shlex.join(["python", "-m", module.removesuffix(".__main__"), *arguments])


def _describe_hardware() -> str:
    vnni = " without VNNI" if detect_int16_saturation() else ""
    return (
        f"{cv2.getNumberOfCPUs()} cores of {get_cpu_name()}{vnni}, "
        f"Python {'.'.join(platform.python_version_tuple()[:2])}, "
        f"ONNX Runtime {onnxruntime.__version__}, OpenCV {cv2.__version__}"
    )
