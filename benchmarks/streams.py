"""Stream benchmarks: throughput, frame age, flicker, accuracy, memory and resource leaks.

    python -m benchmarks.streams clip throughput latency flicker memory leaving
    python -m benchmarks.streams davis --davis DIR     # DIR/SEQUENCE/{images,masks}/*

Run it from the checkout. `latency` and `leaving` need mediamtx, which they start on loopback.
flower.mp4 is from MDN's interactive-examples (CC0).
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import av
import cv2
import numpy as np

import saledge
from benchmarks.result_files import (
    Row,
    create_parser,
    get_model_name,
    report_rows,
    round_value,
)
from benchmarks.timing import measure_seconds
from saledge.core.model_file import open_model
from saledge.media.datasets import read_mask
from saledge.outputs import write_outputs
from saledge.runtime.probe import SAMPLE_PHOTO
from tests.media.clips import NTSC, read_frame_index, stamp_frame_index, write_clip
from tests.streaming.rtsp import Camera, Server

FOOTAGE = Path(__file__).with_name("flower.mp4")
LOOP_FRAMES, LOOPS = 300, 3
CLIP_FRAMES = LOOP_FRAMES * LOOPS


def read_footage() -> list[Any]:
    with av.open(str(FOOTAGE)) as source:
        return [frame.to_ndarray(format="bgr24") for frame in source.decode(video=0)]


def create_clip(options: argparse.Namespace) -> Path:
    """30 s of 1080p with a camera's detail in every pixel, which enlarged footage would lack.

    Each quarter plays the 960x540 footage forwards and backwards, from its own offset. The 10 s
    are repeated three times. It is H.264 High (x264's medium preset) at 8 Mbit/s.
    """
    loop, path = options.work / "1080p.mp4", options.work / "1080p-looped.mp4"
    if not loop.exists():
        frames = read_footage()
        frames += frames[::-1]
        with av.open(str(loop), "w") as output:
            video = output.add_stream("libx264", NTSC, width=1920, height=1080, bit_rate=8_000_000)
            for index in range(LOOP_FRAMES):
                a, b, c, d = (frames[(index + 70 * part) % len(frames)] for part in range(4))
                mosaic = cv2.vconcat([cv2.hconcat([a, b]), cv2.hconcat([c, d])])
                output.mux(video.encode(av.VideoFrame.from_ndarray(mosaic, "bgr24")))
            output.mux(video.encode(None))
    with av.open(str(loop)) as source, av.open(str(path), "w") as output:
        stored = source.streams.video[0]
        video = output.add_stream_from_template(stored)
        for loop_index in range(LOOPS):
            source.seek(0)
            for packet in filter(lambda packet: packet.size, source.demux(stored)):
                packet.pts += loop_index * stored.duration
                packet.dts += loop_index * stored.duration
                packet.stream = video
                output.mux(packet)
    return path


def describe_clip(options: argparse.Namespace) -> Iterator[Row]:
    path = create_clip(options)
    yield {
        "Path": str(path),
        "Mbit/s": round_value(path.stat().st_size * 8e-6 * NTSC / CLIP_FRAMES, 1),
    }


def measure_decode_ms(path: str, threads: int) -> float:
    def decode() -> None:
        with av.open(path) as source:
            video = source.streams.video[0]
            video.codec_context.thread_type, video.codec_context.thread_count = "AUTO", threads
            for _ in islice(source.decode(video), LOOP_FRAMES):
                pass

    return 1000 * measure_seconds(decode, 1) / LOOP_FRAMES


def measure_network_ms(model: str, size: int, threads: int) -> float:
    with saledge.load(model, backend="cpu", size=size, threads=threads) as detector:
        frames = [detector.as_frame(SAMPLE_PHOTO)]
        return median(detector.runner.time_stages(frames)["network"] for _ in range(60))


def measure_throughput(options: argparse.Namespace) -> Iterator[Row]:
    """`saledge predict` at its defaults, from opening the file to closing the output."""
    path, cores, rates = str(create_clip(options)), cv2.getNumberOfCPUs(), {}
    with saledge.load(options.model, backend="cpu", size=options.size) as detector:

        def write_video(kind: str) -> None:
            (job,) = write_outputs(detector, path, options.work / kind, kind, overwrite=True)
            assert job.frame_count == CLIP_FRAMES

        for kind in options.outputs:
            rates[kind] = CLIP_FRAMES / measure_seconds(partial(write_video, kind), options.runs)
    all_cores_ms, one_core_ms = (
        measure_decode_ms(path, threads) + measure_network_ms(options.model, detector.size, threads)
        for threads in (cores, 1)
    )
    for kind, rate in rates.items():
        yield {
            "Output": kind,
            "Runs": options.runs,
            "fps": round(rate),
            "Serial limit, fps": round(1000 / all_cores_ms),
            "Parallel limit, fps": round(1000 * cores / one_core_ms),
        }


@contextmanager
def start_rtsp_camera(work: Path) -> Iterator[tuple[str, Camera]]:
    frames = read_footage()
    server = Server(work)
    try:
        draw = lambda number: stamp_frame_index(frames[number % len(frames)].copy(), number)  # noqa: E731
        with closing(Camera(server.get_url(), draw)) as camera:
            yield server.get_url(), camera
    finally:
        server.kill()


def measure_frame_age(options: argparse.Namespace) -> Iterator[Row]:
    """A frame's age, from before the camera's encoder to its delivery, at 30 fps over RTSP."""
    frame_s, ages, random = 1 / 30, [], np.random.default_rng(0)
    with (
        start_rtsp_camera(options.work) as (url, camera),
        saledge.load(options.model, backend="cpu") as detector,
    ):
        for result in islice(detector.stream(url), 45):
            delivered_s = time.monotonic()
            ages.append(1000 * (delivered_s - camera.captured_s[read_frame_index(result.frame)]))
            time.sleep(frame_s * random.uniform(9.5, 10.5))  # to sample every phase
        inference_ms = 1000 * measure_seconds(lambda: detector(result.source), 21)
    yield {
        "Median age, ms": round(median(ages)),
        "Maximum age, ms": round(max(ages)),
        "Two frame times plus one inference, ms": round(2000 * frame_s + inference_ms),
    }


def predict_raw_and_smoothed(
    detector: saledge.Detector, frames: list[Any], fps: float
) -> list[Any]:
    raw, smoother = detector.batch(frames), saledge.Smoother()
    return [raw, [smoother(result, index / fps) for index, result in enumerate(raw)]]


def measure_flicker(options: argparse.Namespace) -> Iterator[Row]:
    """The mean change of the map from frame to frame, in grey levels, under Gaussian noise."""
    still, random = cv2.imread(str(SAMPLE_PHOTO)), np.random.default_rng(0)
    with saledge.load(options.model, backend="cpu") as detector:
        for sigma in (3, 8, 20):
            noisy = [still + random.normal(0, sigma, still.shape) for _ in range(45)]
            frames = [frame.clip(0, 255).astype(np.uint8) for frame in noisy]
            raw, smoothed = (
                float(np.abs(np.diff(np.float32([r.map for r in results]), axis=0)).mean())
                for results in predict_raw_and_smoothed(detector, frames, 30)
            )
            yield {"Noise deviation": sigma, "Raw": round(raw, 2), "Smoothed": round(smoothed, 2)}


def measure_davis_mae(options: argparse.Namespace) -> Iterator[Row]:
    """MAE for each sequence, at DAVIS's 24 fps."""
    with saledge.load(options.model, backend="cpu") as detector:
        for directory in sorted(path.parent for path in options.davis.glob("*/images")):
            masks = [read_mask(path) for path in sorted((directory / "masks").iterdir())]
            both = predict_raw_and_smoothed(detector, sorted((directory / "images").iterdir()), 24)
            raw, smoothed = (
                np.mean([np.abs(r.map / 255 - m).mean() for r, m in zip(rs, masks, strict=True)])
                for rs in both
            )
            yield {
                "Sequence": directory.name,
                "Raw": round_value(raw, 5),
                "Smoothed": round_value(smoothed, 5),
            }


def get_resident_mib() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def measure_memory(options: argparse.Namespace) -> Iterator[Row]:
    """Resident MiB along a 20,000-frame 320x180 file, to each output, at the smallest size."""
    path, samples = options.work / "long.mp4", {}
    if not path.exists():
        # In a subprocess, because the heap that it frees could hide a leak.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_clip, path, 20_000, size=(320, 180), audio_codec="aac").result()

    class MemorySamplingDetector(saledge.Detector):
        def stream(self, *arguments: Any, **keywords: Any) -> Any:
            for result in super().stream(*arguments, **keywords):
                if result.index + 1 in (1000, 5000, 10_000, 15_000, 20_000):
                    samples[output][f"Frame {result.index + 1:,}"] = round(get_resident_mib())
                yield result

    with saledge.load(
        options.model, backend="cpu", size=min(open_model(options.model).info.sizes)
    ) as loaded:
        detector = MemorySamplingDetector(loaded.runner, loaded.info, loaded.size)
        for output in options.outputs:
            samples[output] = {}
            write_outputs(detector, path, options.work / output, output, overwrite=True)
            yield {"Output": output, **samples[output]}


def measure_resource_leaks(options: argparse.Namespace) -> Iterator[Row]:
    """Threads and open files of the whole process, before and after 10 loops that exit early."""

    def count_resources() -> dict[str, int]:
        listed = {name: len(list(Path("/proc/self", name).iterdir())) for name in ("task", "fd")}
        return {
            "Python threads": threading.active_count(),
            "Native threads": listed["task"],
            "Open files": listed["fd"],
        }

    with (
        start_rtsp_camera(options.work) as (url, _),
        saledge.load(options.model, backend="cpu") as detector,
    ):
        list(detector.stream(read_footage()[:3]))  # starts the pools that the libraries keep
        before = count_resources()
        for _ in range(10):
            for result in detector.stream({"file": FOOTAGE, "live": url}):
                if result.key == "live":
                    break
        yield {f"{name} added": count - before[name] for name, count in count_resources().items()}


def main() -> None:
    parts = {
        "clip": describe_clip,
        "throughput": measure_throughput,
        "latency": measure_frame_age,
        "flicker": measure_flicker,
        "davis": measure_davis_mae,
        "memory": measure_memory,
        "leaving": measure_resource_leaks,
    }
    parser = create_parser(__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--davis", type=Path, default=Path("davis"))
    parser.add_argument("--outputs", nargs="+", default=["json", "blur"])
    parser.add_argument("--size", type=int, help="the network's side, for `throughput`")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--work", type=Path, help="a directory in which to keep the clips")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        options.work = options.work or Path(temporary_directory)
        options.work.mkdir(parents=True, exist_ok=True)
        model = get_model_name(options.model)
        for name in options.parts:
            rows = ({"Model": model} | row for row in parts[name](options))
            report_rows(f"streams_{name}", model, rows, options.save and name != "clip", ["av"])


if __name__ == "__main__":
    main()
