"""The sources in `kernels/`, and launching what CuPy compiles from them."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from saledge.backends.gpu.arrays import DeviceArray
from saledge.core.bundled import get_bundled_directory

LOCAL_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)
OPTIONS = ("--std=c++17",)
REAL_TYPES = (np.dtype(np.float16), np.dtype(np.float32))


def read_kernel_source(stem: str, defines: Mapping[str, object] | None = None) -> str:
    """`kernels/<stem>.cu` with its includes expanded, since CuPy's cache key omits headers."""
    seen: set[str] = set()

    def expand_includes(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = (get_bundled_directory("kernels") / name).read_text(encoding="utf-8")
        return LOCAL_INCLUDE.sub(
            lambda match: expand_includes(match[1]), text.replace("#pragma once", "")
        )

    lines = [f"#define {name} {value}\n" for name, value in (defines or {}).items()]
    return "".join(lines) + expand_includes(f"{stem}.cu")


def count_blocks(count: int, per_block: int) -> int:
    """How many blocks cover `count` items."""
    return -(-count // per_block)


def to_struct_argument(data: bytes) -> Any:
    """Packed bytes, as a kernel's argument by value."""
    return np.frombuffer(data, (np.void, len(data)))


class Kernel:
    """A compiled kernel. Launch it while its GPU is active."""

    def __init__(self, function: Any, wrap_stream: Callable[[int], Any]) -> None:
        self._function = function
        self._wrap_stream = wrap_stream

    def __call__(
        self,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arguments: Sequence[Any],
        stream: int,
        shared_bytes: int = 0,
    ) -> None:
        """A DeviceArray is passed as a pointer, None as null, and int and float as 32-bit values.

        NumPy scalars keep their type (`np.uintp` is an address), and a record array of one element
        is a struct, by value.
        """
        # Not `with stream:`, whose exit would undo a caller's own `stream.use()`.
        self._function(
            grid,
            block,
            tuple(map(_convert_argument, arguments)),
            shared_mem=shared_bytes,
            stream=self._wrap_stream(stream),
        )


def _convert_argument(argument: Any) -> Any:
    if isinstance(argument, DeviceArray):
        return np.uintp(argument.address)
    if argument is None:
        return np.uintp(0)
    if isinstance(argument, int):
        return np.int32(argument)
    return np.float32(argument) if type(argument) is float else argument
