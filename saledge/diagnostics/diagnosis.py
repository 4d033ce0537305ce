"""Which back ends an installation can run, its problems, and their remediation."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from saledge.backends import registry
from saledge.compiler.tensorrt import FULL, MIN_VERSION, RTX, RTX_CAPABILITIES, list_module_choices
from saledge.core.versioned import FileFormat
from saledge.diagnostics.installation import (
    CORE_MODULES,
    MODULES,
    Installation,
    list_optional_modules,
    parse_release,
)

DIAGNOSIS_FORMAT = FileFormat()
READY = "ready"
PIP_NAMES = {"cv2": "opencv-python-headless", "PIL": "pillow", RTX: "tensorrt-rtx-cu13"}
SYSTEM_PACKAGES = "make the venv with `python3 -m venv --system-site-packages`"


@dataclass(frozen=True)
class Problem:
    severity: Literal["error", "warning"]
    what: str
    """The symptom. The field names are keys of `saledge doctor --json`."""
    mend: str
    """The remediation."""


@dataclass(frozen=True)
class Report:
    backends: dict[str, str]
    """`ready`, or each one's missing requirements. The fastest is first."""
    auto: str | None
    problems: list[Problem]


def diagnose_installation(host: Installation) -> Report:
    backends = {}
    for name, spec in registry.BACKENDS.items():
        missing = [*_find_missing_requirements(host, spec)]
        backends[name] = f"needs {' and '.join(missing)}" if missing else READY
    auto = next((name for name, state in backends.items() if state == READY), None)
    checks = (
        _check_modules,
        _check_opencv,
        _check_driver,
        _check_cupy,
        _check_tensorrt,
        _check_power_mode,
    )
    return Report(backends, auto, [problem for check in checks for problem in check(host)])


def _find_missing_requirements(host: Installation, spec: registry.BackendSpec) -> Iterator[str]:
    yield from (f"a working {name}" for name in CORE_MODULES if not host.is_working(name))
    if spec.needs_gpu and not host.gpus:
        yield registry.GPU_REQUIREMENT
    for requirement in spec.requirements:
        modules = [name for name in requirement.modules if name not in CORE_MODULES]
        if requirement == registry.TENSORRT:
            yield from _find_tensorrt_requirements(host)
        elif modules and not any(host.is_working(name) for name in modules):
            yield f"a working {requirement.name}"


def _find_tensorrt_requirements(host: Installation) -> Iterator[str]:
    library = next((name for name in list_module_choices() if host.is_present(name)), None)
    if library is None or not host.is_working(library):
        yield "a working TensorRT"
    elif library == FULL and parse_release(host.modules[FULL]) < MIN_VERSION:
        yield f"TensorRT 10.3 or later, not {host.modules[FULL]}"
    elif library == RTX and host.gpus and host.gpus[0].compute_capability not in RTX_CAPABILITIES:
        yield f"full TensorRT, as TensorRT-RTX does not run on {host.gpus[0].name}"
    elif library == RTX and PIP_NAMES[RTX] in host.distributions and host.cuda_major < 13:
        # It imports and builds with any driver, and fails only when it loads an engine.
        yield f"a TensorRT for CUDA 12, as {PIP_NAMES[RTX]} requires a CUDA 13 driver"


def _check_modules(host: Installation) -> Iterator[Problem]:
    has_numpy_2 = parse_release(host.modules.get("numpy")) >= (2,)
    if host.is_jetpack_6 and has_numpy_2:
        yield Problem("error", "JetPack 6's packages need NumPy 1", "pip install 'numpy<2'")
    for name in dict.fromkeys((*MODULES, *host.failures)):
        if name == "cupy" or host.is_working(name):
            continue
        remediation = f"pip install --force-reinstall {PIP_NAMES.get(name, name)}"
        if host.is_jetson and name in ("cv2", FULL):
            remediation = f"sudo apt install nvidia-jetpack, and {SYSTEM_PACKAGES}"
        elif host.is_jetson and name == "onnxruntime" and name in host.failures:
            mode = host.fastest_power_mode[0] if host.fastest_power_mode else "NUMBER"
            remediation = (
                "it aborts where a power mode has switched CPU cores off: "
                f"sudo nvpmodel -m {mode}, and reboot (see docs/jetson.md); if all are on, "
                f"{remediation}"
            )
        elif name == FULL:
            wheels = " ".join(wheel for wheel in host.distributions if wheel.startswith(FULL))
            remediation = f"pip uninstall -y {wheels} && " if wheels else ""
            remediation += f"pip install tensorrt-cu{host.cuda_major}"
        elif name == "torch":
            remediation = (
                "install a PyTorch built for this GPU and CUDA; only the cuda back end needs it"
            )
        status = f"fails ({host.failures[name]})" if name in host.failures else "is not installed"
        is_optional = name in list_optional_modules() and name not in (FULL, RTX)
        yield Problem("warning" if is_optional else "error", f"{name} {status}", remediation)


