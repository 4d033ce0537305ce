"""A whole run of `saledge eval`: from a detector or stored maps to a `ScoreReport`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saledge.evaluation import scoring
from saledge.evaluation.score_report import ScoreReport, check_output_directory
from saledge.media.datasets import Sample, find_maps, select_evenly

if TYPE_CHECKING:
    from saledge.api.detector import Detector


@dataclass(frozen=True)
class EvaluationOptions:
    limit: int | None = None
    output_directory: Path | None = None
    """Where the report will be saved. It must be outside the input directories."""
    progress: Callable[[Iterable[Any], int, str], Iterable[Any]] = lambda outcomes, *_: outcomes
    """Wraps the outcomes, given their count and a description."""


def evaluate_detector(
    detector: "Detector", model_name: str, data: Sequence[Path], options: EvaluationOptions
) -> ScoreReport:
    samples = [each for root in data for each in scoring.find_model_samples(detector.info, root)]
    settings = {key: getattr(detector, key) for key in ("backend", "precision", "size")}
    source = partial(scoring.predict_pair, detector)
    return _evaluate_samples(source, samples, data, {"model": model_name, **settings}, options)


def evaluate_maps(maps: Path, data: Path, options: EvaluationOptions) -> ScoreReport:
    samples, subject = find_maps(data, maps), {"maps": str(maps)}
    return _evaluate_samples(scoring.read_stored_pair, samples, [data], subject, options)


def _evaluate_samples(
    source: scoring.Source,
    samples: list[Sample],
    data: Sequence[Path],
    subject: Mapping[str, Any],
    options: EvaluationOptions,
) -> ScoreReport:
    if options.output_directory is not None:
        check_output_directory(options.output_directory, samples)
    samples = select_evenly(samples, options.limit)
    scores = scoring.score_samples(
        source,
        samples,
        continue_on_error=True,
        progress=lambda outcomes: options.progress(outcomes, len(samples), "Scoring"),
    )
    return ScoreReport(scores, data, subject, source)
