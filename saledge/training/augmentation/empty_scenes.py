"""Scenes with nothing salient. Without them, a model finds an object in every blank frame.

Images are uint8 (H, W, 3) RGB.
"""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

Pixels = NDArray[Any]


def create_empty_scene(image: Pixels, mask: Pixels, size: int, rng: Generator) -> Pixels:
    """A (size, size) scene: a patch of the photo's background, or a drawn surface."""
    patch = _sample_background_patch(image, mask, rng) if rng.random() < 0.55 else None
    if patch is None:
        return _render_pattern(_PATTERNS[rng.integers(len(_PATTERNS))](size, rng), rng)
    # Mirroring fills the frame at the photo's own sharpness, so blur does not come to mean empty.
    side = int(rng.uniform(min(*patch.shape[:2], 1.3 * size), 1.3 * size))
    below, right = (max(0, side - length) for length in patch.shape[:2])
    return cv2.resize(
        cv2.copyMakeBorder(patch, 0, below, 0, right, cv2.BORDER_REFLECT), (size,) * 2
    )


def inpaint_object(image: Pixels, mask: Pixels) -> Pixels:
    """The photo with its object inpainted from the surrounding pixels."""
    hole = cv2.dilate((mask >= 32).astype(np.uint8), np.ones((7, 7), np.uint8))
    small, small_hole = (
        cv2.resize(plane, (48, 48), interpolation=cv2.INTER_AREA) for plane in (image, 255 * hole)
    )
    inpainted = cv2.resize(cv2.inpaint(small, small_hole, 2, cv2.INPAINT_NS), mask.shape[::-1])
    return cv2.copyTo(inpainted, hole, image.copy())


def _sample_background_patch(image: Pixels, mask: Pixels, rng: Generator) -> Pixels | None:
    for _ in range(12):
        rows, columns = (max(2, int(side * rng.uniform(0.2, 0.5))) for side in mask.shape)
        top, left = (
            rng.integers(max(1, n - m)) for n, m in zip(mask.shape, (rows, columns), strict=True)
        )
        window = np.s_[top : top + rows, left : left + columns]
        if mask[window].max() < 32:  # A model's mask is seldom quite 0.
            return image[window]
    return None


def generate_smooth_noise(size: int, cells: int, rng: Generator) -> Pixels:
    """float32 (size, size), of about unit deviation, interpolated from a `cells` x `cells` grid."""
    coarse = rng.standard_normal((cells, cells), np.float32)
    return cv2.resize(coarse, (size, size), interpolation=cv2.INTER_CUBIC)


def _generate_flat(size: int, rng: Generator) -> Pixels:
    return np.zeros((size, size), np.float32)


def _generate_fractal(size: int, rng: Generator) -> Pixels:
    """Clouds, plaster, carpet or static, depending on the slope of its spectrum."""
    octaves = 2 ** np.arange(rng.integers(2, 7), 9)
    weights = octaves ** rng.uniform(-1.2, 0.6)
    weights /= np.linalg.norm(weights)
    return np.sum(
        [
            float(w) * generate_smooth_noise(size, int(n), rng)
            for w, n in zip(weights, octaves, strict=True)
        ],
        0,
    )


def _generate_pebbles(size: int, rng: Generator) -> Pixels:
    seeds = (rng.random((size, size), np.float32) > 10 ** rng.uniform(-2.7, -1.5)).astype(np.uint8)
    distance, cell = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)
    shade = rng.standard_normal(int(cell.max()) + 1, np.float32).take(np.asarray(cell, np.intp))
    shaded: Pixels = 0.7 * shade - rng.uniform(0, 2) * (distance / (distance.mean() + 1) - 1)
    return shaded


def _generate_bricks(size: int, rng: Generator) -> Pixels:
    """Bricks, tiles or planks, in perspective."""
    y, x = np.mgrid[:size, :size].astype(np.float32) / size - 0.5
    angle = rng.normal(0, 0.15) + rng.integers(2) * np.pi / 2
    scale = rng.uniform(5, 30) / (1 + rng.uniform(-0.6, 0.6) * x + rng.uniform(-0.6, 0.6) * y)
    row, down = np.divmod((y * np.cos(angle) + x * np.sin(angle)) * scale, 1)
    along = (x * np.cos(angle) - y * np.sin(angle)) * scale / rng.uniform(1, 6)
    column, across = np.divmod(along + row * rng.choice([0, 0.5]), 1)
    shade = rng.normal(0, rng.uniform(0, 0.6), (64, 64))[
        row.astype(int) % 64, column.astype(int) % 64
    ]
    joint = rng.uniform(0.05, 0.2)
    return np.where((down < joint) | (across < joint / 2), rng.choice([-2, 2]), shade)


_PATTERNS = (
    _generate_flat,
    _generate_flat,
    _generate_fractal,
    _generate_fractal,
    _generate_pebbles,
    _generate_bricks,
)


def _render_pattern(pattern: Pixels, rng: Generator) -> Pixels:
    """Give a pattern of about unit deviation a colour, uneven light, a vignette and grain."""
    size = len(pattern)
    level = rng.choice(
        [0, 255, rng.uniform(0, 25), rng.uniform(25, 240)], p=[0.06, 0.06, 0.13, 0.75]
    )
    colour = level * (1 + rng.choice([0, 0.08, 0.35]) * rng.standard_normal(3))
    y, x = np.ogrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]  # type: ignore[misc]
    light = 0.1 * generate_smooth_noise(size, 3, rng) - rng.uniform(0, 0.3) * (x * x + y * y)
    texture = rng.uniform(0.03, 0.35) * (
        pattern + rng.uniform(0, 0.5) * _generate_fractal(size, rng) * pattern.any()
    )
    scene = (1 + rng.choice([0, 0.4, 1]) * light + texture).astype(np.float32)[..., None] * colour
    grain = rng.choice([0, 2, 6, 20, 60], p=[0.35, 0.3, 0.2, 0.1, 0.05])
    scene = scene + grain * rng.standard_normal((size, size, rng.choice([1, 3])), np.float32)
    rendered: Pixels = scene.clip(0, 255).astype(np.uint8)
    return rendered
