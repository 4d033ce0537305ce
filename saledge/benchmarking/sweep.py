"""Enumeration and measurement of the configurations of `saledge bench`."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path

from saledge.backends import registry
from saledge.backends.protocol import LoadOptions
from saledge.benchmarking.latency import Configuration, Measurement, Settings, measure_in_subprocess
from saledge.core.errors import BackendError, InputError, ModelError
from saledge.core.model_file import find_model, is_engine, open_model
from saledge.core.model_info import ModelInfo
from saledge.evaluation.scoring import find_model_samples
from saledge.media.datasets import Sample, read_sample, select_evenly
from saledge.media.image.reading import MAX_PIXELS

ALL = "all"
FRAME_NAMES = {"720p": "1280x720", "1080p": "1920x1080", "4k": "3840x2160", "8k": "7680x4320"}
MAX_BATCH = 256


@dataclass(frozen=True)
class Sweep:
    """Each string is a comma-separated list. The first three may also be `auto` or `all`."""

    models: Sequence[str]
    backends: str = "auto"
    precisions: str = "auto"
    sizes: str = "auto"
    frames: str = "1080p"
    batches: str = "1"

    def list_configurations(self, settings: Settings) -> list[Configuration]:
        frames = [parse_frame(text) for text in _split_list(self.frames)]
        batches = [_parse_integer("batch", text, MAX_BATCH) for text in _split_list(self.batches)]
        configurations = [
            Configuration(model, *runner, size, frame, batch)
            for model in self.models
            for runner in self._list_runners(model)
            for size, frame, batch in product(self._list_sizes(model), frames, batches)
        ]
        if settings.calibration and all(each.precision != "int8" for each in configurations):
            raise InputError(f"--calibration requires --precision int8, got {self.precisions!r}")
        is_requested = bool(settings.calibration) or "int8" in _split_list(self.precisions)
        return _filter_calibrated(
            list(dict.fromkeys(configurations)), settings.calibration, is_requested
        )

    def _list_runners(self, model: str) -> list[tuple[str, str]]:
        """The back ends and precisions. Each that is named must run in at least one pair."""
        backends, precisions = _split_list(self.backends), _split_list(self.precisions)
        auto_pairs = [
            *product(_replace_all_with_auto(backends), _replace_all_with_auto(precisions))
        ]
        for backend, precision in auto_pairs:
            LoadOptions(backend, precision)  # rejects unknown names
        if is_engine(find_model(model)):
            # An engine has one back end, precision and size, which `auto` finds.
            return auto_pairs
        pairs = product(
            registry.BACKENDS if ALL in backends else backends,
            registry.PRECISIONS if ALL in precisions else precisions,
        )
        reasons = {pair: _get_unavailable_reason(*pair) for pair in pairs}
        for index, names in enumerate((backends, precisions)):
            for name in names:
                own = [reasons[pair] for pair in reasons if name in (ALL, pair[index])]
                if own and all(own):
                    raise BackendError("; ".join(dict.fromkeys(map(str, own))))
        return [pair for pair, reason in reasons.items() if reason is None]

    def _list_sizes(self, model: str) -> Sequence[int | None]:
        names = _split_list(self.sizes)
        if is_engine(find_model(model)):
            return [_parse_size(name) for name in _replace_all_with_auto(names)]
        info = read_model_info(model)
        return info.sizes if ALL in names else [info.pick_size(_parse_size(name)) for name in names]


def _filter_calibrated(
    configurations: list[Configuration], calibration: Path | None, is_requested: bool
) -> list[Configuration]:
    """Remove INT8 configurations without a range table, and report it if INT8 was requested."""
    int8 = [each for each in configurations if each.precision == "int8"]
    reasons = {
        network: _get_range_table_error(*network, calibration)
        for network in dict.fromkeys((each.model, each.size) for each in int8)
    }
    skipped = [each for each in int8 if reasons[each.model, each.size]]
    if skipped and is_requested:
        reason = reasons[skipped[0].model, skipped[0].size]
        if skipped == int8:
            raise ModelError(reason)
        warnings.warn(f"skipped {len(skipped)} of the INT8 configurations: {reason}", stacklevel=1)
    return [each for each in configurations if each not in skipped]


def _get_range_table_error(model: str, size: int | None, calibration: Path | None) -> str | None:
    from saledge.compiler.int8.table import load_range_table

    if is_engine(find_model(model)):
        return None
    opened = open_model(model)
    try:
        load_range_table(opened.graph, opened.info.pick_size(size), calibration)
    except ModelError as error:
        return str(error)
    return None


def read_model_info(model: str) -> ModelInfo:
    path = find_model(model)
    if is_engine(path):
        from saledge.compiler.sidecar import read_engine

        return read_engine(path).info
    return open_model(path).info


def parse_frame(text: str) -> tuple[int, int]:
    sides = re.fullmatch(r"([1-9]\d{0,5})x([1-9]\d{0,5})", FRAME_NAMES.get(text, text))
    if not sides or int(sides[1]) * int(sides[2]) > MAX_PIXELS:
        raise InputError(
            f"--frame must be WIDTHxHEIGHT, of at most {MAX_PIXELS:,} pixels, or one of "
            f"{', '.join(FRAME_NAMES)}, got {text!r}"
        )
    return int(sides[1]), int(sides[2])


def load_labelled_samples(
    models: Iterable[str], data: Path | None, limit: int | None
) -> tuple[dict[str, list[Sample]], list[str]]:
    """Each model's samples (none without `data`), and the errors of unreadable samples.

    They are read now, so that one bad file cannot end a sweep that is half done.
    """
    listed = {
        m: select_evenly(find_model_samples(read_model_info(m), data), limit) if data else []
        for m in models
    }
    unreadable: dict[tuple[Path, Path], str] = {}
    for sample in dict.fromkeys(chain(*listed.values())):
        try:
            read_sample(sample)
        except InputError as error:
            unreadable[sample.image, sample.mask] = str(error)
    samples = {
        model: [each for each in own if (each.image, each.mask) not in unreadable]
        for model, own in listed.items()
    }
    if unreadable and not all(samples.values()):
        raise InputError(next(iter(unreadable.values())))
    return samples, list(unreadable.values())


def run_sweep(
    configurations: Sequence[Configuration], settings: Settings, samples: dict[str, list[Sample]]
) -> Iterator[Measurement]:
    """Measure each in turn, scoring each network once. A failure is a warning, and is skipped."""
    accuracy: dict[str, dict[str, float | None]] = {}
    for each in configurations:
        own = samples[each.model]
        try:
            result = measure_in_subprocess(
                each, settings, own, bool(own) and each.network not in accuracy
            )
        except BackendError as error:
            if len(configurations) == 1:
                raise
            warnings.warn(f"{each} failed: {error}", stacklevel=1)
            continue
        yield replace(result, accuracy=accuracy.setdefault(each.network, result.accuracy))


def _get_unavailable_reason(backend: str, precision: str) -> str | None:
    if backend != "auto":
        return registry.get_unavailable_reason(backend, precision)
    reasons = [registry.get_unavailable_reason(name, precision) for name in registry.BACKENDS]
    return reasons[-1] if all(reasons) else None


def _split_list(text: str) -> list[str]:
    return [part.strip().lower() for part in text.split(",")]


def _replace_all_with_auto(names: list[str]) -> list[str]:
    return ["auto" if name == ALL else name for name in names]


def _parse_size(text: str) -> int | None:
    return None if text == "auto" else _parse_integer("size", text, 9999)


def _parse_integer(name: str, text: str, maximum: int) -> int:
    if not (re.fullmatch(r"\d{1,4}", text) and 1 <= int(text) <= maximum):
        raise InputError(f"--{name} must be an integer in [1, {maximum}], got {text!r}")
    return int(text)
