"""GPU arrays in and out, and the order of their streams."""

import os
import subprocess
import sys
import weakref
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from saledge.backends.gpu import results
from saledge.backends.gpu.arrays import LEGACY_STREAM, get_device_view
from saledge.core.errors import InputError
from saledge.media.frame import Frame
from tests.backends.gpu.plane_network import assert_is_map_of, create_plane_backend
from tests.emulation.fake_cupy import Machine
from tests.kernels.inputs import create_noise_frame

ROOT = Path(__file__).resolve().parents[3]
FRAME = create_noise_frame(0, 48, 64)
SPIN = """extern "C" __global__ void spin() {
  for (const long long start = clock64(); clock64() - start < 100000000;) {}
}"""


def block_stream(cupy):
    """Delay the current stream, so that work that does not wait for it runs first."""
    if cupy.__version__ != "emulated":  # An emulated stream never starts until it is waited for.
        cupy.RawKernel(SPIN, "spin")((1,), (1,), ())


@pytest.fixture
def backend(cupy):
    """Warm, because a first call's allocations wait for every stream."""
    backend, _ = create_plane_backend()
    backend.run([Frame(cupy.asarray(FRAME.pixels))])[0].compute_gpu_map().get()
    yield backend
    backend.close()


def enqueue_delayed_copy(cupy):
    """A black array, into which the current stream will copy FRAME."""
    source, pixels = cupy.asarray(FRAME.pixels), cupy.asarray(np.zeros_like(FRAME.pixels))
    block_stream(cupy)
    pixels[...] = source
    return pixels, source


def test_run_waits_for_the_producer_stream(cupy, backend):
    with cupy.cuda.Stream(non_blocking=True):
        pixels, _source = enqueue_delayed_copy(cupy)
        (prediction,) = backend.run([Frame(pixels)])
    assert_is_map_of(prediction.compute_map(), FRAME)


def test_run_waits_for_an_array_without_a_stream(cupy, backend):
    with (stream := cupy.cuda.Stream()):
        pixels, _source = enqueue_delayed_copy(cupy)
    interface = {**pixels.__cuda_array_interface__, "stream": None}
    (prediction,) = backend.run([Frame(SimpleNamespace(__cuda_array_interface__=interface))])
    assert_is_map_of(prediction.compute_map(), FRAME)
    stream.synchronize()


def test_run_accepts_a_dlpack_only_array(cupy, backend):
    pixels = cupy.asarray(FRAME.pixels)
    export = pixels.__dlpack__
    array = SimpleNamespace(
        shape=pixels.shape, dtype=pixels.dtype, __dlpack__=export, __dlpack_device__=lambda: (2, 0)
    )
    assert_is_map_of(backend.run([Frame(array)])[0].compute_map(), FRAME)


def test_batch_mixes_strided_gpu_views_and_host_frames(cupy, backend):
    planar = cupy.asarray(np.ascontiguousarray(FRAME.pixels.transpose(2, 0, 1)))
    window = np.s_[3:40, 50:5:-1]
    frames = [Frame(planar.transpose(1, 2, 0)), FRAME, Frame(cupy.asarray(FRAME.pixels)[window])]
    host_frames = FRAME, FRAME, Frame(FRAME.pixels[window])
    for prediction, host_frame in zip(backend.run(frames), host_frames, strict=True):
        assert_is_map_of(prediction.compute_map(), host_frame)


def test_map_gpu_is_ordered_on_the_caller_stream_and_outlives_its_result(cupy, backend):
    with cupy.cuda.Stream(non_blocking=True):
        block_stream(cupy)
        gpu_map = backend.run([FRAME])[0].compute_gpu_map()
        backend.run([create_noise_frame(1, 48, 64)])[0].compute_map()
        assert_is_map_of(gpu_map.get(), FRAME)


def test_map_gpu_is_made_once_and_is_ordered_on_a_second_stream_too(cupy, backend):
    (prediction,) = backend.run([FRAME])
    with (first := cupy.cuda.Stream(non_blocking=True)):
        block_stream(cupy)
        gpu_map = prediction.compute_gpu_map()
    with cupy.cuda.Stream(non_blocking=True):
        assert prediction.compute_gpu_map() is gpu_map
        assert_is_map_of(gpu_map.get(), FRAME)
    first.synchronize()


@pytest.mark.parametrize(("prefetch_bytes", "launch_count"), [(1 << 28, 1), (0, 8)])
def test_batch_gpu_maps_take_one_launch(emulated_cupy, monkeypatch, prefetch_bytes, launch_count):
    monkeypatch.setattr(results, "MAX_PREFETCH_BYTES", prefetch_bytes)
    predictions = create_plane_backend()[0].run([FRAME] * 8)
    Machine.launches.clear()
    for prediction in predictions:
        prediction.compute_gpu_map()
    assert Machine.launches == {"upsample": launch_count}


