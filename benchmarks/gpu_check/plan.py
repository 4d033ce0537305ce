"""The check's steps, and their commands."""

import os
import re
import shutil
import sys
from dataclasses import dataclass, field
from importlib.util import find_spec

from benchmarks.gpu_check.process import ROOT
from saledge.backends import registry
from saledge.backends.gpu.device import Gpu
from saledge.compiler.tensorrt import RTX, RTX_CAPABILITIES, find_installed_module
from saledge.core.model_file import list_bundled_models

SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")
CONCURRENT_STEPS = ("tests", "sanitizer", "predict", "stream", "accuracy")
"""They time nothing, so they run first and together."""
SERIAL_STEPS = {
    "cuda": 0.4,
    "transfer": 0.2,
    "directional": 0.3,
    "colour": 0.5,
    "network": 0.5,
    "tensorrt": 0.6,
    "tensorrt-tests": 0.5,
    "tensorrt-accuracy": 0.7,
    "tensorrt-others": 1.0,
}
"""In order, each with the fraction of the remaining time that it may take.

Each has the GPU to itself, because it times kernels or builds engines, which times them too.
"""
STEPS = [*CONCURRENT_STEPS, *SERIAL_STEPS]
DEFAULT_STEPS = STEPS[:-2]
"""The last two build more engines than full TensorRT can within the time limit."""
TEST_FILTERS = {
    "tests": "not tensorrt and not plugin",
    "tensorrt-tests": "tensorrt and not (fp32 or int8)",
    "tensorrt-others": "(tensorrt and (fp32 or int8)) or plugin",
}
PYTEST = (
    *("pytest", "-q", "-m", "gpu", "--tb=short", "--continue-on-collection-errors"),
    *("-p", "no:cacheprovider"),
)
KERNEL_TEST_PATTERN = re.compile(r"def test_\w+\([^)]*\bgpu\b")
GPU_TEST_PATTERN = re.compile(r"mark\.gpu|def test_\w+\([^)]*\b(gpu|cupy|torch_device)\b")
KERNEL_NAME_PATTERN = re.compile(r"__global__\s+void[\s\\]+(?:__launch_bounds__.*[\s\\]+)?(\w+)")
THREAD_LIMITS = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
CORES_PER_TEST_WORKER = 4


@dataclass(frozen=True)
class Job:
    """One process of a step."""

    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    runs_pytest: bool = False


def find_test_files(pattern: re.Pattern[str] = GPU_TEST_PATTERN) -> list[str]:
    """Only those with GPU cases, for other tests import packages that the check does not need."""
    directories = (ROOT / "tests" / name for name in ("kernels", "backends", "streaming"))
    files = (path for directory in directories for path in sorted(directory.rglob("test_*.py")))
    return [str(path) for path in files if pattern.search(path.read_text(encoding="utf-8"))]


def find_kernel_prefixes() -> list[str]:
    """Every kernel of ours has a name that starts with one of these."""
    sources = sorted((ROOT / "kernels").glob("*.cu"))
    texts = (path.read_text(encoding="utf-8") for path in sources)
    names = (name for text in texts for name in KERNEL_NAME_PATTERN.findall(text))
    return sorted({*names, *(path.stem for path in sources)})


def find_sanitizer() -> str | None:
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path=f"{toolkit}/bin")


def get_skip_reason(step: str) -> str | None:
    if step == "sanitizer" and not find_sanitizer():
        return "compute-sanitizer is not installed: it comes with the CUDA toolkit"
    if "tensorrt" not in step:
        return None
    if reason := registry.get_unavailable_reason("tensorrt"):
        return reason
    gpu = Gpu()
    capability = "{}.{}".format(*gpu.compute_capability)
    if find_installed_module() == RTX and capability not in RTX_CAPABILITIES:
        return f"TensorRT-RTX does not run on {gpu.name}"
    return None


def plan_jobs(step: str) -> list[Job]:
    environment = THREAD_LIMITS if step in CONCURRENT_STEPS else {}
    pytest = [sys.executable, "-m", *PYTEST]
    if step in TEST_FILTERS:
        command = [*pytest, "-k", TEST_FILTERS[step], *find_test_files()]
        worker_count = (os.cpu_count() or 1) // CORES_PER_TEST_WORKER
        if step in CONCURRENT_STEPS and worker_count > 1 and find_spec("xdist"):
            command += ["-n", str(worker_count)]
        return [Job(step, command, environment, runs_pytest=True)]
    if step == "sanitizer":
        selected = f"{TEST_FILTERS['tests']} and not zero_copy"  # Those start processes.
        tests = [*pytest, "-k", selected, *find_test_files(KERNEL_TEST_PATTERN)]
        # With PyTorch's cache, an overrun would write to an adjacent valid allocation.
        environment = environment | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return [
            Job(f"{step} {tool}", [*_get_sanitizer_command(tool), *tests], environment, True)
            for tool in SANITIZER_TOOLS
        ]
    variants: list[tuple[str, ...]] = [()]
    if step == "accuracy":
        precisions = registry.BACKENDS["cuda"].precisions
        variants = [
            (model, precision) for model in list_bundled_models() for precision in precisions
        ]
    command = [sys.executable, "-m", f"{__package__}.step", step]
    return [
        Job(" ".join([step, *arguments]), [*command, *arguments], environment)
        for arguments in variants
    ]


def _get_sanitizer_command(tool: str) -> list[str]:
    """Only our kernels are instrumented, since cuDNN's would take minutes."""
    return [
        *(str(find_sanitizer()), "--tool", tool, "--error-exitcode", "1"),
        *("--report-api-errors", "no"),
        *("--kernel-name", f"regex=^({'|'.join(find_kernel_prefixes())}).*"),
    ]
