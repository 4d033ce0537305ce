"""Making a call's arrays readable by the kernels."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.arrays import DeviceArray, round_up_capacity
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernels import count_blocks
from saledge.media.arrays import is_on_gpu, to_host

ALIGNMENT = 256
BAND_BYTES = 1 << 19
"""The unit of copying. One band's DMA transfer overlaps the host's copy of the following ones."""
MAX_THREADS = 6

Band = tuple[NDArray[Any], NDArray[Any], int]
"""Rows of the pinned buffer, the rows to copy into them, and their offset in bytes."""


class Staging:
    """GPU arrays are borrowed. Host arrays are copied to one grow-only device buffer.

    Pageable ones pass through a pinned buffer. An integrated GPU gets a device copy too: it does
    not cache mapped memory, and the colour kernel loads each word several times.
    """

    def __init__(self, gpu: Gpu, thread_count: int, band_bytes: int = BAND_BYTES) -> None:
        self._gpu, self._band_bytes = gpu, band_bytes
        self._workers = WorkerPool(thread_count - 1, gpu.bind_thread)
        self._pinned: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._pinned_address = 0
        self._buffer = DeviceArray.contiguous(0, (0,), np.uint8, None)
        self._inputs_read = gpu.create_event()
        self._has_borrowed = False

    def stage_arrays(self, arrays: Sequence[Any]) -> list[DeviceArray]:
        """Host and GPU arrays, ready for what is queued next on the GPU's stream.

        Call `record_last_read` once their readers are queued, and then `wait_for_borrowed`.
        """
        gpu = self._gpu
        arrays = [a if isinstance(a, np.ndarray) or is_on_gpu(a) else to_host(a) for a in arrays]
        self._reserve_buffers(sum(_get_padded_size(a) for a in arrays if isinstance(a, np.ndarray)))
        self._has_borrowed = False
        views, producers, offset = [], set(), 0
        bands: list[Band] = []
        for array in arrays:
            if isinstance(array, np.ndarray):
                address = self._buffer.address + offset
                view = DeviceArray.contiguous(address, array.shape, array.dtype, self._buffer)
                if gpu.is_pinned(array):
                    gpu.copy(address, array.ctypes.data, array.nbytes)
                    self._has_borrowed = True
                else:
                    bands += self._split_into_bands(array, offset)
                offset += _get_padded_size(array)
            else:
                view, producer = gpu.borrow_array(array)
                producers.add(producer)
                self._has_borrowed = True
            views.append(view)
        if bands:
            self._inputs_read.synchronize()  # The last call's DMA may still be reading `_pinned`.
            self._workers.run_tasks(self._upload_band, bands)
        for producer in producers:
            gpu.wait_for_stream(producer)
        return views

    def record_last_read(self) -> None:
        self._gpu.record_event(self._inputs_read)

    def wait_for_borrowed(self) -> None:
        """After this, the caller may overwrite or free its arrays."""
        if self._has_borrowed:
            self._inputs_read.synchronize()

    def _reserve_buffers(self, nbytes: int) -> None:
        if nbytes > self._pinned.size:
            self._inputs_read.synchronize()
            pinned = self._gpu.allocate_pinned(round_up_capacity(nbytes))
            self._buffer = self._gpu.allocate(pinned.shape, np.uint8)
            self._pinned, self._pinned_address = pinned, pinned.ctypes.data

    def _split_into_bands(self, array: NDArray[Any], offset: int) -> list[Band]:
        staged = np.ndarray(array.shape, array.dtype, self._pinned, offset)
        row_count = count_blocks(len(array), count_blocks(array.nbytes, self._band_bytes))
        row_bytes = array.nbytes // len(array)
        return [
            (staged[top : top + row_count], array[top : top + row_count], offset + top * row_bytes)
            for top in range(0, len(array), row_count)
        ]

    def _upload_band(self, band: Band) -> None:
        target, source, offset = band
        target[...] = source
        self._gpu.copy(self._buffer.address + offset, self._pinned_address + offset, target.nbytes)


def choose_thread_count(limit: int | None) -> int:
    """One core copies far more slowly than the bus. OpenCV's count respects container quotas."""
    return min(limit or cv2.getNumberOfCPUs(), MAX_THREADS)


def _get_padded_size(array: NDArray[Any]) -> int:
    return count_blocks(array.nbytes, ALIGNMENT) * ALIGNMENT


class WorkerPool:
    """Threads that take tasks from one queue, as the calling thread does.

    Unlike with an executor's futures, the caller never waits for a thread that is slow to wake:
    it runs that thread's share itself.
    """

    def __init__(self, worker_count: int, initialize_thread: Callable[[], None]) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._busy_locks: list[threading.Lock] = []
        with suppress(RuntimeError):  # No thread starts at interpreter shutdown, or over a limit.
            for _ in range(worker_count):
                busy_lock = threading.Lock()
                arguments = self._jobs, busy_lock, initialize_thread
                threading.Thread(
                    None, _serve_jobs, "saledge-staging", arguments, daemon=True
                ).start()
                self._busy_locks.append(busy_lock)
        self.stop = weakref.finalize(self, self._jobs.put, None)
        self.stop.atexit = False

    def run_tasks(self, function: Callable[[Any], None], tasks: Sequence[Any]) -> None:
        """Call `function` on each task, in any order. No call is running once this has ended."""
        job = _Job(function, tasks)
        try:
            for _ in range(min(len(tasks) - 1, len(self._busy_locks))):
                self._jobs.put(job)
            job.run()
        finally:
            job.tasks.clear()
            for busy_lock in self._busy_locks:
                with busy_lock:
                    pass
        if job.errors:
            raise job.errors[0]


class _Job:
    def __init__(self, function: Callable[[Any], None], tasks: Sequence[Any]) -> None:
        self.function, self.tasks = function, deque(tasks)
        self.errors: list[Exception] = []

    def run(self) -> None:
        while True:
            try:
                task = self.tasks.popleft()
            except IndexError:
                return
            try:
                self.function(task)
            except Exception as error:
                self.errors.append(error)


def _serve_jobs(
    jobs: "SimpleQueue[_Job | None]", busy_lock: threading.Lock, initialize: Callable[[], None]
) -> None:
    initialize()
    while (job := jobs.get()) is not None:
        with busy_lock:
            job.run()
        del job  # It refers to the pool's owner, which could then never be collected.
    jobs.put(None)  # for the next worker
