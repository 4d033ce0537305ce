"""Atomic writes: a reader never sees a partly written file."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from saledge.core.errors import OutputError


@contextmanager
def stage_atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    The new file keeps the old one's permissions.
    """
    temporary_path = path.parent / f".{os.urandom(16).hex()}.part{path.suffix}"
    try:
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write {path}: it is a directory, a pipe or a device")
        with suppress(FileExistsError):  # The write then says "Not a directory", which is clearer.
            path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary_path
        with suppress(OSError):  # There may be no old file, or no permissions on this file system.
            # Not shutil.copymode: importing shutil adds 4 ms to every model load.
            temporary_path.chmod(stat.S_IMODE(path.stat().st_mode))
        temporary_path.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_atomically(path: Path, data: bytes) -> None:
    with stage_atomic_write(path) as temporary_path:
        temporary_path.write_bytes(data)
