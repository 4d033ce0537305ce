"""The one list of back ends, and whether each can run here. It imports none of them."""

import sys
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `saledge --help` reads this registry, and ctypes takes 3 ms to import.
    import ctypes

PRECISIONS = ("fp16", "fp32", "int8")


@dataclass(frozen=True)
class Requirement:
    name: str
    modules: tuple[str, ...]
    """Any one of these satisfies it."""
    install_hint: str


@dataclass(frozen=True)
class BackendSpec:
    factory: str
    """The "module:name" of a callable `(model: ModelFile, size: int, options: LoadOptions)` that
    returns a `Backend`. `options.precision` is one of `precisions`."""
    precisions: tuple[str, ...]
    """The first is the choice for `precision="auto"`."""
    requirements: tuple[Requirement, ...] = ()
    needs_gpu: bool = False


CUPY = Requirement("CuPy", ("cupy",), "saledge's `cuda12` or `cuda13` extra, to match the driver")
TENSORRT = Requirement(
    "TensorRT", ("tensorrt", "tensorrt_rtx"), "saledge's `tensorrt` or `rtx` extra"
)
PYTORCH = Requirement("PyTorch", ("torch",), "`pip install torch`")
ONNX_RUNTIME = Requirement("ONNX Runtime", ("onnxruntime",), "`pip install onnxruntime`")
GPU_REQUIREMENT = "an NVIDIA GPU with its driver"

BACKENDS = {
    "tensorrt": BackendSpec(
        "saledge.backends.gpu:create_tensorrt_backend", PRECISIONS, (CUPY, TENSORRT), needs_gpu=True
    ),
    "cuda": BackendSpec(
        "saledge.backends.gpu:create_cuda_backend",
        ("fp16", "fp32"),
        (CUPY, PYTORCH),
        needs_gpu=True,
    ),
    "cpu": BackendSpec("saledge.backends.cpu:CpuBackend", ("fp32", "int8"), (ONNX_RUNTIME,)),
}
"""Fastest first, which is the order in which `backend="auto"` tries them."""
REFERENCE_BACKEND = "cpu"
"""Every other back end is validated against this one at load."""
ENGINE_BACKEND = "tensorrt"
"""The back end that runs `.engine` files. Its factory also accepts such a file's path."""


def get_unavailable_reason(backend: str, precision: str = "auto") -> str | None:
    """Why this back end cannot run here, as far as can be determined without importing it."""
    spec = BACKENDS[backend]
    if precision not in ("auto", *spec.precisions):
        return f"the {backend} back end runs {' or '.join(spec.precisions)}, not {precision}"
    missing = [
        f"{requirement.name} ({requirement.install_hint})"
        for requirement in spec.requirements
        if not any(map(is_installed, requirement.modules))
    ]
    if spec.needs_gpu and get_gpu_count() == 0:
        missing.append(GPU_REQUIREMENT)
    return f"the {backend} back end needs {' and '.join(missing)}" if missing else None


def is_installed(module: str) -> bool:
    return sys.modules.get(module) is not None or find_spec(module) is not None


def load_driver() -> "ctypes.CDLL | None":
    import ctypes

    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def get_gpu_count() -> int:
    """How many GPUs NVIDIA's driver reports, whatever Python packages are installed."""
    import ctypes

    driver, count = load_driver(), ctypes.c_int()
    if driver is None or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return 0
    return count.value
