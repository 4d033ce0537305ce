"""Real-time salient object detection: `saledge.load()(frame).map`."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from saledge.core.errors import BackendError, InputError, ModelError, OutputError, SaledgeError
from saledge.core.version import __version__ as __version__

if TYPE_CHECKING:
    from saledge.api.detector import Detector, load
    from saledge.detection.objects import SalientObject
    from saledge.detection.saliency import Saliency
    from saledge.media.frame import Frame
    from saledge.streaming.source import DamagedVideoWarning, Source
    from saledge.tracking.smoothing import Smoother
    from saledge.tracking.tracker import StreamResult, Tracker

# ONNX Runtime's official builds otherwise store a device id and send telemetry.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__all__ = [
    "BackendError",
    "DamagedVideoWarning",
    "Detector",
    "Frame",
    "InputError",
    "ModelError",
    "OutputError",
    "SaledgeError",
    "Saliency",
    "SalientObject",
    "Smoother",
    "Source",
    "StreamResult",
    "Tracker",
    "load",
]

# Imported on first use, so that `import saledge` loads neither NumPy nor OpenCV.
_DEFINING_MODULES = {
    "DamagedVideoWarning": "saledge.streaming.source",
    "Detector": "saledge.api.detector",
    "Frame": "saledge.media.frame",
    "Saliency": "saledge.detection.saliency",
    "SalientObject": "saledge.detection.objects",
    "Smoother": "saledge.tracking.smoothing",
    "Source": "saledge.streaming.source",
    "StreamResult": "saledge.tracking.tracker",
    "Tracker": "saledge.tracking.tracker",
    "load": "saledge.api.detector",
}


def __getattr__(name: str) -> Any:
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'saledge' has no attribute {name!r}")
    return getattr(import_module(_DEFINING_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
