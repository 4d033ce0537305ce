"""As much of CuPy as saledge calls, over host memory and kernels that run on the CPU.

It models CUDA's worst case: a stream does no work until something waits for it, fresh memory
holds NaN, and a pool reuses a block at once. So a missing wait, or a buffer reused too soon, gives
a wrong result. Only the default stream is eager, as PyTorch's CPU operators are. Its assertions and
errors are rules of CUDA and CuPy. It tests our own logic, and proves nothing about a GPU.
"""

import ctypes
import itertools
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import numpy as np

from tests.emulation import cpu_kernels

UNREGISTERED, HOST, DEVICE = 0, 1, 2
FOREIGN_CONTEXT = 99
WRITE_ONCE_KERNELS = ("upsample",)
"""The only ones that may be given mapped memory, which an Orin's GPU does not cache."""


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


class Machine(threading.local):
    """The driver. Its class attributes are the process's, and its instance's are the thread's."""

    lock = threading.RLock()
    handles = itertools.count(100)
    objects: ClassVar = weakref.WeakValueDictionary()
    regions: ClassVar = weakref.WeakSet()
    integrated = False
    allocations = 0
    copied_bytes = 0
    launches: ClassVar = Counter()
    permanent_streams: ClassVar = []
    context = 0
    stream = None

    @property
    def device(self):
        return 0 if self.context in (0, FOREIGN_CONTEXT) else self.context - 1

    def set_device(self, index):
        self.context = index + 1

    def register_handle(self, resource):
        handle = next(self.handles)
        self.objects[handle] = resource
        return handle

    def find_stream(self, handle):
        return NULL_STREAM if handle in (0, 1) else self.objects[handle]

    def create_permanent_stream(self, flags):
        self.permanent_streams.append(Stream(non_blocking=flags == 1))
        return self.permanent_streams[-1].ptr

    def synchronize_device(self):
        for stream in list(self.objects.values()):
            if isinstance(stream, Stream):
                stream.synchronize()

    def find_region(self, address):
        with self.lock:
            containing = (r for r in self.regions if r.ptr <= address < r.ptr + r.size)
            return next(containing, SimpleNamespace(type=UNREGISTERED, device=-2))


machine = Machine()


class Region:
    def __init__(self, size, kind):
        self.bytes = np.full(size + 512, 0xFF, np.uint8)
        self.ptr = self.bytes.ctypes.data + -self.bytes.ctypes.data % 256
        self.size, self.type, self.device = size, kind, machine.device
        self.__array_interface__ = {"data": (self.ptr, False), "shape": (size,), "typestr": "|u1"}
        with machine.lock:
            machine.regions.add(self)
            Machine.allocations += 1


class MemoryPointer:
    def __init__(self, region):
        self.ptr = region.ptr


class MemoryPool:
    """As CuPy's, it has free lists for each device and each current stream."""

    def __init__(self):
        self.free, self.all = defaultdict(list), []

    def malloc(self, size):
        free_blocks = self.free[machine.device, get_current_stream().ptr, size]
        if not free_blocks:
            self.all.append(Region(size, DEVICE))
            free_blocks.append(self.all[-1])
        region = free_blocks.pop()
        pointer = MemoryPointer(region)
        pointer.pool = self
        weakref.finalize(pointer, free_blocks.append, region)
        return pointer

    def free_all_blocks(self):
        for (device, *_), free_blocks in self.free.items():
            while free_blocks and device == machine.device:
                self.all.remove(free_blocks.pop())


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device, self.blocking = (
            machine.register_handle(self),
            machine.device,
            not non_blocking,
        )
        self.queue, self.completed_count, self.captured = deque(), 0, None
        self.is_invalidated = False

    @classmethod
    def from_external(cls, obj):
        return SimpleNamespace(ptr=obj.__cuda_stream__()[1])

    def use(self):
        machine.stream = self
        return self

    __enter__ = use

    def __exit__(self, *exception):
        machine.stream = None

    def push(self, work):
        with machine.lock:
            if self is not NULL_STREAM:
                return (self.queue if self.captured is None else self.captured).append(work)
            for other in list(machine.objects.values()):
                if isinstance(other, Stream) and other.blocking:
                    other.synchronize()
            return work()

    def run_until(self, count):
        with machine.lock:
            while self.completed_count < count:
                self.queue.popleft()()
                self.completed_count += 1

    def synchronize(self):
        if self.captured is not None:
            self.is_invalidated = True
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported: operation not permitted")
        with machine.lock:
            self.run_until(self.completed_count + len(self.queue))

    def begin_capture(self):
        assert self is not NULL_STREAM, "the default stream cannot be captured"
        self.captured, self.is_invalidated = [], False

    def end_capture(self):
        works, self.captured = self.captured, None
        if self.is_invalidated:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated: due to a previous error")
        return SimpleNamespace(
            launch=lambda stream: [machine.find_stream(stream.ptr).push(work) for work in works]
        )


NULL_STREAM = Stream()
NULL_STREAM.ptr = 0


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self.timed = machine.register_handle(self), not disable_timing
        self.wait, self.time = lambda: None, None

    def record(self, stream):
        stream = machine.find_stream(stream.ptr)
        with machine.lock:
            stream.push(lambda: setattr(self, "time", time.perf_counter()))
            count = stream.completed_count + len(stream.queue)
            self.wait = lambda: stream.run_until(count)

    def synchronize(self):
        self.wait()


