"""A calibration run that writes its range table and its report."""

import os
from pathlib import Path

from saledge.calibration.recipe import CalibrationRecipe
from saledge.calibration.report import require_replaceable, write_report
from saledge.calibration.search import CalibrationResult, Progress, calibrate
from saledge.compiler.int8.table import write_ranges
from saledge.core.errors import InputError
from saledge.core.files import stage_atomic_write
from saledge.core.model_file import open_model


def calibrate_to_file(
    model: str | Path,
    data: Path,
    recipe: CalibrationRecipe,
    table_path: Path,
    threads: int | None = None,
    progress: Progress = lambda _: None,
) -> tuple[CalibrationResult, Path]:
    """Returns the result and the report's path. A missed budget writes no table, and raises."""
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, got {threads}")
    # os.path.isdir returns False on a permission error, where Path.is_dir may raise.
    if table_path.suffix.lower() != ".json" or os.path.isdir(table_path):  # noqa: PTH112
        raise InputError(f"-o must name a .json file, got {table_path}")
    # A missed budget has a separate report, so that an existing table keeps its own.
    met_path, missed_path = table_path.with_suffix(".html"), table_path.with_suffix(".missed.html")
    require_replaceable(met_path)
    require_replaceable(missed_path)
    model_file = open_model(model)
    with stage_atomic_write(table_path) as staged_path:
        staged_path.touch()  # An unwritable directory must fail before the search, not after it.
        staged_path.unlink()
        run = calibrate(model_file, data, recipe, threads, progress)
        report_path = met_path if run.result.meets_budget else missed_path
        write_report(run, model_file.path.name, data.resolve().name, report_path)
        run.result.require_budget(
            f"See {report_path}; raise --max-drop, lower --min-int8, or fine-tune with a QAT recipe"
        )
        write_ranges(run.result.table, staged_path)
    return run.result, report_path
