"""The one GPU pipeline: upload, colour kernel, network, upsample kernel, download."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernel_validation import validate_kernels
from saledge.backends.gpu.network import Network, Networks
from saledge.backends.gpu.prepare import MAX_FRAMES, DepthKernel
from saledge.backends.gpu.results import GpuPrediction, PredictionBatch, Readout
from saledge.backends.gpu.stages import StageCallback, StageClock, ignore_stage
from saledge.backends.gpu.staging import Staging, choose_thread_count
from saledge.backends.protocol import Backend, Prediction
from saledge.backends.validation import TOLERANCES, measure_difference
from saledge.core.errors import BackendError
from saledge.media.frame import Frame
from saledge.runtime.probe import create_probe_frame

MAX_STAGED_BYTES = 1 << 27
"""A batch of host frames is split where it would pin more memory than this."""
MIN_BATCH = 3
"""Fewer frames run one by one, and not in a network that is mostly padding."""


class GpuBackend(Backend):
    """`run` returns once the frames have been read. The network may then still be running."""

    worker_count = 2
    """While one batch is in the network, the next is being uploaded."""

    def __init__(self, name: str, gpu: Gpu, networks: Networks, threads: int | None = None) -> None:
        self.name, self.precision, self.device_name = name, networks.precision, gpu.name
        self.gpu = gpu
        self._pipelines = [_Pipeline(gpu, networks, threads)]
        # Even if it is dropped unclosed, no buffer may be freed under a running network.
        self._release_pipeline = weakref.finalize(self, _release_pipeline, gpu, self._pipelines)
        self._release_pipeline.atexit = False

    def run(self, frames: Sequence[Frame]) -> list[Prediction]:
        with self.gpu.activate():
            return [*self._pipeline.run(frames, ignore_stage)]

    def time_stages(self, frames: Sequence[Frame]) -> dict[str, float]:
        """Milliseconds by device events for upload, prepare, network, upsample and download."""
        with self.gpu.activate():
            clock = StageClock(self.gpu)
            for prediction in self._pipeline.run(frames, clock.mark_stage):
                prediction.compute_map(clock.mark_stage)
            return clock.compute_totals_ms()

    def validate_kernels(self) -> None:
        """Raise unless every pixel format, a GPU array and `map_gpu` match the CPU."""
        with self.gpu.activate("the load check"):
            self._pipeline.validate_kernels()

    def get_device_memory_bytes(self) -> int:
        with self.gpu.activate():
            return self.gpu.get_used_bytes()

    def close(self) -> None:
        with self.gpu.activate():
            self._release_pipeline()

    @property
    def _pipeline(self) -> "_Pipeline":
        if not self._pipelines:
            raise BackendError("this detector is closed: call saledge.load() again")
        return self._pipelines[0]


def _release_pipeline(gpu: Gpu, pipelines: list["_Pipeline"]) -> None:
    gpu.synchronize()
    pipelines.clear()
    # CuPy's pool frees only the current device's blocks. Under a foreign context, they stay.
    with suppress(BackendError), gpu.activate():
        gpu.free_unused_memory()


class _Pipeline:
    def __init__(self, gpu: Gpu, networks: Networks, threads: int | None) -> None:
        self._gpu, self._networks = gpu, networks
        batch = networks.batches[0]
        with gpu.activate(f"building the network for batch size {batch}"):
            self._base_network = networks.build_network(batch)
        self._networks_by_batch = {batch: self._base_network}
        with gpu.activate("compiling the kernels"):
            self._depth = None if self._base_network.depth is None else DepthKernel(gpu)
            self._readout = Readout(gpu)
            self._staging = Staging(gpu, choose_thread_count(threads))

    def validate_kernels(self) -> None:
        validate_kernels(self._staging, self._readout, self._base_network.cues.dtype)

    def run(self, frames: Sequence[Frame], mark_stage: StageCallback) -> list[GpuPrediction]:
        predictions = []
        for group in self._split_into_groups(frames):
            predictions += self._run_group(group, self._get_network(len(group)), mark_stage)
        return predictions

    def _split_into_groups(self, frames: Sequence[Frame]) -> Iterator[Sequence[Frame]]:
        smallest, largest = self._networks.batches[0], min(self._networks.batches[-1], MAX_FRAMES)
        start = 0
        while start < len(frames):
            count = staged_bytes = 0
            for frame in frames[start : start + largest]:
                staged_bytes += frame.pixels.nbytes if isinstance(frame.pixels, np.ndarray) else 0
                if count and staged_bytes > MAX_STAGED_BYTES:
                    break
                count += 1
            count = min(count, smallest) if count < MIN_BATCH else count
            yield frames[start : start + count]
            start += count

    def _run_group(
        self, frames: Sequence[Frame], network: Network, mark_stage: StageCallback
    ) -> list[GpuPrediction]:
        gpu, staging, count = self._gpu, self._staging, len(frames)
        inputs = [frame.pixels for frame in frames]
        if self._depth is not None:
            inputs += [frame.depth for frame in frames]
        with gpu.activate("uploading the frames") as activation:
            try:
                arrays = staging.stage_arrays(inputs)
                mark_stage("upload")
                activation.step = "preparing the network's input"
                self._readout.colour(frames, arrays[:count], network.cues)
                if self._depth is not None and network.depth is not None:
                    self._depth(arrays[count:], network.depth)
                staging.record_last_read()
                mark_stage("prepare")
                activation.step = "running the network"
                network.enqueue(gpu.stream)
                coarse = self._readout.quantise_maps(network.saliency, count)
                batch = PredictionBatch(self._readout, coarse)
                mark_stage("network")
                predictions = batch.create_predictions([(f.height, f.width) for f in frames])
                staging.wait_for_borrowed()
            except BaseException:
                with suppress(RuntimeError):  # A sticky CUDA error would replace the first one.
                    gpu.synchronize()
                raise
        return predictions

    def _get_network(self, count: int) -> Network:
        batch = next(batch for batch in self._networks.batches if batch >= count)
        if batch not in self._networks_by_batch:
            with self._gpu.activate(f"building the network for batch size {batch}"):
                self._gpu.synchronize()
                network = self._networks.build_network(batch)
                self._validate_network(network, min(batch, MAX_FRAMES))
            self._networks_by_batch[batch] = network
        return self._networks_by_batch[batch]

    def _validate_network(self, network: Network, batch: int) -> None:
        """The first network is validated against the CPU at load, and the others against it.

        The batch holds two different frames, so that a map of the wrong frame is detected. They
        alternate by the parity of the index's bits, a sequence that has no period.
        """
        probe = create_probe_frame()
        frames = probe, Frame(probe.pixels[:, ::-1].copy(), depth=probe.depth[:, ::-1].copy())
        expected_maps = [
            self._run_group([frame], self._base_network, ignore_stage)[0].get_coarse_map()
            for frame in frames
        ]
        frame_indices = [index.bit_count() % 2 for index in range(batch)]
        predictions = self._run_group([frames[i] for i in frame_indices], network, ignore_stage)
        difference = max(
            measure_difference(prediction.get_coarse_map(), expected_maps[index])[0]
            for prediction, index in zip(predictions, frame_indices, strict=True)
        )
        if difference > TOLERANCES[self._networks.precision][0]:
            raise BackendError(
                f"the network for batches of {batch} disagrees with the one for single frames, by "
                f"{difference:.1f} levels on average: pass frames singly, or use another back end"
            )
