"""Upload and upsample times. It has no targets: it shows which settings suit a host."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.gpu_check.timing import (
    Rows,
    Workload,
    create_row,
    measure_latencies_ms,
    measure_replay_us,
)
from saledge.backends.gpu.device import Gpu
from saledge.backends.gpu.results import Readout, UpsampleTask
from saledge.backends.gpu.staging import Staging

THREAD_COUNTS = (1, 2, 4, 6, 8)
BAND_KIB = (256, 512, 1024)


def time_transfers(gpu: Gpu, workload: Workload) -> Rows:
    frames = workload.create_frames()
    for thread_count, band_kib in product(THREAD_COUNTS, BAND_KIB):
        upload = partial(_upload_frame, gpu, Staging(gpu, thread_count, band_kib << 10))
        times = measure_latencies_ms(upload, frames, 2 * workload.repeats, workload.warm_up)
        name = f"upload of a pageable frame, {thread_count} threads, bands of {band_kib} KiB"
        yield create_row(name, 1e3 * np.median(times), "us")

    size, readout = workload.open_model()[1], Readout(gpu)
    coarse = gpu.upload(np.stack([np.resize(frame, (size, size)) for frame in frames]))
    maps = gpu.allocate((len(frames), *workload.frame_shape), np.uint8)
    tasks: Sequence[UpsampleTask] = [
        (coarse.get_slice(index).address, maps.get_slice(index).address, *workload.frame_shape)
        for index in range(len(frames))
    ]
    for batch in (1, len(frames)):
        replay = gpu.capture(partial(readout.upsample_maps, tasks[:batch], size))
        yield create_row(
            f"upsample kernel, batch {batch}", measure_replay_us(gpu, replay, workload), "us"
        )


def _upload_frame(gpu: Gpu, staging: Staging, frame: Any) -> None:
    staging.stage_arrays([frame])
    gpu.synchronize()
