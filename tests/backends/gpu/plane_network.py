"""A network whose output is one plane of its input, so that the expected map is known."""

import numpy as np

from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.pipeline import GpuBackend
from saledge.core.cues import CUE_MEAN, CUE_STD
from saledge.media.depth import prepare_depth
from saledge.media.frame import prepare_image
from saledge.media.resize import enlarge

SIZE = 32


class PlaneNetwork:
    def __init__(self, gpu, batch, with_depth):
        self.cues = gpu.allocate((batch, 6, SIZE, SIZE), np.float16)
        self.depth = gpu.allocate((batch, 2, SIZE, SIZE), np.float16) if with_depth else None
        self.saliency = gpu.allocate((batch, 1, SIZE, SIZE), np.float16)

        def copy_first_planes(stream):
            for index in range(batch):
                source, target = (
                    (self.depth or self.cues).get_slice(index),
                    self.saliency.get_slice(index),
                )
                gpu.copy(target.address, source.address, target.nbytes)

        self.enqueue = gpu.capture(copy_first_planes)


class PlaneNetworks:
    precision = "fp16"

    def __init__(self, gpu, batches, with_depth):
        self.gpu, self.batches, self.with_depth, self.built_batches = gpu, batches, with_depth, []

    def build_network(self, batch):
        self.built_batches.append(batch)
        return PlaneNetwork(self.gpu, batch, self.with_depth)


def create_plane_backend(batches=(1, 4, 8), with_depth=False, device=0):
    gpu = Gpu(device)
    networks = PlaneNetworks(gpu, batches, with_depth)
    return GpuBackend("cuda", gpu, networks, threads=3), networks


def assert_is_map_of(actual, frame):
    if frame.depth is None:
        plane = (prepare_image(frame, SIZE)[..., 0] / 255 - CUE_MEAN[0]) / CUE_STD[0]
    else:
        plane = prepare_depth(frame.depth, SIZE)[0]
    coarse = np.rint(plane.clip(0, 1) * 255).astype(np.uint8)
    assert (actual.shape, actual.dtype) == ((frame.height, frame.width), np.uint8)
    assert np.abs(actual.astype(int) - enlarge(coarse, frame.height, frame.width)).mean() < 1
