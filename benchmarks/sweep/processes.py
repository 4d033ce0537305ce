"""Whole commands, start-up included, and the API on as many images."""

import compileall
import sys
from collections import deque
from functools import partial
from pathlib import Path

import cv2

import saledge
from benchmarks.result_files import (
    Row,
    get_model_name,
)
from benchmarks.sweep import baselines, inputs
from benchmarks.sweep.table import Column, Options, create_cell, format_size, transpose_columns
from benchmarks.timing import ProcessUsage, measure_process, measure_seconds
from saledge.calibration.recipe import CalibrationRecipe
from saledge.core.bundled import PACKAGE
from saledge.core.model_file import find_model, open_model
from saledge.runtime.probe import SAMPLE_PHOTO

SALEDGE = ("-m", "saledge")
CPU = ("--backend", "cpu")
BASELINE_IMAGE_COUNT = 500
"""The baseline of a larger number of images is scaled up from this many."""
MIN_CALIBRATION_IMAGES = 100


def _run_python(*arguments: object, runs: int = 1) -> ProcessUsage:
    usage = sorted(measure_process(sys.executable, *arguments) for _ in range(runs))
    if any(each.status for each in usage):
        sys.exit(f"python {' '.join(map(str, arguments))} failed")
    return usage[runs // 2]


def _measure_baseline_startup(model: str, photo: Path | None = None, runs: int = 3) -> ProcessUsage:
    """Importing the libraries, opening the model, and decoding a photo."""
    code = "import sys, cv2, onnxruntime as ort; ort.set_default_logger_severity(4)"
    code += "; session = ort.InferenceSession(sys.argv[1])"
    code += "; cv2.imread(sys.argv[2])" if photo else ""
    return _run_python("-c", code, find_model(model), photo, runs=runs)


def measure_startup(options: Options) -> list[Row]:
    """Start-up, and the memory that the largest phone photo takes."""
    compileall.compile_dir(PACKAGE, quiet=1)  # as pip does
    predict = (*SALEDGE, "predict", *CPU, "--model", options.models[0], "-o", options.work / "out")
    empty_process = _run_python("-c", "", runs=3)
    rows = {
        "`import saledge`": (_run_python("-c", "import saledge", runs=3), empty_process),
        "`saledge --help`": (_run_python(*SALEDGE, "--help", runs=3), empty_process),
    }
    for model in options.models:
        code = f"import saledge; saledge.load({model!r}, backend='cpu')"
        rows[f'`saledge.load("{get_model_name(model)}")`'] = (
            _run_python("-c", code, runs=3),
            _measure_baseline_startup(model),
        )
    one = (
        _run_python(*predict, SAMPLE_PHOTO, runs=5),
        _measure_baseline_startup(options.models[0], photo=SAMPLE_PHOTO),
    )
    rows["`saledge predict`, the sample photo"] = one
    large = options.work / "large.jpg"
    cv2.imwrite(str(large), inputs.create_photo(options.largest))
    baseline = _measure_baseline_startup(options.models[0], photo=large, runs=1)
    for output in ("map", "cutout", "blur"):
        name = f"`saledge predict`, {format_size(options.largest)} to `{output}`"
        rows[name] = _run_python(*predict, large, "--output", output), baseline
    columns = {
        heading: {
            name: create_cell(*(getattr(p, key) for p in pair), 1) for name, pair in rows.items()
        }
        for heading, key in (("Seconds", "seconds"), ("Peak MiB", "peak_mib"))
    }
    return transpose_columns("A whole process (imports + session + decoding)", columns)


def measure_image_counts(options: Options) -> list[Row]:
    """Small images at the network's smallest size, where any other work shows the most."""
    model = options.models[0]
    side = min(open_model(model).info.sizes)
    detector, network = (
        saledge.load(model, backend="cpu", size=side),
        baselines.Network(side, 1, model),
    )
    samples = list(inputs.generate_small_samples(detector, max(options.counts)))
    starting = _measure_baseline_startup(model).seconds
    network.run(samples[0][0])  # The first run allocates.
    deque(detector.stream([image for image, _ in samples[:8]]), 0)  # loads what streams need

    def process_file(path: Path) -> None:
        out = options.work / f"{path.stem}.png"
        cv2.imwrite(str(out), network.map(cv2.imread(str(path))))

    def measure(count: int) -> Column:
        root, frames = options.work / str(count), [image for image, _ in samples[:count]]
        inputs.write_dataset(root, samples[:count])
        paths = sorted(root.glob("images/*"))[:BASELINE_IMAGE_COUNT]
        scale, each = count / len(paths), 1000 / count
        in_memory = scale * measure_seconds(
            partial(baselines.run_on_all_cores, network.map, frames[: len(paths)])
        )
        on_disk = starting + scale * measure_seconds(
            partial(baselines.run_on_all_cores, process_file, paths)
        )
        batch = measure_seconds(lambda: [result.map for result in detector.batch(frames)])
        stream = measure_seconds(lambda: deque(detector.stream(frames), 0))
        column = {
            "`batch`": create_cell(batch, in_memory, each),
            "`stream`": create_cell(stream, in_memory, each),
        }
        commands = {
            "predict": (root / "images", "-o", root / "out", *CPU),
            "eval": (root, *CPU),
        }
        for name, arguments in commands.items():
            usage = _run_python(*SALEDGE, name, *arguments, "--model", model, "--size", side)
            column[f"`saledge {name}`"] = create_cell(usage.seconds, on_disk, each)
            column[f"`saledge {name}`, peak MiB"] = round(usage.peak_mib)
        if count >= MIN_CALIBRATION_IMAGES:
            arguments = (model, root / "images", "-o", root / "ranges.json", "--max-drop=1")
            usage = _run_python(*SALEDGE, "calibrate", *arguments, "--size", side)
            name = f"`saledge calibrate`, on up to {CalibrationRecipe().frames} of them"
            column[f"{name}, seconds in all"] = round(usage.seconds)
            column["`saledge calibrate`, peak MiB"] = round(usage.peak_mib)
        return column

    heading = f"ms an image, of {format_size(inputs.SMALL)} at size {side}"
    return transpose_columns(heading, {f"{count:,}": measure(count) for count in options.counts})
