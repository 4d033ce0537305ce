"""Devices, contexts and failures."""

import inspect
import sys
from types import SimpleNamespace

import pytest

from saledge.backends.gpu.device import Gpu, count_gpus
from saledge.backends.protocol import REPORT_HINT
from saledge.core.errors import BackendError, InputError
from saledge.media.frame import Frame
from tests.backends.gpu.plane_network import assert_is_map_of, create_plane_backend
from tests.emulation import fake_cupy
from tests.kernels.inputs import create_noise_frame


def test_running_on_another_gpu_restores_the_current_device(cupy):
    frame = create_noise_frame(0, 20, 30)
    backend, _ = create_plane_backend(device=count_gpus() - 1)
    (prediction,) = backend.run([frame])
    assert_is_map_of(prediction.compute_map(), frame)
    assert cupy.cuda.runtime.getDevice() == 0


def test_out_of_range_device_raises(cupy):
    with pytest.raises(BackendError, match=r"device must be a GPU index in .*got 99"):
        Gpu(99)


def test_array_on_another_gpu_raises(emulated_cupy):
    frame = Frame(emulated_cupy.asarray(create_noise_frame(0, 8, 8).pixels))
    with pytest.raises(InputError, match="on GPU 0 and the detector on GPU 1"):
        create_plane_backend(device=1)[0].run([frame])


def test_non_primary_context_raises_and_stays_current(emulated_cupy):
    backend, _ = create_plane_backend()
    fake_cupy.machine.context = fake_cupy.FOREIGN_CONTEXT
    for attempt in (Gpu, lambda: backend.run([create_noise_frame(0, 8, 8)])):
        with pytest.raises(BackendError, match=r"pycuda\.autoprimaryctx"):
            attempt()
        assert fake_cupy.machine.context == fake_cupy.FOREIGN_CONTEXT


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (fake_cupy.OutOfMemoryError(), "GPU 0 failed: it is out of memory"),
        (fake_cupy.CUDARuntimeError("cudaErrorUnknown\nand more"), "cudaErrorUnknown. To report"),
    ],
)
def test_cuda_errors_become_one_line_backend_errors(emulated_cupy, error, message):
    with pytest.raises(BackendError, match=message), Gpu().activate():
        raise error


def test_a_failure_names_its_step_once_and_the_command_to_report_it(emulated_cupy):
    def raise_error(_):
        raise RuntimeError("no kernel image\nand more")

    backend, networks = create_plane_backend()
    networks.build_network = backend._pipeline._base_network.enqueue = raise_error
    for count, step in ((1, "running the network"), (4, "building the network for batch size 4")):
        with pytest.raises(BackendError) as caught:
            backend.run([create_noise_frame(0, 8, 8)] * count)
        assert str(caught.value) == f"{step} failed on GPU 0: no kernel image. {REPORT_HINT}"


def test_garbage_collection_frees_device_memory(emulated_cupy):
    backend, _ = create_plane_backend(device=1)
    pool = backend.gpu._pool
    del backend
    assert pool.all == []


def test_missing_cupy_raises(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"CuPy does not load.*saledge\[cuda13\]"):
        Gpu()


def test_cupy_13_has_only_the_older_external_stream(emulated_cupy, monkeypatch):
    monkeypatch.delattr(fake_cupy.Stream, "from_external")
    emulated_cupy.cuda.ExternalStream = lambda ptr: SimpleNamespace(ptr=ptr)
    frame = create_noise_frame(0, 20, 30)
    assert_is_map_of(create_plane_backend()[0].run([frame])[0].compute_map(), frame)


def test_the_emulation_has_no_name_or_constant_that_cupy_lacks():
    def assert_names_exist(fake, real):
        for name, value in vars(fake).items():
            if name.startswith("_"):
                continue
            assert hasattr(real, name), name
            if isinstance(value, SimpleNamespace):
                assert_names_exist(value, getattr(real, name))
            elif isinstance(value, int):
                assert value == getattr(real, name), name

    cupy = pytest.importorskip("cupy")
    assert_names_exist(fake_cupy.build_module(), cupy)
    inspect.signature(cupy.cuda.Stream).bind(non_blocking=True)
    inspect.signature(cupy.cuda.Event).bind(disable_timing=True)
    inspect.signature(cupy.cuda.PinnedMemory).bind(1, 3)
