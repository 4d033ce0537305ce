"""The API, on frames in memory."""

from collections import deque
from functools import partial
from itertools import cycle, islice

import saledge
from benchmarks.result_files import (
    Row,
    get_model_name,
)
from benchmarks.sweep import baselines, inputs
from benchmarks.sweep.table import Column, Options, Size, create_cell, measure_each_size
from benchmarks.timing import measure_interleaved
from saledge.detection.saliency import Saliency
from saledge.media import effects
from saledge.media.depth import prepare_depth
from saledge.media.frame import Frame, prepare_image
from saledge.media.pixel_formats import PIXEL_FORMATS

BATCH = 16
STREAM_FRAMES = 48


def _measure_against_copy(call, *read) -> list[float]:
    output = call()
    output = output.pixels if isinstance(output, Frame) else output
    arrays = [*read] if isinstance(output, list) else [*read, output]
    return create_cell(
        *measure_interleaved(
            call, baselines.create_copy_call(*arrays), min_rounds=7, duration_s=0.05
        )
    )


def measure_preparation(options: Options) -> list[Row]:
    """From each pixel format to the network's input."""
    side = saledge.load(options.models[0], backend="cpu").size

    def measure(size: Size) -> Column:
        bgr, depth, column = inputs.create_photo(size), inputs.create_depth(size), {}
        for name in PIXEL_FORMATS:
            frame = Frame(inputs.convert_pixel_format(bgr, name), name)
            column[f"`{name}`"] = _measure_against_copy(
                partial(prepare_image, frame, side), frame.pixels
            )
        return column | {"depth": _measure_against_copy(partial(prepare_depth, depth, side), depth)}

    return measure_each_size("Preparing, ms (a copy)", options, measure)


def measure_results(options: Options) -> list[Row]:
    """From the network's output to each value that a result provides."""
    detector = saledge.load(options.models[0], backend="cpu")

    def measure(size: Size) -> Column:
        bgr = inputs.create_photo(size)
        result = detector(bgr)
        with_depth = Saliency(Frame(bgr, depth=inputs.create_depth(size)), result.prediction)
        work = {
            "`map`": result.prediction.compute_map,
            "`mask()`": result.mask,
            "`objects()`": result.objects,
            "`objects()` with depth": with_depth.objects,
            "`cutout()`": result.cutout,
            "`cutout(follow_edges=True)`": partial(result.cutout, follow_edges=True),
        }
        column = {name: _measure_against_copy(call, result.map) for name, call in work.items()}
        for name in ("bgr", "i420"):
            frame = Frame(inputs.convert_pixel_format(bgr, name), name)
            alpha = effects.matte(frame, result.coarse)
            background = effects.Background(bgr[::-1].copy())
            for effect, arguments in (
                (effects.matte, [result.coarse]),
                (effects.overlay, [alpha]),
                (effects.blur, [alpha]),
                (effects.replace, [alpha, background]),
            ):
                call = partial(effect, frame, *arguments)
                column[f"`{effect.__name__}`, {name}"] = _measure_against_copy(call, frame.pixels)
        return column

    return measure_each_size("ms (a copy)", options, measure)


def measure_calls(options: Options) -> list[Row]:
    """Each model through one call, a batch and a stream."""
    models = [_CallBenchmark(model) for model in options.models]

    def measure(size: Size) -> Column:
        return {name: text for model in models for name, text in model.measure(size).items()}

    return measure_each_size("ms a frame (the network and the resizes)", options, measure)


class _CallBenchmark:
    def __init__(self, model: str) -> None:
        self.model, self.detector = model, saledge.load(model, backend="cpu")
        self.shared = baselines.Network(self.detector.size, None, model)
        self.alone = baselines.Network(self.detector.size, 1, model)

    def measure(self, size: Size) -> Column:
        depth = inputs.create_depth(size) if self.detector.info.needs_depth else None
        pairs = [
            (frame, depth)
            for frame in inputs.create_panning_frames(size, inputs.choose_frame_count(size, BATCH))
        ]
        self.detector.batch(pairs[:2])  # loads what only several frames need
        one, baseline = measure_interleaved(
            lambda: self.detector(*pairs[0]).map, lambda: self.shared.map(*pairs[0]), duration_s=0.6
        )
        column = {
            "one call": create_cell(one, baseline),
            "overhead in that": f"{one / baseline - 1:.1%}",
        }
        elapsed = measure_interleaved(
            lambda: [result.map for result in self.detector.batch(pairs)],
            lambda: baselines.run_on_all_cores(lambda pair: self.alone.map(*pair), pairs),
        )
        column["`batch`"] = create_cell(*elapsed, 1000 / len(pairs))
        ping_pong = cycle(pairs + pairs[::-1])
        clip = list(islice(ping_pong, max(12, inputs.choose_frame_count(size, STREAM_FRAMES))))
        *streams, baseline = measure_interleaved(
            *(partial(self._consume_stream, clip, smooth) for smooth in (True, False)),
            lambda: baselines.run_on_all_cores(lambda pair: self.alone.run(*pair), clip),
        )
        for name, elapsed in zip(("`stream`", "`stream(smooth=False)`"), streams, strict=True):
            column[name] = create_cell(elapsed, baseline, 1000 / len(clip))
        return {f"`{get_model_name(self.model)}`, {name}": text for name, text in column.items()}

    def _consume_stream(self, clip, smooth: bool) -> None:
        deque(self.detector.stream(clip, smooth), 0)
