"""Estimated depth for a labelled set that has none, so that it can train an RGB-D model.

A head on the teacher's features is fitted to a sensor's real depth. It never sees a mask: depth
drawn from the mask would leak the label.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from rich.progress import track
from torch import Tensor, nn

from saledge.core.errors import InputError
from saledge.media.datasets import Sample, find_depths, find_directories, index_files_by_name
from saledge.media.depth import CLIP_LIMIT, prepare_depth
from saledge.media.frame import Frame, as_frame
from saledge.media.image.reading import DecodedImage, apply_orientation, decode_image
from saledge.media.image.writing import write_image
from saledge.training.batches import read_samples, split_samples
from saledge.training.console import create_console
from saledge.training.hardware import use_hardware
from saledge.training.labelling.dataset_writer import copy_sample_file, create_dataset_directory
from saledge.training.labelling.teacher import FeatureCache, create_teacher
from saledge.training.labelling.teacher_head import TARGET_SIZE, fit_head, predict_logits
from saledge.training.recipe import Recipe

VALIDATION_SHARE = 0.05
MAX_SIDE_LENGTH = 256
"""Of an estimate. It holds no finer detail."""
SLOPE_WEIGHT = 2
SEED_STEP = 6


def add_depth(
    labelled: Path, pairs: Path, output_directory: Path, recipe: Recipe, epochs: int
) -> int:
    """Copy a data set, add uint8 depth that is dark where near, and return the sample count."""
    samples, real = read_samples(labelled, recipe, needs_depth=False), _find_pairs(pairs)
    console = create_console()
    progress = partial(track, console=console)
    with use_hardware() as hardware:
        images = [sample.image for sample in samples]
        teacher = create_teacher(recipe, images, hardware.autocast())
        with create_dataset_directory(output_directory) as temporary_directory:
            depths = [_read_depth_target(pair) for pair in real]
            features = teacher.compute_features([pair.image for pair in real], progress)
            training, validation = split_samples(real, VALIDATION_SHARE)
            targets = {index: depths[index] for index in training}
            head = fit_head(features, targets, compute_depth_loss, epochs, hardware, progress)
            correlation = np.mean(
                [_compute_correlation(head, features, i, depths[i]) for i in validation]
            )
            console.print(f"on held-out pairs: correlation with real depth {correlation:.3f}")

            features = teacher.compute_features(images, progress)
            for index, sample in enumerate(progress(samples, "estimating")):
                depth = convert_to_depth_image(
                    predict_logits(head, features, index), decode_image(sample.image)
                )
                write_image(temporary_directory / "depths" / f"{sample.name}.png", depth)
                copy_sample_file(sample.image, temporary_directory / "images", sample.name)
                copy_sample_file(sample.mask, temporary_directory / "masks", sample.name)
    return len(samples)


def _find_pairs(root: Path) -> Sequence[Sample]:
    """The pairs, as samples whose `mask` is the depth that the head is to predict."""
    image_directory, _, depth_directory = find_directories(root)
    if image_directory is None or depth_directory is None:
        raise InputError(f"{root} needs images/ and depths/, from an RGB-D camera")
    images = index_files_by_name(image_directory)
    depths = find_depths(images, image_directory, depth_directory)
    if len(images) < 3:
        raise InputError(f"{root} has {len(images)} pairs; fitting needs at least 3")
    return [Sample(name, images[name], depths[name], depths[name]) for name in sorted(images)]


def _read_depth_target(pair: Sample) -> NDArray[np.float32]:
    return prepare_depth(as_frame(pair.image, pair.depth).depth, TARGET_SIZE)


def compute_depth_loss(predicted: Tensor, prepared: Tensor) -> Tensor:
    """(N, 1, H, W) against (N, 2, H, W) prepared depth: absolute errors of depth and of its slopes.

    Holes do not count, and nor does an offset, since cropping changes the mean.
    """
    valid = (prepared[:, 1:] > 0.99).float()
    error = (predicted - prepared[:, :1]) * valid
    count = valid.sum((2, 3), keepdim=True).clamp(min=1)
    loss = ((error - error.sum((2, 3), keepdim=True) / count) * valid).abs().mean()
    for axis in (2, 3):
        is_same_validity = valid.diff(dim=axis) == 0
        loss = loss + SLOPE_WEIGHT * (error.diff(dim=axis) * is_same_validity).abs().mean()
    return loss


def _compute_correlation(
    head: nn.Module, features: FeatureCache, index: int, real: NDArray[Any]
) -> float:
    estimate, valid = (
        cv2.resize(predict_logits(head, features, index), real.shape[1:]),
        real[1] > 0,
    )
    if not real[0].any():
        return 0
    return float(np.corrcoef(estimate[valid], real[0][valid])[0, 1])


def convert_to_depth_image(estimate: NDArray[np.float32], photo: DecodedImage) -> NDArray[np.uint8]:
    """A depth file has the stored orientation of its photo, before the EXIF rotation."""
    upright = Frame(photo.pixels, photo.pixel_format).to_bgr()
    depth = sharpen_depth(_quantize_estimate(estimate, *upright.shape[:2]), upright)
    return apply_orientation(depth, {6: 8, 8: 6}.get(photo.orientation, photo.orientation))


def _quantize_estimate(estimate: NDArray[np.float32], height: int, width: int) -> NDArray[np.uint8]:
    """uint8 in 1..255, of the photo's aspect ratio, since 0 would be a hole."""
    scale = min(1, MAX_SIDE_LENGTH / max(height, width))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    centred = cv2.resize(estimate - estimate.mean(), size, interpolation=cv2.INTER_CUBIC)
    return np.rint(128 + 127 / CLIP_LIMIT * centred.clip(-CLIP_LIMIT, CLIP_LIMIT)).astype(np.uint8)


