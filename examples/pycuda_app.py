"""Embed the detector in an application that already uses PyCUDA, with no copy through the host.

python examples/pycuda_app.py [PHOTO]
"""

import sys

import cv2
import numpy as np

# Not pycuda.autoinit, which makes a context of its own that no other library can share.
import pycuda.autoprimaryctx  # noqa: F401
from pycuda import driver, gpuarray

import saledge
from saledge.runtime.probe import SAMPLE_PHOTO


def main() -> None:
    path = sys.argv[1] if len(sys.argv) > 1 else str(SAMPLE_PHOTO)
    photo = cv2.imread(path)
    if photo is None:
        sys.exit(f"PHOTO must be a readable image, got {path!r}")
    stream = driver.Stream()
    frame = gpuarray.to_gpu_async(photo, stream=stream)

    with saledge.load() as detector:
        result = detector(frame)  # It waits for the upload, on the GPU.

    # A view, not a copy: keep `gpu_map` for as long as PyCUDA's work on it runs.
    gpu_map = result.map_gpu
    saliency = gpuarray.GPUArray(gpu_map.shape, np.uint8, gpudata=gpu_map.data.ptr, base=gpu_map)
    total = gpuarray.sum(saliency, dtype=np.float64, stream=stream)
    stream.synchronize()
    print(f"{float(total.get()) / 255 / saliency.size:.0%} of the frame is salient")


if __name__ == "__main__":
    main()
