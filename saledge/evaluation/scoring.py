"""Scoring a detector, or a directory of stored maps, on a labelled dataset."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.core.model_info import ModelInfo
from saledge.evaluation.metrics import Floats, LevelHistogram
from saledge.evaluation.weighted_f import compute_weighted_f
from saledge.media.datasets import Sample, find_samples, read_sample, read_sample_mask
from saledge.media.image.masks import MIN_PALETTE_LEVEL, is_opaque_greyscale
from saledge.media.image.reading import decode_image
from saledge.media.resize import enlarge

if TYPE_CHECKING:
    from saledge.api.detector import Detector

Pair = tuple[NDArray[np.uint8], NDArray[np.bool_]]
"""A map and a mask, both (H, W)."""
Source = Callable[[Sample], Pair]

MASK_THRESHOLD_LEVEL = 128
"""The lowest level above a probability of 0.5."""
MAX_WORKERS = 8
METRICS = {
    "mae": "MAE",
    "s_measure": "S-measure",
    "max_f": "max F",
    "mean_f": "mean F",
    "adaptive_f": "adaptive F",
    "weighted_f": "weighted F",
    "max_e": "max E",
    "mean_e": "mean E",
    "adaptive_e": "adaptive E",
    "iou": "IoU",
    "pr_auc": "PR AUC",
    "roc_auc": "ROC AUC",
}
"""The keys of a summary, and their names in a table."""


class Curves(NamedTuple):
    """Each is float64 (256,), by the lowest level that is classified as salient."""

    precision: Floats
    recall: Floats
    false_positive_rate: Floats
    f_measure: Floats
    e_measure: Floats


@dataclass
class Scores:
    """Every image's metrics, and the sums of their curves."""

    samples: list[Sample] = field(default_factory=list)
    image_metrics: list[dict[str, float]] = field(default_factory=list)
    """For each sample. An area under a curve is absent where the mask leaves it undefined."""
    failures: list[str] = field(default_factory=list)
    """Why each sample that is not in `samples` could not be scored."""
    curve_sums: Floats = field(default_factory=lambda: np.zeros((len(Curves._fields), 256)))

    def add_sample(self, sample: Sample, image_metrics: dict[str, float], curves: Curves) -> None:
        self.samples.append(sample)
        self.image_metrics.append(image_metrics)
        self.curve_sums += curves

    @property
    def curves(self) -> Curves:
        return Curves(*self.curve_sums / len(self.samples))

    @property
    def max_level(self) -> int:
        """The brightest pixel of any map."""
        return int(np.flatnonzero(self.curves.recall + self.curves.false_positive_rate)[-1])

    def each(self, metric: str) -> Floats:
        """One metric, for each image that has it."""
        return np.array([values[metric] for values in self.image_metrics if metric in values])

    def summary(self) -> dict[str, float | None]:
        """The dataset's metrics: means over its images, and the peaks of the mean curves."""
        peaks = {"max_f": self.curves.f_measure.max(), "max_e": self.curves.e_measure.max()}
        columns = {
            key: np.array([peaks[key]]) if key in peaks else self.each(key) for key in METRICS
        }
        return {key: float(x.mean()) if x.size else None for key, x in columns.items()}

    def find_worst_indices(self, count: int) -> list[int]:
        """The indices in `samples` of the images with the lowest S-measure, worst first."""
        return [int(index) for index in np.argsort(self.each("s_measure"), kind="stable")[:count]]


