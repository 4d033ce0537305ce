"""Timers for the benchmarks. As a script, it times a command: see `measure_process`."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

DURATION_S = 0.15
MAX_ROUNDS = 200


class ProcessUsage(NamedTuple):
    seconds: float
    peak_mib: float
    status: int


def measure_seconds(function: Callable[[], object], runs: int = 1) -> float:
    """The median wall time of `runs` calls."""
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return median(times)


def measure_interleaved(
    *functions: Callable[[], object], min_rounds: int = 3, duration_s: float = DURATION_S
) -> list[float]:
    """Each function's median seconds, over interleaved rounds that cancel clock drift."""
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + duration_s
    while len(rounds) < min_rounds or (time.perf_counter() < deadline and len(rounds) < MAX_ROUNDS):
        rounds.append([measure_seconds(function) for function in functions])
    return [median(times) for times in zip(*rounds, strict=True)]


def measure_process(*command: object) -> ProcessUsage:
    """Run `command` from a minimal launcher, because a child inherits its parent's peak memory.

    The command's stdout is discarded.
    """
    launch = [sys.executable, "-S", __file__, *map(str, command)]
    return ProcessUsage(
        *json.loads(subprocess.run(launch, stdout=subprocess.PIPE, check=True).stdout)
    )


if __name__ == "__main__":
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
    elapsed = time.perf_counter() - started
    print(json.dumps([elapsed, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status)]))
