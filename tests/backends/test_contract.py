"""What every back end must do. This file needs only what the GPU path itself needs."""

import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

import saledge
from saledge.backends import registry
from saledge.backends.validation import TOLERANCES
from saledge.media.pixel_formats import PIXEL_FORMATS
from saledge.runtime import probe
from tests import tiny_rgbd
from tests.backends.toy_backend import TOY_SPEC
from tests.emulation.fixtures import emulate_cupy, emulate_pytorch
from tests.media.encoding import encode_pixels

SIZE = 160
ROUNDING_TOLERANCE = 2.0
"""The mean difference in the map, in levels, that rounding the input differently may make."""

CASES = [
    pytest.param((name, precision), id=f"{name}-{precision}", marks=marks)
    for name, spec in registry.BACKENDS.items()
    for marks in [pytest.mark.gpu if spec.needs_gpu else []]
    for precision in spec.precisions
]
CASES.append(pytest.param(("emulated", "fp32"), id="emulated-cuda-fp32"))
CASES.append(pytest.param(("toy", "fp32"), id="toy-fp32"))


@pytest.fixture(scope="module", params=CASES)
def load_detector(request):
    """`saledge.load` for one back end and precision."""
    backend, precision = request.param
    patch = pytest.MonkeyPatch()
    request.addfinalizer(patch.undo)
    patch.setitem(registry.BACKENDS, "toy", TOY_SPEC)
    if backend == "emulated":
        backend = "cuda"
        emulate_cupy(patch)
        emulate_pytorch(patch)
    if reason := registry.get_unavailable_reason(backend, precision):
        pytest.skip(reason)

    def load_detector(model="mcsnet-lite", size=SIZE, **options):
        loaded = saledge.load(
            model, backend=backend, precision=precision, size=size, threads=1, **options
        )
        assert (loaded.backend, loaded.precision) == (backend, precision)
        return loaded

    return load_detector


@pytest.fixture(scope="module")
def backend_detector(load_detector):
    with load_detector() as loaded:
        yield loaded


def measure_mean_difference(first, second):
    assert first.shape == second.shape
    return cv2.absdiff(first, second).mean()


def assert_close(backend_detector, actual, expected, extra_tolerance=0.0):
    assert (
        measure_mean_difference(actual, expected)
        <= TOLERANCES[backend_detector.precision][0] + extra_tolerance
    )


def test_mask_covers_the_subject_of_the_sample_photo(backend_detector, photo):
    mask = backend_detector(photo).mask()
    assert mask[100:150, 200:250].mean() > 0.9, "her face"
    assert mask[:40, 320:350].mean() < 0.1, "the backdrop"


@pytest.mark.parametrize("size", [(1, 1), (1, 37), (33, 2), (161, 159), (481, 643), (1080, 1920)])
def test_map_matches_the_cpu_at_any_frame_size(backend_detector, detector, photo, size):
    frame = cv2.resize(photo, size[::-1])
    result = backend_detector(frame)
    assert type(result.map) is np.ndarray
    assert (result.map.shape, result.map.dtype, result.mask().dtype) == (size, np.uint8, bool)
    assert result.coarse.shape == (SIZE, SIZE)
    if min(size) > 100:
        assert_close(backend_detector, result.map, detector(frame).map)


@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (0, 0, 255)])
def test_blank_frame_matches_the_cpu(backend_detector, detector, colour):
    frame = np.full((90, 120, 3), colour, np.uint8)
    assert_close(backend_detector, backend_detector(frame).map, detector(frame).map)


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS)
@pytest.mark.parametrize(("matrix", "full_range"), [("bt601", False), ("bt709", True)])
def test_every_pixel_format_matches_the_cpu(
    backend_detector, detector, photo, pixel_format, matrix, full_range
):
    layout = {"pixel_format": pixel_format, "matrix": matrix, "full_range": full_range}
    pixels = encode_pixels(photo, **layout)
    assert_close(
        backend_detector,
        backend_detector(pixels, **layout).map,
        detector(pixels, **layout).map,
        ROUNDING_TOLERANCE,
    )


