"""Launching kernels/directional.cu."""

from collections.abc import Sequence

import numpy as np

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernels import count_blocks

TILE = 8
MIN_COMPUTE_CAPABILITY = (7, 5)
"""The first compute capability with the kernel's tensor-core instruction."""


class DirectionalKernel:
    """The kernel for one shape of packed filters: see `compiler.directional.PackedAttention`."""

    def __init__(self, gpu: Gpu, length: int, hidden: int) -> None:
        self._kernel = gpu.compile_kernel("directional", f"directional_{hidden}_{length}")
        self._thread_count = 32 * (TILE + length - 1)

    def __call__(self, addresses: Sequence[int], shape: Sequence[int], stream: int) -> None:
        """`addresses` are those of the input, the filters, the parameters and the output.

        `shape` is (N, C, H, W), of FP16 features in channels-last layout.
        """
        batch, channels, height, width = map(int, shape)
        grid = (count_blocks(width, TILE), count_blocks(height, TILE), batch)
        arguments = (*map(np.uintp, addresses), height, width, channels)
        self._kernel(grid, (self._thread_count,), arguments, stream)
