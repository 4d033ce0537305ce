"""Timing the pipeline's stages with device events."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from saledge.backends.gpu.device import Gpu

StageCallback = Callable[[str], None]
"""Called with a stage's name once its work is queued."""


def ignore_stage(name: str) -> None:
    """The callback for an untimed call."""


class StageClock:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        gpu.synchronize()
        self._events = [("", gpu.record_event(gpu.create_event(timed=True)))]

    def mark_stage(self, name: str) -> None:
        self._events.append((name, self._gpu.record_event(self._gpu.create_event(timed=True))))

    def compute_totals_ms(self) -> dict[str, float]:
        """Each stage includes any time for which the GPU waited for the host to queue it."""
        totals: dict[str, float] = defaultdict(float)
        for (_, start), (name, end) in pairwise(self._events):
            totals[name] += self._gpu.measure_elapsed_ms(start, end)
        return dict(totals)
