"""The network's predictions on the GPU, and their readout: upsample.cu."""

import struct
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.arrays import DeviceArray, round_up_capacity
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernels import REAL_TYPES, count_blocks
from saledge.backends.gpu.prepare import ColourKernel, pack_table
from saledge.backends.gpu.stages import StageCallback, ignore_stage
from saledge.media.frame import Frame
from saledge.media.pixel_formats import PixelFormat

UPSAMPLE_BLOCK = (32, 8)
PATCH = 4
"""The side of the square that one thread of the upsample kernel makes."""
TILE_WIDTH, TILE_HEIGHT = (side * PATCH for side in UPSAMPLE_BLOCK)
MAP_STRUCT = struct.Struct("=2Q2i")
QUANTISE_THREADS = 256

MAX_LEASES, MAX_LEASE_BYTES = 4, 1 << 25
"""How much pinned memory results may hold: four 8K maps. Further maps are pageable."""
MAX_PREFETCH_BYTES = 1 << 28
"""The most that one `map_gpu` allocates for the rest of its batch: 32 maps at 4K."""

UpsampleTask = tuple[int, int, int, int]
"""The addresses of a coarse map and of its full-size map, and the latter's height and width."""


class Readout:
    """The output kernels and buffers. Predictions share one, and so outlive the pipeline."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.colour = ColourKernel(gpu)
        self._quantise = {
            dtype: gpu.compile_kernel("upsample", f"quantise_{dtype}") for dtype in REAL_TYPES
        }
        self._upsample = gpu.compile_kernel("upsample", "upsample")
        self._scratch = gpu.allocate((1,), np.uint8)
        self._pinned_pool = PinnedBufferPool(gpu)

    def quantise_maps(self, saliency: DeviceArray, count: int) -> DeviceArray:
        """Queue the first `count` of (N, 1, S, S) probabilities -> new uint8 (count, S, S) maps."""
        maps = self.gpu.allocate((count, *saliency.shape[2:]), np.uint8)
        nbytes = maps.nbytes
        grid, arguments = (count_blocks(nbytes, QUANTISE_THREADS),), (saliency, maps, nbytes)
        self._quantise[saliency.dtype](grid, (QUANTISE_THREADS,), arguments, self.gpu.stream)
        return maps

    def upsample_maps(self, tasks: Sequence[UpsampleTask], size: int, stream: int) -> None:
        """Queue uint8 (size, size) -> uint8 (H, W) for up to 32 maps, in one launch."""
        shapes = {task[2:] for task in tasks}
        tile_count = max(
            count_blocks(h, TILE_HEIGHT) * count_blocks(w, TILE_WIDTH) for h, w in shapes
        )
        table = pack_table([MAP_STRUCT.pack(*task) for task in tasks])
        self._upsample((tile_count, len(tasks)), UPSAMPLE_BLOCK, (table, size), stream)

    def download_map(
        self, coarse: DeviceArray, shape: tuple[int, int], mark_stage: StageCallback
    ) -> NDArray[np.uint8]:
        """uint8 (S, S) on the GPU -> a new uint8 (H, W) on the host."""
        gpu = self.gpu
        pinned = self._pinned_pool.lease_array(shape)
        result = np.empty(shape, np.uint8) if pinned is None else pinned
        # The kernel writes each byte once, so it loses nothing by mapped memory being uncached.
        is_in_place = gpu.integrated and pinned is not None
        if not is_in_place and result.size > self._scratch.nbytes:
            self._scratch = gpu.allocate((round_up_capacity(result.size),), np.uint8)
        target = result.ctypes.data if is_in_place else self._scratch.address
        self.upsample_maps([(coarse.address, target, *shape)], coarse.shape[0], gpu.stream)
        mark_stage("upsample")
        if not is_in_place:
            gpu.copy(result.ctypes.data, target, result.size)
        mark_stage("download")
        gpu.synchronize()
        return result

    def resize_frame(
        self, frame: Frame, pixel_format: PixelFormat, size: int, samples: int
    ) -> NDArray[np.uint8]:
        gpu, colour = self.gpu, self.colour
        with gpu.activate("resizing the frame"):
            pixels, producer = gpu.borrow_array(frame.pixels)
            gpu.wait_for_stream(producer)
            record = colour.describe_frame(frame, pixels, pixel_format, samples)
            return colour.download_images([record], size, np.dtype(np.float32))[0]

    def upload_map(self, host_map: NDArray[np.uint8]) -> Any:
        with self.gpu.activate("uploading the map"):
            return self.gpu.upload_for_caller(host_map)


class _BufferLease:
    """The base of a leased array: it lives until the last view of that array is gone."""

    def __init__(self, buffer: NDArray[np.uint8], shape: tuple[int, int]) -> None:
        self.buffer = buffer
        self.__array_interface__ = {**buffer.__array_interface__, "shape": shape}


class PinnedBufferPool:
    """Leases a few pinned buffers as results, so that a map needs no second copy on the host."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._buffers: dict[int, NDArray[np.uint8]] = {}
        self._leases = weakref.WeakValueDictionary[int, _BufferLease]()

    def lease_array(self, shape: tuple[int, int]) -> NDArray[np.uint8] | None:
        nbytes = shape[0] * shape[1]
        slot = next((slot for slot in range(MAX_LEASES) if slot not in self._leases), None)
        if slot is None or nbytes > MAX_LEASE_BYTES:
            return None
        if slot not in self._buffers or self._buffers[slot].size < nbytes:
            self._buffers[slot] = self._gpu.allocate_pinned(round_up_capacity(nbytes))
        self._leases[slot] = lease = _BufferLease(self._buffers[slot], shape)
        return np.asarray(lease)


