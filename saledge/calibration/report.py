"""A calibration's report: one HTML file, with no script and no external resources."""

import base64
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.calibration.search import CalibrationRun, WorstFrame
from saledge.calibration.trials import Trial
from saledge.core.errors import OutputError
from saledge.core.files import write_atomically

TITLE = "INT8 calibration of"
FORM_NAMES = {"fp32": "FP32", "cpu": "INT8, CPU form", "tensorrt": "INT8, TensorRT form"}
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .8rem .15rem 0; text-align: left; overflow-wrap: anywhere }
.plot { width: 100%; font-size: 12px } .plot td { padding-block: 0; white-space: nowrap }
.plot td:nth-child(2) { width: 50% } .bar { height: 10px; background: #4c78a8 }
.bar.float { background: #e4772e } .met { color: #1a7f37 } .missed { color: #c62828 }
img { width: 100%; display: block }
"""


class _Html(str):
    """Trusted markup. Every other string is escaped when it is added to an element."""


def require_replaceable(path: Path) -> None:
    """The user named only the table, so the report may replace nothing but another report."""
    if path.exists() and not (path.is_file() and f"<title>{TITLE}".encode() in path.read_bytes()):
        raise OutputError(f"the report would replace {path}: choose another name for the table")


def write_report(calibration: CalibrationRun, model_name: str, data_name: str, path: Path) -> None:
    result = calibration.result
    outcome = "met" if result.meets_budget else "missed"
    measured = result.table.measured
    skipped = ", ".join(f"{count} {reason}" for reason, count in calibration.skipped.items())
    title = f"{TITLE} {model_name}"
    head = _render_tag(
        "head",
        _Html('<meta charset="utf-8">'),
        _render_tag("title", title),
        _render_tag("style", _Html(STYLE)),
    )
    body = _render_tag(
        "body",
        _render_tag("h1", title),
        _render_tag(
            "p",
            _render_tag("b", f"Budget {outcome}. ", css_class=outcome),
            f"{result.format_summary()}.",
        ),
        _render_tag(
            "p",
            f"From {data_name}: {measured['calibration_frames']} frames gave the ranges, and "
            f"{measured['held_out_frames']} held out gave the figures. Skipped: {skipped}.",
        ),
        _render_tag("h2", f"The {result.metric_name}, with its standard error"),
        _render_trials("Size", ((str(size), trial) for size, trial in result.trials.items())),
        *_render_methods(calibration),
        *_render_sensitivities(calibration),
        _render_tag("h2", "The worst held-out frames"),
        _render_worst_frames(calibration.worst_frames),
    )
    page = f'<!doctype html>\n<html lang="en">{head}{body}</html>\n'
    # A file's name need not be valid Unicode.
    write_atomically(path, page.encode(errors="replace"))


def _render_methods(calibration: CalibrationRun) -> list[_Html]:
    kept = calibration.result.table.method
    rows = (
        (f"{name} (kept)" if name == kept else name, t) for name, t in calibration.methods.items()
    )
    note = (
        f"Each with the same {calibration.comparison_float_layer_count} layers in float. "
        "The one that disagrees least with FP32 is kept."
    )
    return [_render_tag("h2", "Methods"), _render_tag("p", note), _render_trials("Method", rows)]


def _render_trials(heading: str, trials: Iterable[tuple[str, Trial]]) -> _Html:
    rows = [
        (
            name,
            *(f"{loss.drop:.4f} ± {loss.standard_error:.4f}" for loss in trial.losses.values()),
            f"{trial.disagreement:.4f}",
        )
        for name, trial in trials
    ]
    return _render_table(
        (heading, FORM_NAMES["cpu"], FORM_NAMES["tensorrt"], "Worse disagreement"), rows
    )


def _render_sensitivities(calibration: CalibrationRun) -> list[_Html]:
    max_sensitivity = max(*calibration.sensitivities.values(), 1e-9)
    rows = []
    for name, value in calibration.sensitivities.items():
        precision = "float" if name in calibration.result.table.float_layers else "int8"
        bar = _Html(
            f'<div class="bar {precision}" style="width: {value / max_sensitivity:.1%}"></div>'
        )
        rows.append(
            (
                name,
                bar,
                f"{value:.5f}",
                f"{calibration.multiply_add_fractions[name]:.2%}",
                precision,
            )
        )
    return [
        _render_tag("h2", "Sensitivity"),
        _render_tag("p", "The disagreement with FP32 when one layer alone is INT8."),
        _render_table(("Layer", "", "Disagreement", "Multiply-adds", "Runs in"), rows, "plot"),
    ]


def _render_worst_frames(frames: Sequence[WorstFrame]) -> _Html:
    rows: list[Sequence[str]] = []
    for frame in frames:
        images = map(_render_image, (frame.image[:, :, ::-1], *frame.maps.values()))
        rows.append(
            [
                _render_tag(
                    "div", _render_tag("p", frame.name), _render_tag("p", f"{frame.drop:.4f}")
                ),
                *images,
            ]
        )
    return _render_table(
        ("Frame and drop", "", *(FORM_NAMES[form] for form in frames[0].maps)), rows
    )


def _render_image(pixels: NDArray[np.uint8]) -> _Html:
    """From (H, W) grey or (H, W, 3) BGR."""
    data = base64.b64encode(cv2.imencode(".jpg", pixels)[1].tobytes()).decode()
    return _Html(f'<img alt="" src="data:image/jpeg;base64,{data}">')


def _render_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], css_class: str = ""
) -> _Html:
    lines = [_render_tag("tr", *(_render_tag("td", cell) for cell in row)) for row in rows]
    return _render_tag(
        "table",
        _render_tag("tr", *(_render_tag("th", text) for text in headings)),
        *lines,
        css_class=css_class,
    )


def _render_tag(name: str, *children: str, css_class: str = "") -> _Html:
    inner = "".join(child if isinstance(child, _Html) else escape(child) for child in children)
    opening = f'{name} class="{css_class}"' if css_class else name
    return _Html(f"<{opening}>{inner}</{name}>")
