"""The pipeline's own logic, around a network whose output is known."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from saledge.backends.gpu import pipeline, results, staging
from saledge.core.errors import BackendError
from tests.backends.gpu.plane_network import assert_is_map_of, create_plane_backend
from tests.emulation.fake_cupy import Machine
from tests.kernels.inputs import LAYOUTS, create_noise_frame


def create_mixed_frames(count):
    formats = ("bgr", "rgba", "gray", "i420", "yuyv")
    return [
        create_noise_frame(n, 20 + 6 * n, 64 - 2 * (n % 9), formats[n % 5], LAYOUTS[n % 4])
        for n in range(count)
    ]


def assert_maps_match(backend, frames):
    for prediction, frame in zip(backend.run(frames), frames, strict=True):
        assert_is_map_of(prediction.compute_map(), frame)


@pytest.fixture(params=["discrete", "integrated"])
def backend(cupy, request):
    backend, _ = create_plane_backend()
    # Any GPU can write mapped memory, so both routes are checked on every one.
    backend.gpu.integrated = request.param == "integrated"
    yield backend
    backend.close()


def test_batch_accepts_mixed_sizes_and_formats(backend):
    assert_maps_match(backend, create_mixed_frames(19))


def test_a_large_frame_is_staged_in_bands(backend):
    backend._pipeline._staging._band_bytes = 1000
    assert_maps_match(
        backend, [create_noise_frame(0, 101, 77, layout="padded"), create_noise_frame(1, 2, 900)]
    )


def test_staging_works_without_worker_threads(backend):
    backend._pipeline._staging._band_bytes = 1000
    backend._pipeline._staging._workers.stop()
    assert_maps_match(backend, [create_noise_frame(0, 101, 77)])


def test_worker_error_is_raised_after_all_tasks_finish():
    both_started, finished = threading.Barrier(2, timeout=30), []

    def run_task(_):
        both_started.wait()
        if threading.current_thread().name == "saledge-staging":
            time.sleep(0.05)
            finished.append(True)
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        staging.WorkerPool(1, lambda: None).run_tasks(run_task, range(2))
    assert finished


def test_closing_ends_the_staging_threads(cupy):
    before = set(threading.enumerate())
    backend, _ = create_plane_backend()
    backend._pipeline._staging._band_bytes = 1000
    assert_maps_match(backend, [create_noise_frame(0, 101, 77)])
    workers = set(threading.enumerate()) - before
    backend.close()
    for worker in workers:
        worker.join(30)
    assert [worker.is_alive() for worker in workers] == [False, False]


def test_a_pinned_frame_is_read_in_place_before_the_call_returns(backend, monkeypatch):
    frame = create_noise_frame(0, 40, 50)
    with backend.gpu.activate():
        pixels = backend.gpu.allocate_pinned(frame.pixels.nbytes).reshape(frame.pixels.shape)
    pixels[:] = frame.pixels
    assert_maps_match(backend, [replace(frame, pixels=pixels[::-1, 3:])])
    monkeypatch.delattr(staging.Staging, "_upload_band")
    (prediction,) = backend.run([replace(frame, pixels=pixels)])
    pixels[:] = 0
    assert_is_map_of(prediction.compute_map(), frame)


def test_the_caller_may_reuse_a_frame_as_soon_as_the_call_returns(backend):
    frames = [create_noise_frame(seed, 40, 50) for seed in range(3)]
    shared, predictions = replace(frames[0], pixels=frames[0].pixels.copy()), []
    for frame in frames:
        shared.pixels[:] = frame.pixels
        predictions += backend.run([shared])
    for prediction, frame in zip(predictions, frames, strict=True):
        assert_is_map_of(prediction.compute_map(), frame)


def test_maps_and_their_views_stay_valid(backend):
    frames = [create_noise_frame(seed, 40, 50) for seed in range(2 * results.MAX_LEASES)]
    views = [backend.run([frame])[0].compute_map()[::-1] for frame in frames]
    for view, frame in zip(views, frames, strict=True):
        assert view.flags.writeable
        assert_is_map_of(view[::-1], frame)


@pytest.mark.parametrize("closed", [True, False])
def test_results_outlive_the_backend(cupy, closed):
    backend, _ = create_plane_backend()
    frame = create_noise_frame(0, 32, 32)
    (prediction,) = backend.run([frame])
    if closed:
        backend.close()
        backend.close()
        with pytest.raises(BackendError, match="closed"):
            backend.run([frame])
    del backend
    gc.collect()
    for actual in (
        prediction.get_coarse_map(),
        prediction.compute_map(),
        prediction.compute_gpu_map().get(),
    ):
        assert_is_map_of(actual, frame)


def test_four_threads_never_mix_results(backend):
    def run_frame(frame):
        for _ in range(5):
            assert_maps_match(backend, [frame])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_frame, create_mixed_frames(8)))


def test_batch_pairs_each_depth_map_with_its_frame(cupy):
    backend, _ = create_plane_backend((1, 3), with_depth=True)
    random = np.random.default_rng(0)
    frames = [
        replace(create_noise_frame(0, 30, 40), depth=random.uniform(0, 200, shape).astype(dtype))
        for shape, dtype in [((30, 40), np.uint16), ((15, 20), np.float32), ((3, 4), np.uint8)]
    ]
    assert_maps_match(backend, frames)


@pytest.mark.parametrize(
    ("batches", "count", "built_batches"),
    [((1, 4, 8), 2, [1]), ((1, 4, 8), 3, [1, 4]), ((1, 4, 8), 9, [1, 8]), ((4,), 6, [4])],
)
def test_only_the_networks_that_a_batch_needs_are_made(cupy, batches, count, built_batches):
    backend, networks = create_plane_backend(batches)
    for _ in range(2):
        assert_maps_match(backend, create_mixed_frames(count))
    assert networks.built_batches == built_batches


def test_engine_batch_may_exceed_the_launch_limit(cupy):
    assert_maps_match(
        create_plane_backend((40,))[0], [create_noise_frame(seed, 8, 8) for seed in range(40)]
    )


def test_batch_is_split_at_the_pinned_memory_limit(cupy, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_STAGED_BYTES", 1000)
    backend, networks = create_plane_backend()
    assert_maps_match(backend, create_mixed_frames(8))
    assert networks.built_batches == [1]


def test_a_batched_network_that_disagrees_is_rejected(cupy):
    backend, networks = create_plane_backend()
    build_network = networks.build_network

    def create_broken_network(batch):
        network = build_network(batch)
        network.saliency = network.saliency._replace(address=network.cues.address)
        return network

    networks.build_network = create_broken_network
    with pytest.raises(BackendError, match="batches of 4 disagrees"):
        backend.run(create_mixed_frames(4))
    assert_maps_match(backend, create_mixed_frames(1))


@pytest.mark.parametrize("source_indices", [(0, 0, 0, 0), (0, 1, 0, 1), (1, 2, 3, 0)])
def test_a_batched_network_that_mixes_up_its_frames_is_rejected(cupy, source_indices):
    backend, networks = create_plane_backend()
    build_network = networks.build_network

    def create_broken_network(batch):
        network = build_network(batch)

        def enqueue(stream):
            for index, source_index in enumerate(source_indices):
                source = network.cues.get_slice(source_index)
                target = network.saliency.get_slice(index)
                backend.gpu.copy(target.address, source.address, target.nbytes)

        network.enqueue = enqueue
        return network

    networks.build_network = create_broken_network
    with pytest.raises(BackendError, match="batches of 4 disagrees"):
        backend.run(create_mixed_frames(4))


def test_stages_are_timed(backend):
    stages = backend.time_stages(create_mixed_frames(2))
    assert list(stages) == ["upload", "prepare", "network", "upsample", "download"]
    assert min(stages.values()) >= 0
    assert backend.get_device_memory_bytes() > 0


def test_nothing_is_allocated_once_the_largest_frame_has_been_seen(emulated_cupy):
    backend, _ = create_plane_backend()
    frames = create_mixed_frames(12)
    for frame in frames:
        assert_maps_match(backend, [frame])
    before = Machine.allocations
    for frame in reversed(frames):
        assert_maps_match(backend, [frame])
    assert Machine.allocations == before


def test_caller_streams_do_not_grow_the_pool(emulated_cupy):
    backend, _ = create_plane_backend()
    assert_maps_match(backend, create_mixed_frames(1))
    before = Machine.allocations
    with (stream := emulated_cupy.cuda.Stream()):
        assert_maps_match(backend, create_mixed_frames(1))
        assert emulated_cupy.cuda.get_current_stream() is stream
    assert Machine.allocations == before


def test_an_integrated_gpu_copies_the_frame_once_and_writes_the_map_in_place(
    emulated_cupy, monkeypatch
):
    monkeypatch.setattr(Machine, "integrated", True)
    backend, _ = create_plane_backend()
    before = Machine.copied_bytes
    assert_maps_match(backend, [create_noise_frame(0, 90, 120)])
    assert Machine.copied_bytes - before == 90 * 120 * 3