class _GpuMap(NamedTuple):
    array: Any
    stream_key: object
    """Of the stream on which `array` was allocated and written."""
    written: Any
    """The event that follows the write."""


class PredictionBatch:
    """One network run's uint8 (N, S, S) maps, which are complete once `ready` has passed."""

    def __init__(self, readout: Readout, coarse: DeviceArray) -> None:
        self.readout, self.coarse = readout, coarse
        self.ready = readout.gpu.record_event(readout.gpu.create_event())
        # Weak, so that a result that is kept does not keep the others' full-size maps.
        self.members: list[weakref.ref[GpuPrediction]] = []

    def create_predictions(self, shapes: Sequence[tuple[int, int]]) -> list["GpuPrediction"]:
        predictions = [GpuPrediction(self, index, shape) for index, shape in enumerate(shapes)]
        self.members = list(map(weakref.ref, predictions))
        return predictions


class GpuPrediction:
    def __init__(self, batch: PredictionBatch, index: int, shape: tuple[int, int]) -> None:
        self._batch, self._index, self._shape = batch, index, shape
        self._gpu = batch.readout.gpu
        self._host_coarse: NDArray[np.uint8] | None = None
        self._gpu_map: _GpuMap | None = None
        self._is_gpu_map_returned = False

    @property
    def gpu_operations(self) -> "Readout":
        return self._batch.readout

    def get_coarse_map(self) -> NDArray[np.uint8]:
        if self._host_coarse is None:
            with self._gpu.activate("downloading the map"):
                self._host_coarse = self._gpu.download(self._batch.coarse.get_slice(self._index))
        return self._host_coarse

    def compute_map(self, mark_stage: StageCallback = ignore_stage) -> NDArray[np.uint8]:
        with self._gpu.activate("downloading the map"):
            coarse = self._batch.coarse.get_slice(self._index)
            return self._batch.readout.download_map(coarse, self._shape, mark_stage)

    def compute_gpu_map(self) -> Any:
        """A CuPy array, made in the order of the caller's CuPy stream, with no wait on the host."""
        gpu, gpu_map = self._gpu, self._gpu_map
        stream_key = gpu.get_caller_stream_key()
        if gpu_map is None or gpu_map.stream_key != stream_key:
            with gpu.activate("upsampling the map"):
                gpu_map = self._gpu_map
                # A prefetched array is not handed to another stream: its own would reuse the
                # memory as soon as it is dropped.
                if gpu_map is None or not self._is_gpu_map_returned:
                    gpu_map = self._upsample_batch(stream_key)
                else:
                    gpu.wait_for_event(gpu.get_caller_stream(), gpu_map.written)
                self._is_gpu_map_returned = True
        self._is_gpu_map_returned = True
        return gpu_map.array

    def _upsample_batch(self, stream_key: object) -> _GpuMap:
        """Make this map and, in the same launch, those of the batch's other live results."""
        gpu, batch = self._gpu, self._batch
        members, prefetch_bytes = [self], 0
        for reference in batch.members:
            other = reference()
            if other is not None and other is not self and other._gpu_map is None:
                prefetch_bytes += other._shape[0] * other._shape[1]
                if prefetch_bytes > MAX_PREFETCH_BYTES:
                    break
                members.append(other)
        arrays = [gpu.allocate_for_caller(member._shape) for member in members]
        first, step = batch.coarse.address, batch.coarse.strides[0]
        tasks = [
            (first + member._index * step, array.data.ptr, *member._shape)
            for member, array in zip(members, arrays, strict=True)
        ]
        stream = gpu.get_caller_stream()
        gpu.wait_for_event(stream, batch.ready)
        batch.readout.upsample_maps(tasks, batch.coarse.shape[1], stream)
        written = gpu.record_event(gpu.create_event(), stream)
        # Our stream reuses the coarse maps' memory as soon as the batch's results are dropped.
        gpu.wait_for_event(gpu.stream, written)
        maps = [_GpuMap(array, stream_key, written) for array in arrays]
        for member, gpu_map in zip(members, maps, strict=True):
            member._gpu_map = gpu_map
        return maps[0]
