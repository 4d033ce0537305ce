"""Random frames in every layout, and their copies in GPU memory."""

import numpy as np

from saledge.backends.gpu.arrays import DeviceArray
from saledge.media.frame import Frame
from saledge.media.pixel_formats import CHANNELS, PLANAR_YUV

LAYOUTS = ("dense", "padded", "misaligned", "reversed", "transposed")


def apply_layout(array, layout):
    """The same values under other strides, among bytes that a kernel must not use."""
    if layout == "dense":
        return array.copy()
    if layout == "reversed":
        return np.flip(np.flip(array).copy())
    if layout == "transposed":
        return array.T.copy().T
    height, width, *channels = array.shape
    left, right = (4, 8) if layout == "padded" else (1, 2)
    wide = np.full((height, left + width + right, *channels), 201, array.dtype)
    wide[:, left:-right] = array
    return wide[:, left:-right]


def create_noise_frame(seed, height, width, pixel_format="bgr", layout="dense", **tags):
    rows = height * 3 // 2 if pixel_format in PLANAR_YUV else height
    shape = (rows, width, CHANNELS[pixel_format]) if pixel_format in CHANNELS else (rows, width)
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return Frame(apply_layout(pixels, layout), pixel_format, **tags)


def upload_view(gpu, view):
    """A copy of a view, with its strides and its offset."""
    base = view if view.base is None else view.base
    copy = gpu.upload(base)
    address = copy.address + view.ctypes.data - base.ctypes.data
    return DeviceArray(address, view.shape, view.dtype, view.strides, copy)


def allocate_poisoned(gpu, shape, dtype):
    return gpu.upload(np.full(shape, np.nan, dtype))
