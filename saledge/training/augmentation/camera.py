"""Simulated camera degradations. Images are uint8 (H, W, 3) RGB."""

from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from saledge.training.augmentation.empty_scenes import Pixels, generate_smooth_noise


def degrade_image(image: Pixels, rng: Generator, grey_share: float) -> Pixels:
    """Apply each fault, with its own probability, in the order that a camera would."""
    for probability, fault in _FAULTS:
        if rng.random() < probability:
            image = fault(image, rng)
    return _convert_to_grey(image) if rng.random() < grey_share else image


def corrupt_lighting(image: Pixels, rng: Generator) -> Pixels:
    """Degrade the colour until depth is the more informative input."""
    return (_tint_and_darken, _add_reflection)[rng.integers(2)](image, rng)


def _add_reflection(image: Pixels, rng: Generator) -> Pixels:
    """Blend in a mirrored, shifted copy, which partly hides the object and adds a false one."""
    size = len(image)
    reflection = np.roll(
        image[:, ::-1], (size * rng.uniform((-0.3, 0.2), (0.3, 0.8))).astype(int), (0, 1)
    )
    patches = rng.uniform(0, 0.3) * generate_smooth_noise(size, int(rng.integers(3, 7)), rng)
    opacity = (rng.uniform(0.25, 0.5) + patches).clip(0, 0.9).astype(np.float32)
    return cv2.blendLinear(image, reflection, 1 - opacity, opacity)


def _tint_and_darken(image: Pixels, rng: Generator) -> Pixels:
    side = round(len(image) * rng.uniform(0.25, 1))
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
    colours = rng.permutation(np.eye(3)) * rng.uniform(0.15, 1) * rng.uniform(0.6, 1, 3)
    tinted = cv2.transform(small, colours)
    return _add_noise(cv2.resize(tinted, image.shape[:2]), rng.uniform(0, 12), rng)


def _convert_to_grey(image: Pixels) -> Pixels:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _adjust_tone(image: Pixels, rng: Generator) -> Pixels:
    gamma, gain = (
        np.exp(rng.uniform(-0.35, 0.35)),
        rng.uniform(0.75, 1.2) * rng.uniform(0.9, 1.1, 3),
    )
    haze = rng.uniform(-0.05, 0.12)
    curve = np.linspace(0, 1, 256)[:, None, None] ** gamma * gain * (1 - haze) + haze
    return cv2.LUT(image, (255 * curve).clip(0, 255).astype(np.uint8))


def _adjust_saturation(image: Pixels, rng: Generator) -> Pixels:
    saturation = rng.uniform(0.4, 1.4)
    return cv2.addWeighted(image, saturation, _convert_to_grey(image), 1 - saturation, 0)


def _add_motion_blur(image: Pixels, rng: Generator) -> Pixels:
    radius = max(1, round(len(image) * rng.uniform(0.004, 0.022)))
    angle = rng.uniform(0, np.pi)
    dx, dy = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    cv2.line(kernel, (radius - dx, radius - dy), (radius + dx, radius + dy), (1,))
    return cv2.filter2D(image, -1, kernel / kernel.sum())


def _reduce_exposure(image: Pixels, rng: Generator) -> Pixels:
    dark = cv2.convertScaleAbs(image, alpha=rng.uniform(0.12, 0.5))
    return _add_noise(dark, rng.uniform(0, 3), rng)


def _add_sensor_noise(image: Pixels, rng: Generator) -> Pixels:
    return _add_noise(image, rng.uniform(2, 18), rng)


def _add_noise(image: Pixels, deviation: float, rng: Generator) -> Pixels:
    # Noise that was stretched with the frame is coarser than the network's grid.
    side = int(len(image) * rng.uniform(0.7, 1))
    noise = cv2.resize(rng.standard_normal((side, side, 3), np.float32), image.shape[:2])
    return cv2.addWeighted(image, 1, noise, 1.4 * deviation, 0, dtype=cv2.CV_8U)


def _compress_as_jpeg(image: Pixels, rng: Generator) -> Pixels:
    _, data = cv2.imencode(
        ".jpg", image[..., ::-1], (cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(7, 45)))
    )
    decoded: Any = cv2.imdecode(data, cv2.IMREAD_COLOR)
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB)


_FAULTS = (
    (0.5, _adjust_tone),
    (0.23, _adjust_saturation),
    (0.17, _add_motion_blur),
    (0.08, _reduce_exposure),
    (0.1, _add_sensor_noise),
    (0.1, _compress_as_jpeg),
)
