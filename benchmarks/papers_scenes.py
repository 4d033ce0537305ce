"""Baselines and near objects for `benchmarks.papers`, derived from masks and depth."""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.evaluation.metrics import compute_s_measure
from saledge.media.datasets import Sample, find_samples, read_mask, select_evenly
from saledge.media.depth import get_validity_mask, prepare_depth, sample_nearest
from saledge.media.image.reading import read_depth

FIT_SAMPLE_COUNT = 1000
SIDE = 128
MARGIN = 6
"""Pixels of SIDE around the mask that are excluded, because depth and colour are not aligned."""
MIN_DEPTH_CONTRAST = 0.5
"""In deviations of the frame's depth."""
MIN_AREA_FRACTION = 0.02
DISC_RADIUS = 14
"""In pixels of SIDE: 3.8% of the frame."""


class Scene(NamedTuple):
    sample: Sample
    depth: NDArray[Any]
    """(H, W), raw."""
    mask: NDArray[np.bool_]
    """(SIDE, SIDE), as is `near`."""
    near_is_high: bool
    near: NDArray[np.bool_]
    """The near object that is not salient. It may be empty."""


def fit_centre_blobs(directory: Path) -> list[NDArray[np.uint8]]:
    """Three maps that ignore the image, from a training set whose masks share one size.

    They are the mean mask; that mask cut to a solid blob; and the same with a soft edge. The level
    and the edge are those with the best S-measure on the training masks.
    """
    masks = [
        read_mask(sample.mask)
        for sample in select_evenly(find_samples(directory), FIT_SAMPLE_COUNT)
    ]
    mean = np.mean(masks, 0)

    def create_blob(level: float, edge: float) -> NDArray[np.uint8]:
        return np.rint(255 * np.clip((mean / mean.max() - level) / edge + 0.5, 0, 1)).astype("u1")

    def select_best_blob(edges: tuple[float, ...]) -> NDArray[np.uint8]:
        blobs = [create_blob(level, edge) for level in np.arange(0.3, 0.85, 0.1) for edge in edges]
        return max(
            blobs,
            key=lambda candidate: sum(compute_s_measure(candidate, mask) for mask in masks[::4]),
        )

    return [
        np.rint(255 * mean).astype(np.uint8),
        select_best_blob((1e-6,)),
        select_best_blob((0.25, 0.5, 1)),
    ]


def read_scene(sample: Sample, near_is_dark: bool) -> Scene:
    """`near_is_dark` matters only for 8-bit depth: any other is a distance."""
    depth, mask = read_depth(sample.depth), sample_nearest(read_mask(sample.mask), SIDE, SIDE)
    near_is_high = depth.dtype == np.uint8 and not near_is_dark
    return Scene(sample, depth, mask, near_is_high, np.zeros_like(mask))


def find_near_object(scene: Scene) -> Scene:
    """The largest region that is nearer than the salient object's median, and is not salient.

    It must stand out from the background in its own rows, which a floor or a table does not.
    """
    values, validity = prepare_depth(scene.depth, SIDE)
    nearness = values if scene.near_is_high else -values
    salient = np.ma.array(nearness, mask=~scene.mask | (validity == 0))
    background = np.ma.array(nearness, mask=_dilate_mask(scene.mask) | (validity == 0))
    has_contrast = background > np.ma.median(background, 1)[:, None] + MIN_DEPTH_CONTRAST
    is_near = (has_contrast & (background > np.ma.median(salient))).filled(False)
    _, labels = cv2.connectedComponents(is_near.astype(np.uint8))
    areas = np.bincount(labels[is_near], minlength=1)
    return scene._replace(
        near=(labels == areas.argmax()) & (areas.max() >= MIN_AREA_FRACTION * SIDE**2)
    )


def add_near_object(scene: Scene) -> Scene:
    """Set a disc in the largest background area to the nearest depth. Colour is unchanged."""
    free = np.pad(~_dilate_mask(scene.mask), 1).astype(np.uint8)
    clearance = cv2.distanceTransform(free, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[1:-1, 1:-1]
    if clearance.max() < DISC_RADIUS:
        return scene
    row, column = np.unravel_index(clearance.argmax(), clearance.shape)
    rows, columns = np.ogrid[:SIDE, :SIDE]
    disc = np.hypot(rows - row, columns - column) < DISC_RADIUS
    depth = scene.depth.copy()
    nearest = np.percentile(depth[get_validity_mask(depth)], 99 if scene.near_is_high else 1)
    depth[sample_nearest(disc, *depth.shape)] = nearest
    return scene._replace(depth=depth, near=disc)


def _dilate_mask(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * MARGIN + 1,) * 2, np.uint8)) > 0
