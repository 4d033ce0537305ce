"""The overwrite rules: never an input and, in a directory, only files that can be regenerated."""

import os
from collections.abc import Iterable
from pathlib import Path

from saledge.core.errors import OutputError
from saledge.media.image.writing import is_saledge_png
from saledge.media.source_names import classify_source
from saledge.outputs.jobs import Job
from saledge.outputs.sinks import JSON_SUFFIXES, is_saledge_json


def protect_inputs(input_paths: Iterable[Path], jobs: Iterable[Job]) -> None:
    """Raise if an output path is an input, under any name or link."""
    inputs_by_id = {get_file_id(path): path for path in input_paths}
    for job in jobs:
        file_id = get_file_id(job.output_path) if job.output_path else None
        if file_id and file_id in inputs_by_id:
            raise OutputError(
                f"the output {job.output_path} would overwrite the input {inputs_by_id[file_id]}: "
                "change the destination (-o)"
            )


def protect_existing_files(jobs: Iterable[Job]) -> None:
    """Raise if an output path holds a file that saledge did not write, or a live recording."""
    protected_paths = [
        path
        for job in jobs
        if (path := job.output_path)
        and os.path.isfile(path)  # noqa: PTH113
        and (classify_source(job.source) != "file" or not _is_saledge_output(path))
    ]
    if protected_paths:
        others = f" and {len(protected_paths) - 1} more" if len(protected_paths) > 1 else ""
        raise OutputError(
            f"outputs would replace {protected_paths[0]}{others}, which saledge cannot regenerate: "
            "change the destination (-o), or add --overwrite (overwrite=True)"
        )


def get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if the file does not exist."""
    try:
        status = os.stat(os.path.realpath(path))  # noqa: PTH116
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_saledge_output(path: Path) -> bool:
    if path.suffix == ".png":
        return is_saledge_png(path)
    if path.suffix in JSON_SUFFIXES:
        return is_saledge_json(path)
    from saledge.media.video.writer import is_saledge_video

    return is_saledge_video(path)
