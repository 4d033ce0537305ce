"""Selection of diverse samples from a directory or a video, independent of names and order.

Prepared frames are stored in a temporary directory, so that memory holds only a thumbnail of each.
"""

import hashlib
import threading
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.calibration.recipe import MIN_FRAMES
from saledge.core.errors import InputError
from saledge.core.model_info import DEPTH, IMAGE
from saledge.core.onnx_session import Feeds
from saledge.media import datasets
from saledge.media.depth import prepare_depth
from saledge.media.frame import Frame, as_frame, prepare_image
from saledge.media.image.reading import find_images
from saledge.media.resize import resize_to_square
from saledge.media.source_names import is_video, redact_source_name
from saledge.streaming.registry import create_source

CANDIDATES_PER_FRAME = 3
HELD_OUT_EVERY = 4
VIDEO_SEGMENT_COUNT = 8
THUMBNAIL_SIZE = 16
DUPLICATE_RMS_THRESHOLD = 2.0
"""Thumbnails within this root mean square difference are near duplicates."""
BLANK_RANGE_THRESHOLD = 6
"""A thumbnail whose every channel varies by less is blank."""
MASK = "mask"
_READ_AHEAD = 16


class SkippedFileWarning(UserWarning):
    """A file could not be read, and calibration continued without it."""


@dataclass(frozen=True)
class CalibrationSample:
    """One frame, prepared at each size."""

    name: str
    file: Path

    def load_feeds(self, size: int) -> Feeds:
        with np.load(self.file) as arrays:
            names = [name for name in (IMAGE, DEPTH) if f"{name}{size}" in arrays]
            return {name: arrays[f"{name}{size}"][None] for name in names}

    def load_mask(self, size: int) -> NDArray[np.bool_]:
        """bool (size, size)."""
        with np.load(self.file) as arrays:
            return np.asarray(arrays[f"{MASK}{size}"])


@dataclass(frozen=True)
class SampleSplit:
    calibration: list[CalibrationSample]
    held_out: list[CalibrationSample]
    has_masks: bool
    skipped: dict[str, int]
    """How many frames were skipped, by reason."""


@dataclass(frozen=True)
class SampleOptions:
    sizes: Sequence[int]
    needs_depth: bool = False
    use_masks: bool = True
    depth_scale: float | None = None
    only: Collection[Path] | None = None
    """The images of a directory that may be used, if not all."""


class _SampleFiles(NamedTuple):
    image: Path
    depth: Path | None = None
    sample: datasets.Sample | None = None
    """None unless the image has a mask."""


def select_samples(
    data: Path, count: int, options: SampleOptions, temporary_directory: Path, workers: Executor
) -> SampleSplit:
    """At most `count` frames of `data`, a quarter of them held out."""
    pool = _CandidatePool(temporary_directory, count * CANDIDATES_PER_FRAME)
    has_masks = False
    if data.is_dir():
        files = _find_files(data, options)
        has_masks = files[0].sample is not None
        files = [f for f in files if options.only is None or f.image in options.only]
        _add_files(pool, data, files, options, workers)
    elif data.is_file() and is_video(data):
        _add_video_frames(pool, data, options)
    else:
        problem = "is not a video" if data.exists() else "does not exist"
        raise InputError(
            f"{redact_source_name(data)} {problem}: data must be an image directory or a video"
        )
    samples = pool.select_most_diverse(count)
    if len(samples) < MIN_FRAMES:
        skipped = ", ".join(
            f"{number} {reason}" for reason, number in pool.skipped.items() if number
        )
        raise InputError(
            f"{data} has {len(samples)} usable frames{skipped and f' (skipped: {skipped})'}: "
            f"calibration needs at least {MIN_FRAMES} that differ and are not black or blank"
        )
    groups = {sample: index for index, sample in enumerate(samples)}
    if data.is_file():
        # Adjacent frames are correlated, so whole segments are held out.
        chronological = enumerate(sample for sample in pool.samples if sample in groups)
        groups = {
            sample: index * VIDEO_SEGMENT_COUNT // len(samples) for index, sample in chronological
        }
    parts: tuple[list[CalibrationSample], list[CalibrationSample]] = [], []
    for sample in samples:
        parts[(groups[sample] + 1) % HELD_OUT_EVERY == 0].append(sample)
    return SampleSplit(*parts, has_masks, pool.skipped)


