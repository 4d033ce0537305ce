import gc
import http.server
import itertools
import threading
import time
import weakref
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from saledge import InputError, SaledgeError
from saledge.streaming.source import DamagedVideoWarning
from tests.media.clips import (
    draw_frame,
    get_square_x,
    read_frame_index,
    write_clip,
)
from tests.streaming.rtsp import TIMEOUT_S, wait_until

pytestmark = pytest.mark.filterwarnings("error")


def get_saledge_threads():
    """Staging threads belong to other tests' open GPU detectors, and test_pipeline checks them."""
    return [
        thread
        for thread in threading.enumerate()
        if thread.name.startswith("saledge") and thread.name != "saledge-staging"
    ]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "clip.mp4", 40)


def test_stream_results_match_single_calls(detector, clip):
    for result in islice(detector.stream(clip, smooth=False), 3):
        assert result.source.pixel_format == "i420"
        assert np.array_equal(result.map, detector(result.source).map)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_file_yields_every_frame_with_its_own_mask(brightness_detector, clip, smooth):
    results = []
    for result in brightness_detector.stream(clip, smooth):
        time.sleep(0.002)
        results.append(result)
    assert [read_frame_index(result.frame) for result in results] == list(range(40))
    for index, result in enumerate(results):
        assert (result.index, result.dropped) == (index, 0)
        assert result.timestamp_s == pytest.approx(index * 1001 / 30000)
        (item,) = result.objects()
        assert item.centroid_xy[0] == pytest.approx(get_square_x(index) + 15.5, abs=1)
    assert {result.objects()[0].id for result in results[:24]} == {1}
    assert results[3].objects(0.8)[0].id == 1


@pytest.mark.parametrize("name", ["truncated.mp4", "truncated.mkv", "truncated.ts"])
def test_a_truncated_file_yields_its_frames_and_warns(brightness_detector, tmp_path, name):
    path = write_clip(tmp_path / name, 90, options={"movflags": "faststart"} if "4" in name else {})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 | 1])
    with pytest.warns(DamagedVideoWarning, match="truncated"):
        indices = [read_frame_index(result.frame) for result in brightness_detector.stream(path)]
    assert 20 < len(indices) < 90
    assert indices[:20] == list(range(20))


def test_truncation_is_detected_with_a_timecode_track(brightness_detector, tmp_path):
    clip_options = {"options": {"movflags": "faststart"}, "metadata": {"timecode": "01:00:00:00"}}
    path = write_clip(tmp_path / "truncated.mov", 40, **clip_options)
    assert len(list(brightness_detector.stream(path))) == 40
    with av.open(str(path)) as source:
        assert source.streams.data
        packet_offset = [packet.pos for packet in source.demux(video=0)][20]
    path.write_bytes(path.read_bytes()[:packet_offset])
    with pytest.warns(DamagedVideoWarning, match="truncated at"):
        assert len(list(brightness_detector.stream(path))) == 20


def test_a_list_may_contain_a_video_with_an_unlisted_suffix(brightness_detector, clip, tmp_path):
    (tmp_path / "clip.lrv").write_bytes(clip.read_bytes())
    assert {result.key for result in brightness_detector.stream([clip, tmp_path / "clip.lrv"])} == {
        0,
        1,
    }


def test_a_url_passed_as_a_frame_is_redacted_in_the_error(brightness_detector):
    with pytest.raises(InputError, match=r"^rtsp://camera\.example/live is a URL") as caught:
        brightness_detector("rtsp://admin:SECRET@camera.example/live")
    assert caught.value.__context__ is None


@pytest.mark.parametrize("content", [b"", b"not a video" * 99])
def test_the_error_for_a_non_video_names_the_file(brightness_detector, tmp_path, content):
    (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(InputError, match=r"bad\.mp4: it is not a video"):
        next(brightness_detector.stream(tmp_path / "bad.mp4"))


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("missing.mp4", {}, "no such file"),
        (None, {}, "got NoneType"),
        (draw_frame(0), {}, "shape"),
        ([draw_frame(0)], {"fps": 0}, "fps"),
        ([draw_frame(0)], {"reconnect_s": -1}, "reconnect_s"),
        ([draw_frame(0), None], {}, "failed read"),
    ],
)
def test_errors_name_the_invalid_argument(brightness_detector, source, keywords, message):
    with pytest.raises(InputError, match=message):
        list(brightness_detector.stream(source, **keywords))
    assert not get_saledge_threads()


