"""Capturing CUDA graphs, with CuPy and with PyTorch."""

import gc

import numpy as np
import pytest

from tests.backends.gpu.test_zero_copy import run_python


def test_failed_capture_warns_with_its_first_error_and_falls_back_to_enqueue(gpu):
    source, target = gpu.upload(np.zeros(4, np.uint8)), gpu.allocate((4,), np.uint8)

    def enqueue(stream):
        gpu.synchronize()  # A capture forbids it.
        gpu.copy(target.address, source.address, 4)

    with pytest.warns(RuntimeWarning, match="cudaErrorStreamCaptureUnsupported.*gpu_check"):
        replay = gpu.capture(enqueue)
    values = gpu.upload(np.arange(4, dtype=np.uint8))
    gpu.copy(source.address, values.address, 4)
    replay(gpu.stream)
    assert gpu.download(target).tolist() == [0, 1, 2, 3]


@pytest.fixture
def capture(fake_torch_cuda):
    import torch

    from saledge.backends.gpu import torch_graph

    yield lambda work: torch_graph.capture_graph(work, torch.device("cpu"))
    torch_graph._get_warm_up_stream.cache_clear()


def test_capture_restores_pytorch_settings(capture):
    import torch

    from saledge.backends.gpu.torch_graph import WARM_UP_CALLS

    def get_settings():
        return torch.backends.cudnn.benchmark, torch.is_inference_mode_enabled(), gc.isenabled()

    settings = []
    with torch.inference_mode():
        capture(lambda: settings.append(get_settings()))
        assert get_settings() == (False, True, True)
    assert settings == [(True, False, False)] * (WARM_UP_CALLS + 1)


def test_each_graph_owns_its_cublas_workspace(fake_torch_cuda, capture):
    import torch

    from tests.emulation.fake_torch_cuda import STREAM_POOL_SIZE

    cuda, application_workspaces, graph_workspaces = fake_torch_cuda, [], []
    for _ in range(STREAM_POOL_SIZE):
        with torch.cuda.stream(torch.cuda.Stream()):
            cuda.run_matmul(application_workspaces)
    replays = [capture(lambda: cuda.run_matmul(graph_workspaces)) for _ in range(2)]
    assert not any(workspace.is_freed for workspace in application_workspaces)
    cuda.clear_workspaces()
    graph_workspaces.clear()
    for replay in replays:
        replay(1)
    assert len(set(map(id, application_workspaces + graph_workspaces))) == STREAM_POOL_SIZE + 2


def test_a_failed_pytorch_capture_warns_and_leaves_pytorch_usable(
    emulated_cupy, fake_torch_cuda, capture
):
    import torch

    runs = []

    def work():
        torch.cuda.current_stream().queue.synchronize()
        fake_torch_cuda.run_matmul(runs)

    with pytest.warns(RuntimeWarning, match="cudaErrorStreamCaptureUnsupported"):
        replay = capture(work)
    torch.cuda.empty_cache()
    assert not fake_torch_cuda.is_generator_capturing
    assert torch.cuda.current_stream().cuda_stream == 0
    runs.clear()
    stream = emulated_cupy.cuda.Stream(non_blocking=True)
    stream.push(lambda: runs.append("input"))
    replay(stream.ptr)
    stream.synchronize()
    assert (runs[0], len(runs)) == ("input", 2)


REAL_PROLOGUE = """
import torch, warnings
from saledge.backends.gpu.torch_graph import capture
device = torch.device("cuda", 0)
# So long an inner dimension makes cuBLAS split it, and sum the parts in its workspace.
a, b = (torch.ones(shape, device=device).half() / 16 for shape in ((32, 65536), (65536, 32)))
out = torch.zeros(32, 32, device=device).half()
stream = torch.cuda.Stream()
def require_product(replay):
    out.zero_(); torch.cuda.synchronize()
    replay(stream.cuda_stream); stream.synchronize()
    assert (out == 256).all(), out
"""


@pytest.mark.gpu
def test_a_real_graph_survives_the_clearing_of_cublas_workspaces():
    pytest.importorskip("torch")
    program = """
warnings.simplefilter("error", RuntimeWarning)
replay = capture(lambda: torch.mm(a, b, out=out), device)
torch._C._cuda_clearCublasWorkspaces(); torch.cuda.empty_cache()
guards = [torch.full((1 << 23,), 7, dtype=torch.uint8, device=device) for _ in range(16)]
require_product(replay)
assert all((guard == 7).all() for guard in guards)
"""
    process = run_python("-c", REAL_PROLOGUE + program)
    assert process.returncode == 0, process.stderr


@pytest.mark.gpu
def test_a_real_failed_capture_leaves_pytorch_usable():
    pytest.importorskip("torch")
    program = """
require_product(capture(lambda: torch.mm(a, b, out=out).sum().item(), device))
torch.rand(4, device=device); torch.cuda.empty_cache()
require_product(capture(lambda: torch.mm(a, b, out=out), device))
"""
    process = run_python("-c", REAL_PROLOGUE + program)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("CUDA graph failed") == 1, process.stderr
    assert "previous error" not in process.stderr
