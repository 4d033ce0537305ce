"""The load check's part that needs no network: each sampler, and GPU arrays in and out."""

import numpy as np
from numpy.typing import NDArray

from saledge.backends.gpu.results import PredictionBatch, Readout
from saledge.backends.gpu.staging import Staging
from saledge.backends.validation import measure_difference
from saledge.core.errors import BackendError
from saledge.media.frame import Frame, prepare_image
from saledge.media.pixel_formats import CHANNELS, PIXEL_FORMATS, PLANAR_YUV, PixelFormat
from saledge.media.resize import count_axis_samples, enlarge

HEIGHT, WIDTH, SIZE = 36, 48, 16
MAX_MEAN_DIFFERENCE = 1.5
"""In levels. OpenCV's rounding varies between CPUs by under 1; a misread of noise gives tens."""


def validate_kernels(staging: Staging, readout: Readout, dtype: np.dtype) -> None:
    """Raise unless the colour kernel for `dtype` and the upsample kernel match the CPU on noise."""
    gpu, generator = readout.gpu, np.random.default_rng(0)
    frames = {f"a {name} frame": _create_frame(generator, name) for name in PIXEL_FORMATS}
    arrays = [frame.pixels for frame in frames.values()]
    # Its reversed rows and channels take it through the sampler for arbitrary strides.
    frames["a strided GPU array"] = Frame(arrays[0][::-1, :, ::-1])
    arrays.append(gpu.upload_for_caller(arrays[0])[::-1, :, ::-1])

    samples = count_axis_samples(HEIGHT, WIDTH, SIZE)
    records = [
        readout.colour.describe_frame(frame, pixels, frame.pixel_format, samples)
        for frame, pixels in zip(frames.values(), staging.stage_arrays(arrays), strict=True)
    ]
    images = readout.colour.download_images(records, SIZE, dtype)
    for (label, frame), image in zip(frames.items(), images, strict=True):
        _require_match(f"the colour kernel's image of {label}", image, prepare_image(frame, SIZE))

    coarse = generator.integers(0, 256, (2, SIZE, SIZE), np.uint8)
    shapes = [(HEIGHT, WIDTH), (HEIGHT + 1, WIDTH + 1)]
    predictions = PredictionBatch(readout, gpu.upload(coarse)).create_predictions(shapes)
    for prediction, coarse_map, shape in zip(predictions, coarse, shapes, strict=True):
        _require_match("map_gpu", prediction.compute_gpu_map().get(), enlarge(coarse_map, *shape))


def _create_frame(generator: np.random.Generator, pixel_format: PixelFormat) -> Frame:
    row_count = HEIGHT * 3 // 2 if pixel_format in PLANAR_YUV else HEIGHT
    channels = (CHANNELS[pixel_format],) if pixel_format in CHANNELS else ()
    return Frame(generator.integers(0, 256, (row_count, WIDTH, *channels), np.uint8), pixel_format)


def _require_match(label: str, actual: NDArray[np.uint8], expected: NDArray[np.uint8]) -> None:
    mean = measure_difference(actual, expected)[0]
    if mean > MAX_MEAN_DIFFERENCE:
        raise BackendError(
            f"{label} disagrees with the CPU, by {mean:.1f} levels on average "
            f"(limit {MAX_MEAN_DIFFERENCE})"
        )
