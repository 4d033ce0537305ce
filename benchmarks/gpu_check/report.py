"""The check's one report, in Markdown."""

import math
from dataclasses import dataclass, field
from typing import Any

LOG_LINES = 80


@dataclass
class StepResult:
    step: str
    status: str
    """passed, failed, timed out or skipped."""
    seconds: float = 0
    summary: str = ""
    log: str = ""
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def is_successful(self) -> bool:
        return self.status in ("passed", "skipped")


def render_report(machine: dict[str, str], results: list[StepResult]) -> str:
    """The logs come first, so that a terminal is left showing the tables."""
    lines = ["# saledge GPU check", ""]
    for result in results:
        if result.log:
            tail = result.log.splitlines()[-LOG_LINES:]
            lines += [f"## Log of {result.step}", "", *(f"    {line}" for line in tail), ""]
    lines += _format_table("Machine", ("", ""), list(machine.items()))
    steps = [(o.step, o.status, f"{o.seconds:.0f}", o.summary) for o in results]
    lines += _format_table("Steps", ("Step", "Result", "Seconds", ""), steps)
    rows = [row for result in results for row in result.rows]
    differences = [_format_difference(row) for row in rows if "outlier_fraction" in row]
    header = ("Worst frame", "Mean, in levels", "Outlier pixels", "Load check's limits")
    lines += _format_table("Differences from the CPU", header, differences)
    timings = [_format_timing(row) for row in rows if "outlier_fraction" not in row]
    lines += _format_table("Timings", ("Median", "Measured", "H100 target", ""), timings)
    return "\n".join(lines)


def _format_difference(row: dict[str, Any]) -> tuple[str, ...]:
    limits = "{}, {:.1%}".format(*row["limits"])
    return row["name"], f"{row['value']:.3f}", f"{row['outlier_fraction']:.3%}", limits


def _format_timing(row: dict[str, Any]) -> tuple[str, ...]:
    value, unit = row["value"], row["unit"]
    measured = f"{value:,.0f} {unit}" if value >= 1000 else f"{value:.3g} {unit}"
    low, high = row.get("at_least", -math.inf), row.get("at_most", math.inf)
    if math.isinf(low) and math.isinf(high):
        return row["name"], measured, "", ""
    target = f"<= {high:,} {unit}" if math.isinf(low) else f">= {low:,} {unit}"
    return row["name"], measured, target, "met" if low <= value <= high else "MISSED"


def _format_table(title: str, header: tuple[str, ...], rows: list[Any]) -> list[str]:
    cells = [header, ["---"] * len(header), *rows]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return [f"## {title}", "", *lines, ""]
