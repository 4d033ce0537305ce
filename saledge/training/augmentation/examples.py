"""Turning a labelled photo into a randomly framed training example."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from saledge.media.datasets import Sample, read_sample
from saledge.media.depth import prepare_depth, sample_nearest
from saledge.media.image.masks import is_model_labelled
from saledge.media.image.reading import open_image
from saledge.media.resize import resize_to_square
from saledge.training.augmentation.empty_scenes import (
    create_empty_scene,
    generate_smooth_noise,
    inpaint_object,
)
from saledge.training.recipe import Recipe

MAX_SIDE_LENGTH = 1024
"""Larger photos are reduced when read; no crop of them needs more."""


class LabelledImage(NamedTuple):
    image: NDArray[np.uint8]
    """(H, W, 3) RGB."""
    mask: NDArray[np.uint8]
    """(H, W), 255 on the object."""
    depth: NDArray[Any] | None
    """(H, W), raw."""


class Example(NamedTuple):
    image: NDArray[np.uint8]
    """(S, S, 3) RGB."""
    mask: NDArray[np.uint8]
    """(S, S), 0..255."""
    depth: NDArray[np.float32]
    """(2, S, S), prepared; (0, S, S) where the set has none."""
    view: NDArray[np.float32]
    """(2, 3): maps the example's coordinates to the photo's, both in -1..1."""


def read_labelled_image(sample: Sample) -> LabelledImage:
    """A manual mask is binarised. A model-labelled mask keeps its soft probabilities."""
    frame, binary = read_sample(sample)
    with open_image(sample.mask) as file:
        mask = np.asarray(file) if is_model_labelled(file) else binary * np.uint8(255)
    image: Any = cv2.cvtColor(frame.to_bgr(), cv2.COLOR_BGR2RGB)
    if max(image.shape) > MAX_SIDE_LENGTH:
        image = resize_to_square(image, MAX_SIDE_LENGTH)
    shape = image.shape[:2]
    depth = None if frame.depth is None else sample_nearest(frame.depth, *shape)
    return LabelledImage(image, sample_nearest(mask, *shape), depth)


def create_empty_example(photo: LabelledImage, size: int, rng: Generator) -> Example:
    """Nothing salient, on a tilted or uneven surface, and a view that lies outside the photo."""
    depth = np.zeros((0, size, size), np.float32)
    if photo.depth is not None:
        row_ramp, column_ramp = rng.uniform(-0.4, 0.4, (2, 1)) * np.linspace(-1, 1, size)
        relief = float(rng.choice([0, 0.1, 0.3])) * generate_smooth_noise(
            size, int(rng.integers(3, 12)), rng
        )
        depth = prepare_depth(np.exp(relief) / (1 + row_ramp[:, None] + column_ramp), size)
    return Example(
        create_empty_scene(photo.image, photo.mask, size, rng),
        np.zeros((size, size), np.uint8),
        depth,
        np.array([[0, 0, 2], [0, 0, 2]], np.float32),
    )


def create_reframed_example(
    photo: LabelledImage,
    size: int,
    rng: Generator,
    inset_share: float,
    seamless_share: float = Recipe.seamless_share,
    least_crop: float = Recipe.least_crop,
) -> Example:
    """A crop of the photo, or the photo set off centre in a wider scene; mirrored half the time.

    A photo with depth is always cropped: where its depth ended would show where the object is.
    """
    draw = rng.random()
    if draw < inset_share and photo.depth is None:
        example = _create_inset_example(
            photo, size, rng, is_seamless=draw < inset_share * seamless_share
        )
    else:
        example = _sample_crop(photo, size, rng, least_crop)
    if rng.random() < 0.5:
        return example
    image, mask, depth, view = example
    flipped: Any = cv2.flip(image, 1)
    return Example(
        flipped, mask[:, ::-1], depth[:, :, ::-1], view * np.array([-1, 1, 1], np.float32)
    )


def create_whole_example(photo: LabelledImage, size: int, rng: Generator) -> Example:
    return _sample_crop(photo, size, rng, min_share=1)


def _sample_window(
    shape: tuple[int, ...], shares: NDArray[Any], rng: Generator, concentration: float = 1
) -> tuple[Any, Any]:
    """Random slices that keep these shares of the rows and columns, and the view of them.

    `concentration` is the beta distribution's parameter: below 1, it favours the borders.
    """
    full_shape = np.array(shape[:2])
    sides = np.maximum(1, np.rint(full_shape * shares)).astype(int)
    corner = np.rint(rng.beta(concentration, concentration, 2) * (full_shape - sides)).astype(int)
    (height, width), (y, x) = sides / full_shape, (2 * corner + sides) / full_shape - 1
    window = tuple(slice(start, start + side) for start, side in zip(corner, sides, strict=True))
    return window, np.array([[width, 0, x], [0, height, y]], np.float32)


def _sample_crop(photo: LabelledImage, size: int, rng: Generator, min_share: float) -> Example:
    window, view = _sample_window(
        photo.mask.shape, np.minimum(1, rng.uniform(min_share, 1.1, 2)), rng
    )
    depth = (
        np.zeros((0, size, size), np.float32)
        if photo.depth is None
        else prepare_depth(photo.depth[window], size)
    )
    image, mask = (resize_to_square(plane[window], size) for plane in (photo.image, photo.mask))
    return Example(image, mask, depth, view)


def _create_inset_example(
    photo: LabelledImage, size: int, rng: Generator, is_seamless: bool
) -> Example:
    """The small, narrow, off-centre objects of a wide camera frame, which photographers avoid.

    A seamless scene continues the photo's own background, mirrored. If only empty scenes were
    mirrored, a model would learn that a symmetric frame holds nothing.
    """
    mask, depth = np.zeros((size, size), np.uint8), np.zeros((0, size, size), np.float32)
    shares = np.minimum(1, rng.uniform((0.6, 0.4), (1.4, 0.85)))
    window, placement = _sample_window(mask.shape, shares, rng, concentration=0.3)
    rows, columns = mask[window].shape
    inner, mask[window] = (
        cv2.resize(plane, (columns, rows), interpolation=cv2.INTER_AREA)
        for plane in (photo.image, photo.mask)
    )
    if is_seamless:
        (top, bottom), (left, right) = ((part.start, size - part.stop) for part in window)
        background = inpaint_object(inner, mask[window])
        image: Any = cv2.copyMakeBorder(background, top, bottom, left, right, cv2.BORDER_REFLECT)
    else:
        image = create_empty_scene(photo.image, photo.mask, size, rng)
    image[window] = inner
    return Example(image, mask, depth, cv2.invertAffineTransform(placement).astype(np.float32))
