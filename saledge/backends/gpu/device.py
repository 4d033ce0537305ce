"""One GPU: its context, stream, memory and kernels. Only this file calls CuPy."""

import gc
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.arrays import LEGACY_STREAM, DeviceArray, get_device_view
from saledge.backends.gpu.kernel_cache import ensure_kernel_cache
from saledge.backends.gpu.kernels import OPTIONS, Kernel, read_kernel_source
from saledge.backends.protocol import REPORT_HINT
from saledge.core.errors import BackendError, InputError

DEFAULT_SHARED_BYTES = 48 << 10
FOREIGN_CONTEXT = (
    "this thread's CUDA context is not the device's primary one, which saledge shares with CuPy, "
    "PyTorch and TensorRT: import pycuda.autoprimaryctx instead of pycuda.autoinit, or use "
    "Device.retain_primary_context() instead of make_context()"
)
_CAPTURE_LOCK = threading.Lock()

T = TypeVar("T")


class GpuStepError(BackendError):
    """A failure whose message already names its step."""


@contextmanager
def translate_import_error(library: str, remedy: str) -> Iterator[None]:
    """Raise a one-line BackendError for a library that is absent, or built for another CUDA."""
    try:
        yield
    except (ImportError, OSError) as error:
        raise BackendError(
            f"{library} does not load ({get_first_line(error)}): {remedy}"
        ) from error


def import_cupy() -> Any:
    with translate_import_error(
        "CuPy", "pip install 'saledge[cuda13]', or 'saledge[cuda12]' for CUDA 12"
    ):
        ensure_kernel_cache()
        import cupy
    return cupy


def count_gpus() -> int:
    """At least 1, or a BackendError that says why there is none."""
    runtime = import_cupy().cuda.runtime
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise BackendError(
            f"CUDA finds no usable GPU ({get_first_line(error)}): run `saledge doctor`"
        ) from error


def get_first_line(error: BaseException) -> str:
    lines = (line for line in str(error).splitlines() if any(map(str.isalpha, line)))
    return next(lines, type(error).__name__).strip()


@contextmanager
def guard_capture() -> Iterator[None]:
    """Around any graph's warm-up and capture, which a device-wide wait or a free would end."""
    with _CAPTURE_LOCK:
        was_collecting = gc.isenabled()
        gc.disable()  # It could free an old graph or buffer.
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def record_graph(
    begin: Callable[[], object], work: Callable[[], object], end: Callable[[], T]
) -> T:
    """Capture `work`, and raise the first error: after one, `end` says only that there was one."""
    begin()
    try:
        work()
    except BaseException:
        with suppress(Exception):
            end()
        raise
    return end()


def warn_capture_failed(error: Exception) -> None:
    warnings.warn(
        f"capturing the network as a CUDA graph failed ({get_first_line(error)}), so its kernels "
        f"are launched one by one, which is slower. {REPORT_HINT}",
        RuntimeWarning,
        stacklevel=3,
    )


def create_permanent_stream() -> int:
    """A non-blocking stream on the current GPU. It is never destroyed, so its handle is unique."""
    runtime = import_cupy().cuda.runtime
    return int(runtime.streamCreateWithFlags(runtime.streamNonBlocking))


class _StreamHandle(NamedTuple):
    ptr: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.ptr


def wrap_external_stream(handle: int) -> Any:
    """A CuPy stream that borrows this handle."""
    cuda = import_cupy().cuda
    if hasattr(cuda.Stream, "from_external"):
        return cuda.Stream.from_external(_StreamHandle(handle))
    return cuda.ExternalStream(handle)  # CuPy 13, as on JetPack 6


class Activation:
    """See `Gpu.activate`. It is a class, since a generator would cost each frame microseconds."""

    __slots__ = ("_gpu", "_previous_device", "step")

    def __init__(self, gpu: "Gpu", step: str | None) -> None:
        self._gpu, self.step = gpu, step

    def __enter__(self) -> "Activation":
        self._previous_device = self._gpu._acquire_device()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._gpu._release_device(self._previous_device)
        if error is not None:
            self._gpu._raise_as_backend_error(error, self.step)


