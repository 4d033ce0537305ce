"""Conversion between PyAV's pictures, in their stored orientation, and upright Frames."""

import weakref
from collections import deque
from typing import Any

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.typing import NDArray

from saledge.media.frame import Frame
from saledge.media.image.reading import apply_orientation
from saledge.media.planes import split_i420_planes

BUFFER_POOL_SIZE = 8
BT709, BT2020 = 1, 9
"""Two of FFmpeg's `colorspace` tags."""

DISPLAY_MATRICES = {
    1: (1, 0, 0, 1),
    2: (-1, 0, 0, 1),
    3: (-1, 0, 0, -1),
    4: (1, 0, 0, -1),
    5: (0, 1, 1, 0),
    6: (0, 1, -1, 0),
    7: (0, -1, -1, 0),
    8: (0, -1, 1, 0),
}
"""For each EXIF orientation, (a, b, c, d): a stored (x, y) is shown at (ax + cy, bx + dy)."""


def get_orientation(picture: av.VideoFrame) -> int:
    """The EXIF orientation nearest to the picture's display matrix."""
    data = picture.side_data.get(SideData.DISPLAYMATRIX)
    if data is None:
        return 1
    matrix = np.frombuffer(bytes(data), np.int32)[[0, 1, 3, 4]].astype(float)
    return max(DISPLAY_MATRICES, key=lambda key: float(matrix @ DISPLAY_MATRICES[key]))


def build_display_matrix(orientation: int) -> list[int]:
    """FFmpeg's 3x3 fixed-point display matrix for an EXIF orientation, in row-major order."""
    a, b, c, d = (value << 16 for value in DISPLAY_MATRICES[orientation])
    return [a, b, 0, c, d, 0, 0, 0, 1 << 30]


def restore_orientation(
    pixels: NDArray[np.uint8], pixel_format: str, orientation: int
) -> NDArray[np.uint8]:
    """Transform upright pixels back to the orientation in which the source stored them."""
    inverse = {6: 8, 8: 6}.get(orientation, orientation)
    if pixel_format == "i420" and orientation != 1:
        return _pack_i420(split_i420_planes(pixels), inverse, np.empty(pixels.size, np.uint8))
    return np.ascontiguousarray(apply_orientation(pixels, inverse))


def _pack_i420(
    planes: list[NDArray[np.uint8]], orientation: int, memory: NDArray[np.uint8]
) -> NDArray[np.uint8]:
    planes = [apply_orientation(plane, orientation) for plane in planes]
    pixels = memory.reshape(-1, planes[0].shape[1])
    for target, plane in zip(split_i420_planes(pixels), planes, strict=True):
        target[:] = plane
    return pixels


class FrameConverter:
    """Returns I420, with one copy and no colour conversion, unless a video is RGB or odd-sized."""

    def __init__(self, orientation: int) -> None:
        self._orientation = orientation
        self._reformatter = VideoReformatter()
        self._free_buffers: deque[bytearray] = deque(maxlen=BUFFER_POOL_SIZE)

    def _acquire_buffer(self, size: int) -> NDArray[np.uint8]:
        """Reuse an unreferenced buffer, since page faults on a new one cost more than the copy."""
        buffer = self._free_buffers.pop() if self._free_buffers else bytearray()
        if len(buffer) != size:
            buffer = bytearray(size)
        memory = np.frombuffer(buffer, np.uint8)  # the `base` of every derived view
        weakref.finalize(memory, self._free_buffers.append, buffer)
        return memory

    def to_frame(self, picture: av.VideoFrame) -> Frame:
        av_format = picture.format
        if av_format.is_rgb or av_format.has_palette or picture.width % 2 or picture.height % 2:
            bgr = self._reformatter.reformat(picture, format="bgr24").to_ndarray()
            return Frame(apply_orientation(bgr, self._orientation))
        if av_format.name not in ("yuv420p", "yuvj420p"):
            picture = self._reformatter.reformat(picture, format="yuv420p")
        buffers: Any = picture.planes
        planes = [
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
            for plane in buffers
        ]
        memory = self._acquire_buffer(picture.width * picture.height * 3 // 2)
        return Frame(
            _pack_i420(planes, self._orientation, memory),
            "i420",
            # Of the detector's two matrices, BT.709 is the nearer to BT.2020.
            "bt709" if picture.colorspace in (BT709, BT2020) else "bt601",
            picture.color_range == ColorRange.JPEG or picture.format.name == "yuvj420p",
        )
