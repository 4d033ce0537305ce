"""Mapping sources and a destination to unique output paths."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from saledge.core.errors import InputError, OutputError
from saledge.media.image.reading import IMAGE_SUFFIXES
from saledge.media.source_names import VIDEO_SUFFIXES, classify_source, redact_source_name
from saledge.outputs.registry import Renderer

STDOUT = "-"
FILE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".json", ".jsonl"}
MAX_URL_NAME_LENGTH = 100


def is_file_destination(destination: str) -> bool:
    """Whether `destination` names one file rather than a directory or stdout."""
    is_directory = destination.endswith(("/", os.sep)) or os.path.isdir(destination)  # noqa: PTH112
    return not is_directory and Path(destination).suffix.lower() in FILE_SUFFIXES


def check_destination(destination: str, renderer: Renderer, source_count: int) -> None:
    if destination == STDOUT:
        if renderer.kind.content != "json":
            raise InputError(
                f"destination (-o) '-' is stdout and requires --output json, got {renderer.name!r}"
            )
    elif is_file_destination(destination):
        if source_count > 1:
            raise InputError(
                f"destination (-o) must be a directory for {source_count} sources, "
                f"got the file {destination}"
            )
    elif os.path.isfile(destination):  # noqa: PTH113
        raise OutputError(
            f"destination (-o) {destination} is a file with an unsupported suffix: "
            "pass a directory, or a name such as map.png"
        )


def assign_output_paths(
    names: Sequence[Path], destination: str, kind_name: str, suffixes: Sequence[str]
) -> Sequence[Path | None]:
    """Return the output path of each relative source name. A directory gets `suffixes[0]`."""
    if destination == STDOUT:
        return [None] * len(names)
    if not is_file_destination(destination):
        return [Path(destination, stem + suffixes[0]) for stem in _assign_unique_stems(names)]
    if Path(destination).suffix.lower() not in suffixes:
        raise OutputError(
            f"destination (-o) {destination} cannot store the output kind {kind_name!r} for this "
            f"source: use {', '.join(suffixes)}"
        )
    return [Path(destination)]


def _assign_unique_stems(names: Sequence[Path]) -> list[str]:
    """`a.jpg` maps to `a`. If stems collide, it maps to `a.jpg`, then to `a.jpg-2`."""
    stem_counts = Counter(_normalize_name(strip_suffix(name)) for name in names)
    used_stems = {stem for stem, use_count in stem_counts.items() if use_count == 1}
    stems = []
    for name in names:
        stem = strip_suffix(name)
        if stem_counts[_normalize_name(stem)] > 1:
            candidates = (f"{name}-{number}" if number > 1 else str(name) for number in count(1))
            stem = next(text for text in candidates if _normalize_name(text) not in used_stems)
            used_stems.add(_normalize_name(stem))
        stems.append(stem)
    return stems


def get_video_file_name(source: str) -> Path:
    if classify_source(source) == "file":
        return Path(Path(source).name)
    return Path(re.sub(r"\W+", "-", redact_source_name(source)).strip("-")[:MAX_URL_NAME_LENGTH])


def assign_video_names(sources: Sequence[str]) -> list[str]:
    """Number the duplicates: a recorder's channels differ only in redacted URL parameters."""
    names = list(map(redact_source_name, sources))
    return [
        f"{name} #{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def strip_suffix(name: Path) -> str:
    return str(name.with_suffix(""))


def _normalize_name(name: str) -> str:
    """Return the name as compared by a file system that ignores case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()