def score_pair(
    saliency: NDArray[np.uint8], mask: NDArray[np.bool_]
) -> tuple[dict[str, float], Curves]:
    """Every metric and curve of one uint8 (H, W) map against a bool (H, W) mask."""
    histogram = LevelHistogram(saliency, mask)
    confusion, adaptive = histogram.compute_confusion(), histogram.compute_adaptive_level()
    curves = Curves(*(getattr(confusion, name) for name in Curves._fields))
    image_metrics = {
        "mae": histogram.compute_mae(),
        "s_measure": histogram.compute_s_measure(),
        "mean_f": curves.f_measure.mean(),
        "adaptive_f": curves.f_measure[adaptive],
        "weighted_f": compute_weighted_f(saliency, mask),
        "mean_e": curves.e_measure.mean(),
        "adaptive_e": curves.e_measure[adaptive],
        "iou": confusion.iou[MASK_THRESHOLD_LEVEL],
    }
    background, foreground = histogram.counts
    if foreground.any():
        image_metrics["pr_auc"] = curves.precision @ foreground / foreground.sum()
    if foreground.any() and background.any():
        # The chance that an object pixel outranks a background pixel, with ties as halves.
        outranking = curves.recall - foreground / (2 * foreground.sum())
        image_metrics["roc_auc"] = outranking @ background / background.sum()
    return {key: float(value) for key, value in image_metrics.items()}, curves


def score_samples(
    source: Source,
    samples: Sequence[Sample],
    *,
    continue_on_error: bool = False,
    progress: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Scores:
    """Score each sample, on several threads. `progress` wraps the stream of outcomes.

    With `continue_on_error`, an unreadable file is recorded in `failures` instead of raised.
    """

    def score_sample(sample: Sample) -> tuple[dict[str, float], Curves] | InputError:
        try:
            return score_pair(*source(sample))
        except InputError as error:
            if not continue_on_error:
                raise
            return InputError(str(error))  # without the traceback, which holds the pixels

    scores, pool = Scores(), ThreadPoolExecutor(get_worker_count())
    try:
        for sample, outcome in zip(samples, progress(pool.map(score_sample, samples)), strict=True):
            if isinstance(outcome, InputError):
                scores.failures.append(str(outcome))
            else:
                scores.add_sample(sample, *outcome)
    finally:
        pool.shutdown(cancel_futures=True)
    if not scores.samples:
        raise InputError(next(iter(scores.failures), "samples is empty: no images to score"))
    return scores


def find_model_samples(info: ModelInfo, root: Path) -> list[Sample]:
    """A labelled directory's samples, with depth if this model takes it."""
    samples = find_samples(root, with_depth=info.needs_depth)
    if info.needs_depth and samples[0].depth is None:
        raise InputError(f"{info.architecture} requires depth, but {root} has no depths/")
    return samples


def score_detector(detector: "Detector", samples: Iterable[Sample]) -> Scores:
    return score_samples(partial(predict_pair, detector), list(samples))


def predict_pair(detector: "Detector", sample: Sample) -> Pair:
    """The detector's map for a sample, at its mask's size."""
    frame, mask = read_sample(sample)
    return _resize_to_mask(detector(frame).map, mask)


def read_stored_pair(sample: Sample) -> Pair:
    """The stored map that is the sample's `image`, at its mask's size."""
    saliency = read_map(sample)
    return _resize_to_mask(saliency, read_sample_mask(sample, saliency.shape))


def read_map(sample: Sample) -> NDArray[np.uint8]:
    """uint8 (H, W). A cut-out's map is its alpha."""
    photo = decode_image(sample.image)
    if photo.pixel_format == "gray":
        return photo.pixels
    has_alpha = photo.pixel_format == "bgra" and photo.pixels[:, :, 3].min() < 255
    if has_alpha and not is_opaque_greyscale(photo.pixels):
        return np.ascontiguousarray(photo.pixels[:, :, 3])
    if np.ptp(photo.pixels[::8, ::8, :3], axis=2).max() > MIN_PALETTE_LEVEL:
        raise InputError(f"{sample.image} is coloured: save a map in greyscale")
    return np.ascontiguousarray(photo.pixels[:, :, 1])


def get_worker_count() -> int:
    return min(cv2.getNumberOfCPUs(), MAX_WORKERS)


def _resize_to_mask(saliency: NDArray[np.uint8], mask: NDArray[np.bool_]) -> Pair:
    return (saliency if saliency.shape == mask.shape else enlarge(saliency, *mask.shape)), mask