def sharpen_depth(depth: NDArray[np.uint8], photo: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Turn an estimate's gradients into steps at the photo's edges, as a sensor measures them.

    A watershed on the BGR photo propagates the depth of seeds in low-gradient regions.
    """
    smooth = cv2.GaussianBlur(depth.astype(np.float32), (0, 0), 2)
    slope = cv2.magnitude(*(cv2.Sobel(smooth, -1, dx, 1 - dx) for dx in (0, 1)))
    is_seed = np.zeros(depth.shape, bool)
    is_seed[2::SEED_STEP, 2::SEED_STEP] = True
    is_seed &= slope <= 1.2 * cv2.GaussianBlur(slope, (0, 0), 20) - 0.3 * slope.mean()
    # A small object's flat region can fall between grid points, and with no seed it is erased.
    is_seed |= _find_local_extrema(smooth)
    guide = cv2.GaussianBlur(
        cv2.resize(photo, depth.shape[::-1], None, 0, 0, cv2.INTER_AREA), (3, 3), 0
    )
    labels = cv2.watershed(guide, np.where(is_seed, depth, 0).astype(np.int32))
    levels: Any = labels.clip(0).astype(np.uint8)  # The lines between basins are 0.
    levels = np.where(levels, levels, cv2.dilate(levels, np.ones((3, 3), np.uint8)))
    levels = cv2.medianBlur(np.where(levels, levels, depth), 5)
    sharp: Any = cv2.bilateralFilter(levels, 9, 8, 5)
    return sharp


def _find_local_extrema(values: NDArray[Any]) -> NDArray[np.bool_]:
    """The minimum and maximum of each window of `SEED_STEP` radius, unless it is constant."""
    window = np.ones((2 * SEED_STEP + 1,) * 2, np.uint8)
    is_extremum: NDArray[np.bool_] = np.logical_xor(
        values == cv2.erode(values, window), values == cv2.dilate(values, window)
    )
    return is_extremum
