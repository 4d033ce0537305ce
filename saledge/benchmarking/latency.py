"""End-to-end latency measurement of one configuration, in a subprocess."""

import multiprocessing
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.api.detector import Detector, load
from saledge.core.errors import BackendError
from saledge.evaluation.scoring import score_detector
from saledge.media.datasets import Sample, select_evenly
from saledge.media.depth import sample_nearest
from saledge.media.frame import as_frame
from saledge.runtime.probe import create_probe_frame

STAGES = ("upload", "prepare", "network", "upsample", "download")
DISTINCT_FRAMES = 4
"""A single repeated frame would stay in the CPU cache, unlike a camera's frames."""
ROUNDS = 5
MIB = 2**20

Input = tuple[NDArray[np.uint8], NDArray[Any] | None]
"""(H, W, 3) BGR pixels, and raw (H, W) depth for a model that takes it."""


@dataclass(frozen=True)
class Configuration:
    model: str
    backend: str
    precision: str
    size: int | None
    frame: tuple[int, int]
    """Width and height."""
    batch: int

    def __str__(self) -> str:
        return f"{self.network}, {self.frame_name} frames, batch {self.batch}"

    @property
    def network(self) -> str:
        """The fields that affect accuracy."""
        return f"{self.model} {self.backend} {self.precision} {self.size}"

    @property
    def frame_name(self) -> str:
        return f"{self.frame[0]}x{self.frame[1]}"


@dataclass(frozen=True)
class Settings:
    """What all the configurations of a sweep share."""

    runs: int = 200
    warm_up: int = 20
    calibration: Path | None = None
    depth_scale: float | None = None
    device: int = 0
    threads: int | None = None


@dataclass(frozen=True)
class Timing:
    """Milliseconds per call. `*_noise` is the standard deviation between rounds of one run."""

    p50: float
    p95: float
    p99: float
    mean: float
    p50_noise: float
    p95_noise: float

    @classmethod
    def from_samples(cls, times_ms: Sequence[float]) -> "Timing":
        rounds = np.array_split(times_ms, min(ROUNDS, len(times_ms)))
        noise = np.std([np.percentile(part, (50, 95)) for part in rounds], axis=0)
        statistics = (*np.percentile(times_ms, (50, 95, 99)), np.mean(times_ms), *noise)
        return cls(*(round(float(value), 4) for value in statistics))


@dataclass(frozen=True)
class Measurement:
    configuration: Configuration
    """What ran, with `auto` resolved."""
    architecture: str
    latency_ms: Timing
    fps: float
    stages_ms: dict[str, Timing]
    load_s: float
    peak_memory_mib: float | None
    gpu: str | None = None
    gpu_memory_mib: float | None = None
    accuracy: dict[str, float | None] = field(default_factory=dict)


def measure_in_subprocess(
    configuration: Configuration, settings: Settings, samples: Sequence[Sample], with_accuracy: bool
) -> Measurement:
    """Measure in a new process, so that earlier runs affect neither load time nor peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent) as pool:
        try:
            job = pool.submit(
                _measure_with_warnings, configuration, settings, samples, with_accuracy
            )
            measurement, messages = job.result()
        except (BrokenProcessPool, MemoryError) as error:
            raise BackendError(f"{configuration} crashed, or ran out of memory") from error
    for message in messages:
        warnings.warn(message, stacklevel=1)
    return measurement


def _exit_with_parent() -> None:
    """Otherwise a killed benchmark would leave its worker running, which slows the next one."""

    def wait_for_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _measure_with_warnings(*arguments: Any) -> tuple[Measurement, list[str]]:
    with warnings.catch_warnings(record=True) as caught:
        return measure_configuration(*arguments), [str(warning.message) for warning in caught]


def measure_configuration(
    requested: Configuration,
    settings: Settings,
    samples: Sequence[Sample] = (),
    with_accuracy: bool = False,
) -> Measurement:
    """Time frames from `samples` or the bundled photo. `with_accuracy` also scores `samples`."""
    started = time.perf_counter()
    with _load_detector(requested, settings) as detector:
        load_s = time.perf_counter() - started
        inputs = cycle(create_input_frames(samples, requested.frame, detector.info.needs_depth))
        batches = iter(lambda: list(islice(inputs, requested.batch)), None)
        latency = Timing.from_samples(
            _time_calls(_create_timed_call(detector, requested.batch), batches, settings)
        )
        peak_mib, runner = get_peak_memory_mib(), detector.runner
        gpu_bytes = runner.get_device_memory_bytes()
        resolved = (detector.backend, detector.precision, detector.size)
        return Measurement(
            Configuration(requested.model, *resolved, requested.frame, requested.batch),
            detector.info.architecture,
            latency,
            fps=round(1000 * requested.batch / latency.mean, 2),
            stages_ms=_time_stages(detector, batches, settings.runs),
            load_s=round(load_s, 3),
            peak_memory_mib=peak_mib,
            gpu=runner.device_name,
            gpu_memory_mib=gpu_bytes and round(gpu_bytes / MIB, 1),
            accuracy=score_detector(detector, samples).summary() if with_accuracy else {},
        )


def _load_detector(requested: Configuration, settings: Settings) -> Detector:
    return load(
        requested.model,
        backend=requested.backend,
        precision=requested.precision,
        size=requested.size,
        calibration=settings.calibration if requested.precision == "int8" else None,
        depth_scale=settings.depth_scale,
        device=settings.device,
        threads=settings.threads,
    )


def create_input_frames(
    samples: Sequence[Sample], size: tuple[int, int], with_depth: bool
) -> list[Input]:
    """A few different photos, stretched to this width and height."""
    frames = [as_frame(s.image, s.depth) for s in select_evenly(samples, DISTINCT_FRAMES)]
    inputs: list[Input] = []
    for index, frame in enumerate(islice(cycle(frames or [create_probe_frame()]), DISTINCT_FRAMES)):
        pixels: Any = cv2.resize(frame.to_bgr()[:, :: (-1) ** index], size)
        depth = frame.depth[:, :: (-1) ** index] if with_depth else None
        inputs.append((pixels, None if depth is None else sample_nearest(depth, *size[::-1])))
    return inputs


def _create_timed_call(detector: Detector, batch: int) -> Callable[[list[Input]], object]:
    """From arrays on the host to full-size maps on the host, by the public calls."""
    if batch == 1:
        return lambda inputs: detector(*inputs[0]).map
    return lambda inputs: [result.map for result in detector.batch(inputs)]


def _time_calls(
    call: Callable[[list[Input]], object], batches: Iterator[list[Input]], settings: Settings
) -> list[float]:
    times_ms = []
    for batch in islice(batches, settings.warm_up + settings.runs):
        started = time.perf_counter()
        call(batch)
        times_ms.append(1000 * (time.perf_counter() - started))
    return times_ms[settings.warm_up :]


def _time_stages(
    detector: Detector, batches: Iterator[list[Input]], runs: int
) -> dict[str, Timing]:
    """A separate pass, because the per-stage timers would increase the end-to-end latency."""
    calls = [
        detector.runner.time_stages([detector.as_frame(*pair) for pair in batch])
        for batch in islice(batches, runs)
    ]
    return {s: Timing.from_samples([call[s] for call in calls]) for s in STAGES if s in calls[0]}


def get_peak_memory_mib() -> float | None:
    """This process's peak resident memory, on Linux. `ru_maxrss` would count its parent's too."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return round(int(peak[1]) / 1024, 1) if peak else None
