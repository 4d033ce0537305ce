"""Calibration: from a model and samples to a range table whose loss has been measured."""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from saledge.backends.cpu import get_default_thread_count
from saledge.calibration.ranges import CandidateRanges, find_candidates
from saledge.calibration.recipe import CalibrationRecipe, Method
from saledge.calibration.samples import SampleOptions, SampleSplit, select_samples
from saledge.calibration.trials import QuantizationEvaluator, Trial
from saledge.compiler.graph import build_static_graph
from saledge.compiler.int8.network import Network
from saledge.compiler.int8.table import RangeTable, compute_model_hash
from saledge.core.errors import InputError, OutputError, SaledgeError
from saledge.core.model_file import ModelFile
from saledge.core.model_info import IMAGE
from saledge.media.depth import check_depth_scale

WORST_FRAME_COUNT = 6

Progress = Callable[[str], None]


@dataclass(frozen=True)
class WorstFrame:
    name: str
    drop: float
    image: NDArray[np.uint8]
    """(size, size, 3) RGB."""
    maps: dict[str, NDArray[np.uint8]]
    """(size, size), by `fp32` and by each form of the INT8 graph."""


@dataclass(frozen=True)
class CalibrationResult:
    """A table, and its loss on the held-out frames."""

    table: RangeTable
    trials: dict[int, Trial]
    """By size."""
    budget: float
    has_masks: bool
    int8_fraction: float

    @property
    def drop(self) -> float:
        return max(trial.drop for trial in self.trials.values())

    @property
    def meets_budget(self) -> bool:
        return self.drop <= self.budget

    @property
    def metric_name(self) -> str:
        return "drop in S-measure" if self.has_masks else "disagreement with FP32"

    def format_summary(self) -> str:
        return (
            f"{self.int8_fraction:.1%} of the multiply-adds in INT8, and "
            f"{len(self.table.float_layers)} of the layers in float: the {self.metric_name} is "
            f"{self.drop:.4f}, against a budget of {self.budget:g}"
        )

    def require_budget(self, advice: str) -> None:
        if not self.meets_budget:
            excess = self.drop - self.budget
            raise SaledgeError(
                f"INT8 misses its budget by {excess:.2g}. {self.format_summary()}. {advice}"
            )


@dataclass(frozen=True)
class CalibrationRun:
    result: CalibrationResult
    """Where the budget cannot be met, it leaves as much in float as the recipe allows."""
    methods: dict[Method, Trial]
    comparison_float_layer_count: int
    """How many layers were in float while the methods were compared."""
    sensitivities: dict[str, float]
    multiply_add_fractions: dict[str, float]
    """By layer."""
    worst_frames: list[WorstFrame]
    skipped: dict[str, int]


def calibrate(
    model: ModelFile,
    data: Path,
    recipe: CalibrationRecipe,
    threads: int | None = None,
    progress: Progress = lambda _: None,
    only: Collection[Path] | None = None,
) -> CalibrationRun:
    """Calibrate on a video, a directory, or `only` some images. `progress` receives stage names."""
    progress("choosing frames")
    with _open_samples(model, data, recipe, threads, only) as (sizes, split, workers):
        progress("collecting ranges")
        network = Network(build_static_graph(model.graph, sizes[0]))
        _check_min_int8(network, recipe)
        candidates = find_candidates(
            network, lambda: (sample.load_feeds(sizes[0]) for sample in split.calibration)
        )
        search = _FloatLayerSearch(model.graph, candidates, split, recipe, sizes[0], workers)
        progress("ranking layers")
        sensitivities = search.rank_layers()
        progress("comparing methods")
        count = search.find_min_float_count(recipe.methods[0], sizes[0])
        methods = {method: search.run_trial(method, sizes[0], count) for method in recipe.methods}
        # Disagreement has far less variance than S-measure over a few dozen frames.
        best = min(methods, key=lambda method: methods[method].disagreement)
        progress("choosing float layers")
        result = search.select_float_layers(best, sizes)
        fractions = {
            layer.name: layer.multiply_adds / network.multiply_adds for layer in network.layers
        }
        worst = _find_worst_frames(search.get_evaluator(sizes[0]), result)
        return CalibrationRun(
            result,
            methods,
            len(search.get_float_layers(count)),
            sensitivities,
            fractions,
            worst,
            split.skipped,
        )


