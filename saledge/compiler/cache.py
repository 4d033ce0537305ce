"""The engine cache. Its entries have a checksum, and are written atomically under a lock."""

import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from saledge.core.errors import BackendError, OutputError
from saledge.core.files import write_atomically

T = TypeVar("T")

DIRECTORY_VARIABLE = "SALEDGE_CACHE"
FORMAT_VERSION = 1
"""Part of every key. Raise it when the entries' layout or the builder's fixed settings change."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheWriteWarning(UserWarning, OutputError):
    """An entry could not be stored. Where storing it was the whole job, make this an error."""


def get_cache_directory() -> Path:
    if directory := os.environ.get(DIRECTORY_VARIABLE):
        return Path(directory)
    from platformdirs import user_cache_path  # The GPU check runs without it.

    try:
        return user_cache_path("saledge", appauthor=False)
    except RuntimeError:  # A container's user may have no home directory.
        return Path(".cache", "saledge")


def compute_key(*parts: bytes | str) -> str:
    digest = hashlib.sha256(str(FORMAT_VERSION).encode())
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


def read_entry(name: str) -> bytes | None:
    """The entry, or None if it is missing or corrupt."""
    try:
        stored = (get_cache_directory() / name).read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == checksum else None


def write_entry(name: str, data: bytes) -> None:
    """Store an entry if possible: a cache that cannot be written only costs time."""
    try:
        write_atomically(get_cache_directory() / name, hashlib.sha256(data).digest() + data)
    except OutputError as error:
        warnings.warn(
            f"the engine is not cached ({error}): set {DIRECTORY_VARIABLE} to a writable directory",
            CacheWriteWarning,
            stacklevel=2,
        )


def load_or_build(name: str, build: Callable[[], bytes], load: Callable[[bytes], T]) -> T:
    """`load` the entry. If it is missing, or `load` raises a BackendError, `build` it first."""
    from filelock import FileLock

    stale = read_entry(name)
    if stale is not None:
        with suppress(BackendError):
            return load(stale)
    with ExitStack() as stack:
        with suppress(OSError):
            get_cache_directory().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(get_cache_directory() / f"{name}.lock"))
        data = read_entry(name)  # Another process may have built it while this one waited.
        if data is None or data == stale:
            data = build()
            write_entry(name, data)
    return load(data)
