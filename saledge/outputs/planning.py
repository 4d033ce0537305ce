"""Finding the inputs and checking every output path, before a model is loaded."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saledge.core.errors import InputError
from saledge.detection.saliency import quantize_threshold
from saledge.media.effects import Background
from saledge.media.image.reading import DEPTH_SUFFIXES, find_images
from saledge.media.image.writing import is_saledge_png
from saledge.media.source_names import classify_source, is_video, redact_source_name
from saledge.outputs import file_names
from saledge.outputs.jobs import Job
from saledge.outputs.overwrite import get_file_id, protect_existing_files, protect_inputs
from saledge.outputs.registry import (
    DEFAULT_BACKGROUND,
    DEFAULT_THRESHOLD,
    Renderer,
    RenderOptions,
    get_output_kind,
)
from saledge.outputs.sinks import IMAGE_OUTPUT_SUFFIXES, get_video_suffixes

PathName = str | os.PathLike[str]
DepthIndex = dict[str | None, list[Path]]
"""A directory's depth files by relative stem, or a single file under the key None."""


@dataclass(frozen=True)
class Plan:
    renderer: Renderer
    image_jobs: list[Job]
    video_jobs: list[Job]
    source_errors: list[InputError]
    """One for each source or subdirectory that is missing, unreadable or has no images."""

    @property
    def jobs(self) -> list[Job]:
        return self.image_jobs + self.video_jobs


def create_plan(
    sources: Any,
    destination: PathName,
    kind: str,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    background: PathName | None = None,
    depth: PathName | None = None,
    overwrite: bool = False,
    protected_paths: Iterable[PathName | None] = (),
) -> Plan:
    """Take the arguments of `write_outputs`. `protected_paths` are further input files."""
    renderer = _create_renderer(kind, threshold, background)
    destination, source_names = os.fspath(destination), _list_source_names(sources)
    videos = dict.fromkeys(filter(is_video, source_names))
    if videos and depth:
        raise InputError(
            f"depth (--depth) is supported only for images, got {depth} with a video: "
            "pass (frame, depth) pairs to detector.stream()"
        )
    depth_index = _index_depth_files(Path(depth)) if depth else {}
    depth_paths = [path for paths in depth_index.values() for path in paths]
    image_sources = [Path(name) for name in source_names if name not in videos]
    images, errors = _find_source_images(image_sources, Path(destination), depth_paths)
    if None in depth_index and len(images) > 1:
        raise InputError(
            f"depth (--depth) must be a directory for {len(images)} images, got the file {depth}"
        )
    file_names.check_destination(destination, renderer, len(images) + len(videos))
    plan = Plan(
        renderer,
        _plan_images(images, destination, renderer, depth_index if depth else None),
        _plan_videos(list(videos), destination, renderer),
        errors,
    )
    video_files = [source for source in videos if classify_source(source) == "file"]
    other_inputs = [Path(name) for name in (*video_files, background, *protected_paths) if name]
    protect_inputs([*images, *depth_paths, *other_inputs], plan.jobs)
    if not (overwrite or file_names.is_file_destination(destination)):
        protect_existing_files(plan.jobs)
    return plan


def _create_renderer(name: str, threshold: float, background: PathName | None) -> Renderer:
    kind = get_output_kind(name)
    quantize_threshold(threshold)  # Raises for a value outside [0, 1].
    if kind.uses_background:
        parsed = Background.parse(os.fspath(background or DEFAULT_BACKGROUND))
        return Renderer(name, kind, RenderOptions(threshold, parsed))
    if background:
        raise InputError(f"background {background} requires --output replace, got {name!r}")
    return Renderer(name, kind, RenderOptions(threshold))


def _list_source_names(sources: Any) -> list[str]:
    is_sequence = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    items = list(sources) if is_sequence else [sources]
    for item in items:
        if not isinstance(item, str | int | os.PathLike):
            raise InputError(
                f"sources must be paths, URLs or camera indices, got {type(item).__name__}"
            )
    return [str(item) if isinstance(item, int) else os.fspath(item) for item in items]


def _plan_images(
    images: dict[Path, Path], destination: str, renderer: Renderer, depth_index: DepthIndex | None
) -> list[Job]:
    if not images:
        return []
    suffixes = IMAGE_OUTPUT_SUFFIXES[renderer.kind.content]
    paths = file_names.assign_output_paths([*images.values()], destination, renderer.name, suffixes)
    jobs = [Job(str(image), str(image), path) for image, path in zip(images, paths, strict=True)]
    if depth_index is not None:
        for job, name in zip(jobs, images.values(), strict=True):
            matches = depth_index.get(None) or depth_index.get(file_names.strip_suffix(name))
            job.depth_paths = tuple(matches or ())
    return jobs


def _plan_videos(sources: list[str], destination: str, renderer: Renderer) -> list[Job]:
    if not sources:  # PyAV is not loaded for images.
        return []
    names = list(map(file_names.get_video_file_name, sources))
    suffixes = get_video_suffixes(renderer.kind.content)
    paths = file_names.assign_output_paths(names, destination, renderer.name, suffixes)
    return list(map(Job, sources, file_names.assign_video_names(sources), paths))


def _find_source_images(
    sources: Sequence[Path], destination: Path, depth_paths: list[Path]
) -> tuple[dict[Path, Path], list[InputError]]:
    """Map each image's path to its name relative to its source, and list the errors."""
    images: dict[Path, Path] = {}
    errors: list[InputError] = []
    depth_ids = set(map(get_file_id, depth_paths))
    destination = Path(os.path.realpath(destination))
    for source in sources:
        if get_file_id(source) is None:
            name = redact_source_name(source)
            errors.append(InputError(f"cannot read source {name}: no such file or directory"))
        elif not source.is_dir():
            images.setdefault(source, Path(source.name))
        else:
            root = source.resolve()
            names = [p.relative_to(source) for p in find_images(source, on_error=errors.append)]
            exclusions = " except depth files and saledge's outputs" if names else ""
            if destination.is_relative_to(root):  # The outputs of an earlier run are not inputs.
                names = [
                    name
                    for name in names
                    if not (destination in (root / name).parents and is_saledge_png(root / name))
                ]
            if depth_ids:
                names = [name for name in names if get_file_id(source / name) not in depth_ids]
            images |= {source / name: name for name in names}
            if not names:
                errors.append(InputError(f"no images in source {source}{exclusions}"))
    return images, errors


def _index_depth_files(depth: Path) -> DepthIndex:
    if get_file_id(depth) is None:
        raise InputError(f"cannot read depth {depth}: no such file or directory")
    if not depth.is_dir():
        return {None: [depth]}
    index: DepthIndex = defaultdict(list)
    for path in find_images(depth, DEPTH_SUFFIXES):
        index[file_names.strip_suffix(path.relative_to(depth))].append(path)
    return index
