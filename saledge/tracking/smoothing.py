"""Motion-compensated temporal smoothing of saliency maps."""

import math
import statistics
import time
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.backends.protocol import GpuOperations, HostPrediction
from saledge.core.errors import InputError
from saledge.detection.saliency import Saliency
from saledge.media.arrays import to_host
from saledge.media.frame import Frame, prepare_image
from saledge.media.pixel_formats import PLANAR_YUV
from saledge.media.resize import count_axis_samples, resize_to_square

MEMORY_S = 0.15
MOTION_SIDE = 128
"""The side of the square greyscale images between which optical flow is estimated."""
RESIDUAL_SCALE = 2.0
"""The warp residual, in grey levels, at which the previous map's weight falls to 1/e."""
MAX_NOISE_LEVELS = 6.0
"""The median residual is attributed to sensor noise, up to this many grey levels."""
FULL_FLOW_GAIN = 0.5
"""The flow applies in full where it reduces the residual by this many grey levels."""
MAX_LOGIT_CHANGE = 1.0
"""The limit on the change in log-odds, so that a confident prediction never lags."""
CUT_RESIDUAL = 14.0
CUT_CORRELATION = 0.6
"""At a scene cut, the mean residual exceeds `CUT_RESIDUAL` and the correlation is below this."""

Floats = NDArray[np.float32]

# Maps are blended as log-odds. Probabilities would blur a little more with each warp and blend.
_PSEUDOCOUNT = 0.5
_LOGITS: Any = np.log(
    (np.arange(256) + _PSEUDOCOUNT) / (255 - np.arange(256) + _PSEUDOCOUNT)
).astype(np.float32)


def check_timestamp(timestamp_s: float) -> None:
    try:
        is_finite = math.isfinite(timestamp_s)
    except TypeError:
        is_finite = False
    if not is_finite:
        raise InputError(f"timestamp_s must be a finite number, got {timestamp_s!r}")


class Smoother:
    """Blends each map with the previous one, warped by optical flow. Use one for each source.

    The previous map is discarded where the warp residual is high, and everywhere at a scene cut.
    `memory_s` is the time in which its weight falls to 1/e, at any frame rate.
    """

    def __init__(self, memory_s: float = MEMORY_S) -> None:
        if not 0 < memory_s < math.inf:
            raise InputError(f"memory_s must be a positive finite number, got {memory_s!r}")
        self.memory_s = memory_s
        self.at_cut = False
        """Whether the latest frame began a new scene."""
        self._previous: _FrameState | None = None
        self._flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)

    def reset(self) -> None:
        """Discard the previous frame and map."""
        self._previous = None

    def __call__(self, result: Saliency, timestamp_s: float | None = None) -> Saliency:
        """Return the smoothed result. `timestamp_s` defaults to the time of this call."""
        if not isinstance(result, Saliency):
            raise InputError(f"result must be a Saliency, got {type(result).__name__}")
        time_s = time.monotonic() if timestamp_s is None else timestamp_s
        check_timestamp(time_s)
        frame, previous = result.source, self._previous
        shape = (frame.height, frame.width, len(result.coarse))
        gpu = result.prediction.gpu_operations
        logits = cv2.LUT(result.coarse, _LOGITS)
        self._previous = current = _FrameState(_resize_to_grey(frame, gpu), logits, time_s, shape)
        self.at_cut = previous is not None and (previous.shape != shape or time_s < previous.time_s)
        if previous is None or self.at_cut:
            return result
        flow, residual, self.at_cut = self._estimate_motion(previous.grey, current.grey)
        if self.at_cut:
            return result
        # Equal timestamps would otherwise freeze the map.
        elapsed_s = max(time_s - previous.time_s, 1e-3)
        decay = np.square(residual / RESIDUAL_SCALE) + elapsed_s / self.memory_s
        weight = np.exp(-np.minimum(decay, 20))  # avoids slow denormal floats
        change = _warp_image(previous.logits, flow) - current.logits
        np.clip(change, -MAX_LOGIT_CHANGE, MAX_LOGIT_CHANGE, out=change)
        current.logits += change * cv2.resize(weight, change.shape)
        smoothed = _quantize_logits(current.logits)
        return Saliency(frame, HostPrediction(smoothed, shape[0], shape[1], gpu))

    def _estimate_motion(self, previous_grey: Any, grey: Any) -> tuple[list[Any], Floats, bool]:
        """Return the backward (x, y) flow, its residual, and whether this is a scene cut."""
        flow = list(cv2.split(self._flow_estimator.calc(grey, previous_grey, None)))  # type: ignore[call-overload]
        warped = _warp_image(previous_grey, flow)
        warped_residual = _compute_residual(warped, grey)
        static_residual = _compute_residual(previous_grey, grey)
        is_cut = (
            cv2.mean(warped_residual)[0] > CUT_RESIDUAL
            and _compute_correlation(warped, grey) < CUT_CORRELATION
        )
        # On textureless surfaces the flow is noise, which would add jitter to the map.
        confidence = np.clip((static_residual - warped_residual) / FULL_FLOW_GAIN, 0, 1)
        residual = np.minimum(warped_residual, static_residual)
        noise = min(statistics.median(residual[::8, ::8].ravel().tolist()), MAX_NOISE_LEVELS)
        flow = [component * confidence for component in flow]
        return flow, np.maximum(residual - noise, 0), is_cut


@dataclass
class _FrameState:
    grey: NDArray[np.uint8]
    logits: Any
    time_s: float
    shape: tuple[int, int, int]


def _quantize_logits(logits: Floats) -> Any:
    scale = 127.5 + _PSEUDOCOUNT
    return cv2.convertScaleAbs(np.tanh(logits / 2), alpha=scale, beta=127.5)


def _resize_to_grey(frame: Frame, gpu: GpuOperations | None) -> Any:
    """uint8 (MOTION_SIDE, MOTION_SIDE). Of a GPU frame, only that much is downloaded."""
    is_planar = frame.pixel_format in PLANAR_YUV
    samples = 2 if is_planar else count_axis_samples(frame.height, frame.width, MOTION_SIDE, 4)
    if gpu and frame.on_gpu:
        pixel_format = "gray" if is_planar else frame.pixel_format
        image = gpu.resize_frame(frame, pixel_format, MOTION_SIDE, samples)
    elif is_planar:
        return resize_to_square(to_host(frame.pixels[: frame.height]), MOTION_SIDE, samples)
    else:
        image = prepare_image(frame, MOTION_SIDE, max_samples=samples)
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _warp_image(square: Any, flow: list[Any]) -> Any:
    """Warp a square image of any side by the backward (x, y) flow."""
    side = len(square)
    coordinates = np.arange(side, dtype=np.float32)
    if side != MOTION_SIDE:
        flow = [cv2.resize(component * (side / MOTION_SIDE), (side, side)) for component in flow]
    x, y = flow[0] + coordinates, flow[1] + coordinates[:, None]
    return cv2.remap(square, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _compute_residual(first: Any, second: Any) -> Any:
    return cv2.boxFilter(cv2.absdiff(first, second), cv2.CV_32F, (7, 7))


def _compute_correlation(first: Any, second: Any) -> float:
    if min(first.std(), second.std()) < 1:
        return 0.0
    return float(cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED)[0, 0])
