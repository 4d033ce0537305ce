"""A toy output kind: the outline of the mask, white on black."""

import cv2
import numpy as np

from saledge import Frame


def render_outline(result, options):
    mask = result.mask(options.threshold) * np.uint8(255)
    return Frame(cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)), "gray")