def test_an_iterable_accepts_depth_and_format_options(brightness_detector):
    nv12 = np.full((144, 160), 128, np.uint8)
    nv12[16:48, 8:40] = 235
    pairs = [(nv12, np.full((48, 80), 1500, np.uint16))] * 3
    results = list(brightness_detector.stream(pairs, pixel_format="nv12", fps=10))
    assert [result.timestamp_s for result in results] == [0, 0.1, 0.2]
    assert [result.objects()[0].distance_m for result in results] == [1.5] * 3


def test_a_reused_buffer_is_copied(brightness_detector):
    def refill_buffer(buffer=np.empty((96, 160, 3), np.uint8)):  # noqa: B008
        for index in range(20):
            buffer[:] = draw_frame(index)
            yield buffer

    assert [
        read_frame_index(result.frame)
        for result in list(brightness_detector.stream(refill_buffer()))
    ] == [*range(20)]


def test_an_iterators_error_is_raised_after_the_preceding_frames(brightness_detector):
    def read_failing_source():
        yield from map(draw_frame, range(3))
        raise KeyError("from the iterator")

    results = brightness_detector.stream(read_failing_source())
    assert len(list(islice(results, 3))) == 3
    with pytest.raises(KeyError, match="from the iterator"):
        next(results)


def test_a_live_iterable_keeps_only_the_newest_frame(brightness_detector):
    resume, all_sent = threading.Event(), threading.Event()

    def read_camera():
        yield draw_frame(0)
        resume.wait(TIMEOUT_S)
        yield from map(draw_frame, range(1, 10))
        all_sent.set()

    results = brightness_detector.stream(read_camera(), live=True, timeout_s=TIMEOUT_S)
    assert next(results).index == 0
    resume.set()
    all_sent.wait(TIMEOUT_S)
    assert [(read_frame_index(r.frame), r.index, r.dropped) for r in results] == [(9, 9, 8)]


def test_a_live_iterable_that_hangs_is_an_error(brightness_detector):
    release = threading.Event()

    def read_camera():
        yield draw_frame(0)
        release.wait(TIMEOUT_S)

    errors = []
    on_error = lambda _, error: (errors.append(str(error)), release.set())  # noqa: E731
    list(brightness_detector.stream(read_camera(), live=True, timeout_s=0.2, on_error=on_error))
    assert len(errors) == 1 and "sent no frame" in errors[0]


def test_prefetching_is_bounded_and_frames_are_released(brightness_detector):
    frame_counter = itertools.count()
    frames = (draw_frame(next(frame_counter)) for _ in itertools.count())
    with closing(brightness_detector.stream(frames)) as results:
        first = weakref.ref(next(results).source.pixels)
        time.sleep(0.1)
        assert next(frame_counter) < 12
        for _ in islice(results, 20):
            pass
        gc.collect()
        assert first() is None


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads Linux's list of open files")
def test_breaking_out_leaks_no_thread_or_file_descriptor(brightness_detector, clip):
    closed = []

    def read_infinite_source():
        try:
            yield from map(draw_frame, itertools.count())
        finally:
            closed.append(True)

    frames = read_infinite_source()
    for _ in brightness_detector.stream({"file": clip, "frames": frames}):
        break
    assert closed and not get_saledge_threads()
    assert clip.resolve() not in [link.resolve() for link in Path("/proc/self/fd").iterdir()]


def test_stop_ends_a_stream_that_is_waiting(brightness_detector):
    stop = threading.Event()

    def read_stalling_source():
        yield draw_frame(0)
        stop.wait(TIMEOUT_S)
        time.sleep(0.3)
        yield draw_frame(1)

    results = brightness_detector.stream(read_stalling_source(), stop=stop)
    next(results)
    threading.Timer(0.05, stop.set).start()
    assert list(results) == []
    assert not get_saledge_threads()


def test_a_closed_detector_ends_its_stream(brightness_detector, clip):
    with pytest.raises(SaledgeError, match="closed"):
        for _ in brightness_detector.stream(clip):
            brightness_detector.close()
    assert not get_saledge_threads()


def test_several_sources_are_batched_and_keep_their_own_state(brightness_detector, clip):
    results = []
    for result in brightness_detector.stream([clip, str(clip), clip]):
        time.sleep(0.001)
        results.append(result)
    for key in range(3):
        source_results = [result for result in results if result.key == key]
        assert [read_frame_index(result.frame) for result in source_results] == list(range(40))
        assert {result.objects()[0].id for result in source_results[:24]} == {1}
    assert max(brightness_detector.runner.batch_sizes) > 1


def test_a_stalled_source_does_not_block_others(brightness_detector, clip):
    release = threading.Event()

    def read_stalled_source():
        release.wait(TIMEOUT_S)
        yield draw_frame(0)

    results = brightness_detector.stream({"stalled": read_stalled_source(), "file": clip})
    assert [result.key for result in islice(results, 40)] == ["file"] * 40
    release.set()
    assert [result.key for result in results] == ["stalled"]


