"""Inspecting a host or GPU array without importing its library."""

import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError

DLPACK_CUDA_DEVICES = (2, 13)
"""kDLCUDA and kDLCUDAManaged."""


def is_on_gpu(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return False
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in DLPACK_CUDA_DEVICES
    return hasattr(array, "__cuda_array_interface__")


def get_shape(array: Any) -> tuple[int, ...]:
    shape = array.shape if hasattr(array, "shape") else array.__cuda_array_interface__["shape"]
    return tuple(shape)


def get_dtype_name(array: Any) -> str:
    """Return NumPy's name for the element type, such as "uint8"."""
    if not hasattr(array, "dtype"):
        return np.dtype(array.__cuda_array_interface__["typestr"]).name
    if isinstance(array.dtype, np.dtype):
        return array.dtype.type.__name__  # ten times as fast as `dtype.name`
    return str(array.dtype).removeprefix("torch.")


def is_array(value: Any) -> bool:
    return (hasattr(value, "shape") and hasattr(value, "dtype")) or is_on_gpu(value)


def to_host(array: Any) -> NDArray[Any]:
    """Return a host array unchanged, or a host copy of a GPU array."""
    if hasattr(array, "detach"):  # PyTorch
        return np.asarray(array.detach().cpu())
    if not is_on_gpu(array):
        return np.asarray(array)
    if hasattr(array, "get"):  # CuPy and PyCUDA
        return np.asarray(array.get())
    return np.asarray(as_cupy(array).get())


def as_cupy(array: Any) -> Any:
    """A CuPy view of a GPU array, ordered after the calling thread's stream of its own library."""
    import cupy

    if getattr(array, "requires_grad", False):
        array = array.detach()
    try:
        return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)
    except BufferError as error:
        raise InputError(f"the GPU array cannot be exported by DLPack: {error}") from error


class CurrentStreams:
    """The creating thread's current GPU and CUDA stream, in PyTorch and in CuPy.

    Both libraries keep them per thread, and both export an array as of the current stream.
    """

    def __init__(self) -> None:
        self._torch, self._cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        self._torch_stream: Any = None
        self._cupy_stream: Any = None
        self._cupy_device = 0
        if self._torch is not None and self._torch.cuda.is_initialized():
            self._torch_stream = self._torch.cuda.current_stream()
        if self._cupy is not None:
            with suppress(RuntimeError):  # No CUDA driver is installed.
                self._cupy_device = self._cupy.cuda.runtime.getDevice()
                self._cupy_stream = self._cupy.cuda.get_current_stream()

    def make_current(self) -> None:
        """Set the captured device and streams as the calling thread's current ones."""
        if self._torch is not None and self._torch_stream is not None:
            self._torch.cuda.set_stream(self._torch_stream)
        if self._cupy is not None and self._cupy_stream is not None:
            if self._cupy_device:  # Selecting GPU 0 would create a context that may never be used.
                self._cupy.cuda.runtime.setDevice(self._cupy_device)
            self._cupy_stream.use()
