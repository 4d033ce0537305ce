"""Launching the kernels that fill the network's inputs: colour.cu and depth.cu."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.arrays import DeviceArray
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.kernels import REAL_TYPES, count_blocks, to_struct_argument
from saledge.core.cues import CUE_MEAN, CUE_STD, LUMA_WEIGHTS
from saledge.media.depth import CLIP_LIMIT, DEFAULT_SCALES, MIN_DEVIATION
from saledge.media.frame import Frame
from saledge.media.pixel_formats import PIXEL_FORMATS, PixelFormat, get_yuv_to_rgb_matrix
from saledge.media.resize import count_axis_samples

MAX_FRAMES = 32
"""How many frames one launch describes."""

COLOUR_BLOCK = (32, 8)
FRAME_STRUCT = struct.Struct("=Q3q4i48s")
NORMALISATION_STRUCT = struct.Struct("=15f")

DEPTH_THREADS, DEPTH_PARTS = 256, 32
DEPTH_STRUCT = struct.Struct("=Q2q3i4x")
DEPTH_TYPES = {np.dtype(name): code for code, name in enumerate(DEFAULT_SCALES)}


class ColourKernel:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._kernels = {
            dtype: gpu.compile_kernel("colour", f"colour_{dtype}") for dtype in REAL_TYPES
        }
        mean, std = np.array(CUE_MEAN), np.array(CUE_STD)
        scale = 1 / (std * (255, 255, 255, 1, 255, 255))
        self._normalised = to_struct_argument(
            NORMALISATION_STRUCT.pack(*LUMA_WEIGHTS, *scale, *(-mean / std))
        )
        self._unscaled = to_struct_argument(
            NORMALISATION_STRUCT.pack(*LUMA_WEIGHTS, *[1] * 6, *[0] * 6)
        )

    def __call__(
        self, frames: Sequence[Frame], pixels: Sequence[DeviceArray], cues: DeviceArray
    ) -> None:
        """Queue the filling of `cues`, (at least N, 6, size, size), from N frames' pixels."""
        size = cues.shape[-1]
        records = [
            self.describe_frame(
                frame, array, frame.pixel_format, _get_samples(frame.height, frame.width, size)
            )
            for frame, array in zip(frames, pixels, strict=True)
        ]
        self._launch_kernel(records, self._normalised, cues)

    @staticmethod
    def describe_frame(
        frame: Frame, pixels: DeviceArray, pixel_format: PixelFormat, samples: int
    ) -> bytes:
        """The kernel's `Frame` struct."""
        return FRAME_STRUCT.pack(
            pixels.address,
            *(*pixels.strides, 0)[:3],
            frame.height,
            frame.width,
            PIXEL_FORMATS.index(pixel_format),
            samples,
            _pack_yuv_matrix(frame.matrix, frame.full_range),
        )

    def download_images(
        self, records: list[bytes], size: int, dtype: np.dtype[Any]
    ) -> list[NDArray[np.uint8]]:
        """Each described frame as uint8 (size, size, 3) RGB, by the kernel for `dtype`."""
        cues = self._gpu.allocate((len(records), 6, size, size), dtype)
        self._launch_kernel(records, self._unscaled, cues)
        colours = (cues.get_slice(i)._replace(shape=(3, size, size)) for i in range(len(records)))
        return [np.dstack(list(self._gpu.download(rgb).astype(np.uint8))) for rgb in colours]

    def _launch_kernel(self, records: list[bytes], normalisation: Any, cues: DeviceArray) -> None:
        size = cues.shape[-1]
        grid = (
            count_blocks(size, COLOUR_BLOCK[0]),
            count_blocks(size, COLOUR_BLOCK[1]),
            len(records),
        )
        arguments = pack_table(records), normalisation, cues, size
        self._kernels[cues.dtype](grid, COLOUR_BLOCK, arguments, self._gpu.stream)


class DepthKernel:
    def __init__(self, gpu: Gpu) -> None:
        self._stream = gpu.stream
        self._moments_kernel = gpu.compile_kernel("depth", "depth_moments")
        self._write_kernels = {
            dtype: gpu.compile_kernel("depth", f"depth_{dtype}") for dtype in REAL_TYPES
        }
        self._moments = gpu.allocate((MAX_FRAMES, DEPTH_PARTS, 3), np.float64)

    def __call__(self, depths: Sequence[DeviceArray], prepared: DeviceArray) -> None:
        """Queue the filling of `prepared`, (at least N, 2, size, size), from N raw (H, W) maps."""
        size, block = prepared.shape[-1], (DEPTH_THREADS,)
        table = pack_table(
            [
                DEPTH_STRUCT.pack(raw.address, *raw.strides, *raw.shape, DEPTH_TYPES[raw.dtype])
                for raw in depths
            ]
        )
        self._moments_kernel(
            (DEPTH_PARTS, len(depths)), block, (table, self._moments, size), self._stream
        )
        grid = count_blocks(size * size, 4 * DEPTH_THREADS), len(depths)
        arguments = table, self._moments, prepared, size, MIN_DEVIATION, CLIP_LIMIT
        self._write_kernels[prepared.dtype](grid, block, arguments, self._stream)


_get_samples = lru_cache(count_axis_samples)


@lru_cache
def _pack_yuv_matrix(matrix: str, full_range: bool) -> bytes:
    return get_yuv_to_rgb_matrix(matrix, full_range).tobytes()


def pack_table(records: list[bytes]) -> Any:
    """An array of MAX_FRAMES structs, as a kernel's argument by value."""
    if len(records) > MAX_FRAMES:
        raise ValueError(f"len(records) must be at most {MAX_FRAMES}, got {len(records)}")
    return to_struct_argument(b"".join(records).ljust(MAX_FRAMES * len(records[0]), b"\0"))
