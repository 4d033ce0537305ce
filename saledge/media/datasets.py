"""Labelled data sets: matching each image to its mask and depth map, and reading them."""

import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.frame import Frame, as_frame
from saledge.media.image.masks import read_mask
from saledge.media.image.reading import DEPTH_SUFFIXES, IMAGE_SUFFIXES, find_images

# Our own layout, then those of DUTS, DUT-OMRON, ECSSD, PASCAL-S, HKU-IS, NLPR and NJU2K.
IMAGE_DIRECTORIES = ("images", "*-image", "datasets/imgs/pascal", "imgs", "rgb", "rgb_left", "lr")
MASK_DIRECTORIES = (
    *("masks", "*-mask", "pixelwisegt-new-png", "ground_truth_mask", "datasets/masks/pascal"),
    *("gt", "groundtruth"),
)
DEPTH_DIRECTORIES = ("depths", "depth/smootheddepth", "depth/rawdepth", "depth")

MAX_LISTED_FILES = 5


@dataclass(frozen=True)
class Sample:
    name: str
    """The image's path within its directory, without the suffix."""
    image: Path
    mask: Path
    depth: Path | None = None


def find_samples(root: str | os.PathLike[str], *, with_depth: bool = True) -> list[Sample]:
    """The samples of a labelled directory, sorted by name. A file without a match is an error.

    With `with_depth`, a directory of depth maps is read if there is one.
    """
    root = Path(root)
    image_directory, mask_directory = (
        _find_directory(root, IMAGE_DIRECTORIES),
        _find_mask_directory(root),
    )
    if image_directory is None:
        raise _create_layout_error(root, "images")
    images, masks = index_files_by_name(image_directory), index_files_by_name(mask_directory)
    if image_directory.name.lower() == "lr":  # NJU2K labels only the left view of each stereo pair.
        images = {name: path for name, path in images.items() if not name.endswith("_right")}
    if not images:
        raise InputError(f"{image_directory} holds no images")
    _require_matching_files(images, masks, f"mask in {mask_directory}")
    _require_matching_files(masks, images, f"image in {image_directory}")
    depths: dict[str, Path] = {}
    if depth_directory := with_depth and _find_directory(root, DEPTH_DIRECTORIES):
        depths = find_depths(images, image_directory, depth_directory)
    return [Sample(name, images[name], masks[name], depths.get(name)) for name in sorted(images)]


def find_directories(root: Path) -> tuple[Path | None, Path | None, Path | None]:
    """A set's directories of images, masks and depth maps, where it has them."""
    return (
        _find_directory(root, IMAGE_DIRECTORIES),
        _find_directory(root, MASK_DIRECTORIES),
        _find_directory(root, DEPTH_DIRECTORIES),
    )


def find_depths(
    images: Mapping[str, Path], image_directory: Path, directory: Path
) -> dict[str, Path]:
    """Each image's depth map in `directory`, by the image's name."""
    depths = {
        name if name in images else name.removesuffix("_Depth"): path
        for name, path in index_files_by_name(directory, DEPTH_SUFFIXES).items()
    }
    _require_matching_files(images, depths, f"depth map in {directory}")
    _require_matching_files(depths, images, f"image in {image_directory}")
    return depths


def find_maps(root: Path, map_directory: Path) -> list[Sample]:
    """A labelled directory's masks, each with the precomputed map of its name as `image`.

    A map without a mask gets only a warning: a set's test split is often scored from all its maps.
    """
    mask_directory = _find_mask_directory(root)
    masks, maps = index_files_by_name(mask_directory), index_files_by_name(map_directory)
    if not masks:
        raise InputError(f"{mask_directory} holds no masks")
    _require_matching_files(masks, maps, f"map in {map_directory}")
    if unmatched := _format_unmatched_files(maps, masks):
        warnings.warn(f"not scored, with no mask in {mask_directory}: {unmatched}", stacklevel=2)
    return [Sample(name, maps[name], masks[name]) for name in sorted(masks)]


