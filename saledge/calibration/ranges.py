"""Activation statistics, and the four methods that choose a range from them.

Histograms have their bins fixed before the first frame is counted, so the ranges depend neither
on the frames' order nor on the batch size, and memory does not grow with the frames.
ONNX Runtime's calibrators rebin incrementally and retain activations, so they are not used.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from saledge.calibration.gains import choose_gains
from saledge.calibration.recipe import Method
from saledge.compiler.graph import get_tensor_infos
from saledge.compiler.int8.equalise import equalise_channels, get_gains_by_tensor
from saledge.compiler.int8.network import Floats, Network
from saledge.compiler.int8.quantization import Range
from saledge.core.errors import ModelError
from saledge.core.onnx_session import Feeds, create_session

Counts = NDArray[np.float64]

BINS = 2048
PERCENTILE = 99.999
_LEVELS = 128
_CANDIDATE_BIN_COUNTS = range(_LEVELS, BINS + 1, 32)


@dataclass(frozen=True)
class Extrema:
    """The minimum and the maximum of each channel, (C,)."""

    low: Floats
    high: Floats

    @property
    def peaks(self) -> Floats:
        return np.maximum(-self.low, self.high)


@dataclass(frozen=True)
class CandidateRanges:
    """The gains, and each method's ranges for the equalised network."""

    gains: dict[str, tuple[float, ...]]
    ranges: dict[Method, dict[str, Range]]


def find_candidates(network: Network, frames: Callable[[], Iterable[Feeds]]) -> CandidateRanges:
    """Two passes over the frames: for each channel's extrema, and then for histograms."""
    extrema_by_tensor = collect_extrema(network, frames())
    chosen = choose_gains(
        network, {name: extrema.peaks for name, extrema in extrema_by_tensor.items()}
    )
    gains = {name: tuple(_round_significant(gain, 2) for gain in chosen[name]) for name in chosen}
    tensor_gains, limits = get_gains_by_tensor(network, gains), {}
    for name, extrema in extrema_by_tensor.items():
        gain = tensor_gains.get(name, 1)
        limits[name] = float((extrema.low * gain).min()), float((extrema.high * gain).max())
    counts = collect_histograms(Network(equalise_channels(network, gains)), frames(), limits)

    def choose_tensor_range(name: str, method: Method) -> Range:
        # A pooled value summarises a whole map, so none of them is an outlier to be clipped.
        is_pooled = network.shapes[name][2:] == (1, 1)
        low, high = choose_range("minmax" if is_pooled else method, limits[name], counts[name])
        return _round_significant(low, 4), _round_significant(high, 4)

    return CandidateRanges(
        gains,
        {
            method: {name: choose_tensor_range(name, method) for name in extrema_by_tensor}
            for method in METHODS
        },
    )


def _round_significant(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def collect_extrema(network: Network, frames: Iterable[Feeds]) -> dict[str, Extrema]:
    extrema_by_tensor: dict[str, Extrema] = {}
    for name, value in _iterate_activations(network, frames):
        axes = tuple(axis for axis in range(value.ndim) if axis != network.get_channel_axis(name))
        low, high = value.min(axes), value.max(axes)
        if name in extrema_by_tensor:
            low, high = (
                np.minimum(low, extrema_by_tensor[name].low),
                np.maximum(high, extrema_by_tensor[name].high),
            )
        extrema_by_tensor[name] = Extrema(low, high)
    for name, extrema in extrema_by_tensor.items():
        if not np.isfinite(extrema.peaks).all():
            raise ModelError(f"the model's tensor {name!r} is not finite in FP32: train it again")
    return extrema_by_tensor


def collect_histograms(
    network: Network, frames: Iterable[Feeds], limits: Mapping[str, Range]
) -> dict[str, Counts]:
    """Each tensor's magnitudes, counted in `BINS` bins from 0 to the greatest in its limits."""
    counts = {name: np.zeros(BINS) for name in limits}
    for name, value in _iterate_activations(network, frames):
        max_magnitude = max(-limits[name][0], limits[name][1], 1e-12) * (1 + 1e-5)
        # An odd stride samples every column of the larger maps, at a fraction of the cost.
        sample = np.abs(value.reshape(1, -1)[:, :: value.size // 32768 | 1])
        counts[name] += cv2.calcHist([sample], [0], None, [BINS], [0, max_magnitude]).ravel()
    return counts


def choose_range(method: Method, limits: Range, counts: Counts) -> Range:
    """`limits`, clipped where the method says."""
    # The first bin is mostly ReLU's zeros, which quantize exactly.
    counts = np.concatenate([[0], counts[1:]])
    kept = METHODS[method](counts) / BINS if counts.any() else 1.0
    max_magnitude = max(-limits[0], limits[1]) * kept
    return max(min(limits[0], 0.0), -max_magnitude), min(max(limits[1], 0.0), max_magnitude)


def _find_percentile_bin(counts: Counts) -> int:
    return int(np.searchsorted(counts.cumsum(), counts.sum() * PERCENTILE / 100)) + 1


def _minimise_squared_error(counts: Counts) -> int:
    centres, ends = np.arange(BINS) + 0.5, np.array(_CANDIDATE_BIN_COUNTS)[:, None]
    errors = np.where(centres > ends, (centres - ends) ** 2, (ends / _LEVELS) ** 2 / 12)
    return _CANDIDATE_BIN_COUNTS[int((errors @ counts).argmin())]


def _minimise_divergence(counts: Counts) -> int:
    """TensorRT's entropy rule (Migacz, 2017)."""

    def compute_divergence(end: int) -> float:
        clipped = counts[:end].copy()
        clipped[-1] += counts[end:].sum()
        used = clipped > 0
        level = (np.arange(end) * _LEVELS // end)[used]
        merged = np.bincount(level, counts[:end][used])[level] / np.bincount(level)[level]
        p, q = clipped[used], np.maximum(merged, 1e-4)
        return float(p @ np.log(p / p.sum() * q.sum() / q))

    return min(reversed(_CANDIDATE_BIN_COUNTS), key=compute_divergence)


METHODS: dict[Method, Callable[[Counts], int]] = {
    "minmax": len,
    "percentile": _find_percentile_bin,
    "entropy": _minimise_divergence,
    "mse": _minimise_squared_error,
}
"""Each returns the number of bins to keep."""


def _iterate_activations(network: Network, frames: Iterable[Feeds]) -> Iterator[tuple[str, Any]]:
    names, infos = network.list_quantizable_tensors(), get_tensor_infos(network.model)
    exposed = ModelProto()
    exposed.CopyFrom(network.model)
    del exposed.graph.output[:]
    exposed.graph.output.extend(infos[name] for name in names)
    session = create_session(exposed)
    for feeds in frames:
        yield from zip(names, session.run(names, dict(feeds)), strict=True)
