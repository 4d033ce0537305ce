"""saledge against rembg with U2-NetP, on the CPU, in one run.

    pip install . "rembg[cpu,cli]"
    python -m benchmarks.vs_rembg frames           # a frame in, a full-size map out
    python -m benchmarks.vs_rembg folder PHOTOS    # a directory to cutouts, as whole processes

Give `--u2netp FILE` to time the published file. Without it, a stand-in with the same layers runs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median

import cv2

import saledge
from benchmarks.result_files import create_parser, get_model_name, report_rows, round_value
from benchmarks.u2netp_stand_in import SIDE, build_u2netp_stand_in
from saledge.core.errors import ModelError
from saledge.core.model_file import open_model
from saledge.media.image.reading import find_images
from saledge.runtime.probe import SAMPLE_PHOTO

FRAME_SIZES = ((640, 480), (1920, 1080))
ROUNDS = 4
ROUND_MS = 300


def measure_milliseconds(call):
    """The times of at least two calls, and of as many as fit in `ROUND_MS`, after one warm-up."""
    time.sleep(0.1)  # for the other library's threads to stop spinning
    times = []
    while len(times) < 3 or sum(times) < ROUND_MS:
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return times[1:]


def predict_map(detector, frame):
    return detector(frame).map


def load_detectors(model, precisions):
    """By precision and size. An INT8 size without a range table is skipped."""
    detectors = {}
    for precision, size in product(precisions, sorted(open_model(model).info.sizes)):
        try:
            detectors[precision, size] = saledge.load(
                model, backend="cpu", precision=precision, size=size
            )
        except ModelError as error:
            print(f"skipped {precision} at size {size}: {error}", file=sys.stderr)
    return detectors


def compare_frames(u2netp, arguments):
    import rembg
    from PIL import Image

    session = rembg.new_session("u2net_custom", model_path=str(u2netp))
    name, detectors = (
        get_model_name(arguments.model),
        load_detectors(arguments.model, arguments.precision),
    )
    rows = {"rembg": {"Model": "rembg", "Precision": "fp32", "Size": SIDE}}
    rows |= {key: {"Model": name, "Precision": key[0], "Size": key[1]} for key in detectors}
    for width, height in FRAME_SIZES:
        frame = cv2.resize(cv2.imread(str(SAMPLE_PHOTO)), (width, height))
        # A Pillow image is rembg's cheapest input type.
        remove = partial(rembg.remove, Image.fromarray(frame[:, :, ::-1]), only_mask=True)
        calls = {"rembg": partial(remove, session=session)}
        calls |= {key: partial(predict_map, x, frame) for key, x in detectors.items()}
        times = {key: [] for key in calls}
        for _ in range(ROUNDS):  # Interleaved, so that clock drift affects both libraries.
            for key, call in calls.items():
                times[key] += measure_milliseconds(call)
        heading = f"{width}\N{MULTIPLICATION SIGN}{height}"
        for key, row in rows.items():
            row[f"{heading}, ms"] = round_value(median(times[key]), 2)
            row[f"{heading}, ratio"] = round_value(median(times["rembg"]) / median(times[key]), 1)
    report_rows("rembg_frames", name, rows.values(), arguments.save, ["rembg"])


def time_cutouts(command, expected_count):
    """Seconds of the whole process. The output directory is appended to `command`."""
    subprocess.run([command[0], "--help"], check=True, capture_output=True)  # warms the file cache
    with tempfile.TemporaryDirectory() as output_directory:
        started = time.perf_counter()
        subprocess.run([*command, output_directory], check=True, capture_output=True)
        elapsed = time.perf_counter() - started
        if (count := len(find_images(Path(output_directory)))) != expected_count:
            sys.exit(f"{command} wrote {count} cutouts, expected {expected_count}")
    return elapsed


def compare_directories(u2netp, arguments):
    photos, name = arguments.photos, get_model_name(arguments.model)
    count = len(find_images(photos))
    label = arguments.name or f"{count} in {photos.name}"
    command = [Path(sys.executable).with_name("rembg"), "p", "-m", "u2net_custom"]
    rembg_s = time_cutouts([*command, "-x", json.dumps({"model_path": str(u2netp)}), photos], count)
    command = [sys.executable, "-m", "saledge", "predict", photos, "--output", "cutout"]
    command += ["--model", arguments.model, "--backend", "cpu"]
    rows = []
    for precision in arguments.precision:
        saledge_s = time_cutouts([*command, "--precision", precision, "-o"], count)
        row = {"Photos": label, "Model": name, "Precision": precision}
        row["`rembg p`, s"] = round_value(rembg_s, 1)
        row["`saledge predict`, s"] = round_value(saledge_s, 2)
        rows.append(row | {"Ratio": round_value(rembg_s / saledge_s, 1)})
    report_rows("rembg_directory", f"{name} {label}", rows, arguments.save, ["rembg"])


def main():
    parts = {"frames": compare_frames, "folder": compare_directories}
    parser = create_parser(__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("photos", nargs="?", type=Path)
    parser.add_argument("--u2netp", type=Path)
    parser.add_argument("--precision", nargs="+", default=["fp32", "int8"])
    parser.add_argument("--name", help="the photos' label in the table")
    arguments = parser.parse_args()
    if arguments.part == "folder" and not arguments.photos:
        parser.error("folder requires PHOTOS")
    print(f"rembg {version('rembg')} with {arguments.u2netp or 'a U2-NetP stand-in'}")
    with tempfile.TemporaryDirectory() as home:
        os.environ["U2NET_HOME"] = home  # rembg loads models only from this directory.
        u2netp = Path(home, "u2netp.onnx")
        if arguments.u2netp:
            shutil.copy(arguments.u2netp, u2netp)
        else:
            u2netp.write_bytes(build_u2netp_stand_in().SerializeToString())
        parts[arguments.part](u2netp, arguments)


if __name__ == "__main__":
    main()
