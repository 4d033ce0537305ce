"""Fixtures that run one test twice: on the emulation, and on a real GPU where there is one."""

import importlib.machinery
import shutil
import sys

import pytest

from saledge.backends import registry
from saledge.backends.gpu.device import Gpu, count_gpus
from saledge.compiler.tensorrt import find_installed_module
from saledge.core.errors import BackendError
from tests.emulation import fake_cupy


def emulate_cupy(monkeypatch):
    """Replace CuPy with a fake that has two emulated GPUs."""
    if not shutil.which("g++"):
        pytest.skip("running kernels on the CPU needs g++ 12 or later")
    cupy = fake_cupy.build_module()
    cupy.__spec__ = importlib.machinery.ModuleSpec("cupy", None)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(fake_cupy.machine, "context", 0)
    return cupy


def emulate_pytorch(monkeypatch):
    """Let `saledge.load(backend="cuda")` run: our kernels emulated, and PyTorch's on the CPU."""
    torch = pytest.importorskip("torch")
    from saledge.backends.gpu import torch_graph

    def capture(work, device):
        return lambda stream: fake_cupy.machine.find_stream(stream).push(work)

    monkeypatch.setattr(registry, "get_gpu_count", count_gpus)
    monkeypatch.setattr(torch_graph, "get_torch_device", lambda index: torch.device("cpu"))
    monkeypatch.setattr(torch_graph, "capture_graph", capture)


@pytest.fixture
def emulated_cupy(monkeypatch):
    return emulate_cupy(monkeypatch)


@pytest.fixture
def emulated_cuda(emulated_cupy, monkeypatch):
    emulate_pytorch(monkeypatch)


@pytest.fixture
def fake_torch_cuda(emulated_cupy, monkeypatch):
    pytest.importorskip("torch")
    from tests.emulation.fake_torch_cuda import FakeTorchCuda

    return FakeTorchCuda(monkeypatch)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated_cupy")
    try:
        count_gpus()
    except BackendError as error:
        pytest.skip(str(error))
    return sys.modules["cupy"]


@pytest.fixture
def gpu(cupy):
    """An active Gpu."""
    device = Gpu()
    with device.activate():
        yield device
        device.synchronize()


@pytest.fixture
def torch_device(cupy, request):
    """The device of PyTorch's tensors, with the `cuda` back end ready to load."""
    pytest.importorskip("torch")
    from saledge.backends.gpu import torch_graph

    if cupy.__version__ == "emulated":
        request.getfixturevalue("emulated_cuda")
    return torch_graph.get_torch_device(0)


@pytest.fixture
def emulated_tensorrt(emulated_cupy, monkeypatch, tmp_path):
    """An emulated RTX 40 with an empty engine cache, over whichever TensorRT is installed."""
    if find_installed_module() is None:
        pytest.skip("needs the bindings of TensorRT or TensorRT-RTX")
    from tests.emulation.fake_tensorrt import FakeTensorRT

    properties = emulated_cupy.cuda.runtime.getDeviceProperties(0) | {"major": 8, "minor": 9}
    emulated_cupy.cuda.runtime.getDeviceProperties = lambda index: properties
    monkeypatch.setattr("saledge.backends.registry.get_gpu_count", lambda: 2)
    monkeypatch.setenv("SALEDGE_CACHE", str(tmp_path / "engines"))
    return FakeTensorRT(monkeypatch)
