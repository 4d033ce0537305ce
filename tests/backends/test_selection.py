"""Back end selection and the load check, with a CPU stub in place of each GPU back end."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pytest

import saledge
from saledge.backends import gpu, registry
from saledge.backends.cpu import CpuBackend
from saledge.backends.protocol import LoadOptions
from saledge.backends.validation import compute_expected_map
from saledge.compiler.sidecar import BuildRecord, SavedEngine, write_engine
from saledge.core.model_file import open_model


@dataclass
class Machine:
    gpus: int = 1
    modules: tuple = ("onnxruntime", "cupy", "tensorrt", "torch")
    broken: tuple = ()
    distort: object = np.copy
    closed: list = field(default_factory=list)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()

    class StubBackend(CpuBackend):
        def __init__(self, name, model, size, options):
            if name in machine.broken:
                raise saledge.BackendError("the driver is too old")
            super().__init__(open_model("mcsnet-lite"), size, LoadOptions(threads=1))
            self.name, self.precision = name, options.precision

        def run(self, frames):
            return [
                replace(prediction, coarse_map=machine.distort(prediction.coarse_map))
                for prediction in super().run(frames)
            ]

        def close(self):
            machine.closed.append(self.name)

    monkeypatch.setattr(registry, "get_gpu_count", lambda: machine.gpus)
    monkeypatch.setattr(registry, "is_installed", lambda module: module in machine.modules)
    monkeypatch.setattr(gpu, "create_cuda_backend", partial(StubBackend, "cuda"))
    monkeypatch.setattr(gpu, "create_tensorrt_backend", partial(StubBackend, "tensorrt"))
    return machine


def load_configuration(**arguments):
    detector = saledge.load(size=160, **arguments)
    return detector.backend, detector.precision


@pytest.mark.filterwarnings("error")
def test_auto_selects_the_fastest_installed_backend(machine):
    assert load_configuration() == ("tensorrt", "fp16")
    assert load_configuration(backend="cpu") == ("cpu", "fp32")
    machine.modules = ("onnxruntime", "cupy", "torch")
    assert load_configuration() == ("cuda", "fp16")
    machine.gpus = 0
    assert load_configuration() == ("cpu", "fp32")


def test_auto_warns_when_it_skips_the_gpu(machine):
    machine.modules = ("onnxruntime",)
    with pytest.warns(UserWarning, match="there is a GPU.*CuPy.*TensorRT") as caught:
        assert load_configuration() == ("cpu", "fp32")
    assert caught[0].filename == __file__


def test_auto_warns_when_a_backend_cannot_start(machine):
    machine.broken = ("tensorrt",)
    with pytest.warns(UserWarning, match="the driver is too old"):
        assert load_configuration() == ("cuda", "fp16")
    with pytest.raises(saledge.BackendError, match="the driver is too old"):
        load_configuration(backend="tensorrt")


@pytest.mark.parametrize(
    ("backend", "gpus", "modules", "message"),
    [
        ("tensorrt", 1, ("cupy",), "`tensorrt` or `rtx` extra"),
        ("tensorrt", 1, ("tensorrt_rtx",), "`cuda12` or `cuda13` extra"),
        ("cuda", 1, ("cupy",), "pip install torch"),
        ("cuda", 0, ("cupy", "torch"), "an NVIDIA GPU"),
    ],
)
def test_a_named_backend_reports_its_missing_requirements(machine, backend, gpus, modules, message):
    machine.gpus, machine.modules = gpus, modules
    with pytest.raises(saledge.BackendError, match=message):
        load_configuration(backend=backend)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("distort", [np.zeros_like, np.invert, np.fliplr, np.transpose])
def test_a_wrong_map_is_an_error_under_auto_too(machine, precision, distort):
    machine.distort = lambda coarse_map: distort(coarse_map).copy()
    with pytest.raises(saledge.BackendError, match="disagrees with the CPU"):
        load_configuration(precision=precision)
    assert machine.closed == ["tensorrt"]


def test_the_tolerance_follows_the_precision(machine):
    machine.distort = lambda coarse_map: coarse_map ^ 1
    assert load_configuration(precision="fp16") == ("tensorrt", "fp16")
    with pytest.raises(saledge.BackendError, match="in fp32 disagrees"):
        load_configuration(precision="fp32")


def test_an_engine_is_checked_against_its_sidecar(machine, tmp_path, monkeypatch):
    model, path = open_model("mcsnet-lite"), tmp_path / "model.engine"
    build = BuildRecord(160, 1, "fp16", False, "rtx-40", "8.9", "tensorrt", "10.3", "0.1.0")
    write_engine(SavedEngine(model.info, build, b"a plan", compute_expected_map(model, 160)), path)
    assert load_configuration(model=path) == ("tensorrt", "fp16")
    for option in ({"backend": "cpu"}, {"precision": "int8"}, {"size": 320}):
        with pytest.raises(saledge.InputError, match="engine in fp16 at size 160"):
            saledge.load(path, **option)
    machine.distort = np.invert
    with pytest.raises(saledge.BackendError, match="disagrees"):
        load_configuration(model=path)
