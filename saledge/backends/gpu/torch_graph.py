"""PyTorch on a GPU: finding the device, and capturing CUDA graphs.

PyTorch caches one cuBLAS workspace for each stream, and a graph records that address. If it was
allocated before the capture, the graph does not own it: other work on that stream shares it, and
it is freed when anyone clears the cache, as `torch.compile` and a graph's destructor do. So each
graph is captured on a new stream that has run nothing. Its workspace then comes from the graph's
private pool, which stays reserved for as long as the graph lives. Clearing the cache ourselves
would instead free the workspaces of the application's graphs.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial

import torch

from saledge.backends.gpu.device import (
    create_permanent_stream,
    guard_capture,
    record_graph,
    warn_capture_failed,
)
from saledge.core.errors import BackendError

WARM_UP_CALLS = 3
Work = Callable[[], object]

_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []
"""PyTorch's allocators keep a pointer to a graph whose capture did not end normally."""


def get_torch_device(index: int) -> torch.device:
    if not torch.cuda.is_available():
        raise BackendError(
            f"PyTorch {torch.__version__} cannot use the GPU: install a CUDA build that matches "
            "the driver (see docs/jetson.md on a Jetson)"
        )
    return torch.device("cuda", index)


def capture_graph(work: Work, device: torch.device) -> Callable[[int], None]:
    """Tune and record `work`. The result replays it on the stream with a given handle.

    If the capture fails, there is a warning, and the result calls `work` itself.
    """
    wrap_stream = lru_cache(maxsize=4)(partial(torch.cuda.ExternalStream, device=device))
    with (
        guard_capture(),
        torch.cuda.device(device),
        torch.autocast("cuda", enabled=False),
        # Before PyTorch 2.11, a first capture in inference mode breaks every later one outside it.
        torch.inference_mode(False),
    ):
        was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            _warm_up(work, device)
            own_stream = _create_stream(device)
            with torch.cuda.stream(own_stream):
                graph = _try_capture(work, device)
            torch.cuda.synchronize()  # `capture_begin` queues work that a replay depends on.
        finally:
            torch.backends.cudnn.benchmark = was_tuning

    def launch(handle: int) -> None:
        stream = wrap_stream(handle)
        if graph is not None:
            with torch.cuda.stream(stream):
                graph.replay()
            return
        # Not on `stream`, whose handle may be destroyed and reissued with a cached workspace.
        own_stream.wait_stream(stream)
        try:
            with torch.cuda.stream(own_stream), torch.autocast("cuda", enabled=False):
                work()
        finally:
            stream.wait_stream(own_stream)

    return launch


def _create_stream(device: torch.device) -> torch.cuda.Stream:
    """Not `torch.cuda.Stream()`, which serves every caller from one round-robin pool of 32."""
    return torch.cuda.ExternalStream(create_permanent_stream(), device)


_get_warm_up_stream = cache(_create_stream)


def _warm_up(work: Work, device: torch.device) -> None:
    torch.cuda.synchronize()
    with torch.cuda.stream(_get_warm_up_stream(device)):
        for _ in range(WARM_UP_CALLS):
            work()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # cuDNN's trials leave large blocks that no other stream can use.


def _try_capture(work: Work, device: torch.device) -> torch.cuda.CUDAGraph | None:
    pool = torch.cuda.graph_pool_handle()
    graph = torch.cuda.CUDAGraph()
    try:
        _capture_into(graph, pool, work)
    except Exception as error:
        _FAILED_GRAPHS.append(graph)
        _end_failed_capture(pool, device)
        warn_capture_failed(error)
        return None
    return graph


def _capture_into(graph: torch.cuda.CUDAGraph, pool: object, work: Work) -> None:
    # Relaxed, so that the application's other threads may go on using CUDA meanwhile.
    begin = partial(graph.capture_begin, pool, capture_error_mode="relaxed")  # type: ignore[arg-type]
    record_graph(begin, work, graph.capture_end)


def _end_failed_capture(pool: object, device: torch.device) -> None:
    """A `capture_end` that raises can leave the allocator and the CUDA generator in capture mode.

    The application's `empty_cache` and `torch.rand` would then fail.
    """
    for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):
        with suppress(AttributeError, RuntimeError):  # Another release's name, or already ended.
            getattr(torch._C, name)(device.index, pool)
    with suppress(RuntimeError):  # Only a capture that succeeds resets the generator.
        scratch = torch.empty(1, device=device)
        _capture_into(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), scratch.zero_)
