"""Writing a generated data set atomically."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saledge.core.errors import InputError, OutputError

TEMPORARY_PREFIX = ".unfinished-"


@contextmanager
def create_dataset_directory(output_directory: Path) -> Iterator[Path]:
    """A temporary directory, whose contents move into `output_directory` on success.

    One that a killed command left behind is removed.
    """
    stale_directories = list(output_directory.glob(f"{TEMPORARY_PREFIX}*"))
    if output_directory.exists() and (
        output_directory.is_file() or set(output_directory.iterdir()) - set(stale_directories)
    ):
        raise InputError(f"{output_directory} is not empty: choose a new output directory")
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        for directory in stale_directories:
            shutil.rmtree(directory)
        with tempfile.TemporaryDirectory(
            dir=output_directory, prefix=TEMPORARY_PREFIX
        ) as temporary_directory:
            yield Path(temporary_directory)
            for directory in sorted(Path(temporary_directory).iterdir()):
                directory.rename(output_directory / directory.name)
    except OSError as error:
        raise OutputError(
            f"cannot write in {output_directory}: {error.strerror or error}"
        ) from error


def copy_sample_file(source: Path, directory: Path, name: str) -> None:
    """Copy a file into `directory`, under a sample's name and its own suffix."""
    copy = directory / f"{name}{source.suffix}"
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, copy)
