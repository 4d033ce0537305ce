"""Labelling footage with the teacher, so that a small model can learn a user's own scenes.

The teacher's head selects the salient object, and a detector locates its edge. Their
logits are mixed.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from rich.progress import track
from torch import nn

from saledge.api.detector import Detector
from saledge.core.errors import InputError
from saledge.evaluation.metrics import compute_mae, compute_s_measure
from saledge.media.datasets import (
    Sample,
    find_depths,
    find_directories,
    index_files_by_name,
    read_mask,
)
from saledge.media.image.masks import MODEL_LABELLED, SOURCE_KEY
from saledge.media.image.reading import read_image
from saledge.media.image.writing import write_image
from saledge.media.resize import enlarge, resize_to_square
from saledge.media.source_names import classify_source, is_video
from saledge.training.batches import read_samples, split_samples
from saledge.training.console import create_console
from saledge.training.hardware import use_hardware
from saledge.training.labelling.dataset_writer import copy_sample_file, create_dataset_directory
from saledge.training.labelling.teacher import FeatureCache, create_teacher
from saledge.training.labelling.teacher_head import TARGET_SIZE, fit_head, predict_logits
from saledge.training.losses import compute_structure_loss
from saledge.training.recipe import Recipe

TEACHER_SHARE = 0.6
FRAME_INTERVAL_S = 0.5


def label_footage(
    footage: Path,
    data: Path,
    output_directory: Path,
    recipe: Recipe,
    detector: Detector,
    epochs: int,
) -> int:
    """Write images/ and masks/ in `output_directory` atomically, and return the image count."""
    if detector.info.needs_depth:
        raise InputError(f"labelling takes an RGB model, got {detector.info.architecture}")
    samples = read_samples(data, recipe, needs_depth=False)
    training, validation = split_samples(samples, recipe.validation_share)
    console = create_console()
    progress = partial(track, console=console)
    with use_hardware() as hardware:
        labelled_images = [sample.image for sample in samples]
        teacher = create_teacher(recipe, labelled_images, hardware.autocast())
        with create_dataset_directory(output_directory) as temporary_directory:
            photos = _collect_footage(footage, temporary_directory, recipe.exclude, detector)
            footage_features = teacher.compute_features(list(photos.values()), progress)
            features = teacher.compute_features(labelled_images, progress)
            targets = {index: _read_mask_target(samples[index]) for index in training}
            head = fit_head(features, targets, compute_structure_loss, epochs, hardware, progress)

            validation_features = FeatureCache([features.files[index] for index in validation])
            scores = _score_labels(
                [samples[index] for index in validation], validation_features, head, detector
            )
            console.print("on held-out images: S-measure {:.4f}, MAE {:.4f}".format(*scores))

            masks = _predict_soft_masks(list(photos.values()), footage_features, head, detector)
            for name, soft_mask in zip(progress(list(photos), "labelling"), masks, strict=True):
                write_mask(temporary_directory / "masks" / f"{name}.png", soft_mask)
    return len(photos)


def _read_mask_target(sample: Sample) -> NDArray[np.float16]:
    mask = resize_to_square(read_mask(sample.mask) * np.uint8(255), TARGET_SIZE)
    return (mask[None] / 255).astype(np.float16)


def _score_labels(
    samples: Sequence[Sample], features: FeatureCache, head: nn.Module, detector: Detector
) -> NDArray[np.float64]:
    """The mean S-measure and MAE of the labels that these samples would get."""
    labels = _predict_soft_masks([sample.image for sample in samples], features, head, detector)
    scores = [
        [
            metric(enlarge(soft_mask, *mask.shape), mask)
            for metric in (compute_s_measure, compute_mae)
        ]
        for soft_mask, mask in zip(
            labels, (read_mask(sample.mask) for sample in samples), strict=True
        )
    ]
    return np.asarray(np.mean(scores, 0))


def _collect_footage(
    footage: Path, output_directory: Path, exclude: Sequence[str], detector: Detector
) -> dict[str, Path]:
    """Copy a directory's photos and depth maps, or a video's frames, into `output_directory`."""
    directory = output_directory / "images"
    if footage.is_dir():
        image_directory, _, depth_directory = find_directories(footage)
        photos, depths = index_files_by_name(footage), {}
        if image_directory and depth_directory:
            photos = index_files_by_name(image_directory)
            depths = find_depths(photos, image_directory, depth_directory)
        for name in sorted(photos.keys() - set(exclude)):
            read_image(photos[name])  # Report a damaged file by its original path.
            copy_sample_file(photos[name], directory, name)
            if depths:
                copy_sample_file(depths[name], output_directory / "depths", name)
    elif is_video(footage) and classify_source(footage) == "file":
        next_timestamp_s = -np.inf
        for result in detector.stream(footage, smooth=False):
            if result.timestamp_s >= next_timestamp_s:
                next_timestamp_s = result.timestamp_s + FRAME_INTERVAL_S
                write_image(directory / f"{result.index:07}.jpg", result.frame[..., ::-1])
    if not directory.exists():
        raise InputError(f"{footage} is neither a video file nor a directory with photos")
    return index_files_by_name(directory)


def _predict_soft_masks(
    photos: Sequence[Path], features: FeatureCache, head: nn.Module, detector: Detector
) -> Iterator[NDArray[np.uint8]]:
    """Each photo's uint8 (H, W) probability x 255. Both models also run on its mirror image."""
    for index, photo in enumerate(photos):
        coarse, frame = predict_logits(head, features, index), read_image(photo)
        maps = np.stack([detector(frame).coarse, detector(frame[:, ::-1]).coarse[:, ::-1]])
        fine = np.log((maps + 0.5) / (255.5 - maps)).mean(0)
        mixed: Any = TEACHER_SHARE * cv2.resize(coarse, fine.shape) + (1 - TEACHER_SHARE) * fine
        yield enlarge(np.rint(255 / (1 + np.exp(-mixed))).astype(np.uint8), *frame.shape[:2])


def write_mask(path: Path, soft_mask: NDArray[np.uint8]) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text(SOURCE_KEY, MODEL_LABELLED)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(soft_mask).save(path, pnginfo=text, compress_level=1)