def test_batch_gpu_maps_equal_host_maps_and_are_freed_independently(backend):
    predictions = backend.run([create_noise_frame(n, 70 - 9 * n, 30 + 47 * n) for n in range(6)])
    del predictions[1]
    for index in (2, 0, 1, 3, 4):
        assert np.array_equal(
            predictions[index].compute_gpu_map().get(), predictions[index].compute_map()
        )
    dropped = weakref.ref(predictions.pop().compute_gpu_map())
    assert dropped() is None


def test_a_map_that_was_prefetched_on_one_stream_is_made_again_on_another(cupy, backend):
    first, second = backend.run([FRAME] * 3)[:2]
    with (stream := cupy.cuda.Stream(non_blocking=True)):
        block_stream(cupy)
        first.compute_gpu_map()
    prefetched = second._gpu_map.array
    with cupy.cuda.Stream(non_blocking=True):
        assert second.compute_gpu_map() is not prefetched
        assert_is_map_of(second.compute_gpu_map().get(), FRAME)
    stream.synchronize()


def test_dlpack_is_preferred_to_an_interface_that_predates_streams(emulated_cupy, fake_torch_cuda):
    import torch

    from tests.emulation.fake_torch_cuda import Tensor

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        with stream.queue:
            pixels, _source = enqueue_delayed_copy(emulated_cupy)
        array = Tensor(pixels)
        array.__cuda_array_interface__ = pixels.view.__array_interface__
        assert_is_map_of(create_plane_backend()[0].run([Frame(array)])[0].compute_map(), FRAME)


def test_nothing_is_copied_from_a_gpu_frame_to_a_gpu_map(emulated_cupy):
    backend, _ = create_plane_backend()
    before = Machine.copied_bytes
    gpu_map = backend.run([Frame(emulated_cupy.asarray(FRAME.pixels))])[0].compute_gpu_map()
    assert Machine.copied_bytes == before
    assert_is_map_of(gpu_map.get(), FRAME)


def test_unregistered_address_raises(backend):
    array = SimpleNamespace(__cuda_array_interface__=FRAME.pixels.__array_interface__)
    with pytest.raises(InputError, match="not registered with CUDA"):
        backend.run([Frame(array)])


@pytest.mark.parametrize(("offset", "strides"), [(1, (16, 2)), (0, (17, 2))])
def test_misaligned_depth_raises(cupy, gpu, offset, strides):
    memory = cupy.empty((200,), np.uint8)
    interface = {"shape": (6, 8), "typestr": "<u2", "strides": strides}
    interface["data"] = memory.data.ptr + offset, False
    with pytest.raises(InputError, match="not aligned to 2 bytes"):
        gpu.borrow_array(SimpleNamespace(__cuda_array_interface__=interface))


@pytest.mark.parametrize(("handle", "expected"), [(0, LEGACY_STREAM), (0xBEEF, 0xBEEF)])
def test_tensor_uses_the_current_pytorch_stream(monkeypatch, handle, expected):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=handle))
    tensor = torch.ones(6, 10, requires_grad=True)[1:, ::2]
    view, stream = get_device_view(tensor)
    assert view[:4] == (tensor.data_ptr(), (5, 5), np.float32, (40, 8))
    assert stream == expected


@pytest.mark.gpu
def test_pytorch_round_trip_is_ordered_on_a_side_stream():
    torch = pytest.importorskip("torch")
    backend, _ = create_plane_backend()
    source = torch.from_numpy(FRAME.pixels).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            pixels = torch.zeros_like(source)
            torch.cuda._sleep(100_000_000)
            pixels.copy_(source)
            array = backend.run([Frame(pixels)])[0].compute_gpu_map()
            tensor = torch.from_dlpack(array)
            assert tensor.data_ptr() == array.data.ptr
            assert_is_map_of(tensor.cpu().numpy(), FRAME)


def run_python(*arguments):
    command = [sys.executable, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("pycuda"), reason="needs PyCUDA")
def test_pycuda_example_runs():
    process = run_python(
        "-c",  # With TensorRT hidden, because building an engine can take minutes.
        "import runpy, sys; sys.modules.update(tensorrt=None, tensorrt_rtx=None);"
        f"runpy.run_path({str(ROOT / 'examples' / 'pycuda_app.py')!r}, run_name='__main__')",
    )
    assert process.returncode == 0, process.stderr
    assert "salient" in process.stdout


@pytest.mark.gpu
def test_real_non_primary_context_raises():
    process = run_python(
        "-c",
        "from ctypes import CDLL, byref, c_void_p; from saledge.backends.gpu.device import Gpu;"
        "cuda = CDLL('libcuda.so.1'); cuda.cuInit(0); cuda.cuCtxCreate_v2(byref(c_void_p()), 0, 0);"
        "Gpu()",
    )
    assert "BackendError: this thread's CUDA context is not" in process.stderr
