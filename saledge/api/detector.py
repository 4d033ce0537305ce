"""`saledge.load`, and the `Detector` that it returns."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from saledge.backends.protocol import Backend, LoadOptions
from saledge.backends.selection import load_backend
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.errors import InputError, SaledgeError
from saledge.core.model_file import find_model
from saledge.core.model_info import ModelInfo
from saledge.detection.saliency import Saliency
from saledge.media.depth import check_depth_scale
from saledge.media.frame import Frame, as_frame, is_pillow_image
from saledge.media.pixel_formats import CHANNELS, Matrix, PixelFormat

if TYPE_CHECKING:
    from saledge.tracking.tracker import StreamResult


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    backend: str = "auto",
    precision: str = "auto",
    size: int | None = None,
    calibration: str | os.PathLike[str] | None = None,
    depth_scale: float | None = None,
    device: int = 0,
    threads: int | None = None,
) -> "Detector":
    """Load a model onto a back end.

    Args:
        model: `mcsnet-lite`, the more accurate `mcsnet-vit`, the RGB-D `hanet-lite`, or the path
            of an `.onnx` or `.engine` file.
        backend: `tensorrt`, `cuda` (PyTorch), `cpu`, or `auto` for the fastest that is installed.
        precision: `fp32`, `fp16`, `int8`, or `auto` for FP16 on a GPU and FP32 on a CPU.
        size: The network's input size, one of those that the model lists. Smaller is faster.
        calibration: INT8 ranges from `saledge calibrate`. The bundled model has its own.
        depth_scale: Metres per unit of depth. Without it, uint16 is mm and float is metres.
        device: The GPU's index.
        threads: The number of inference threads of the `cpu` back end.
    """
    check_depth_scale(depth_scale)
    if not isinstance(calibration, str | os.PathLike | None):
        raise InputError(f"calibration must be a file path, got {calibration!r}")
    calibration_path = None if calibration is None else Path(calibration)
    options = LoadOptions(backend, precision, size, calibration_path, device, threads)
    return Detector(*load_backend(find_model(model), options), depth_scale)


class Detector:
    """Detects salient objects in frames. It is thread-safe, and a context manager."""

    def __init__(
        self, runner: Backend, info: ModelInfo, size: int, depth_scale: float | None = None
    ) -> None:
        self._runner: Backend | None = runner
        self.backend = runner.name
        self.precision = runner.precision
        self.info = info
        self.size = size
        self.depth_scale = depth_scale

    def __repr__(self) -> str:
        return (
            f"<Detector {self.info.architecture} at {self.size}, {self.backend} {self.precision}>"
        )

    def __call__(
        self,
        frame: Any,
        depth: Any = None,
        *,
        pixel_format: PixelFormat = "bgr",
        matrix: Matrix = "bt601",
        full_range: bool = False,
    ) -> Saliency:
        """Detect in one frame of any size.

        Args:
            frame: A uint8 array on the host or a GPU, a path, or a Pillow image.
            depth: An array or a path: registered to the frame, at any size of its aspect ratio.
            pixel_format: An array's layout, in OpenCV's shape for that format.
            matrix: The YUV formats' colour matrix, `bt601` or `bt709`.
            full_range: Whether YUV spans 0..255, and not video's 16..235.
        """
        validated = self.as_frame(
            frame, depth, pixel_format=pixel_format, matrix=matrix, full_range=full_range
        )
        return Saliency(validated, self.runner.run([validated])[0])

    def batch(
        self,
        frames: Iterable[Any],
        *,
        pixel_format: PixelFormat = "bgr",
        matrix: Matrix = "bt601",
        full_range: bool = False,
    ) -> list[Saliency]:
        """Detect in several frames, or (frame, depth) pairs. Their sizes may differ."""
        is_one_frame = getattr(frames, "ndim", None) == 2 + (pixel_format in CHANNELS)
        if is_one_frame or isinstance(frames, str) or not isinstance(frames, Iterable):
            raise InputError(f"frames must be a list of frames, got one {type(frames).__name__}")
        format_options = {"pixel_format": pixel_format, "matrix": matrix, "full_range": full_range}

        pairs = []
        for item in frames:
            pair = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
            # Pillow decodes lazily, which is not thread-safe for a shared image.
            is_lazy = any(map(is_pillow_image, pair))
            pairs.append((self.as_frame(*pair, **format_options), None) if is_lazy else pair)

        def detect_chunk(runner: Backend, chunk: Sequence[tuple[Any, Any]]) -> list[Saliency]:
            validated = [self.as_frame(*pair, **format_options) for pair in chunk]
            return list(map(Saliency, validated, runner.run(validated))) if validated else []

        return self.runner.map_batch(detect_chunk, pairs)  # On the CPU, files decode in parallel.

    def stream(
        self,
        source: Any,
        smooth: bool = True,
        *,
        live: bool | None = None,
        fps: float = 30.0,
        timeout_s: float = 10.0,
        reconnect_s: float = 30.0,
        on_error: Callable[[Any, SaledgeError], object] | None = None,
        stop: threading.Event | None = None,
        pixel_format: PixelFormat = "bgr",
        matrix: Matrix = "bt601",
        full_range: bool = False,
    ) -> Generator["StreamResult", None, None]:
        """Detect in each frame of a video. Leaving the loop closes the source.

        Args:
            source: A file, a camera index, a URL, a GStreamer pipeline, a `Source`, or an iterable
                of frames or (frame, depth) pairs. A dict of these shares the detector.
            smooth: Whether to smooth the maps over time.
            live: Whether a URL, pipeline or iterable keeps only its newest frame. By default a
                URL or pipeline does if it has no end, and an iterable does not.
            fps: The rate from which timestamps are made for an iterable that is not live.
            timeout_s: How long a live source or a URL may send no frame before it is lost.
            reconnect_s: How long to try to reconnect to a lost source before raising an error.
            on_error: Called with a failed source's key and error; the others then continue.
            stop: Ends the loop when it is set, from any thread, even while waiting for a frame.
            pixel_format, matrix, full_range: Of an iterable's arrays, as in a call.
        """
        from saledge.streaming.stream import StreamOptions, create_stream

        options = StreamOptions(smooth, live, fps, timeout_s, reconnect_s, on_error, stop)
        format_options = {"pixel_format": pixel_format, "matrix": matrix, "full_range": full_range}
        return create_stream(self, source, options, format_options)

    def as_frame(self, frame: Any, depth: Any = None, **format_options: Any) -> Frame:
        """`media.frame.as_frame`, with this detector's depth scale and its model's depth check."""
        validated = as_frame(frame, depth, depth_scale=self.depth_scale, **format_options)
        if validated.depth is None and self.info.needs_depth:
            raise InputError(
                f"{self.info.architecture} is an RGB-D model: depth is required, got None. "
                f"Pass depth with each frame, or use {DEFAULT_MODEL}"
            )
        return validated

    @property
    def runner(self) -> Backend:
        """The `Backend` instance that `backend` names."""
        runner = self._runner
        if runner is None:
            raise SaledgeError("this detector is closed: call saledge.load() again")
        return runner

    def close(self) -> None:
        """Free the model's memory. Earlier results stay valid."""
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