def _check_opencv(host: Installation) -> Iterator[Problem]:
    wheels = [name for name in host.distributions if name.startswith("opencv")]
    uninstall = f"pip uninstall -y {' '.join(wheels)}"
    if len(wheels) > 1:
        preferred = next((name for name in wheels if "headless" not in name), wheels[0])
        yield Problem(
            "error",
            f"{' and '.join(wheels)} overwrite each other's cv2",
            uninstall if host.is_jetson else f"{uninstall} && pip install {preferred}",
        )
    elif wheels and host.is_jetson:
        yield Problem(
            "warning",
            f"{wheels[0]} shadows JetPack's OpenCV, which has GStreamer for CSI cameras",
            f"{uninstall}, and {SYSTEM_PACKAGES}",
        )


def _check_driver(host: Installation) -> Iterator[Problem]:
    if not host.gpus and (host.system.get("driver_cuda") or host.is_jetson):
        yield Problem(
            "warning",
            "CUDA exposes no GPU to this process",
            "check CUDA_VISIBLE_DEVICES; start a container with `--runtime nvidia`; on a Jetson, "
            "join the groups video and render; after a driver update, reboot",
        )


def _check_cupy(host: Installation) -> Iterator[Problem]:
    wheels = [name for name in host.distributions if name.startswith("cupy")]
    driver = parse_release(host.system.get("driver_cuda"))[:1]
    major = host.cuda_major
    install = f"pip install 'saledge[cuda{major}]'"
    if host.is_jetson:
        install = f"pip install 'cupy-cuda{major}x{'<14' if host.is_jetpack_6 else ''}'"
    reinstall = f"pip uninstall -y {' '.join(wheels)} && {install}" if wheels else install
    wheel_cuda = re.search(r"\d+", wheels[0]) if wheels else None
    if host.gpus and driver < (12,):
        symptom = f"the driver is too old for CUDA 12: it supports {host.system.get('driver_cuda')}"
        yield Problem("error", symptom, "update the driver or JetPack")
    elif len(wheels) > 1:
        yield Problem("error", f"{' and '.join(wheels)} overwrite each other", reinstall)
    elif driver and wheel_cuda and int(wheel_cuda[0]) != major and not host.is_working("cupy"):
        yield Problem("error", f"{wheels[0]} is not for this machine's CUDA {major}", reinstall)
    elif host.is_jetpack_6 and parse_release(host.modules.get("cupy")) >= (14,):
        yield Problem("error", "CuPy 14 needs NumPy 2, and JetPack 6 needs NumPy 1", reinstall)
    elif "cupy" in host.failures and (missing := _find_missing_toolkit_requirements(host)):
        yield Problem(
            "error",
            f"CuPy fails ({host.failures['cupy']}), and the cuda{major} extra is not installed: "
            f"it requires {' and '.join(missing)}",
            install,
        )
    elif "cupy" in host.failures:
        toolkit = f"pip install 'cupy-cuda{major}x[ctk]', which brings CUDA's compiler and headers"
        remediation = "sudo apt install nvidia-jetpack" if host.is_jetson else toolkit
        yield Problem("error", f"CuPy fails ({host.failures['cupy']})", remediation)
    elif host.gpus and not host.is_present("cupy"):
        yield Problem("warning", "the GPU is unused without CuPy", install)


def _find_missing_toolkit_requirements(host: Installation) -> list[str]:
    """What is absent of the `cuda12` or `cuda13` extra. On a Jetson, JetPack has the toolkit."""
    if host.is_jetson:
        return []
    suffix = "-cu12" if host.cuda_major == 12 else ""
    wheels = (f"nvidia-cuda-nvrtc{suffix}", f"nvidia-cuda-runtime{suffix}")
    missing = [name for name in wheels if name not in host.distributions]
    if parse_release(host.modules.get("cupy") or "14") < (14,):
        missing.insert(0, "CuPy 14 or later")  # Earlier versions do not find pip's NVRTC.
    return missing


def _check_tensorrt(host: Installation) -> Iterator[Problem]:
    requirement = next(_find_tensorrt_requirements(host), None)
    if host.gpus and requirement and not host.failures.keys() & {FULL, RTX}:
        remediation = f"pip install --upgrade tensorrt-cu{host.cuda_major}"
        if host.is_jetson:
            remediation = (
                f"on JetPack 6.1 or later, sudo apt install nvidia-jetpack, and {SYSTEM_PACKAGES}"
            )
        yield Problem("warning", f"the fastest back end needs {requirement}", remediation)
    # JetPack's own bindings are listed as `tensorrt`; only pip's bring these.
    wheels = [name for name in host.distributions if re.match("tensorrt-(cu|rtx)", name)]
    if wheels and host.is_jetson:
        remediation = f"pip uninstall -y tensorrt {' '.join(wheels)}"
        yield Problem("error", "pip's TensorRT shadows JetPack's", remediation)


def _check_power_mode(host: Installation) -> Iterator[Problem]:
    mode, fastest = host.system.get("power_mode"), host.fastest_power_mode
    if mode and fastest and mode != fastest[1]:
        yield Problem(
            "warning",
            f"power mode {mode} caps the clocks; {fastest[1]} is the fastest",
            f"sudo nvpmodel -m {fastest[0]} && sudo jetson_clocks, if supply and cooling allow",
        )
