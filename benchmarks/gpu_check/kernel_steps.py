"""Each kernel against its baseline. Both sides run in CUDA graphs, so neither pays for Python."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.gpu_check.timing import Rows, Workload, create_row, measure_replay_us
from saledge.backends.gpu import torch_graph
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.prepare import ColourKernel
from saledge.media.frame import Frame
from saledge.media.resize import count_axis_samples
from saledge.models.colour import ColourCues


class ColourInPyTorch(nn.Module):
    """The colour kernel's maths: uint8 (N, H, W, 3) BGR -> float16 (N, 6, size, size)."""

    def __init__(self, size: int, samples: int) -> None:
        super().__init__()
        self.side, self.samples, self.cues = size * samples, samples, ColourCues()

    def forward(self, frames: Tensor) -> Tensor:
        planes = frames.permute(0, 3, 1, 2).float()
        square = F.interpolate(planes, (self.side, self.side), mode="bilinear")
        image = F.avg_pool2d(square, self.samples).round().flip(1).permute(0, 2, 3, 1)
        return self.cues(image).half()


def time_colour(gpu: Gpu, workload: Workload) -> Rows:
    size, stacked = workload.open_model()[1], np.stack(workload.create_frames())
    count, frames = len(stacked), [Frame(pixels) for pixels in stacked]
    source, cues = gpu.upload(stacked), gpu.allocate((count, 6, size, size), np.float16)
    kernel, pixels = ColourKernel(gpu), [source.get_slice(index) for index in range(count)]

    def launch(batch: int, stream: int) -> None:
        for start in range(0, count, batch):
            kernel(frames[start : start + batch], pixels[start : start + batch], cues)

    saledge_times = {}
    for batch in (1, count):
        saledge_times[batch] = measure_replay_us(
            gpu, gpu.capture(partial(launch, batch)), workload, count // batch
        )
        yield create_row(f"colour kernel, batch {batch}", saledge_times[batch], "us")

    destination = gpu.allocate(source.shape, np.uint8)
    copy_us = measure_replay_us(
        gpu, lambda _: gpu.copy(destination.address, source.address, source.nbytes), workload
    )
    copy_rate, rate = (
        2 * source.nbytes / copy_us,
        (source.nbytes + cues.nbytes) / saledge_times[count],
    )
    yield create_row("copy bandwidth, read and written", copy_rate / 1e3, "GB/s")
    yield create_row(
        f"colour kernel, batch {count}, of that", 100 * rate / copy_rate, "%", at_least=60
    )

    for batch, baseline_time in _time_compiled_colour(gpu, workload, stacked, gpu.download(cues)):
        yield create_row(f"colour under torch.compile, batch {batch}", baseline_time, "us")
        yield create_row(
            f"colour kernel, batch {batch}, against that",
            baseline_time / saledge_times[batch],
            "x",
            at_least=2,
        )


def _time_compiled_colour(
    gpu: Gpu, workload: Workload, stacked: Any, cues: Any
) -> Iterator[tuple[int, float]]:
    device, size = torch_graph.get_torch_device(workload.device), cues.shape[-1]
    baseline = ColourInPyTorch(size, count_axis_samples(*workload.frame_shape, size)).to(device)
    source = torch.from_numpy(stacked).to(device)
    if (baseline(source[-1:]).cpu() - torch.from_numpy(cues[-1:])).abs().float().mean() > 0.02:
        raise AssertionError("the colour kernel and its baseline differ")
    compiled = torch.compile(baseline, fullgraph=True, dynamic=False)
    for batch in (len(source), 1):
        parts = source.split(batch)
        replay = torch_graph.capture_graph(partial(call_on_each, compiled, parts), device)
        yield batch, measure_replay_us(gpu, replay, workload, len(parts))


def call_on_each(function: Callable[[Tensor], Tensor], inputs: Any) -> None:
    with torch.no_grad():
        for x in inputs:
            function(x)
