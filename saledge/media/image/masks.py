"""Reading a mask, in the encodings that labelling tools use."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.image.reading import open_image

if TYPE_CHECKING:
    from PIL.Image import Image

THRESHOLD = 128
"""Foreground is above this level, as in the standard evaluation tools."""
MAX_LABEL = 20
"""A lossless mask with no level above this contains class indices, not grey levels."""
VOID_LABEL = 255
"""Among class indices, PASCAL VOC's outline around each object."""
MIN_PALETTE_LEVEL = 64
"""The lowest non-zero channel value in a class palette."""
LEVEL_TOLERANCE = 32
"""A level within this distance of 0 or 255 counts as black or white."""
MAX_TRANSPARENT_FRACTION = 0.1
"""An image with a larger transparent fraction is a cutout, regardless of its colours."""
SOURCE_KEY, MODEL_LABELLED = "Source", "model-labelled by saledge"
"""The PNG text by which `saledge label` marks its masks, whose levels are probabilities."""


def read_mask(path: str | os.PathLike[str]) -> NDArray[np.bool_]:
    """bool (H, W), true on the object: from 0/1, 0/255, 16-bit, JPEG, class colours or alpha."""
    from PIL import ImageOps

    with open_image(Path(path)) as image:
        if is_model_labelled(image):
            return np.asarray(image) > THRESHOLD
        is_lossy = image.format in ("JPEG", "MPO")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode in ("L", "F") or image.mode.startswith("I"):
            return _binarize_levels(np.asarray(image), is_lossy)
        return _binarize_colours(image, is_lossy)


def is_model_labelled(image: "Image") -> bool:
    return image.info.get(SOURCE_KEY) == MODEL_LABELLED and image.mode == "L"


def is_opaque_greyscale(pixels: NDArray[np.uint8]) -> bool:
    """Whether uint8 (H, W, 4) pixels are nearly all opaque, and those mostly black or white.

    The colour channels then contain the mask or map, and the alpha is an artefact of resizing.
    """
    opaque = pixels[pixels[:, :, 3] > THRESHOLD]
    if len(opaque) < (1 - MAX_TRANSPARENT_FRACTION) * pixels[:, :, 3].size:
        return False
    colours = opaque[:, :3]
    black, white = (
        np.mean(colours.max(axis=1) < LEVEL_TOLERANCE),
        np.mean(colours.min(axis=1) > 255 - LEVEL_TOLERANCE),
    )
    return bool(black and white and black + white > 0.8)


def _binarize_levels(levels: NDArray[Any], is_lossy: bool) -> NDArray[np.bool_]:
    min_level, max_level = levels.min(), levels.max()
    threshold: float = THRESHOLD if max_level <= 255 else THRESHOLD * 257
    if levels.dtype.kind == "f" and max_level <= 1:
        threshold = 0.5
    elif min_level == 0 and not is_lossy:
        if max_level == VOID_LABEL and levels.dtype == np.uint8 and _has_outlined_labels(levels):
            return (levels > 0) & (levels < VOID_LABEL)
        if max_level <= MAX_LABEL or (max_level <= threshold and len(np.unique(levels)) == 2):
            threshold = 0
    if min_level < max_level <= threshold:
        raise InputError(
            f"the mask's levels range from {min_level:g} to {max_level:g}, so the object "
            "is unclear: save it as white (255) on black, or as all black if there is none"
        )
    return levels > threshold


def _has_outlined_labels(levels: NDArray[np.uint8]) -> bool:
    """Whether a thin `VOID_LABEL` outline separates class indices from the background."""
    counts = cv2.calcHist([levels], [0], None, [256], [0, 256]).ravel()
    label_count, grey_count = (
        counts[1 : MAX_LABEL + 1].sum(),
        counts[MAX_LABEL + 1 : VOID_LABEL].sum(),
    )
    if grey_count or counts[VOID_LABEL] >= min(label_count, counts[0]):
        return False
    labels = (levels > 0) & (levels < VOID_LABEL)
    border = (cv2.dilate(labels.view(np.uint8), np.ones((3, 3), np.uint8)) > 0) & ~labels
    return bool(np.mean(levels[border] == VOID_LABEL) > 0.9)


def _binarize_colours(image: "Image", is_lossy: bool) -> NDArray[np.bool_]:
    rgba = image.convert("RGBA")
    red, green, blue, alpha = (np.asarray(band) for band in rgba.split())
    if alpha.min() <= THRESHOLD:
        is_opaque = alpha > THRESHOLD
        return (
            is_opaque & (green > THRESHOLD) if is_opaque_greyscale(np.asarray(rgba)) else is_opaque
        )
    max_channel = np.maximum(np.maximum(red, green), blue)
    if (max_channel - np.minimum(np.minimum(red, green), blue)).max() < MIN_PALETTE_LEVEL:
        return _binarize_levels(np.asarray(image.convert("L")), is_lossy)
    if max_channel.min() >= MIN_PALETTE_LEVEL:
        raise InputError(
            f"it is coloured, with no black background (minimum level {max_channel.min()}, "
            f"expected under {MIN_PALETTE_LEVEL}): save the mask as white on black"
        )
    return max_channel >= (max_channel.max() / 2 if is_lossy else MIN_PALETTE_LEVEL)
