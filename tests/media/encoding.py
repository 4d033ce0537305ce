"""Encoding a BGR image in each pixel format, by the standards' formulas."""

import cv2
import numpy as np


def encode_pixels(bgr, pixel_format, matrix="bt601", full_range=False):
    if pixel_format == "bgr":
        return bgr.copy()
    if pixel_format in ("rgb", "bgra", "rgba", "gray"):
        return cv2.cvtColor(bgr, getattr(cv2, f"COLOR_BGR2{pixel_format.upper()}"))
    blue, green, red = np.moveaxis(bgr / 255, 2, 0)
    kr, kb = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}[matrix]
    luma = kr * red + (1 - kr - kb) * green + kb * blue
    height, width = luma.shape
    rows = 2 if pixel_format in ("nv12", "i420") else 1
    u, v = (
        128 + (255 if full_range else 224) * c.reshape(-1, rows, width // 2, 2).mean((1, 3))
        for c in ((blue - luma) / (2 - 2 * kb), (red - luma) / (2 - 2 * kr))
    )
    y = 255 * luma if full_range else 16 + 219 * luma
    pairs = np.stack([u, v], 2).reshape(-1, width)
    if pixel_format == "nv12":
        packed = np.vstack([y, pairs])
    elif pixel_format == "i420":
        packed = np.vstack([y, np.stack([u, v]).reshape(height // 2, width)])
    else:
        packed = np.dstack([y, pairs] if pixel_format == "yuyv" else [pairs, y])
    return np.uint8(packed.round().clip(0, 255))
