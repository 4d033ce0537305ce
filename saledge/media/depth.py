"""Depth maps: units, invalid values, and preprocessing for the network."""

import math
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.arrays import get_dtype_name, get_shape, is_array, is_on_gpu, to_host

DEFAULT_SCALES = {"uint8": None, "uint16": 0.001, "float16": 1.0, "float32": 1.0, "float64": 1.0}
"""Metres per unit for each accepted dtype. uint8 is relative."""

MIN_DEVIATION = 0.02
"""The minimum standard deviation of log depth, or of uint8 depth / 255. It limits the
amplification of noise on a flat surface."""
CLIP_LIMIT = 3.0

ASPECT_TOLERANCE = 0.02
GREY_TOLERANCE = 8
"""The maximum difference between a grey map's channels, which allows for lossy compression."""


def check_depth_scale(depth_scale: float | None) -> None:
    if depth_scale is not None and not (
        isinstance(depth_scale, Real) and 0 < float(depth_scale) < math.inf
    ):
        raise InputError(
            f"depth_scale must be a positive number of metres per unit, got {depth_scale!r}"
        )


def get_metres_per_unit(depth: Any, depth_scale: float | None) -> float | None:
    """Return None for relative depth."""
    default = DEFAULT_SCALES[get_dtype_name(depth)]
    return default and (depth_scale or default)


def as_depth(depth: Any) -> Any:
    """Validate `depth`, and return it as (H, W) uint8, uint16 or float, on the host or the GPU."""
    if not is_array(depth):
        raise InputError(f"depth must be an array or a file path, got {type(depth).__name__}")
    if get_dtype_name(depth) not in DEFAULT_SCALES:
        raise InputError(
            f"depth has dtype {get_dtype_name(depth)}: pass uint16 millimetres, float metres or "
            "relative uint8"
        )
    if not is_on_gpu(depth):
        depth = to_host(depth)
        if depth.ndim == 3 and depth.shape[2] in (1, 3, 4) and depth.size:
            depth = _extract_depth_channel(depth)
        if not depth.dtype.isnative:
            depth = depth.astype(depth.dtype.newbyteorder("="))
    shape = get_shape(depth)
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"depth must have shape (H, W), got {shape}")
    return depth


def _extract_depth_channel(depth: NDArray[Any]) -> NDArray[Any]:
    rows, columns = (max(1, side // 64) for side in depth.shape[:2])
    colours = np.nan_to_num(depth[::rows, ::columns, :3], posinf=0, neginf=0)
    tolerance = GREY_TOLERANCE if depth.dtype == np.uint8 else 0
    if np.mean(np.ptp(colours, axis=2) > tolerance) > 0.01:
        raise InputError(
            f"depth of shape {depth.shape} is colourised: pass the sensor's raw one-channel depth"
        )
    return depth[:, :, 0]


def has_aspect_ratio(depth: Any, height: int, width: int) -> bool:
    """Whether `depth` has the aspect ratio `width / height`, within the rounding of its sides."""
    rows, columns = get_shape(depth)
    tolerance = max(ASPECT_TOLERANCE * rows * width, (width + height) / 2)
    return abs(rows * width - columns * height) <= tolerance


def get_validity_mask(depth: NDArray[Any]) -> NDArray[np.bool_]:
    """False at holes: zero, negative, NaN and infinite values."""
    return (depth > 0) & (depth < np.inf) if depth.dtype.kind == "f" else depth > 0


def sample_nearest(array: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """(H, W) -> (height, width), by nearest neighbour, so that no value is blended with a hole."""
    rows = (2 * np.arange(height) + 1) * array.shape[0] // (2 * height)
    columns = (2 * np.arange(width) + 1) * array.shape[1] // (2 * width)
    return np.take(array[rows], columns, axis=1)


def prepare_depth(depth: Any, size: int) -> NDArray[np.float32]:
    """Raw (H, W) depth -> float32 (2, size, size): standardised depth in -3..3, and validity.

    Metric depth is standardised as its logarithm, so its unit does not matter. Holes are 0 in both.
    """
    sampled = sample_nearest(to_host(depth), size, size).astype(np.float32)
    prepared = np.empty((2, size, size), np.float32)
    values, validity = prepared
    valid = get_validity_mask(sampled)
    validity[:] = valid
    if get_dtype_name(depth) == "uint8":
        np.divide(sampled, 255, out=values)
    else:
        np.log(np.where(valid, sampled, np.float32(1)), out=values)
    valid_count = max(int(np.count_nonzero(valid)), 1)
    values -= float(values.sum()) / valid_count
    values *= validity
    values /= max(math.sqrt(float(np.square(values).sum()) / valid_count), MIN_DEVIATION)
    np.clip(values, -CLIP_LIMIT, CLIP_LIMIT, out=values)
    return prepared
