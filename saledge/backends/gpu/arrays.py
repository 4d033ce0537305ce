"""Arrays in GPU memory, from any library, in the form that the kernels take."""

import math
import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from saledge.media.arrays import as_cupy

LEGACY_STREAM = 1
"""CUDA's handle of the default stream, which orders itself with every blocking stream."""


class DeviceArray(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    """In bytes."""
    owner: object
    """Whatever keeps the memory alive."""

    @classmethod
    def contiguous(
        cls, address: int, shape: tuple[int, ...], dtype: Any, owner: object
    ) -> "DeviceArray":
        return cls(address, shape, *_get_dense_layout(shape, dtype), owner)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def get_slice(self, index: int) -> "DeviceArray":
        """`self[index]`."""
        address = self.address + index * self.strides[0]
        return DeviceArray(address, self.shape[1:], self.dtype, self.strides[1:], self.owner)


@lru_cache(maxsize=256)
def _get_dense_layout(shape: tuple[int, ...], dtype: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    strides = [np.dtype(dtype).itemsize]
    for length in shape[:0:-1]:
        strides.insert(0, strides[0] * length)
    return np.dtype(dtype), tuple(strides)


def round_up_capacity(nbytes: int) -> int:
    """The size to which a buffer grows: a power of two, so that reallocation is rare."""
    return 1 << (nbytes - 1).bit_length()


def get_device_view(array: Any) -> tuple[DeviceArray, int]:
    """Any GPU array's memory, and the stream that is producing it."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        # PyTorch's interface names no stream, and refuses a tensor that requires a gradient.
        interface = (array.detach() if array.requires_grad else array).__cuda_array_interface__
        stream = torch.cuda.current_stream(array.device).cuda_stream
    else:
        interface = getattr(array, "__cuda_array_interface__", {})
        # Before version 3 the interface says nothing of streams, whereas DLPack orders them.
        if "stream" not in interface and hasattr(array, "__dlpack__"):
            array = as_cupy(array)
            interface = array.__cuda_array_interface__
        # PyCUDA names none. Its streams are blocking, so the default stream covers them.
        stream = interface.get("stream")
    address, shape = int(interface["data"][0]), tuple(interface["shape"])
    dtype, strides = _get_dense_layout(shape, interface["typestr"])
    strides = tuple(interface.get("strides") or strides)
    return DeviceArray(address, shape, dtype, strides, array), stream or LEGACY_STREAM