def evaluate_table(
    model: ModelFile,
    table: RangeTable,
    data: Path,
    recipe: CalibrationRecipe,
    held_out_images: Collection[Path],
) -> CalibrationResult:
    """Bind a table to these weights, and measure it on images of `data` used for neither."""
    with _open_samples(model, data, recipe, None, held_out_images) as (sizes, split, workers):
        split = replace(split, calibration=[], held_out=split.calibration + split.held_out)
        trials: dict[int, Trial] = {}
        for size in reversed(sizes):
            evaluator = QuantizationEvaluator(model.graph, table.gains, size, split, workers)
            trials = {size: evaluator.evaluate_ranges(table.ranges, table.float_layers), **trials}
        return _build_result(
            replace(table, model_sha256=compute_model_hash(model.graph)), trials, evaluator, recipe
        )


@contextmanager
def _open_samples(
    model: ModelFile,
    data: Path,
    recipe: CalibrationRecipe,
    threads: int | None,
    only: Collection[Path] | None,
) -> Iterator[tuple[list[int], SampleSplit, Executor]]:
    check_depth_scale(recipe.depth_scale)
    sizes = [*dict.fromkeys(map(model.info.pick_size, recipe.sizes))] or [model.info.default_size]
    options = SampleOptions(
        sizes, model.info.needs_depth, recipe.use_masks, recipe.depth_scale, only
    )
    try:
        with (
            tempfile.TemporaryDirectory(prefix="saledge-") as temporary_directory,
            ThreadPoolExecutor(threads or get_default_thread_count()) as workers,
        ):
            split = select_samples(data, recipe.frames, options, Path(temporary_directory), workers)
            yield sizes, split, workers
    except OSError as error:
        raise OutputError(
            f"cannot store samples in {tempfile.gettempdir()}: {error.strerror or error}. "
            "Set TMPDIR to a directory with free space"
        ) from error


def _check_min_int8(network: Network, recipe: CalibrationRecipe) -> None:
    for name in sorted({*recipe.keep_float} - {layer.name for layer in network.layers}):
        raise InputError(f"the recipe's keep_float names {name!r}, but the model has no such layer")
    if (max_fraction := network.compute_int8_fraction(recipe.keep_float)) < recipe.min_int8:
        raise InputError(
            f"min_int8 is {recipe.min_int8}, but at most {max_fraction:.1%} of this model "
            "can run in INT8: lower --min-int8"
        )


