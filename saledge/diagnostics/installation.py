"""Inspecting this machine and its Python packages, for `saledge doctor`."""

import ctypes
import importlib.metadata
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec

from packaging.version import InvalidVersion, Version

from saledge.backends.gpu.kernel_cache import ensure_kernel_cache
from saledge.backends.registry import BACKENDS, get_gpu_count, load_driver
from saledge.compiler import cache
from saledge.core import jetson
from saledge.core.version import __version__

CORE_MODULES = ("numpy", "cv2", "onnx", "onnxruntime")
"""Every back end needs them."""
MODULES = (*CORE_MODULES, "PIL", "av")
IMPORT_TIMEOUT_S = 120
_SMOKE_TEST_KERNEL = '#include <cuda_fp16.h>\nextern "C" __global__ void smoke_test() {}'
"""Like saledge's kernels, it needs NVRTC and the CUDA runtime's headers."""
GPU_SMOKE_TESTS = {
    "cupy": (
        "assert int(cupy.arange(4).sum()) == 6; "
        f"cupy.RawKernel({_SMOKE_TEST_KERNEL!r}, 'smoke_test').compile()"
    ),
    "tensorrt": "tensorrt.Builder(tensorrt.Logger())",
    "torch": "torch.ones(1, device='cuda').add(1).item()",
}
"""A package for the wrong CUDA imports successfully, and fails only when it is used."""
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
"""Their numbers in CUdevice_attribute."""


@dataclass(frozen=True)
class GpuInfo:
    name: str
    compute_capability: str

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability})"


@dataclass(frozen=True)
class Installation:
    system: dict[str, str | None]
    gpus: list[GpuInfo] = field(default_factory=list)
    modules: dict[str, str | None] = field(default_factory=dict)
    """The version of each that imports."""
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each that is installed, but does not import or cannot use the GPU."""
    distributions: list[str] = field(default_factory=list)
    """What pip has installed of OpenCV, CuPy, NVRTC, the CUDA runtime and TensorRT."""
    fastest_power_mode: tuple[int, str] | None = None

    def is_working(self, module: str) -> bool:
        return bool(self.modules.get(module)) and module not in self.failures

    def is_present(self, module: str) -> bool:
        return bool(self.modules.get(module)) or module in self.failures

    @property
    def is_jetson(self) -> bool:
        return bool(self.system.get("jetson_linux")) or "tegra" in str(self.system.get("platform"))

    @property
    def is_jetpack_6(self) -> bool:
        return self.is_jetson and parse_release(self.system.get("python"))[:2] == (3, 10)

    @property
    def cuda_major(self) -> int:
        """The CUDA whose packages suit this machine. CUDA 13 dropped the GPUs before Turing."""
        has_old_driver = parse_release(self.system.get("driver_cuda") or "13") < (13,)
        has_old_gpu = any(parse_release(gpu.compute_capability) < (7, 5) for gpu in self.gpus)
        return 12 if has_old_driver or has_old_gpu or self.is_jetpack_6 else 13


def parse_release(version: str | None) -> tuple[int, ...]:
    """The version's release numbers, or () if it is absent or invalid."""
    try:
        return Version(version or "").release
    except InvalidVersion:
        return ()


def inspect_installation() -> Installation:
    driver_cuda, gpus = _query_driver()
    system = {
        "saledge": __version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "driver_cuda": driver_cuda,
        "board": jetson.get_board_name() or None,
        "jetson_linux": jetson.get_linux_release() or None,
        "power_mode": jetson.get_power_mode(),
        "engine_cache": str(cache.get_cache_directory()),
    }
    installation = Installation(
        system,
        gpus,
        dict.fromkeys((*MODULES, *list_optional_modules())),
        distributions=_list_distributions(),
        fastest_power_mode=jetson.get_fastest_power_mode(),
    )
    present = [name for name in installation.modules if find_spec(name)]
    if "cupy" in present:
        ensure_kernel_cache()
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda name: check_module(name, has_gpu=bool(gpus)), present)
        for name, (version, failure) in zip(present, results, strict=True):
            installation.modules[name] = version
            if failure:
                installation.failures[name] = failure
    return installation


def check_module(name: str, *, has_gpu: bool) -> tuple[str | None, str | None]:
    """A module's version and its error, from another process: a broken one can crash or hang."""
    version = f"getattr({name}, '__version__', None) or {name}.VERSION_TEXT"
    smoke_test = GPU_SMOKE_TESTS.get(name, "") if has_gpu else ""
    # The empty entry is the working directory, which the `saledge` command does not search.
    path = "import sys; sys.path[:] = filter(None, sys.path)"
    code = f"{path}; import {name}; print({version}, flush=True); {smoke_test}"
    try:
        process = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=IMPORT_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return None, f"timed out after {IMPORT_TIMEOUT_S} s"
    printed = process.stdout.strip().rpartition("\n")[2] or None
    if process.returncode == 0:
        return printed, None
    errors = re.findall(r"^\s*([\w.]+(?:Error|Exception): \S.*?)\s*$", process.stderr, re.MULTILINE)
    return printed, errors[-1] if errors else f"it exited with status {process.returncode}"


def list_optional_modules() -> list[str]:
    requirements = (requirement for spec in BACKENDS.values() for requirement in spec.requirements)
    return [*(name for requirement in requirements for name in requirement.modules), "pycuda"]


def _list_distributions() -> list[str]:
    names = {
        (distribution.metadata["Name"] or "").lower().replace("_", "-")
        for distribution in importlib.metadata.distributions()
    }
    pattern = "opencv-.*python|cupy|nvidia-cuda-(nvrtc|runtime)|tensorrt"
    return sorted(name for name in names if re.match(pattern, name))


def _query_driver() -> tuple[str | None, list[GpuInfo]]:
    """The newest CUDA that the driver runs, and its GPUs. This needs no Python package."""
    driver = load_driver()
    if driver is None:
        return None, []

    def query_integer(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(value), *arguments)
        return value.value

    gpus = []
    for index in range(get_gpu_count()):
        device, name = query_integer("cuDeviceGet", index), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), device)
        major = query_integer("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = query_integer("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append(GpuInfo(name.value.decode(), f"{major}.{minor}"))
    version = query_integer("cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}", gpus
