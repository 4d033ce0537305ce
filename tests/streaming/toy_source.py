"""A complete custom source: an RGB-D camera that reuses one buffer."""

import numpy as np

import saledge
from tests.media.clips import draw_frame


class ToyCamera(saledge.Source):
    """`toy://N` yields N frames at 10 fps. The signature is the one that the registry calls."""

    def __init__(self, name="toy://5", live=None, timeout_s=10.0):
        self.name, self.live = name, bool(live)
        self.open_count = self.close_count = 0

    def read_frames(self, stop):
        self.open_count += 1
        pixels, depth = draw_frame(0), np.full((96, 160), 1500, np.uint16)
        try:
            for index in range(int(self.name.partition("://")[2])):
                pixels[:] = draw_frame(index)
                yield saledge.Frame(pixels, depth=depth), index / 10
        finally:
            self.close_count += 1
