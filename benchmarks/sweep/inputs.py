"""The sweep's inputs: the sample photo and real footage, at any size and in any number."""

from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import saledge
from benchmarks.streams import read_footage
from benchmarks.sweep.table import Size
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.model_file import list_bundled_models
from saledge.media.depth import sample_nearest
from saledge.runtime.probe import create_probe_frame

NOISE_LEVELS = 6
SMALL: Size = (160, 120)


def list_models() -> list[str]:
    """The bundled ones, the default first."""
    return sorted(list_bundled_models(), key=lambda name: name != DEFAULT_MODEL)


def create_photo(size: Size) -> Any:
    """uint8 BGR, with a sensor's noise: an enlarged photo would compress unrealistically."""
    pixels = cv2.resize(create_probe_frame().pixels, size)
    noise = np.random.default_rng(0).integers(0, NOISE_LEVELS, (256, *pixels.shape[1:]), np.uint8)
    for top in range(0, len(pixels), len(noise)):
        band = pixels[top : top + len(noise)]
        cv2.add(band, noise[: len(band)], band)
    return pixels


def create_depth(size: Size) -> Any:
    """uint16 millimetres, made up."""
    return sample_nearest(create_probe_frame().depth, *size[::-1])


def create_panning_frames(size: Size, count: int) -> list[Any]:
    """Frames of the photo, moving sideways."""
    still = create_photo(size)
    return [np.roll(still, index * max(1, size[0] // 500), axis=1) for index in range(count)]


def choose_frame_count(size: Size, max_count: int) -> int:
    """Fewer frames at larger sizes, so that each size takes a similar time."""
    return int(np.clip(max_count * 1280 * 720 / (size[0] * size[1]), 3, max_count))


def convert_pixel_format(bgr: Any, pixel_format: str) -> Any:
    if pixel_format == "bgr":
        return bgr
    if pixel_format == "nv12":
        pixels = convert_pixel_format(bgr, "i420")
        chroma = pixels[len(bgr) :].reshape(2, -1)
        chroma[:] = cv2.merge([*chroma]).reshape(2, -1)
        return pixels
    if pixel_format in ("yuyv", "uyvy"):
        luma, u, v = cv2.split(cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV))
        u[:, 1::2] = v[:, ::2]
        return cv2.merge([luma, u] if pixel_format == "yuyv" else [u, luma])
    name = "YUV_I420" if pixel_format == "i420" else pixel_format.upper()
    return cv2.cvtColor(bgr, getattr(cv2, f"COLOR_BGR2{name}"))


def generate_small_samples(detector: saledge.Detector, count: int) -> Iterator[tuple[Any, Any]]:
    """Different crops of the photo and the footage, each with that part of the model's own mask."""
    scenes = [create_probe_frame().pixels, *read_footage()[::50]]
    scenes = [cv2.resize(scene, (2 * SMALL[0], 2 * SMALL[1])) for scene in scenes]
    masks = [detector(scene).mask() * np.uint8(255) for scene in scenes]
    random = np.random.default_rng(0)
    for scene, mask in islice(cycle(zip(scenes, masks, strict=True)), count):
        left, top = random.integers(SMALL)
        crop = np.s_[top : top + SMALL[1], left : left + SMALL[0]]
        yield scene[crop].copy(), mask[crop].copy()


def write_dataset(root: Path, samples: list[tuple[Any, Any]]) -> None:
    """A labelled directory, of JPEG images and PNG masks."""
    for index, (directory, suffix) in enumerate((("images", "jpg"), ("masks", "png"))):
        (root / directory).mkdir(parents=True)
        for number, sample in enumerate(samples):
            cv2.imwrite(str(root / directory / f"{number}.{suffix}"), sample[index])
