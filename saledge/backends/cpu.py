"""The CPU back end, on ONNX Runtime."""

import copy
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.backends.protocol import Backend, HostPrediction, Item, LoadOptions, Prediction, Result
from saledge.core.errors import ModelError
from saledge.core.model_file import ModelFile
from saledge.core.model_info import DEPTH, IMAGE, SALIENCY
from saledge.core.onnx_session import Feeds, create_session
from saledge.media.depth import prepare_depth
from saledge.media.frame import Frame, prepare_image

MAX_DEFAULT_THREADS = 8
"""mcsnet-lite's layers are too small to divide among more."""
MIN_FRAMES_PER_THREAD = 2
"""In a smaller batch, threads would be idle for so long that intra-op parallelism is faster."""


class CpuBackend(Backend):
    """Keeps no state between frames, so calls from several threads run concurrently."""

    name = "cpu"

    def __init__(self, model: ModelFile, size: int, options: LoadOptions) -> None:
        self.precision = options.precision
        self.worker_count = options.threads or get_default_thread_count()
        self._size, self._needs_depth, self._graph = size, model.info.needs_depth, model.data
        self._single_threaded: CpuBackend | None = None
        if options.precision == "int8":
            from saledge.compiler.int8.graphs import build_cpu_graph

            graph = build_cpu_graph(model.graph, size, options.calibration)
            self._graph = graph.SerializeToString()
        try:
            self._session = create_session(self._graph, self.worker_count, size)
        except Exception as error:  # ONNX Runtime's errors have no common base.
            reason = str(error).splitlines()[0]
            raise ModelError(f"ONNX Runtime cannot load {model.path}: {reason}") from error

    def run(self, frames: Sequence[Frame]) -> list[Prediction]:
        # One at a time: a batch's activations would not fit in the cache.
        return [self._run_network(self._prepare_inputs(frame), frame) for frame in frames]

    def get_throughput_backend(self) -> "CpuBackend":
        """A copy that runs on its caller's thread only, so that each core can take a frame.

        Threads that share one frame spin while they wait for each other, and starve a decoder.
        """
        if self.worker_count == 1:
            return self
        if self._single_threaded is None:
            clone = copy.copy(self)
            clone.worker_count, clone._session = 1, create_session(self._graph, 1, self._size)
            self._single_threaded = clone
        return self._single_threaded

    def map_batch(
        self,
        function: Callable[["CpuBackend", Sequence[Item]], list[Result]],
        items: Sequence[Item],
    ) -> list[Result]:
        """One item a call, and one call a thread if there are enough items."""
        chunks = [[item] for item in items]
        if self._count_batch_workers(len(items)) == 1:
            return [result for chunk in chunks for result in function(self, chunk)]
        with ThreadPoolExecutor(self.worker_count, "saledge-batch") as pool:
            results = pool.map(partial(function, self.get_throughput_backend()), chunks)
            return [result for chunk_results in results for result in chunk_results]

    def time_stages(self, frames: Sequence[Frame]) -> dict[str, float]:
        """Run the frames through to their maps, and return each stage's milliseconds a thread."""
        durations_s = self.map_batch(lambda cpu, chunk: [*map(cpu._time_frame, chunk)], frames)
        compute_totals_ms = (
            np.sum(durations_s, axis=0) * 1000 / self._count_batch_workers(len(frames))
        )
        return dict(
            zip(("prepare", "network", "upsample"), compute_totals_ms.tolist(), strict=True)
        )

    def _count_batch_workers(self, item_count: int) -> int:
        return self.worker_count if item_count >= MIN_FRAMES_PER_THREAD * self.worker_count else 1

    def _time_frame(self, frame: Frame) -> NDArray[np.float64]:
        start_s = time.perf_counter()
        inputs = self._prepare_inputs(frame)
        prepared_s = time.perf_counter()
        prediction = self._run_network(inputs, frame)
        inferred_s = time.perf_counter()
        prediction.compute_map()
        return np.diff([start_s, prepared_s, inferred_s, time.perf_counter()])

    def _prepare_inputs(self, frame: Frame) -> Feeds:
        inputs: dict[str, NDArray[Any]] = {IMAGE: prepare_image(frame, self._size)[None]}
        if self._needs_depth:
            inputs[DEPTH] = prepare_depth(frame.depth, self._size)[None]
        return inputs

    def _run_network(self, inputs: Feeds, frame: Frame) -> HostPrediction:
        (probabilities,) = self._session.run([SALIENCY], inputs)
        coarse_map: Any = cv2.convertScaleAbs(probabilities[0, 0], alpha=255)
        return HostPrediction(coarse_map, frame.height, frame.width)


def get_default_thread_count() -> int:
    """OpenCV's count respects affinity masks and container quotas; ONNX Runtime's does not."""
    return min(cv2.getNumberOfCPUs(), MAX_DEFAULT_THREADS)
