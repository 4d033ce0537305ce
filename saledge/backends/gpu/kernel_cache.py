"""A writable kernel cache for CuPy, which neither imports nor compiles without one."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

from saledge.compiler import cache

CUPY_CACHE_VARIABLE = "CUPY_CACHE_DIR"


def ensure_kernel_cache() -> None:
    """If CuPy's directory is read-only, use one in saledge's cache, or else a temporary one.

    Call it before CuPy is imported, which is when CuPy 14 reads the variable.
    """
    # Unlike Path.home, this does not fail for a container's user who has no home.
    default = os.path.expanduser("~/.cupy/kernel_cache")  # noqa: PTH111
    if _is_writable(Path(os.environ.get(CUPY_CACHE_VARIABLE, default))):
        return
    directory = cache.get_cache_directory() / "kernels"
    if not _is_writable(directory):
        directory = Path(tempfile.mkdtemp(prefix="saledge-kernels-"))
        atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ[CUPY_CACHE_VARIABLE] = str(directory)


def _is_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK)
