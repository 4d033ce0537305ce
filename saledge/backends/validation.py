"""The load check: a back end must reproduce the CPU's map of the probe frame."""

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.backends.protocol import REPORT_HINT, Backend, LoadOptions
from saledge.core.errors import BackendError
from saledge.core.model_file import ModelFile
from saledge.media.resize import enlarge
from saledge.runtime.probe import create_probe_frame

OUTLIER_LEVELS = 64
"""A pixel that differs by more than this, a quarter of the map's range, is an outlier."""
TOLERANCES = {"fp32": (0.5, 0.001), "fp16": (2.0, 0.005), "int8": (10.0, 0.05)}
"""The limits on the mean difference, in levels of 255, and on the fraction of outliers."""


def compute_expected_map(model: ModelFile, size: int) -> NDArray[np.uint8]:
    """uint8 (size, size): the CPU's FP32 map of the probe frame."""
    from saledge.backends.cpu import CpuBackend

    reference = CpuBackend(model, size, LoadOptions(precision="fp32"))
    return reference.run([create_probe_frame()])[0].get_coarse_map()


def measure_difference(
    actual: NDArray[np.uint8], expected: NDArray[np.uint8]
) -> tuple[float, float]:
    """The mean absolute difference in levels, and the fraction of outliers."""
    difference = cv2.absdiff(actual, expected)
    return float(difference.mean()), float(np.mean(difference > OUTLIER_LEVELS))


def validate_backend(backend: Backend, expected_map: NDArray[np.uint8]) -> None:
    """Close the back end and raise, unless its map of the probe frame matches `expected_map`."""
    frame = create_probe_frame()
    actual = backend.run([frame])[0].compute_map()
    mean, outliers = measure_difference(actual, enlarge(expected_map, frame.height, frame.width))
    max_mean, max_outliers = TOLERANCES[backend.precision]
    if mean > max_mean or outliers > max_outliers:
        backend.close()
        raise BackendError(
            f"the load check failed: the {backend.name} back end in {backend.precision} disagrees "
            f"with the CPU on the sample photo, by {mean:.1f} levels on average (limit {max_mean}) "
            f"and by over {OUTLIER_LEVELS} at {outliers:.1%} of pixels (limit {max_outliers:.1%}): "
            f"choose another precision or back end. {REPORT_HINT}"
        )
