"""The probe frame: the bundled photo that the load check and the benchmarks run."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np

from saledge.core.bundled import PACKAGE
from saledge.media.frame import Frame

SAMPLE_PHOTO: Path = PACKAGE / "samples" / "astronaut.jpg"


def create_probe_frame() -> Frame:
    """The sample photo, with synthetic depth: a floor, a near disc and a band of holes."""
    pixels: Any = cv2.imdecode(np.fromfile(SAMPLE_PHOTO, np.uint8), cv2.IMREAD_COLOR)
    height, width = pixels.shape[:2]
    depth = np.repeat(np.linspace(9000, 3000, height).astype(np.uint16)[:, None], width, axis=1)
    cv2.circle(depth, (width // 2, height // 2), height // 3, (2500,), cv2.FILLED)
    depth[:, : width // 20] = 0
    return Frame(pixels, depth=depth)
