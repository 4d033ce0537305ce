"""The real CuPy, with a read-only home directory."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from saledge.backends.gpu.kernel_cache import CUPY_CACHE_VARIABLE, ensure_kernel_cache

PROGRAM = """
import os, tempfile
from saledge.backends.gpu.device import import_cupy
import_cupy()
tempfile.TemporaryFile(dir=os.environ["CUPY_CACHE_DIR"])
print(os.environ["CUPY_CACHE_DIR"])
"""


@pytest.fixture
def read_only_home(tmp_path, monkeypatch):
    (tmp_path / "home").touch()  # A file, because permissions do not stop root.
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in (CUPY_CACHE_VARIABLE, "SALEDGE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, "")  # So that it is restored even if it was unset.
        monkeypatch.delenv(name)


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_cupy_loads_with_a_temporary_directory_that_is_removed_at_exit(read_only_home):
    root = Path(__file__).resolve().parents[3]
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=root, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert not Path(process.stdout.strip()).exists()


def test_saledge_cache_is_the_first_fallback(read_only_home, tmp_path, monkeypatch):
    monkeypatch.setenv("SALEDGE_CACHE", str(tmp_path))
    ensure_kernel_cache()
    assert os.environ[CUPY_CACHE_VARIABLE] == str(tmp_path / "kernels")


def test_writable_home_keeps_the_cupy_default(read_only_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ensure_kernel_cache()
    assert CUPY_CACHE_VARIABLE not in os.environ
