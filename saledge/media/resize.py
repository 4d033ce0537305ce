"""The one resize rule, shared by training, calibration and every back end."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

MAX_SAMPLES = 16


def count_axis_samples(height: int, width: int, size: int, max_samples: int = MAX_SAMPLES) -> int:
    """Return the number of bilinear samples that one output pixel averages along each axis.

    One sample covers a reduction of up to 2. Beyond that, samples are at most 4 pixels apart:
    reading every pixel of a 1080p frame would take as long as inference.
    """
    longest_side = max(height, width)
    if longest_side <= 2 * size:
        return 1
    samples = 2
    while longest_side > 4 * samples * size and samples < max_samples:
        samples *= 2
    return samples


def resize_to_square(
    pixels: NDArray[np.uint8], size: int, samples: int | None = None
) -> NDArray[np.uint8]:
    """uint8 (H, W) or (H, W, C) -> (size, size[, C]), antialiased, with half-pixel centres."""
    side = size * (samples or count_axis_samples(pixels.shape[0], pixels.shape[1], size))
    square = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
    while side > size:
        side //= 2
        square = cv2.resize(square, (side, side), interpolation=cv2.INTER_AREA)
    return cast(NDArray[np.uint8], square)


def enlarge(coarse: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """A uint8 (size, size) map -> (height, width), bilinear, with half-pixel centres."""
    return cast(
        NDArray[np.uint8], cv2.resize(coarse, (width, height), interpolation=cv2.INTER_LINEAR)
    )
