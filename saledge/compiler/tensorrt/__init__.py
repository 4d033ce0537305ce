"""Building and reading TensorRT engines. Only this package's submodules import TensorRT.

TensorRT and TensorRT-RTX share one API, and a process uses one of them.
"""

import os
from importlib.util import find_spec

from saledge.core.errors import BackendError

FULL, RTX = "tensorrt", "tensorrt_rtx"
MIN_VERSION = (10, 3)
RTX_CAPABILITIES = ("7.5", "8.0", "8.6", "8.9", "12.0", "12.1")
CHOICE_VARIABLE = "SALEDGE_TENSORRT"
INSTALL_HINT = (
    "pip install 'saledge[tensorrt]', or 'saledge[rtx]' for an RTX card; on a Jetson, use "
    "JetPack's own through `python3 -m venv --system-site-packages`"
)


def list_module_choices() -> tuple[str, ...]:
    """The modules that may be used, in order of preference."""
    requested = os.environ.get(CHOICE_VARIABLE)
    if requested and requested not in (FULL, RTX):
        raise BackendError(f"{CHOICE_VARIABLE} must be {FULL} or {RTX}, got {requested!r}")
    return (requested,) if requested else (FULL, RTX)


def find_installed_module() -> str | None:
    """The name of the module to use, found without importing it."""
    return next(filter(find_spec, list_module_choices()), None)
