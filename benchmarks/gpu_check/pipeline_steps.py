"""The whole pipeline, through the public API."""

import time
from collections.abc import Callable
from itertools import cycle, islice, product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import saledge
from benchmarks.gpu_check.timing import (
    Rows,
    Workload,
    create_row,
    measure_intervals_ms,
    measure_latencies_ms,
)
from saledge.backends.gpu import torch_graph
from saledge.backends.gpu.device import Gpu, import_cupy
from saledge.backends.validation import TOLERANCES
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.model_file import list_bundled_models
from saledge.media.depth import sample_nearest
from saledge.media.frame import Frame, prepare_image
from saledge.media.resize import enlarge
from saledge.models.weights import load_model
from saledge.runtime.probe import create_probe_frame

MODEL_TARGETS = {"mcsnet-vit": {"at_most": 2.0}}
Mapper = Callable[[NDArray[np.uint8]], NDArray[np.uint8]]


def time_pipeline(gpu: Gpu, workload: Workload, backend: str) -> Rows:
    frames = workload.create_frames()
    options = {"precision": "fp16", "size": workload.size, "device": workload.device}
    with saledge.load(backend=backend, **options) as detector:
        yield from _time_host_to_host(gpu, workload, detector, frames)
        yield from _time_batches(gpu, workload, detector, frames)
        yield from _time_streams(workload, detector, frames)
    depth = sample_nearest(create_probe_frame().depth, *workload.frame_shape)
    for model in list_bundled_models():
        if model != DEFAULT_MODEL:
            with saledge.load(model, backend=backend, **options) as detector:
                yield from _time_other_model(workload, model, detector, frames, depth)


def _time_other_model(
    workload: Workload, model: str, detector: Any, frames: list[Any], depth: Any
) -> Rows:
    depth = depth if detector.info.needs_depth else None
    times = measure_latencies_ms(
        lambda frame: detector(frame, depth).map, frames, 3 * workload.repeats, workload.warm_up
    )
    name = f"{detector.backend}: {model}, {workload.frame_shape[0]}p host to host"
    yield create_row(f"{name}, median", np.median(times), "ms", **MODEL_TARGETS.get(model, {}))
    yield create_row(f"{name}, p99", np.percentile(times, 99), "ms")


def _time_host_to_host(gpu: Gpu, workload: Workload, detector: Any, frames: list[Any]) -> Rows:
    def predict_map(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return detector(frame).map

    name = f"{detector.backend}: {workload.frame_shape[0]}p host to host"
    saledge_times = measure_latencies_ms(
        predict_map, frames, 10 * workload.repeats, workload.warm_up
    )
    yield create_row(f"{name}, median", np.median(saledge_times), "ms", at_most=1.0)
    yield create_row(f"{name}, p99", np.percentile(saledge_times, 99), "ms", at_most=1.5)
    stages = [detector.runner.time_stages([Frame(frame)]) for frame in frames]
    for stage in stages[0]:
        yield create_row(f"{name}, {stage}", np.median([times[stage] for times in stages]), "ms")

    pinned = gpu.allocate_pinned(frames[0].nbytes).reshape(frames[0].shape)
    pinned[:] = frames[0]
    times = measure_latencies_ms(predict_map, [pinned], workload.repeats, workload.warm_up)
    yield create_row(f"{name}, from pinned memory", np.median(times), "ms")

    baseline = create_eager_baseline(workload)
    _require_equal_maps(predict_map(frames[0]), baseline(frames[0]))
    baseline_time = np.median(
        measure_latencies_ms(baseline, frames, workload.repeats, workload.warm_up)
    )
    yield create_row(f"{name}, eager PyTorch with OpenCV", baseline_time, "ms")
    yield create_row(
        f"{name}, against that", baseline_time / np.median(saledge_times), "x", at_least=5
    )


def _time_streams(workload: Workload, detector: Any, frames: list[Any]) -> Rows:
    sources = {"host": frames, "GPU": [import_cupy().asarray(frame) for frame in frames]}
    for (label, source), smooth in product(sources.items(), (True, False)):
        results = detector.stream(islice(cycle(source), 2 * workload.repeats), smooth)
        times_s = [time.perf_counter() for result in results if result.map is not None]
        name = f"{detector.backend}: stream(smooth={smooth}) of {label} frames, to host maps"
        yield create_row(name, (len(times_s) - 1) / (times_s[-1] - times_s[0]), "fps")


def create_eager_baseline(workload: Workload) -> Mapper:
    """What an application would write: the same resizes in OpenCV, and the module in FP16."""
    model_file, size = workload.open_model()
    device = torch_graph.get_torch_device(workload.device)
    model = load_model(model_file.path)[0].to(device).half()
    model.colour.float()

    @torch.inference_mode()
    def predict_map(frame: NDArray[np.uint8]) -> NDArray[np.uint8]:
        image = torch.from_numpy(prepare_image(Frame(frame), size))[None].to(device)
        levels = (model.from_cues(model.colour(image).half())[0, 0] * 255).round().byte()
        return enlarge(levels.cpu().numpy(), *frame.shape[:2])

    return predict_map


def _time_batches(gpu: Gpu, workload: Workload, detector: Any, frames: list[Any]) -> Rows:
    on_gpu = [import_cupy().asarray(frame) for frame in frames]

    def predict_maps(_: int) -> list[Any]:
        return [result.map_gpu for result in detector.batch(on_gpu)]

    _require_equal_maps(predict_maps(0)[-1].get(), detector(frames[-1]).map)
    # The maps are made on the caller's stream, so its events mark the end of each batch.
    times = measure_intervals_ms(
        gpu, predict_maps, workload.repeats, workload.warm_up, gpu.get_caller_stream()
    )
    name = f"{detector.backend}: batches of {len(frames)} on the GPU, to full-size maps there"
    yield create_row(name, 1e3 * len(frames) / np.median(times), "fps", at_least=10_000)


def _require_equal_maps(actual: NDArray[np.uint8], expected: NDArray[np.uint8]) -> None:
    difference = np.abs(actual.astype(np.int16) - expected).mean()
    if difference > TOLERANCES["fp16"][0]:
        raise AssertionError(f"the maps being timed differ by {difference:.1f} levels on average")
