"""The part of `Detector` that tracking and streaming depend on."""

from typing import Any, Protocol

from saledge.backends.protocol import Backend
from saledge.core.model_info import ModelInfo
from saledge.detection.saliency import Saliency
from saledge.media.frame import Frame


class FrameDetector(Protocol):
    info: ModelInfo

    @property
    def runner(self) -> Backend: ...

    def as_frame(self, frame: Any, depth: Any = None, **format_options: Any) -> Frame: ...

    def __call__(self, frame: Any, depth: Any = None) -> Saliency: ...