def test_a_slow_consumer_gets_fresh_results_in_round_robin_order(brightness_detector):
    sent = dict.fromkeys("abc", 0)

    def read_camera(key):
        for sent[key] in itertools.count():
            yield draw_frame(sent[key])
            time.sleep(0.005)

    keys, indices_at_request = [], dict(sent)
    for result in islice(
        brightness_detector.stream({key: read_camera(key) for key in sent}, live=True), 9
    ):
        assert result.index >= indices_at_request[result.key] - 1
        keys.append(result.key)
        time.sleep(0.1)
        indices_at_request = dict(sent)
    assert set(keys[3:6]) == set(keys[6:]) == set("abc")


class FakeCapture:
    """A mock camera that returns five frames and is then unplugged."""

    def __init__(self, opened, *_):
        self.remaining_count = 0 if opened else 5
        opened.append(self)
        self.released = False

    def isOpened(self):
        return self.remaining_count > 0

    def get(self, _):
        return 30.0

    def read(self):
        self.remaining_count -= 1
        return (
            (True, draw_frame(self.remaining_count)) if self.remaining_count >= 0 else (False, None)
        )

    def release(self):
        self.released = True


def test_an_unplugged_camera_is_retried_and_is_then_an_error(brightness_detector, monkeypatch):
    opened, results = [], []
    monkeypatch.setattr(cv2, "VideoCapture", partial(FakeCapture, opened))
    with pytest.raises(InputError, match="lost camera 0"):
        results.extend(brightness_detector.stream(0, reconnect_s=0.3))
    assert results[-1].index == 4
    assert len(opened) > 1 and all(capture.released for capture in opened)


def test_a_pipeline_needs_gstreamer_and_may_end(brightness_detector, monkeypatch):
    pipeline = "filesrc location=clip.mp4 ! decodebin ! videoconvert ! appsink"
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: False)
    with pytest.raises(InputError, match="has no GStreamer"):
        brightness_detector.stream(pipeline)
    monkeypatch.setattr(cv2.videoio_registry, "hasBackend", lambda _: True)
    monkeypatch.setattr(cv2, "VideoCapture", partial(FakeCapture, []))
    assert [result.index for result in brightness_detector.stream(pipeline)] == list(range(5))


@contextmanager
def serve_http(directory):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            if self.path != "/mjpeg":
                return super().do_GET()
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for index in itertools.count():
                jpeg = cv2.imencode(".jpg", draw_frame(index))[1].tobytes()
                header = (
                    f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                )
                self.wfile.write(header.encode() + jpeg + b"\r\n")
                sent.append(index)
                time.sleep(0.01)

    sent = []
    handler = partial(Handler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *_: None  # ignore client disconnects
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()


def test_a_file_over_http_drops_nothing(brightness_detector, tmp_path):
    write_clip(tmp_path / "clip.mkv", 30)
    with serve_http(tmp_path) as (url, _):
        indices = [
            read_frame_index(result.frame)
            for result in brightness_detector.stream(f"{url}/clip.mkv")
        ]
    assert indices == list(range(30))


def test_a_live_source_that_reaches_its_stated_end_is_not_replayed(brightness_detector, tmp_path):
    write_clip(tmp_path / "clip.mkv", 30)
    with serve_http(tmp_path) as (url, _):
        results = islice(brightness_detector.stream(f"{url}/clip.mkv", live=True), 31)
        indices = [result.index for result in results]
    assert indices and max(indices) < 30


def test_mjpeg_over_http_is_live(brightness_detector, tmp_path):
    with (
        serve_http(tmp_path) as (url, sent),
        closing(brightness_detector.stream(f"{url}/mjpeg")) as results,
    ):
        first = next(results)
        target = len(sent) + 30
        wait_until(lambda: len(sent) > target)
        second = next(results)
    assert (
        read_frame_index(second.frame) - read_frame_index(first.frame)
        == second.index - first.index
        > 5
    )


def test_a_live_playlist_is_paced_in_real_time(brightness_detector, tmp_path):
    write_clip(tmp_path / "0.ts", 60)
    (tmp_path / "live.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n0.ts\n")
    with serve_http(tmp_path) as (url, _):
        started = time.monotonic()
        for result in brightness_detector.stream(f"{url}/live.m3u8"):
            if result.index >= 15:
                assert time.monotonic() - started > 0.45
                break


def test_a_view_of_a_frame_outlives_its_result(brightness_detector, clip):
    views, copies = [], []
    for result in brightness_detector.stream(clip):
        if result.index % 5 == 0:
            views.append(result.source.pixels[16:48])
            copies.append(views[-1].copy())
    assert np.array_equal(views, copies)