def select_evenly(samples: Sequence[Sample], limit: int | None) -> list[Sample]:
    """At most `limit` samples, evenly spaced, since neighbours in a set are often similar."""
    count = min(limit or len(samples), len(samples))
    return [samples[index * len(samples) // count] for index in range(count)]


def index_files_by_name(
    directory: Path, suffixes: Collection[str] = IMAGE_SUFFIXES
) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for path in find_images(directory, suffixes):
        name = path.relative_to(directory).with_suffix("").as_posix()
        if files.setdefault(name, path) != path:
            raise InputError(
                f"{files[name]} and {path} have the same sample name: rename or remove one"
            )
    return files


def _require_matching_files(
    files: Mapping[str, Path], matches: Collection[str], description: str
) -> None:
    if unmatched := _format_unmatched_files(files, matches):
        raise InputError(f"there is no {description} for {unmatched}")


def _format_unmatched_files(files: Mapping[str, Path], matches: Collection[str]) -> str:
    """The first few files whose name is not in `matches`, and how many more there are."""
    unmatched = [str(path) for name, path in files.items() if name not in matches]
    suffix = (
        f" and {len(unmatched) - MAX_LISTED_FILES} more"
        if len(unmatched) > MAX_LISTED_FILES
        else ""
    )
    return ", ".join(unmatched[:MAX_LISTED_FILES]) + suffix


def _find_mask_directory(root: Path) -> Path:
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    directory = _find_directory(root, MASK_DIRECTORIES)
    if directory is None:
        raise _create_layout_error(root, "masks")
    return directory


def _create_layout_error(root: Path, missing: str) -> InputError:
    candidates = [
        str(directory)
        for directory in _list_subdirectories(root, "*")
        if _find_directory(directory, MASK_DIRECTORIES)
    ]
    hint = (
        f"did you mean {' or '.join(candidates)}?" if candidates else "it needs images/ and masks/"
    )
    return InputError(f"{root} has no directory of {missing}: {hint}")


def _find_directory(root: Path, patterns: Sequence[str]) -> Path | None:
    """The directory that matches the first pattern that any does, in any letter case."""
    for pattern in patterns:
        found = [root]
        for part in pattern.split("/"):
            found = [
                child for directory in found for child in _list_subdirectories(directory, part)
            ]
        if len(found) > 1:
            raise InputError(
                f"{root} holds {found[0].name} and {found[1].name}: give each its own directory"
            )
        if found:
            nested = found[0] / found[0].name  # left by unpacking an archive
            return nested if nested.is_dir() else found[0]
    return None


def _list_subdirectories(directory: Path, pattern: str) -> list[Path]:
    return sorted(
        p for p in directory.glob("*") if fnmatchcase(p.name.lower(), pattern) and p.is_dir()
    )


def read_sample(
    sample: Sample, depth_scale: float | None = None
) -> tuple[Frame, NDArray[np.bool_]]:
    """The upright frame, with its depth, and the bool (H, W) mask, which may have another size."""
    try:
        frame = as_frame(sample.image, sample.depth, depth_scale=depth_scale)
    except InputError as error:
        names_a_file = any(str(path) in str(error) for path in (sample.image, sample.depth) if path)
        raise InputError(str(error) if names_a_file else f"{sample.image}: {error}") from error
    return frame, read_sample_mask(sample, (frame.height, frame.width))


def read_sample_mask(sample: Sample, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """The sample's mask, rejected if its shape is the transpose of the image's (H, W) `shape`."""
    mask = read_mask(sample.mask)
    if mask.shape != shape and mask.shape[::-1] == shape:
        raise InputError(
            f"{sample.mask} has shape {mask.shape} and {sample.image} has {shape}, as when a "
            "mask ignores the image's EXIF orientation: rotate one of them by 90 degrees"
        )
    return mask
