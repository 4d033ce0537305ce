"""The commands' work on one file of each size. Start-up is excluded: `start` times it."""

from collections import deque
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

import saledge
from benchmarks.result_files import (
    Row,
    get_model_name,
)
from benchmarks.sweep import baselines, inputs
from benchmarks.sweep.table import (
    Column,
    Options,
    Size,
    create_cell,
    format_size,
    measure_each_size,
)
from benchmarks.timing import measure_interleaved, measure_seconds
from saledge.evaluation.scoring import score_detector
from saledge.media.datasets import Sample, find_samples
from saledge.media.image.writing import encode_png
from saledge.media.video.writer import VideoWriter
from saledge.outputs.execution import execute_plan
from saledge.outputs.jobs import Callbacks
from saledge.outputs.planning import create_plan
from saledge.outputs.registry import OUTPUT_KINDS, Renderer

VIDEO_FRAMES = 24


def measure_photos(options: Options) -> list[Row]:
    """`saledge predict` and `saledge eval` on one JPEG; an RGB-D model also reads a 16-bit PNG."""
    models = [
        _PhotoBenchmark(model, options.work / str(index), index == 0)
        for index, model in enumerate(options.models)
    ]

    def measure(size: Size) -> Column:
        return {name: text for model in models for name, text in model.measure(size).items()}

    return measure_each_size("A photo, ms (decoding + network + encoding)", options, measure)


class _PhotoBenchmark:
    def __init__(self, model: str, work: Path, all_outputs: bool) -> None:
        self.model, self.work, self.all_outputs = get_model_name(model), work, all_outputs
        self.detector = saledge.load(model, backend="cpu")
        self.network = baselines.Network(self.detector.size, None, model)

    def measure(self, size: Size) -> Column:
        root, bgr, depth = (
            self.work / format_size(size),
            inputs.create_photo(size),
            inputs.create_depth(size),
        )
        inputs.write_dataset(root, [(bgr, self.detector(bgr, depth).mask() * np.uint8(255))])
        (sample,) = find_samples(root)
        if self.detector.info.needs_depth:
            sample = replace(sample, depth=root / "depth.png")
            cv2.imwrite(str(sample.depth), depth)
            return {f"`json`, `{self.model}` with `--depth`": self._predict(sample, "json")}
        if not self.all_outputs:
            return {f"`json`, `{self.model}`": self._predict(sample, "json")}
        column = {f"`{output}`": self._predict(sample, output) for output in OUTPUT_KINDS}
        elapsed = measure_interleaved(
            partial(score_detector, self.detector, [sample]),
            lambda: (
                self._run_baseline(sample),
                cv2.imread(str(sample.mask), cv2.IMREAD_GRAYSCALE),
            ),
            min_rounds=1,
        )
        return column | {"`saledge eval`": create_cell(*elapsed)}

    def _predict(self, sample: Sample, output: str) -> list[float]:
        plan = create_plan(sample.image, self.work, output, depth=sample.depth, overwrite=True)
        (job,) = plan.jobs
        predict = partial(execute_plan, plan, self.detector, Callbacks(), worker_count=1)
        predict()
        written = None if output == "json" else np.asarray(Image.open(job.output_path))
        return create_cell(
            *measure_interleaved(
                predict, partial(self._run_baseline, sample, written), min_rounds=2
            )
        )

    def _run_baseline(self, sample: Sample, written=None) -> None:
        depth = sample.depth and cv2.imread(str(sample.depth), cv2.IMREAD_UNCHANGED)
        self.network.run(cv2.imread(str(sample.image)), depth)
        if written is not None:
            (self.work / "bare.png").write_bytes(encode_png(written))


def measure_videos(options: Options) -> list[Row]:
    """`saledge predict` on a short H.264 clip."""
    detector = saledge.load(options.models[0], backend="cpu")
    network = baselines.Network(detector.size, 1, options.models[0])

    def measure(size: Size) -> Column:
        clip, column = options.work / f"{size}.mp4", {}
        frames = inputs.create_panning_frames(size, inputs.choose_frame_count(size, VIDEO_FRAMES))
        _write_clip(clip, frames)
        results = list(detector.stream(clip))
        reading = measure_seconds(partial(_decode, clip))
        reading += measure_seconds(partial(baselines.run_on_all_cores, network.run, frames))
        for output in OUTPUT_KINDS:
            plan = create_plan(clip, options.work / output, output, overwrite=True)
            (job,) = plan.jobs
            elapsed = measure_seconds(partial(execute_plan, plan, detector, Callbacks()))
            assert job.frame_count == len(frames)
            writing = (
                0
                if output == "json"
                else _measure_encoding(results, plan.renderer, job.output_path)
            )
            column[f"`{output}`"] = create_cell(elapsed, reading + writing, 1000 / len(frames))
        return column

    return measure_each_size(
        "A video, ms a frame (decoding + network + encoding)", options, measure
    )


def _write_clip(path: Path, frames) -> None:
    height, width = frames[0].shape[:2]
    with av.open(str(path), "w") as output:
        video = output.add_stream(
            "libx264", 30, {"preset": "superfast"}, width=width, height=height
        )
        for frame in frames:
            output.mux(video.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        output.mux(video.encode(None))


def _decode(path: Path) -> None:
    with av.open(str(path)) as source:
        source.streams.video[0].thread_type = "AUTO"
        deque(source.decode(video=0), 0)


def _measure_encoding(results, renderer: Renderer, path: Path) -> float:
    rendered_frames = [(renderer.render(result), result.timestamp_s) for result in results]

    def encode() -> None:
        writer = VideoWriter(path, renderer.kind.content, results[0].video_info)
        for frame in rendered_frames:
            writer.write(*frame)
        writer.close()

    return measure_seconds(encode)
