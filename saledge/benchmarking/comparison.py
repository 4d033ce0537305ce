"""Comparison of measurements with a latency budget, and with a baseline report."""

import math
from collections.abc import Iterator, Sequence

from saledge.benchmarking.latency import Measurement

PRECISION_ORDER = ("int8", "fp16", "fp32")
NOISE_DEVIATIONS = 3
MEMORY_TOLERANCE = 0.2
ACCURACY_TOLERANCE = 0.002
"""Of S-measure. Two builds of one engine do not give bit-identical maps."""


def select_best_within_budget(
    results: Sequence[Measurement], budget_ms: float
) -> dict[str, Measurement | None]:
    """For each frame size, the most accurate whose p99 meets the budget, or None."""
    frames = dict.fromkeys(result.configuration.frame_name for result in results)
    within_budget = [result for result in results if result.latency_ms.p99 <= budget_ms]
    return {
        frame: max(
            (result for result in within_budget if result.configuration.frame_name == frame),
            key=_get_ranking_key,
            default=None,
        )
        for frame in frames
    }


def _get_ranking_key(result: Measurement) -> tuple[float, ...]:
    """Without scores, size and then precision are proxies for accuracy."""
    if s_measure := result.accuracy.get("s_measure"):
        return s_measure, result.fps
    resolved = result.configuration
    return resolved.size or 0, PRECISION_ORDER.index(resolved.precision), result.fps


def find_baseline_result(
    result: Measurement, baseline: Sequence[Measurement]
) -> Measurement | None:
    """The same configuration; or failing that, the same on other weights of its architecture."""

    def get_match_key(candidate: Measurement) -> tuple[object, ...]:
        resolved = candidate.configuration
        return (
            candidate.architecture,
            resolved.backend,
            resolved.precision,
            resolved.size,
            resolved.frame,
            resolved.batch,
        )

    matches = [
        candidate for candidate in baseline if get_match_key(candidate) == get_match_key(result)
    ]
    return max(
        matches, key=lambda candidate: candidate.configuration == result.configuration, default=None
    )


def find_slowdowns(new: Measurement, old: Measurement, tolerance: float) -> Iterator[str]:
    """Where latency rose by more than both the noise and `tolerance`, a fraction of `old`'s."""
    for name in ("p50", "p95"):
        after, before = (getattr(candidate.latency_ms, name) for candidate in (new, old))
        noise = math.hypot(
            *(getattr(candidate.latency_ms, f"{name}_noise") for candidate in (new, old))
        )
        allowed = max(NOISE_DEVIATIONS * noise, tolerance * before)
        if after - before > allowed:
            yield f"{name} rose from {before:.2f} to {after:.2f} ms (noise allows {allowed:.2f})"


def find_regressions(
    new: Measurement, old: Measurement, tolerance: float, same_data: bool
) -> Iterator[str]:
    yield from find_slowdowns(new, old, tolerance)
    after, before = new.peak_memory_mib, old.peak_memory_mib
    if after and before and after > before * (1 + MEMORY_TOLERANCE):
        yield f"peak memory rose from {before:.0f} to {after:.0f} MiB"
    after, before = new.accuracy.get("s_measure"), old.accuracy.get("s_measure")
    if same_data and after is not None and before and after < before - ACCURACY_TOLERANCE:
        yield f"S-measure fell from {before:.4f} to {after:.4f}"