def has_mapped_pointer(arguments):
    """Among a kernel's arguments, structs included."""
    values = [value.tobytes() for value in arguments if value.nbytes % 8 == 0]
    words = np.frombuffer(b"".join(values), np.uint64)
    with machine.lock:
        mapped = [region for region in machine.regions if region.type == HOST]
    return any(((words >= r.ptr) & (words < r.ptr + r.size)).any() for r in mapped)


class RawKernel:
    def __init__(self, code, name):
        cpu_kernels.compile_source(code)
        self.code, self.name, self.device = code, name, machine.device
        self.max_dynamic_shared_size_bytes = 48 << 10

    def __call__(self, grid, block, args, *, shared_mem, stream):
        assert machine.device == self.device, "a kernel was launched with another GPU current"
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert self.name in WRITE_ONCE_KERNELS or not has_mapped_pointer(args), "uncached reads"
        machine.launches[self.name] += 1
        launch_kernel = cpu_kernels.bind_launch(self.code, self.name, grid, block, args, shared_mem)
        machine.find_stream(stream.ptr).push(launch_kernel)


class RawModule:
    def __init__(self, *, code, options):
        self.code = code

    def get_function(self, name):
        return RawKernel(self.code, name)


class Array:
    """A NumPy view of "device" memory, which is touched only in the current stream's order."""

    def __init__(self, view):
        self.view, self.shape, self.dtype = view, view.shape, view.dtype
        self.data = SimpleNamespace(ptr=view.ctypes.data)
        self.device = nullcontext()

    @property
    def __cuda_array_interface__(self):
        return {**self.view.__array_interface__, "stream": get_current_stream().ptr or 1}

    def __dlpack__(self, stream):
        return self

    def __getitem__(self, key):
        return Array(self.view[key])

    def __setitem__(self, key, other):
        get_current_stream().push(lambda: self.view.__setitem__(key, getattr(other, "view", other)))

    def copy(self):
        copy = empty(self.shape, self.dtype)
        copy[...] = self
        return copy

    def transpose(self, *axes):
        return Array(self.view.transpose(*axes))

    def get(self):
        get_current_stream().synchronize()
        Machine.copied_bytes += self.view.nbytes
        return self.view.copy()


def get_current_stream(device_id=-1):
    return machine.stream or NULL_STREAM


def empty(shape, dtype):
    region = Region(int(np.prod(shape)) * np.dtype(dtype).itemsize, DEVICE)
    return Array(np.asarray(region).view(dtype).reshape(shape))


def asarray(array):
    if hasattr(array, "__cuda_array_interface__"):
        interface = array.__cuda_array_interface__
        return Array(np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)))
    copy = empty(array.shape, array.dtype)
    copy.view[...] = array
    return copy


def memcpy_async(target, source, size, kind, stream):
    assert machine.context, "a thread that has chosen no device would create a context on GPU 0"
    for address in (target, source):
        region = machine.find_region(address)
        if region.type != UNREGISTERED and address + size > region.ptr + region.size:
            raise CUDARuntimeError("cudaErrorInvalidValue: the copy leaves its allocation")
    with machine.lock:
        Machine.copied_bytes += size
    machine.find_stream(stream).push(lambda: ctypes.memmove(target, source, size))


def get_elapsed_time(start, end):
    assert start.timed and end.timed
    return (end.time - start.time) * 1e3


def build_module():
    """The module. tests/backends/gpu/test_device.py compares its names with CuPy's."""
    runtime = SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        hostAllocPortable=1,
        hostAllocMapped=2,
        memcpyDefault=4,
        memoryTypeUnregistered=UNREGISTERED,
        memoryTypeHost=HOST,
        streamNonBlocking=1,
        streamCreateWithFlags=machine.create_permanent_stream,
        memoryTypeDevice=DEVICE,
        getDeviceCount=lambda: 2,
        getDevice=lambda: machine.device,
        setDevice=machine.set_device,
        getDeviceProperties=lambda index: {
            "name": b"CPU emulation",
            "major": 8,
            "minor": 7,
            "integrated": machine.integrated,
        },
        memGetInfo=lambda: (2**33 - sum(region.size for region in machine.regions), 2**33),
        pointerGetAttributes=machine.find_region,
        memcpyAsync=memcpy_async,
        eventRecord=lambda event, stream: machine.objects[event].record(
            SimpleNamespace(ptr=stream)
        ),
        streamWaitEvent=lambda stream, event: machine.find_stream(stream).push(
            machine.objects[event].wait
        ),
    )
    cupy = ModuleType("cupy")
    cupy.__dict__.update(
        __version__="emulated",
        RawModule=RawModule,
        empty=empty,
        asarray=asarray,
        from_dlpack=lambda array: array.__dlpack__(stream=get_current_stream().ptr or 1),
        asnumpy=lambda array: asarray(array).get(),
    )
    cupy.cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(
            CUDADriverError=CUDARuntimeError,
            ctxGetCurrent=lambda: machine.context,
            ctxSetCurrent=lambda context: setattr(machine, "context", context),
        ),
        memory=SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
        compiler=SimpleNamespace(CompileException=SyntaxError),
        Stream=Stream,
        Event=Event,
        MemoryPool=MemoryPool,
        PinnedMemory=lambda size, flags: Region(size, HOST),
        PinnedMemoryPointer=lambda mem, offset: np.asarray(mem)[offset:],
        get_current_stream=get_current_stream,
        get_elapsed_time=get_elapsed_time,
    )
    return cupy