class _CandidatePool:
    """The candidates: frames that are neither blank nor near duplicates."""

    def __init__(self, temporary_directory: Path, capacity: int) -> None:
        self.temporary_directory, self.capacity = temporary_directory, capacity
        self.samples: list[CalibrationSample] = []
        self.thumbnails = np.empty((0, THUMBNAIL_SIZE**2 * 3), np.uint8)
        self.skipped = {"unreadable": 0, "black or blank": 0, "near duplicates": 0}
        self.stored_count = 0

    @property
    def is_full(self) -> bool:
        return len(self.samples) >= self.capacity

    def add_candidate(self, name: str, arrays: dict[str, Any]) -> None:
        small = cv2.resize(
            next(iter(arrays.values())), (THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA
        )
        thumbnail = small.reshape(1, -1)
        if np.ptp(small, axis=(0, 1)).max() < BLANK_RANGE_THRESHOLD:
            self.skipped["black or blank"] += 1
        elif self.samples and self._compute_distances(thumbnail).min() < DUPLICATE_RMS_THRESHOLD:
            self.skipped["near duplicates"] += 1
        else:
            self.stored_count += 1
            self.samples.append(
                CalibrationSample(name, self.temporary_directory / f"{self.stored_count}.npz")
            )
            np.savez(self.samples[-1].file, **arrays)
            self.thumbnails = np.concatenate([self.thumbnails, thumbnail])

    def drop_alternate_samples(self) -> None:
        for sample in self.samples[1::2]:
            sample.file.unlink()
        self.samples, self.thumbnails = self.samples[::2], self.thumbnails[::2].copy()

    def select_most_diverse(self, count: int) -> list[CalibrationSample]:
        """Farthest-point sampling on the thumbnails."""
        chosen, nearest = [], np.full(len(self.samples), np.inf)
        for _ in range(min(count, len(self.samples))):
            index = int(nearest.argmax())
            chosen.append(self.samples[index])
            nearest = np.minimum(
                nearest, self._compute_distances(self.thumbnails[index : index + 1])
            )
        return chosen

    def _compute_distances(self, thumbnail: NDArray[Any]) -> NDArray[Any]:
        distances = [cv2.norm(thumbnail[0], other) for other in self.thumbnails]
        return np.array(distances) / thumbnail.size**0.5


def _prepare_arrays(
    frame: Frame, mask: NDArray[np.bool_] | None, options: SampleOptions
) -> dict[str, Any]:
    """The network's inputs as the back ends prepare them, and the mask. The first is an image."""
    arrays: dict[str, Any] = {}
    for size in options.sizes:
        arrays[f"{IMAGE}{size}"] = prepare_image(frame, size)
        if options.needs_depth:
            arrays[f"{DEPTH}{size}"] = prepare_depth(frame.depth, size)
        if mask is not None:
            arrays[f"{MASK}{size}"] = resize_to_square(mask * np.uint8(255), size) > 127
    return arrays


def _find_files(directory: Path, options: SampleOptions) -> list[_SampleFiles]:
    images, masks, depths = datasets.find_directories(directory)
    if options.needs_depth and not (images and depths):
        raise InputError(
            f"an RGB-D model requires depth: {directory} needs the directories images/ and depths/"
        )
    if images and masks and options.use_masks:
        samples = datasets.find_samples(directory, with_depth=options.needs_depth)
        return [_SampleFiles(sample.image, sample.depth, sample) for sample in samples]
    if images and depths and options.needs_depth:
        named = datasets.index_files_by_name(images)
        depths_by_name = datasets.find_depths(named, images, depths)
        files = [_SampleFiles(path, depths_by_name[name]) for name, path in named.items()]
    else:
        files = [
            *map(_SampleFiles, _find_photos(images if images and (masks or depths) else directory))
        ]
    if not files:
        raise InputError(
            f"{directory} holds no images: data must be a directory of images or a video file"
        )
    return files


def _find_photos(directory: Path) -> list[Path]:
    """Excludes masks and depth maps, which farthest-point sampling would select first."""
    paths = find_images(directory)
    patterns = (*datasets.MASK_DIRECTORIES, *datasets.DEPTH_DIRECTORIES)
    inner = {parent for path in paths for parent in path.relative_to(directory).parents}
    labels = {
        directory / path
        for path in inner
        if any(fnmatchcase(path.name.lower(), p) for p in patterns)
    }
    for path in sorted(labels):
        message = f"skipped {path}: its name indicates masks or depth maps"
        warnings.warn(message, SkippedFileWarning, stacklevel=1)
    return [path for path in paths if labels.isdisjoint(path.parents)]


def _add_files(
    pool: _CandidatePool,
    directory: Path,
    files: list[_SampleFiles],
    options: SampleOptions,
    workers: Executor,
) -> None:
    def read_arrays(item: _SampleFiles) -> dict[str, Any] | InputError:
        try:
            if item.sample:
                return _prepare_arrays(
                    *datasets.read_sample(item.sample, options.depth_scale), options
                )
            return _prepare_arrays(
                as_frame(item.image, item.depth, depth_scale=options.depth_scale), None, options
            )
        except InputError as error:
            return error

    # Sorting by content hash is a shuffle that is independent of file names.
    files = sorted(files, key=_hash_contents)
    for start in range(0, len(files), _READ_AHEAD):
        batch = files[start : start + _READ_AHEAD]
        for item, arrays in zip(batch, workers.map(read_arrays, batch), strict=True):
            if isinstance(arrays, InputError):
                pool.skipped["unreadable"] += 1
                reason = str(arrays).removeprefix(f"cannot read {item.image}: ")
                warnings.warn(f"skipped {item.image}: {reason}", SkippedFileWarning, stacklevel=1)
            elif not pool.is_full:
                pool.add_candidate(item.image.relative_to(directory).as_posix(), arrays)
        if pool.is_full:
            return


def _hash_contents(item: _SampleFiles) -> bytes:
    digest = hashlib.sha256()
    # Includes mask and depth, or file names would order two labellings of one image.
    paths = item.image, item.depth, item.sample.mask if item.sample else None
    try:
        for path in filter(None, paths):
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
        return digest.digest()
    except OSError:
        return b""  # Sorts first; the error is reported when the file is read.


def _add_video_frames(pool: _CandidatePool, video: Path, options: SampleOptions) -> None:
    if options.needs_depth:
        raise InputError(
            f"an RGB-D model requires a directory with images/ and depths/, not a video: {video}"
        )
    source, stride = create_source(video, False, 0), 1
    for index, (frame, _) in enumerate(source.read_frames(threading.Event())):
        if index % stride == 0:
            pool.add_candidate(
                f"{video.name}, frame {index}", _prepare_arrays(frame, None, options)
            )
        # A header's frame count may be wrong, so the stride doubles whenever the pool is full.
        if pool.is_full:
            pool.drop_alternate_samples()
            stride *= 2
    if source.damage:
        warnings.warn(f"{source.name} {source.damage}", SkippedFileWarning, stacklevel=1)
