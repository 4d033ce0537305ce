"""The result for one frame."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.backends.protocol import Prediction
from saledge.core.errors import InputError
from saledge.detection.objects import SalientObject, find_objects
from saledge.media import effects
from saledge.media.frame import Frame

EXACT_OBJECTS_PIXELS = 640 * 480
"""In larger frames, objects are measured on the network's grid, at a constant cost."""
DEFAULT_THRESHOLD = 0.5
MIN_AREA_FRACTION = 0.0005


class Saliency:
    """How salient each pixel of a frame is.

    It owns its map, and stays valid after later calls. It borrows the caller's frame and depth:
    `cutout()` and `distance_m` read them as they are at that time.
    """

    def __init__(self, frame: Frame, prediction: Prediction) -> None:
        self.source = frame
        self.prediction = prediction
        self._map: NDArray[np.uint8] | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of a {self.source.width}x{self.source.height} frame>"

    @property
    def map(self) -> NDArray[np.uint8]:
        """uint8 (H, W): probability x 255, not normalised. It is upsampled on first use."""
        if self._map is None:
            self._map = self.prediction.compute_map()
        return self._map

    @property
    def map_gpu(self) -> Any:
        """`map`, on the GPU, as an array that supports DLPack."""
        return self.prediction.compute_gpu_map()

    @property
    def coarse(self) -> NDArray[np.uint8]:
        """uint8 (size, size): the map on the network's own grid."""
        return self.prediction.get_coarse_map()

    def mask(self, threshold: float = DEFAULT_THRESHOLD) -> NDArray[np.bool_]:
        """bool (H, W): where the probability is at least `threshold`."""
        return self.map >= quantize_threshold(threshold)

    def objects(
        self, threshold: float = DEFAULT_THRESHOLD, *, min_area_fraction: float = MIN_AREA_FRACTION
    ) -> list[SalientObject]:
        """The connected regions of `mask(threshold)`, largest first.

        Regions that cover less than `min_area_fraction` of the frame are omitted.
        """
        _check_fraction("min_area_fraction", min_area_fraction)
        is_small = self.source.height * self.source.width <= EXACT_OBJECTS_PIXELS
        grid = self.map if is_small else self.coarse
        return find_objects(grid, self.source, quantize_threshold(threshold), min_area_fraction)

    def cutout(self, *, follow_edges: bool = False) -> NDArray[np.uint8]:
        """uint8 (H, W, 4): the frame with the map as alpha, multiplied by its own alpha.

        It is RGBA for `rgb` and `rgba` arrays and for Pillow images, and BGRA for all others.
        `follow_edges` aligns the alpha's edges with those of the full-resolution frame.
        """
        alpha = effects.matte(self.source, self.coarse) if follow_edges else self.map
        return effects.cutout(self.source, alpha)


def quantize_threshold(threshold: float) -> int:
    """The lowest uint8 map value that counts as salient."""
    _check_fraction("threshold", threshold)
    return math.ceil(round(threshold * 255, 4))


def _check_fraction(name: str, value: float) -> None:
    if not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise InputError(f"{name} must be in [0, 1], got {value!r}")