class Gpu:
    """Call its methods inside `with gpu.activate():`, which admits one thread at a time."""

    def __init__(self, index: int = 0) -> None:
        count = count_gpus()
        if not 0 <= index < count:
            raise BackendError(f"device must be a GPU index in [0, {count - 1}], got {index}")
        self.index = index
        self._cupy = import_cupy()
        self._cuda = cuda = self._cupy.cuda
        self._runtime = cuda.runtime
        self._context = -1
        self._lock = threading.RLock()
        self._modules: dict[str, Any] = {}
        self._wrap_stream = lru_cache(maxsize=16)(wrap_external_stream)
        with self.activate("initializing CUDA"):
            properties = self._runtime.getDeviceProperties(index)
            self.name: str = properties["name"].decode()
            self.compute_capability: tuple[int, int] = properties["major"], properties["minor"]
            self.integrated = bool(properties["integrated"])
            self._stream = cuda.Stream(non_blocking=True)
            self.stream: int = self._stream.ptr
            # A pool of our own: what returns to it is reused only in our stream's order.
            self._pool = cuda.MemoryPool()
            self._handoff_event = self.create_event()
            self._context = cuda.driver.ctxGetCurrent()

    def activate(self, step: str | None = None) -> Activation:
        """A context that makes this GPU current, and turns CUDA errors into BackendErrors.

        `step`, such as "running the network", is named in any failure's message.
        """
        return Activation(self, step)

    def _acquire_device(self) -> int:
        """Returns the thread's previous device."""
        try:
            context = self._cuda.driver.ctxGetCurrent()
            previous = self.index if context == self._context else self._switch_context(context)
        except RuntimeError as error:
            self._raise_as_backend_error(error, "selecting the device")
            raise
        self._lock.acquire()
        return previous

    def _release_device(self, previous_device: int) -> None:
        self._lock.release()
        if previous_device != self.index:
            self._runtime.setDevice(previous_device)

    def _raise_as_backend_error(self, error: BaseException, step: str | None) -> None:
        """Returns if `error` is to be raised as it is."""
        cuda = self._cuda
        if isinstance(error, GpuStepError):
            return
        prefix = f"{step} failed on GPU {self.index}" if step else f"GPU {self.index} failed"
        if isinstance(error, cuda.memory.OutOfMemoryError):
            remedy = "free some, or pass fewer or smaller frames"
            raise GpuStepError(f"{prefix}: it is out of memory: {remedy}") from error
        is_cuda = isinstance(error, self._runtime.CUDARuntimeError | cuda.driver.CUDADriverError)
        if is_cuda or (step and isinstance(error, BackendError | RuntimeError)):
            cause = str(error) if isinstance(error, BackendError) else get_first_line(error)
            raise GpuStepError(f"{prefix}: {cause.rstrip('.')}. {REPORT_HINT}") from error

    def bind_thread(self) -> None:
        """Let a thread of our own call `copy` on behalf of the one that holds `activate`."""
        self._runtime.setDevice(self.index)

    def _switch_context(self, context: int) -> int:
        previous: int = self._runtime.getDevice()
        if context:
            # Choosing a device binds its primary context, so this changes only a foreign one.
            self._runtime.setDevice(previous)
            if self._cuda.driver.ctxGetCurrent() != context:
                self._cuda.driver.ctxSetCurrent(context)
                raise BackendError(FOREIGN_CONTEXT)
        self._runtime.setDevice(self.index)
        return previous

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        """Contiguous device memory, for use in the order of `stream`."""
        # The pool has a free list for each current stream, so it would grow with every stream
        # that a caller uses. In CuPy 13, leaving `with stream:` would undo the caller's `use()`.
        caller_stream = self._cuda.get_current_stream(self.index)
        self._stream.use()
        try:
            memory = self._pool.malloc(math.prod(shape) * np.dtype(dtype).itemsize)
        finally:
            caller_stream.use()
        return DeviceArray.contiguous(memory.ptr, shape, dtype, memory)

    def free_unused_memory(self) -> None:
        """Return the pool's unreferenced blocks to the driver."""
        self._pool.free_all_blocks()

    def allocate_pinned(self, nbytes: int) -> NDArray[np.uint8]:
        """Page-locked host memory, which kernels can also reach at the same address."""
        flags = self._runtime.hostAllocMapped | self._runtime.hostAllocPortable
        memory = self._cuda.PinnedMemoryPointer(self._cuda.PinnedMemory(nbytes, flags), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    def is_pinned(self, array: NDArray[Any]) -> bool:
        """Whether one DMA transfer can read this host array where it is."""
        if not array.flags.c_contiguous:
            return False
        first, query = array.ctypes.data, self._runtime.pointerGetAttributes
        host = self._runtime.memoryTypeHost
        # `cudaHostRegister` may have covered only a part of it.
        return bool(query(first).type == host and query(first + array.nbytes - 1).type == host)

    def get_caller_stream_key(self) -> object:
        """Equal for calls whose work is in one stream's order. It needs no `activate`."""
        # One object stands for every thread's per-thread default stream.
        return self._cuda.get_current_stream(self.index), threading.get_ident()

    def get_caller_stream(self) -> int:
        """The handle of the calling thread's current CuPy stream."""
        return self._cuda.get_current_stream(self.index).ptr or LEGACY_STREAM

    def allocate_for_caller(self, shape: tuple[int, ...]) -> Any:
        """A uint8 CuPy array from the caller's own allocator, for use on `get_caller_stream`."""
        return self._cupy.empty(shape, np.uint8)

    def upload_for_caller(self, array: NDArray[Any]) -> Any:
        """A CuPy copy from the caller's own allocator, for use on `get_caller_stream`."""
        return self._cupy.asarray(array)

    def borrow_array(self, array: Any) -> tuple[DeviceArray, int]:
        """Another library's GPU array, with no copy, and the stream that is producing it."""
        view, stream = get_device_view(array)
        self._require_accessible(view)
        return view, stream

    def _require_accessible(self, array: DeviceArray) -> None:
        """Reject memory that would fault a kernel, and so invalidate the CUDA context."""
        size = array.dtype.itemsize
        if size > 1 and any(offset % size for offset in (array.address, *array.strides)):
            raise InputError(
                f"the GPU array's {array.dtype} values are not aligned to {size} bytes: copy it"
            )
        attributes = self._runtime.pointerGetAttributes(array.address)
        if attributes.type == self._runtime.memoryTypeUnregistered:
            raise InputError(
                f"the GPU array's address {array.address:#x} is not registered with CUDA: "
                "it may have been freed"
            )
        if attributes.type == self._runtime.memoryTypeDevice and attributes.device != self.index:
            raise InputError(
                f"the array is on GPU {attributes.device} and the detector on GPU {self.index}: "
                f"move it, or load with device={attributes.device}"
            )

    def get_used_bytes(self) -> int:
        """The device memory in use, by every process."""
        free, total = self._runtime.memGetInfo()
        return int(total - free)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Queue a copy between two addresses, each on the host or the device."""
        self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, self.stream)

    def upload(self, array: NDArray[Any]) -> DeviceArray:
        """A copy on the device. It waits, so it is for loading, not for frames."""
        array = np.ascontiguousarray(array)
        copy = self.allocate(array.shape, array.dtype)
        self.copy(copy.address, array.ctypes.data, array.nbytes)
        self.synchronize()
        return copy

    def download(self, array: DeviceArray) -> NDArray[Any]:
        """A contiguous array's copy on the host, after all that is queued on `stream`."""
        copy = np.empty(array.shape, array.dtype)
        self.copy(copy.ctypes.data, array.address, array.nbytes)
        self.synchronize()
        return copy

    def synchronize(self) -> None:
        self._stream.synchronize()

    def create_event(self, timed: bool = False) -> Any:
        return self._cuda.Event(disable_timing=not timed)

    def record_event(self, event: Any, stream: int | None = None) -> Any:
        self._runtime.eventRecord(event.ptr, stream or self.stream)
        return event

    def measure_elapsed_ms(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(self._cuda.get_elapsed_time(start, end))

    def wait_for_stream(self, stream: int) -> None:
        """What is queued on our stream from now on follows what another holds now."""
        self.wait_for_event(self.stream, self.record_event(self._handoff_event, stream))

    def wait_for_event(self, stream: int, event: Any) -> None:
        """What is queued on that stream from now on follows this event."""
        self._runtime.streamWaitEvent(stream, event.ptr)

    def capture(self, enqueue: Callable[[int], None]) -> Callable[[int], None]:
        """Run `enqueue(stream)` once, then record it as a CUDA graph. The result replays that.

        If the capture fails, there is a warning, and the result is `enqueue` itself.
        """
        with guard_capture():
            enqueue(self.stream)
            self.synchronize()
            begin, end = self._stream.begin_capture, self._stream.end_capture
            try:
                graph = record_graph(begin, lambda: enqueue(self.stream), end)
            except Exception as error:
                warn_capture_failed(error)
                return enqueue
        return lambda stream: graph.launch(self._wrap_stream(stream))

    def compile_kernel(
        self,
        stem: str,
        name: str,
        defines: Mapping[str, object] | None = None,
        max_shared_bytes: int = 0,
    ) -> Kernel:
        """The `extern "C"` kernel of this name in `kernels/<stem>.cu`. CuPy caches it on disk."""
        source = read_kernel_source(stem, defines)
        if source not in self._modules:
            self._modules[source] = self._cupy.RawModule(code=source, options=OPTIONS)
        try:
            function = self._modules[source].get_function(name)
        except (self._cuda.compiler.CompileException, RuntimeError, OSError) as error:
            raise BackendError(
                f"CuPy cannot compile {stem}.cu ({get_first_line(error)}): run `saledge doctor`"
            ) from error
        if max_shared_bytes > DEFAULT_SHARED_BYTES:
            function.max_dynamic_shared_size_bytes = max_shared_bytes
        return Kernel(function, self._wrap_stream)
