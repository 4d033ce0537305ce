"""Compiles CUDA source with g++ and kernels/cpu/cuda_on_cpu.h, and runs it through ctypes."""

import ctypes
import hashlib
import re
import subprocess
import threading
from functools import cache
from pathlib import Path

import numpy as np

from saledge.core.bundled import get_bundled_directory
from saledge.core.files import stage_atomic_write

HEADERS = get_bundled_directory("kernels") / "cpu"
CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".kernel_cache"
FLAGS = (
    *("-std=c++20", "-O2", "-march=native", "-fno-strict-aliasing", "-shared", "-fPIC"),
    # A GPU faults on a misaligned access, which a CPU would tolerate.
    *("-fsanitize=alignment", "-fno-sanitize-recover=all", "-include", "cuda_on_cpu.h"),
)
ENTRY = """
extern "C" bool launch_{0}(const dim3* shape, size_t shared, void** values, size_t* sizes, size_t n)
{{ return cuda_on_cpu::launch_packed({0}, shape, shared, values, sizes, n); }}
"""
LAUNCH_LOCK = threading.Lock()


def _run_gcc(source, *flags):
    process = subprocess.run(
        ["g++", f"-I{HEADERS}", *flags, "-x", "c++", "-"],
        input=source,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@cache
def compile_source(source):
    headers = [path.read_text() for path in sorted(HEADERS.iterdir())]
    key = hashlib.sha256(repr((source, headers, FLAGS)).encode()).hexdigest()[:24]
    library = CACHE_DIRECTORY / f"{key}.so"
    if not library.exists():
        expanded = _run_gcc(source, "-E", "-P", "-D__launch_bounds__(...)=")
        names = re.findall(r'extern "C"\s+__global__\s+void\s+(\w+)', expanded)
        with stage_atomic_write(library) as scratch:
            _run_gcc(source + "".join(map(ENTRY.format, names)), *FLAGS, "-o", str(scratch))
    return ctypes.CDLL(str(library))


def bind_launch(source, name, grid, block, arguments, shared_bytes=0):
    """A function that runs the launch. The arguments are copied now, as the driver copies them."""
    entry = getattr(compile_source(source), f"launch_{name}")
    entry.restype = ctypes.c_bool
    assert all(isinstance(value, np.generic | np.ndarray) for value in arguments), arguments
    assert all(value.size == 1 for value in arguments), "CuPy passes only one element by value"
    values = [np.array(value) for value in arguments]
    shape = (ctypes.c_uint * 6)(*(*grid, 1, 1)[:3], *(*block, 1, 1)[:3])
    sizes = (ctypes.c_size_t * len(values))(*(value.nbytes for value in values))

    def launch_kernel():
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        with LAUNCH_LOCK:
            is_valid = entry(
                shape, ctypes.c_size_t(shared_bytes), pointers, sizes, ctypes.c_size_t(len(values))
            )
        assert is_valid, f"{name} does not take arguments of sizes {list(sizes)}"

    return launch_kernel
