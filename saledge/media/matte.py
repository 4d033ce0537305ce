"""Edge-aware upsampling: the fast guided filter (He and Sun, 2015), with a colour guide.

Around each point of a small grid, the map is fitted as a linear function of the image's colour.
Applying those functions at full resolution aligns the map's edges with the image's.
"""

from collections.abc import Iterator
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.media.planes import Box, Plane, split_channels
from saledge.media.resize import count_axis_samples, resize_to_square

GRID_SIZE = 128  # The side of the regression grid.
WINDOW_SIZE = 3  # The side of one regression window, in grid cells.
RIDGE = 30.0  # The regulariser, in squared grey levels: weaker edges are treated as noise.
GAIN = 2.5  # The contrast about alpha 0.5, which clips the regression's faint halo.
GUIDE_SAMPLES = 8  # The maximum per cell and axis, sufficient for a cell's mean colour.
BAND_CELLS = 8  # The grid rows processed together.
BOX_PIXELS = 2**16  # The pixels processed together, so that their floats fit in the cache.

FloatPlane = NDArray[np.float32]


def compute_guided_matte(layers: list[Plane], coarse: NDArray[np.uint8]) -> Plane:
    """A frame's layers and a uint8 (S, S) map -> uint8 (H, W) alpha, at the first layer's size."""
    grid_map = resize_to_square(coarse, GRID_SIZE)
    slopes, offset = _fit_linear_models(split_channels(*map(_resize_to_grid, layers)), grid_map)
    height, width = layers[0].shape[:2]
    inside = (grid_map > 127).astype(np.uint8) * np.uint8(255)
    alpha = inside[:, np.arange(width) * GRID_SIZE // width].take(
        np.arange(height) * GRID_SIZE // height, 0
    )
    for box in _iterate_edge_boxes(_find_edge_cells(grid_map), height, width):
        alpha[box] = _apply_linear_models(layers, slopes, offset, box)
    return alpha


def _resize_to_grid(layer: Plane) -> Plane:
    height, width = layer.shape[:2]
    return resize_to_square(
        layer, GRID_SIZE, count_axis_samples(height, width, GRID_SIZE, GUIDE_SAMPLES)
    )


def _iterate_edge_boxes(edge_cells: NDArray[np.bool_], height: int, width: int) -> Iterator[Box]:
    """Yield pixel boxes, of at most about `BOX_PIXELS`, that cover `edge_cells`."""
    step = max(1, BOX_PIXELS * GRID_SIZE**2 // (BAND_CELLS * height * width))
    bands: Any = edge_cells.reshape(-1, BAND_CELLS, GRID_SIZE).any(axis=1)
    for top, band in zip(range(0, GRID_SIZE, BAND_CELLS), bands, strict=True):
        rows, cells = _get_pixel_slice(top, top + BAND_CELLS, height), np.flatnonzero(band)
        while cells.size and rows.stop > rows.start:
            cell_count = np.searchsorted(cells, cells[0] + step)
            yield rows, _get_pixel_slice(int(cells[0]), int(cells[cell_count - 1]) + 1, width)
            cells = cells[cell_count:]


def _compute_local_mean(values: Any) -> FloatPlane:
    return cast(FloatPlane, cv2.blur(values, (WINDOW_SIZE, WINDOW_SIZE)))


def _fit_linear_models(guide: list[Plane], target: Plane) -> tuple[list[FloatPlane], FloatPlane]:
    """Local ridge regression, so that alpha = offset + the sum of slope x plane."""
    channels = [plane.astype(np.float32) for plane in guide]
    values = target.astype(np.float32)
    means, value_mean = (
        [_compute_local_mean(channel) for channel in channels],
        _compute_local_mean(values),
    )
    a, b, c, d, e, f = (
        _compute_local_mean(channels[i] * channels[j])
        - means[i] * means[j]
        + (RIDGE if i == j else 0)
        for i in range(3)
        for j in range(i, 3)
    )
    x, y, z = (_compute_local_mean(channels[i] * values) - means[i] * value_mean for i in range(3))
    # Cramer's rule for [[a b c] [b d e] [c e f]]: np.linalg.solve takes ten times as long.
    aa, bb, cc = d * f - e * e, c * e - b * f, b * e - c * d
    dd, ee, ff = a * f - c * c, b * c - a * e, a * d - b * b
    determinant = a * aa + b * bb + c * cc
    slopes = [
        (p * x + q * y + r * z) / determinant
        for p, q, r in ((aa, bb, cc), (bb, dd, ee), (cc, ee, ff))
    ]
    offset = value_mean - sum(slope * mean for slope, mean in zip(slopes, means, strict=True))
    return [_compute_local_mean(slope * GAIN) for slope in slopes], _compute_local_mean(
        (offset - 127.5) * GAIN + 127.5
    )


def _find_edge_cells(grid_map: Plane) -> NDArray[np.bool_]:
    """The grid cells where alpha may be other than 0 or 255."""
    kernel = np.ones((2 * WINDOW_SIZE + 1, 2 * WINDOW_SIZE + 1), np.uint8)
    margin = 127.5 - 127.5 / GAIN
    return (cv2.dilate(grid_map, kernel) > margin) & (cv2.erode(grid_map, kernel) < 255 - margin)


def _get_pixel_slice(first_cell: int, end_cell: int, length: int) -> slice:
    """Return the pixels of these cells, aligned to even indices for chroma subsampling."""
    end = -(-end_cell * length // (2 * GRID_SIZE)) * 2
    return slice(first_cell * length // (2 * GRID_SIZE) * 2, min(end, length))


def _apply_linear_models(
    layers: list[Plane], slopes: list[FloatPlane], offset: FloatPlane, box: Box
) -> Plane:
    full_shape, smallest_shape = layers[0].shape, layers[-1].shape
    step = full_shape[0] // smallest_shape[0]
    rows, columns = (slice(region.start // step, region.stop // step) for region in box)
    first, *others = split_channels(layers[0][box], *(layer[rows, columns] for layer in layers[1:]))
    total = _upsample_region(offset, smallest_shape, rows, columns)
    for plane, slope in zip(others, slopes[1:], strict=True):
        term = _upsample_region(slope, smallest_shape, rows, columns)
        term *= plane
        total += term
    if step > 1:
        total = cast(FloatPlane, cv2.resize(total, None, fx=step, fy=step))
    term = _upsample_region(slopes[0], full_shape, *box)
    term *= first
    return cast(Plane, cv2.add(term, total, dtype=cv2.CV_8U))


def _upsample_region(
    grid: FloatPlane, shape: tuple[int, ...], rows: slice, columns: slice
) -> FloatPlane:
    """Return `[rows, columns]` of `grid` upsampled to `shape`, with half-pixel centres."""
    row_scale, column_scale = GRID_SIZE / shape[0], GRID_SIZE / shape[1]
    left, top = (columns.start + 0.5) * column_scale - 0.5, (rows.start + 0.5) * row_scale - 0.5
    region = cv2.warpAffine(
        grid,
        np.array([[column_scale, 0, left], [0, row_scale, top]]),
        (columns.stop - columns.start, rows.stop - rows.start),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return cast(FloatPlane, region)
