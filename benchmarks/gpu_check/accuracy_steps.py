"""A GPU's maps of real frames, against the CPU's."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

import saledge
from benchmarks.gpu_check.timing import Rows, Workload, create_row, read_clip_frames
from saledge.backends import registry
from saledge.backends.gpu.device import Gpu, import_cupy
from saledge.backends.protocol import LoadOptions
from saledge.backends.selection import create_backend
from saledge.backends.validation import TOLERANCES, measure_difference
from saledge.core.model_file import list_bundled_models, open_model
from saledge.media.depth import sample_nearest
from saledge.media.frame import Frame
from saledge.runtime import probe

CPU_THREADS = 2
Maps = Iterable[NDArray[np.uint8]]


class StepSkipped(Exception):
    """Its message says why the step cannot run here."""


def compare_maps(name: str, actual: Maps, expected: Maps, precision: str) -> dict[str, Any]:
    """A row with the worst frame's mean difference and its fraction of outliers."""
    pairs = zip(actual, expected, strict=True)
    mean, outlier_fraction = np.max([measure_difference(*pair) for pair in pairs], axis=0)
    return create_row(
        name, mean, "levels", outlier_fraction=float(outlier_fraction), limits=TOLERANCES[precision]
    )


def require_within_limits(*rows: dict[str, Any]) -> Rows:
    yield from rows
    for comparison in rows:
        if (
            comparison["value"] > comparison["limits"][0]
            or comparison["outlier_fraction"] > comparison["limits"][1]
        ):
            raise AssertionError(f"{comparison['name']}: the GPU's maps differ from the CPU's")


def compare_sizes(
    gpu: Gpu, workload: Workload, model_name: str, precision: str, backend_name: str = "cuda"
) -> Rows:
    """It skips the load check, whose tolerances are set from these rows."""
    model, photo = open_model(model_name), probe.create_probe_frame()
    clip_frames = [
        Frame(pixels, depth=sample_nearest(photo.depth, *pixels.shape[:2]))
        for pixels in read_clip_frames(workload.photo_count, spread=True)
    ]
    for size in [workload.size] if workload.size else model.info.sizes:
        reference = create_backend(model, size, LoadOptions("cpu", threads=CPU_THREADS))
        options = LoadOptions(backend_name, precision, device=workload.device)
        with closing(create_backend(model, size, options)) as backend:
            for label, frames in (("probe", [photo]), ("footage", clip_frames)):
                actual, expected = (
                    [runner.run([frame])[0].compute_map() for frame in frames]
                    for runner in (backend, reference)
                )
                name = f"{backend_name} {precision}, {model_name} at {size}, {label}"
                yield compare_maps(name, actual, expected, precision)


def compare_tensorrt(gpu: Gpu, workload: Workload) -> Rows:
    """At each model's default size alone, since every row costs an engine build."""
    for model_name in list_bundled_models():
        one_size = replace(workload, size=open_model(model_name).info.pick_size(workload.size))
        for precision in registry.PRECISIONS:
            try:
                yield from compare_sizes(gpu, one_size, model_name, precision, "tensorrt")
            except saledge.ModelError as error:  # It has no INT8 ranges.
                print(error)


def compare_stream(gpu: Gpu, workload: Workload) -> Rows:
    frames = read_clip_frames(workload.stream_frame_count)
    with saledge.load(backend="cpu", size=workload.size, threads=CPU_THREADS) as reference:
        expected = [result.map for result in reference.stream(frames)]
    sources = {"host": frames, "GPU": map(import_cupy().asarray, frames)}
    with saledge.load(backend="cuda", size=workload.size, device=workload.device) as detector:
        for label, source in sources.items():
            actual = (result.map for result in detector.stream(source))
            name = f"stream() of {len(frames)} {label} frames, smoothed"
            yield from require_within_limits(compare_maps(name, actual, expected, "fp16"))


def compare_predict(gpu: Gpu, workload: Workload) -> Rows:
    try:
        import_module("saledge.outputs.execution")
        run_cli = import_module("saledge.cli.app").main
    except ImportError as error:
        raise StepSkipped(f"`saledge predict` needs {error.name}") from error
    with TemporaryDirectory() as directory:
        photos = Path(directory, "photos")
        photos.mkdir()
        for index, pixels in enumerate(read_clip_frames(workload.photo_count, spread=True)):
            cv2.imwrite(str(photos / f"{index}.jpg"), pixels)

        def predict_maps(backend: str) -> Maps:
            output = Path(directory, backend)
            arguments = [photos, probe.SAMPLE_PHOTO, "-o", output, "--backend", backend]
            arguments += ["--size", workload.open_model()[1], "--device", workload.device]
            if status := run_cli(["predict", *map(str, arguments)]):
                raise AssertionError(f"`saledge predict --backend {backend}` exited with {status}")
            return [cv2.imread(str(p), cv2.IMREAD_GRAYSCALE) for p in sorted(output.glob("*.png"))]

        name = f"`saledge predict` on {workload.photo_count + 1} photos"
        comparison = compare_maps(name, predict_maps("cuda"), predict_maps("cpu"), "fp16")
    yield from require_within_limits(comparison)