class _FloatLayerSearch:
    """Evaluates the first `count` layers of the ranking in float, and caches each trial."""

    def __init__(
        self,
        model: ModelProto,
        candidates: CandidateRanges,
        split: SampleSplit,
        recipe: CalibrationRecipe,
        size: int,
        workers: Executor,
    ) -> None:
        self.model, self.candidates, self.split = model, candidates, split
        self.recipe, self.workers = recipe, workers
        self.budget = recipe.get_budget(split.has_masks)
        self.ranking: list[str] = []
        self._evaluator = QuantizationEvaluator(model, candidates.gains, size, split, workers)
        self._trials: dict[tuple[Method, int, int], Trial] = {}

    def get_evaluator(self, size: int) -> QuantizationEvaluator:
        if self._evaluator.size != size:
            self._evaluator = QuantizationEvaluator(
                self.model, self.candidates.gains, size, self.split, self.workers
            )
        return self._evaluator

    def rank_layers(self) -> dict[str, float]:
        sensitivities = self._evaluator.measure_sensitivities(
            self.candidates.ranges[self.recipe.methods[0]]
        )
        network = self._evaluator.network
        for name in sensitivities:
            selected = self.get_float_layers(len(self.ranking))
            if (
                name not in selected
                and network.compute_int8_fraction({*selected, name}) >= self.recipe.min_int8
            ):
                self.ranking.append(name)
        return sensitivities

    def get_float_layers(self, count: int) -> tuple[str, ...]:
        return (*self.recipe.keep_float, *self.ranking[:count])

    def run_trial(self, method: Method, size: int, count: int) -> Trial:
        if (method, size, count) not in self._trials:
            trial = self.get_evaluator(size).evaluate_ranges(
                self.candidates.ranges[method], self.get_float_layers(count)
            )
            self._trials[method, size, count] = trial
        return self._trials[method, size, count]

    def find_min_float_count(self, method: Method, size: int, min_count: int = 0) -> int:
        """The minimum count whose `drop_upper_bound` meets the budget, or the ranking's length."""

        def meets_budget(count: int) -> bool:
            return self.run_trial(method, size, count).drop_upper_bound <= self.budget

        # Strides double, since the answer is usually near the start.
        low, high = min_count, min_count
        while high < len(self.ranking) and not meets_budget(high):
            low, high = high + 1, min(2 * high - min_count + 2, len(self.ranking))
        return bisect_left(range(high), True, low, key=meets_budget)

    def select_float_layers(self, method: Method, sizes: Sequence[int]) -> CalibrationResult:
        """The fewest float layers that meet the budget at every size at once."""
        count, previous_count = 0, -1
        while count > previous_count:
            previous_count = count
            for size in sizes:
                count = self.find_min_float_count(method, size, count)
        trials = {size: self.run_trial(method, size, count) for size in sizes}
        table = RangeTable(
            compute_model_hash(self.model),
            tuple(sizes),
            method,
            self.get_float_layers(count),
            self.candidates.ranges[method],
            self.candidates.gains,
        )
        return _build_result(table, trials, self.get_evaluator(sizes[0]), self.recipe)


def _build_result(
    table: RangeTable,
    trials: dict[int, Trial],
    evaluator: QuantizationEvaluator,
    recipe: CalibrationRecipe,
) -> CalibrationResult:
    split, int8_fraction = (
        evaluator.split,
        evaluator.network.compute_int8_fraction(table.float_layers),
    )
    result = CalibrationResult(
        table, trials, recipe.get_budget(split.has_masks), split.has_masks, int8_fraction
    )
    measured: dict[str, Any] = {
        "calibration_frames": table.measured.get("calibration_frames", len(split.calibration)),
        "held_out_frames": len(split.held_out),
        "int8_share": round(int8_fraction, 4),
        "measure": result.metric_name,
        "budget": result.budget,
    }
    for size, trial in trials.items():
        measured[f"at_{size}"] = {form: round(loss.drop, 5) for form, loss in trial.losses.items()}
    return replace(result, table=replace(table, sizes=tuple(trials), measured=measured))


def _find_worst_frames(
    evaluator: QuantizationEvaluator, result: CalibrationResult
) -> list[WorstFrame]:
    drops = np.max([loss.drops for loss in result.trials[evaluator.size].losses.values()], axis=0)
    indices = np.argsort(-drops, kind="stable")[:WORST_FRAME_COUNT]
    samples = [evaluator.split.held_out[index] for index in indices]
    maps = evaluator.predict_maps(result.table.ranges, result.table.float_layers, samples)
    return [
        WorstFrame(
            sample.name,
            float(drops[index]),
            sample.load_feeds(evaluator.size)[IMAGE][0],
            {"fp32": evaluator.load_reference_map(sample)}
            | {form: maps[form][row] for form in maps},
        )
        for row, (index, sample) in enumerate(zip(indices, samples, strict=True))
    ]
