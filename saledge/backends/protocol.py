"""The one interface behind which every back end runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from saledge.backends.registry import BACKENDS, PRECISIONS
from saledge.core.errors import BackendError, InputError
from saledge.media.frame import Frame
from saledge.media.pixel_formats import PixelFormat
from saledge.media.resize import enlarge

REPORT_HINT = "To report it, send the output of `python -m benchmarks.gpu_check`, run in a checkout"
"""The suffix of every error that indicates a defect in a GPU back end."""
MAX_THREADS = 256

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class LoadOptions:
    """The arguments of `saledge.load` that configure the back end."""

    backend: str = "auto"
    precision: str = "auto"
    size: int | None = None
    calibration: Path | None = None
    device: int = 0
    threads: int | None = None

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("backend", self.backend, ("auto", *BACKENDS)),
            ("precision", self.precision, ("auto", *PRECISIONS)),
        ):
            if value not in choices:
                raise InputError(f"unknown {name} {value!r}: choose {', '.join(choices)}")
        if self.calibration is not None and self.precision != "int8":
            raise InputError(f"calibration requires precision='int8', got {self.precision!r}")
        if not isinstance(self.device, int) or self.device < 0:
            raise InputError(f"device must be a GPU index >= 0, got {self.device!r}")
        if self.threads is not None and not (
            isinstance(self.threads, int) and 1 <= self.threads <= MAX_THREADS
        ):
            raise InputError(
                f"threads must be an integer in [1, {MAX_THREADS}], got {self.threads!r}"
            )


class GpuOperations(Protocol):
    """Operations on the GPU that made a prediction. They remain valid after `Backend.close`."""

    def resize_frame(
        self, frame: Frame, pixel_format: PixelFormat, size: int, samples: int
    ) -> NDArray[np.uint8]:
        """A GPU frame as uint8 (size, size, 3) RGB on the host. As "gray", planar YUV gives Y."""

    def upload_map(self, host_map: NDArray[np.uint8]) -> Any:
        """A copy on the GPU, of the type that `Prediction.compute_gpu_map` returns."""


class Prediction(Protocol):
    """The network's output for one frame. It owns its memory, so later calls leave it valid."""

    @property
    def gpu_operations(self) -> GpuOperations | None:
        """None unless a GPU back end made this prediction."""

    def get_coarse_map(self) -> NDArray[np.uint8]:
        """uint8 (size, size) on the host: probability x 255, rounded."""

    def compute_map(self) -> NDArray[np.uint8]:
        """uint8 (H, W) on the host: the coarse map, upsampled to the frame."""

    def compute_gpu_map(self) -> Any:
        """The same map on the GPU, as an array that supports DLPack."""


@dataclass(frozen=True, eq=False)
class HostPrediction:
    """A uint8 (size, size) map on the host, for a frame of this height and width."""

    coarse_map: NDArray[np.uint8]
    height: int
    width: int
    gpu_operations: GpuOperations | None = None
    """Set it for a map derived from a GPU prediction, so that `compute_gpu_map` can upload it."""

    def get_coarse_map(self) -> NDArray[np.uint8]:
        return self.coarse_map

    def compute_map(self) -> NDArray[np.uint8]:
        return enlarge(self.coarse_map, self.height, self.width)

    def compute_gpu_map(self) -> Any:
        if self.gpu_operations is None:
            raise BackendError("map_gpu requires a GPU back end, got a CPU map: use result.map")
        return self.gpu_operations.upload_map(self.compute_map())


class Backend(Protocol):
    """Prepares frames and runs the network. Its methods may be called from any thread.

    A subclass sets `name` and `precision`, implements `run`, and inherits the other defaults.
    """

    name: str
    precision: str
    device_name: str | None = None
    """The GPU's name, or None on the CPU."""
    worker_count: int = 1
    """How many concurrent calls to `get_throughput_backend().run` saturate the device."""

    def run(self, frames: Sequence[Frame]) -> list[Prediction]: ...

    def get_throughput_backend(self) -> "Backend":
        """The variant of this back end that is fastest when `worker_count` threads call it."""
        return self

    def map_batch(
        self, function: Callable[["Backend", Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Concatenate `function(backend, chunk)` over the fastest partition of `items`."""
        return function(self, items)

    def time_stages(self, frames: Sequence[Frame]) -> dict[str, float]:
        """Run the frames through to their maps, and return each stage's milliseconds."""
        start_s = perf_counter()
        predictions = self.run(frames)
        inferred_s = perf_counter()
        for prediction in predictions:
            prediction.compute_map()
        upsample_s = perf_counter() - inferred_s
        return {"network": 1000 * (inferred_s - start_s), "upsample": 1000 * upsample_s}

    def get_device_memory_bytes(self) -> int | None:
        """The GPU memory in use by all processes, or None on the CPU."""
        return None

    def close(self) -> None:
        """Free what garbage collection would not. Earlier predictions stay valid."""
        return None
