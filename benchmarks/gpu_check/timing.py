"""What the timed steps share: their inputs, their clock and their rows of the report."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.device import Gpu
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.model_file import ModelFile, open_model
from saledge.runtime.probe import create_probe_frame

Rows = Iterator[dict[str, Any]]
CLIP_PATH = Path(__file__).resolve().parents[1] / "flower.mp4"


@dataclass(frozen=True)
class Workload:
    device: int = 0
    frame_shape: tuple[int, int] = (1080, 1920)
    batch: int = 32
    size: int | None = None
    repeats: int = 100
    warm_up: int = 10
    photo_count: int = 6
    stream_frame_count: int = 60

    def open_model(self) -> tuple[ModelFile, int]:
        model = open_model(DEFAULT_MODEL)
        return model, model.info.pick_size(self.size)

    def create_frames(self) -> list[NDArray[np.uint8]]:
        """`batch` different uint8 (H, W, 3) BGR frames: at 1080p, more than any cache holds."""
        photo = cv2.resize(create_probe_frame().pixels, self.frame_shape[::-1])
        return [np.roll(photo, 3 * index, axis=1) for index in range(self.batch)]


def read_clip_frames(count: int, spread: bool = False) -> list[NDArray[np.uint8]]:
    """The first `count` uint8 (540, 960, 3) BGR frames of a real clip, or `count` across it."""
    capture, frames = cv2.VideoCapture(str(CLIP_PATH)), []
    while (spread or len(frames) < count) and (pixels := capture.read()[1]) is not None:
        frames.append(pixels)
    capture.release()
    if len(frames) < count:
        raise AssertionError(
            f"OpenCV decoded {len(frames)} frames of {CLIP_PATH}, expected {count}"
        )
    return frames[:: len(frames) // count][:count]


def create_row(name: str, value: float, unit: str, **target: Any) -> dict[str, Any]:
    """One measurement. Its target on an H100, if any, is `at_least=` or `at_most=`."""
    return {"name": name, "value": float(value), "unit": unit, **target}


def measure_intervals_ms(
    gpu: Gpu, call: Callable[[int], object], repeats: int, warm_up: int, stream: int | None = None
) -> NDArray[np.float64]:
    """The times between device events, recorded on a stream after each `call(index)`."""
    events = [gpu.create_event(timed=True) for _ in range(warm_up + repeats + 1)]
    for index, event in enumerate(events):
        call(index)
        gpu.record_event(event, stream)
    return np.array([gpu.measure_elapsed_ms(*pair) for pair in pairwise(events[warm_up:])])


def measure_latencies_ms(
    call: Callable[[Any], object], frames: list[Any], repeats: int, warm_up: int
) -> NDArray[np.float64]:
    """By the host's clock, of a call that waits for its own work."""
    times_s = [time.perf_counter()]
    for frame in islice(cycle(frames), warm_up + repeats):
        call(frame)
        times_s.append(time.perf_counter())
    return 1e3 * np.diff(times_s[warm_up:])


def measure_replay_us(
    gpu: Gpu, replay: Callable[[int], None], workload: Workload, calls: int = 1
) -> float:
    """The median time of one of the `calls` that a CUDA graph holds."""
    times = measure_intervals_ms(
        gpu, lambda _: replay(gpu.stream), workload.repeats, workload.warm_up
    )
    return float(np.median(times)) * 1e3 / calls
