"""Each feature's baseline: the unavoidable library calls, without saledge's code."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from saledge.backends.cpu import get_default_thread_count
from saledge.core.bundled import DEFAULT_MODEL
from saledge.core.model_file import open_model
from saledge.core.model_info import DEPTH, IMAGE
from saledge.core.onnx_session import create_session
from saledge.media.depth import prepare_depth
from saledge.media.resize import enlarge, resize_to_square


class Network:
    """ONNX Runtime's session between the two resizes, with no checks and no colour order."""

    def __init__(self, size: int, threads: int | None = None, model: str = DEFAULT_MODEL) -> None:
        self._session = create_session(
            open_model(model).data, threads or get_default_thread_count(), size
        )
        self._size, self._coarse = size, np.zeros((size, size), np.uint8)

    def run(self, pixels: Any, depth: Any = None) -> None:
        inputs = {IMAGE: resize_to_square(pixels, self._size)[None]}
        if depth is not None:
            inputs[DEPTH] = prepare_depth(depth, self._size)[None]
        self._session.run(None, inputs)

    def map(self, pixels: Any, depth: Any = None) -> Any:
        self.run(pixels, depth)
        return enlarge(self._coarse, *pixels.shape[:2])


def create_copy_call(*arrays: Any) -> Callable[[], object]:
    """A copy, into fresh memory, of the largest of the arrays that a call reads or returns."""
    return max(arrays, key=lambda array: array.nbytes).copy


def run_on_all_cores(work: Callable[[Any], object], items: Iterable[Any]) -> None:
    """One item per core, which gives the highest throughput."""
    with ThreadPoolExecutor(get_default_thread_count()) as pool:
        for _ in pool.map(work, items):
            pass
