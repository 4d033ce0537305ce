"""Runs one step, and prints each row of the report as JSON once it is known."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

from benchmarks.gpu_check import (
    accuracy_steps,
    kernel_steps,
    network_steps,
    pipeline_steps,
    transfer_steps,
)
from benchmarks.gpu_check.plan import SERIAL_STEPS
from benchmarks.gpu_check.process import READY_LINE, SKIPPED_EXIT_STATUS
from benchmarks.gpu_check.timing import Rows, Workload
from saledge.backends.gpu.device import Gpu

STEP_FUNCTIONS = {
    "predict": accuracy_steps.compare_predict,
    "stream": accuracy_steps.compare_stream,
    "accuracy": accuracy_steps.compare_sizes,
    "cuda": partial(pipeline_steps.time_pipeline, backend="cuda"),
    "transfer": transfer_steps.time_transfers,
    "directional": network_steps.time_directional,
    "colour": kernel_steps.time_colour,
    "network": network_steps.time_network,
    "tensorrt": partial(pipeline_steps.time_pipeline, backend="tensorrt"),
    "tensorrt-accuracy": accuracy_steps.compare_tensorrt,
}
COMPILING_STEPS = ("colour",)
"""They call `torch.compile`, so a short run beforehand compiles outside their timed run."""


def measure_step(step: str, workload: Workload, *arguments: str) -> Rows:
    gpu = Gpu(workload.device)
    with gpu.activate():
        yield from STEP_FUNCTIONS[step](gpu, workload, *arguments)


def main(step: str, *arguments: str) -> int:
    workload = Workload()
    if step in COMPILING_STEPS:
        with suppress(Exception):  # The timed run raises it again, after the rows that precede it.
            list(measure_step(step, replace(workload, repeats=1, warm_up=0)))
    if step in SERIAL_STEPS:
        print(READY_LINE, flush=True)
        sys.stdin.read()
    try:
        for measured in measure_step(step, workload, *arguments):
            print(json.dumps(measured), flush=True)
    except accuracy_steps.StepSkipped as reason:
        print(reason)
        return SKIPPED_EXIT_STATUS
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
