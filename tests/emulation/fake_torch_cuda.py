"""The rules of `torch.cuda` that bear on graphs, cuBLAS workspaces and current streams.

They are PyTorch 2.11's, from ATen's CUDAGraph.cpp. Streams are those of the fake CuPy.
"""

import inspect
import itertools
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch

from tests.emulation import fake_cupy
from tests.emulation.fake_cupy import machine

STREAM_POOL_SIZE = 32


@dataclass
class Workspace:
    pool: object
    """The private pool of the capture that allocated it, or None for the shared allocator."""
    is_freed: bool = False


class Stream:
    def __init__(self, handle):
        self.cuda_stream, self.queue = handle, machine.find_stream(handle)

    def wait_stream(self, other):
        event = fake_cupy.Event()
        event.record(other.queue)
        self.queue.push(event.wait)


class FakeTorchCuda:
    def __init__(self, monkeypatch):
        self.workspaces = {}
        """By stream handle."""
        self.allocating_pool = None
        self.is_generator_capturing = False
        self._thread = threading.local()
        self._default_stream = Stream(0)
        self._pooled = [fake_cupy.Stream(non_blocking=True) for _ in range(STREAM_POOL_SIZE)]
        pooled, pool_ids = itertools.cycle(self._pooled), itertools.count(1)
        for name, value in {
            "is_initialized": lambda: True,
            "current_stream": self.get_current_stream,
            "set_stream": lambda stream: setattr(self._thread, "stream", stream),
            "stream": self.use_stream,
            "Stream": lambda device=None: Stream(next(pooled).ptr),
            "ExternalStream": lambda stream_ptr, device=None: Stream(stream_ptr),
            "CUDAGraph": lambda: Graph(self),
            "graph_pool_handle": lambda: (0, next(pool_ids)),
            "device": lambda device: nullcontext(),
            "synchronize": machine.synchronize_device,
            "empty_cache": self.empty_cache,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self.end_pool, raising=False)

    def get_current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default_stream)

    @contextmanager
    def use_stream(self, stream):
        previous, self._thread.stream = self.get_current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def empty_cache(self):
        assert self.allocating_pool is None, "captures_underway.empty() INTERNAL ASSERT FAILED"

    def end_pool(self, device, pool):
        if pool != self.allocating_pool:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.allocating_pool = None

    def clear_workspaces(self):
        """A block of a private pool goes back to that pool, which its graph keeps reserved."""
        for workspace in self.workspaces.values():
            workspace.is_freed = workspace.pool is None
        self.workspaces.clear()

    def run_matmul(self, used_workspaces):
        """Queue a cuBLAS call, which appends its workspace to the list each time that it runs."""
        stream = self.get_current_stream()
        workspace = self.workspaces.setdefault(stream.cuda_stream, Workspace(self.allocating_pool))

        def run():
            assert not workspace.is_freed, "cuBLAS wrote to a freed workspace"
            used_workspaces.append(workspace)

        stream.queue.push(run)


class Graph:
    _BEGIN_SIGNATURE = inspect.signature(torch.cuda.CUDAGraph.capture_begin)

    def __init__(self, cuda):
        self._cuda = cuda

    def capture_begin(self, *arguments, **keywords):
        bound = self._BEGIN_SIGNATURE.bind(self, *arguments, **keywords)
        self._cuda.allocating_pool = bound.arguments.get("pool", self)
        self._cuda.is_generator_capturing = True
        self._cuda.get_current_stream().queue.begin_capture()

    def capture_end(self):
        self._graph = self._cuda.get_current_stream().queue.end_capture()
        self._cuda.allocating_pool, self._cuda.is_generator_capturing = None, False

    def replay(self):
        self._graph.launch(self._cuda.get_current_stream().queue)


class Tensor:
    """A CUDA tensor over a fake CuPy array, with the rules of `torch.Tensor.__dlpack__`."""

    def __init__(self, array, requires_grad=False):
        self._array, self.requires_grad = array, requires_grad
        self.shape, self.dtype = array.shape, array.dtype

    def detach(self):
        return Tensor(self._array)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        if self.requires_grad:
            raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
        Stream(stream).wait_stream(torch.cuda.current_stream())
        return self._array