def test_strided_and_read_only_arrays_give_the_same_map(backend_detector, photo):
    for view in (photo[7:-9, 5:-30], photo[::-1], photo[:, :, ::-1], np.asfortranarray(photo)):
        assert np.array_equal(
            backend_detector(view).map, backend_detector(view.copy(order="C")).map
        )


def test_a_batch_of_mixed_sizes_gives_each_frames_own_map(backend_detector, photo):
    frames = [photo, photo[:200, 100:], cv2.resize(photo[:, ::-1], (900, 700))]
    for frame, result in zip(frames, backend_detector.batch(iter(frames)), strict=True):
        assert_close(backend_detector, result.map, backend_detector(frame).map)
    assert backend_detector.batch([]) == []


def test_a_result_outlives_its_frame_later_calls_and_the_detector(load_detector, photo):
    with load_detector() as loaded:
        expected = loaded(photo).map.copy()
        frame = photo.copy()
        result = loaded(frame)
        frame[:] = 0
        assert measure_mean_difference(loaded(frame).map, expected) > 10
    assert np.array_equal(result.map, expected)
    with pytest.raises(saledge.SaledgeError, match="closed"):
        loaded(photo)


def test_four_threads_never_mix_results(backend_detector, photo):
    frames = [np.roll(photo, 90 * step, axis=1)[: 400 + 20 * step] for step in range(4)]
    expected = [backend_detector(frame).map for frame in frames]

    def matches_expected_map(index):
        for _ in range(8):
            result = backend_detector(frames[index])
            time.sleep(0)
            if not np.array_equal(result.map, expected[index]):
                return False
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(matches_expected_map, range(4)))


def test_any_model_gives_distances(backend_detector, photo):
    depth = np.full((240, 256), 1500, np.uint16)
    assert backend_detector(photo, depth).objects()[0].distance_m == pytest.approx(1.5)
    assert backend_detector.batch([(photo, depth)])[0].objects()[0].distance_m == pytest.approx(1.5)
    assert backend_detector(photo).objects()[0].distance_m is None


def test_map_gpu_equals_map_or_raises_on_the_cpu(backend_detector, photo):
    result = backend_detector(photo)
    if not registry.BACKENDS[backend_detector.backend].needs_gpu:
        with pytest.raises(saledge.BackendError, match=r"use result\.map"):
            _ = result.map_gpu
    else:
        import cupy

        assert np.array_equal(cupy.from_dlpack(result.map_gpu).get(), result.map)
        assert np.array_equal(backend_detector(cupy.asarray(photo)).map, result.map)


def test_an_rgbd_model_needs_depth_in_any_unit(
    load_detector, backend_detector, tmp_path, monkeypatch
):
    model, table = tiny_rgbd.write_model(tmp_path / "rgbd.onnx", SIZE), None
    if backend_detector.precision == "int8":
        table = tiny_rgbd.write_table(tmp_path / "ranges.json", model, SIZE)
    if backend_detector.backend == "cuda":
        tiny_rgbd.register_module(monkeypatch)
    frame = probe.create_probe_frame()
    expected = saledge.load(model, backend="cpu", threads=1)(frame).map
    metres = np.where(frame.depth > 0, frame.depth / 1000, np.nan).astype(np.float32)
    with load_detector(model, calibration=table) as loaded:
        with pytest.raises(saledge.InputError, match="RGB-D"):
            loaded(frame.pixels)
        for depth in (frame.depth, metres):
            assert_close(loaded, loaded(frame.pixels, depth).map, expected)
        assert measure_mean_difference(loaded(frame.pixels, 1 / metres).map, expected) > 20, (
            "near for far"
        )


def test_bundled_rgbd_model_matches_the_cpu(load_detector):
    frame = probe.create_probe_frame()
    expected = saledge.load("hanet-lite", backend="cpu", size=SIZE, threads=1)(frame).map
    with load_detector("hanet-lite") as loaded:
        assert_close(loaded, loaded(frame).map, expected)


def test_bundled_transformer_matches_the_cpu(load_detector, photo):
    expected = saledge.load("mcsnet-vit", backend="cpu", size=192, threads=1)(photo).map
    assert expected.std() > 50
    with load_detector("mcsnet-vit", size=192) as loaded:
        assert_close(loaded, loaded(photo).map, expected)
