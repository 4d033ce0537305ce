"""The 8-bit quantization of weights and activations."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from saledge.compiler.int8.network import Floats

Range = tuple[float, float]

MIN_SCALE = 2.0**-20
"""Every scale is exact in FP16, and not zero there."""


class QuantizationParameters(NamedTuple):
    """uint8 `q` represents `(q - zero_point) * scale`."""

    scale: float
    zero_point: int

    @classmethod
    def from_range(cls, low: float, high: float) -> "QuantizationParameters":
        low, high = min(low, 0.0), max(high, 0.0)
        scale = max((high - low) / 255, MIN_SCALE)
        return cls(scale, round(-low / scale))


def compute_symmetric_scale(limits: Range) -> float:
    """The scale of the symmetric int8 quantization that covers `limits`."""
    return float(np.float16(max(-limits[0] / 127, limits[1] / 127, MIN_SCALE)))


def quantize_weight(
    weight: Floats, min_scale: Floats | float = 0, limit: int = 127
) -> tuple[NDArray[np.int8], Floats]:
    """(out, ...) weights -> int8 of that shape in -limit..limit, and each filter's scale (out,)."""
    filters = weight.reshape(len(weight), -1)
    scales = np.maximum(np.abs(filters).max(1) / limit, MIN_SCALE)
    scales = np.nextafter(scales.astype(np.float16), np.float16(np.inf)).astype(np.float32)
    scales = np.maximum(scales, min_scale, dtype=np.float32)
    exact = filters / scales[:, None]
    taps = weight[0, 0].size
    values = _round_preserving_sums(exact.reshape(-1, taps) if taps > 1 else exact)
    return np.clip(values, -limit, limit).astype(np.int8).reshape(weight.shape), scales


def _round_preserving_sums(rows: Floats) -> Floats:
    """Round so that each row's errors cancel, by reversing the roundings nearest to a tie.

    Neighbouring pixels are correlated, and activations are mostly positive, so errors of one sign
    would add up to a bias (Guo et al., SQuant, 2022).
    """
    floors = np.floor(rows)
    fractions = rows - floors
    round_up_counts = np.rint(fractions.sum(1, keepdims=True)).astype(np.intp)
    descending = np.pad(-np.sort(-fractions, axis=1), ((0, 0), (1, 0)), constant_values=1)
    return floors + (fractions >= np.take_along_axis(descending, round_up_counts, 1))
