"""A whole run of `saledge bench`: the sweep, then the baseline and budget checks."""

import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from saledge.benchmarking import comparison
from saledge.benchmarking.latency import Measurement, Settings, measure_in_subprocess
from saledge.benchmarking.report import REPORT_NAME, BenchReport
from saledge.benchmarking.sweep import Sweep, load_labelled_samples, run_sweep
from saledge.core.errors import BackendError, InputError
from saledge.evaluation.score_report import check_output_directory
from saledge.media.datasets import Sample

RUNS_FOR_P99 = 100

Progress = Callable[[Iterable[Measurement], int, str], Iterable[Measurement]]


@dataclass(frozen=True)
class Checks:
    """The conditions that make a run fail."""

    budget_ms: float | None = None
    baseline: Path | None = None
    tolerance: float = 0.1


def run_bench(
    sweep: Sweep,
    settings: Settings,
    checks: Checks,
    data: Path | None = None,
    limit: int | None = None,
    output_directory: Path | None = None,
    progress: Progress = lambda results, *_: results,
) -> BenchReport:
    """`output_directory` is for the report, and must be outside the input directories."""
    report_path = output_directory and (output_directory / REPORT_NAME).resolve()
    if checks.baseline and report_path == checks.baseline.resolve():
        raise InputError(
            f"the report in --out {output_directory} would replace --baseline {checks.baseline}"
        )
    if limit and not data:
        raise InputError(f"--limit requires --data, got --limit {limit} alone")
    if checks.budget_ms is not None and not 0 < checks.budget_ms < float("inf"):
        raise InputError(f"--budget-ms must be finite and above 0, got {checks.budget_ms}")
    if checks.budget_ms and settings.runs < RUNS_FOR_P99:
        raise InputError(
            f"--budget-ms requires at least {RUNS_FOR_P99} runs, got --runs {settings.runs}"
        )
    baseline = BenchReport.read(checks.baseline) if checks.baseline else None
    configurations = sweep.list_configurations(settings)
    samples, unreadable = load_labelled_samples(sweep.models, data, limit)
    if output_directory is not None:
        check_output_directory(output_directory, list(chain(*samples.values())))
    measured = run_sweep(configurations, settings, samples)
    results = list(progress(measured, len(configurations), "Timing"))
    if not results:
        raise BackendError(f"all {len(configurations)} configurations failed")
    scored = f"{len(samples[sweep.models[0]])} images of {data.resolve().name}" if data else None
    report = _add_failures(BenchReport.from_results(results, settings, scored), unreadable)
    if missing := len(configurations) - len(results):
        report = _add_failures(
            report, [f"{missing} of {len(configurations)} configurations failed"]
        )
    if baseline:
        report = _compare_with_baseline(report, baseline, checks.tolerance, settings, samples)
    return _check_budget(report, checks.budget_ms) if checks.budget_ms else report


def _add_failures(report: BenchReport, failures: Iterable[str]) -> BenchReport:
    return replace(report, failures=(*report.failures, *failures))


def _check_budget(report: BenchReport, budget_ms: float) -> BenchReport:
    best = comparison.select_best_within_budget(report.results, budget_ms)
    failures = []
    for frame in (frame for frame in best if best[frame] is None):
        candidates = [each for each in report.results if each.configuration.frame_name == frame]
        fastest = min(candidates, key=lambda each: each.latency_ms.p99)
        failures.append(
            f"nothing meets {budget_ms:g} ms at p99: the fastest, {fastest.configuration}, takes "
            f"{fastest.latency_ms.p99:.2f} ms"
        )
    chosen = {frame: result.configuration if result else None for frame, result in best.items()}
    return _add_failures(replace(report, budget_ms=budget_ms, best=chosen), failures)


def _compare_with_baseline(
    report: BenchReport,
    baseline: BenchReport,
    tolerance: float,
    settings: Settings,
    samples: dict[str, list[Sample]],
) -> BenchReport:
    if baseline.hardware != report.hardware:
        warnings.warn(f"the baseline ran on other hardware: {baseline.hardware}", stacklevel=1)
    baseline_results = [
        comparison.find_baseline_result(result, baseline.results) for result in report.results
    ]
    if not any(baseline_results):
        return _add_failures(report, ["the baseline holds none of these configurations"])
    results, failures = [], []
    for new, old in zip(report.results, baseline_results, strict=True):
        resolved = new.configuration
        if old is None:
            warnings.warn(f"the baseline does not hold {resolved}", stacklevel=1)
        else:
            # Another program can slow a whole run, so a slowdown counts only if it happens twice.
            if any(comparison.find_slowdowns(new, old, tolerance)):
                with suppress(BackendError):  # On failure, keep the first measurement.
                    repeated = measure_in_subprocess(
                        resolved, settings, samples[resolved.model], False
                    )
                    new = replace(repeated, accuracy=new.accuracy)
            found = comparison.find_regressions(new, old, tolerance, baseline.data == report.data)
            failures += [f"{resolved}: {regression}" for regression in found]
        results.append(new)
    return _add_failures(replace(report, results=tuple(results)), failures)
