"""Live streams, against a real server. Nothing here is timed: a loaded machine only slows it."""

import json
import logging
import re
import signal
import subprocess
import sys
import time
import traceback
from contextlib import closing
from itertools import islice

import pytest

from saledge import InputError
from tests.media.clips import read_clip, read_frame_index
from tests.streaming.rtsp import MEDIAMTX, PASSWORD, TIMEOUT_S, Camera, Server, wait_until
from tests.streaming.test_stream import get_saledge_threads

pytestmark = pytest.mark.skipif(
    not MEDIAMTX, reason="needs the RTSP server mediamtx (conda-forge) on PATH or in $MEDIAMTX"
)


@pytest.fixture
def server(tmp_path):
    rtsp_server = Server(tmp_path)
    yield rtsp_server
    rtsp_server.kill()


@pytest.fixture
def camera(server):
    with closing(Camera(server.get_url())) as publisher:
        yield publisher


def format_exception_chain(error):
    chain = [error]
    while chain[-1].__cause__ or chain[-1].__context__:
        chain.append(chain[-1].__cause__ or chain[-1].__context__)
    return "".join(traceback.format_exception(error)) + repr(chain)


def test_the_server_listens_on_loopback_only(server, camera):
    listeners = re.findall("listener opened on (.*)", server.read_log())
    assert listeners == [f"{server.address} (TCP/RTSP)"]


def test_a_slow_consumer_drops_frames_and_receives_their_count(server, camera, brightness_detector):
    observations = []
    for result in islice(brightness_detector.stream(server.get_url(), timeout_s=TIMEOUT_S), 4):
        observations.append((read_frame_index(result.frame), result.index, result.dropped))
        target = len(camera.captured_s) + 15
        wait_until(lambda: len(camera.captured_s) >= target)  # noqa: B023
    stamped_indices, indices, dropped = zip(*observations, strict=True)
    assert stamped_indices[-1] - stamped_indices[0] >= 30  # with a queue, this would be 3
    assert indices[-1] - indices[0] == stamped_indices[-1] - stamped_indices[0]
    assert [index - lost for index, lost in zip(indices, dropped, strict=True)] == [0, 1, 2, 3]


def test_leaving_the_loop_ends_the_session(server, camera, brightness_detector):
    for _ in brightness_detector.stream(server.get_url(), timeout_s=TIMEOUT_S):
        break
    assert not get_saledge_threads()
    wait_until(lambda: "destroyed" in server.read_log())


def test_the_stream_reconnects_after_a_server_restart(server, camera, brightness_detector, caplog):
    caplog.set_level(logging.DEBUG)
    with closing(brightness_detector.stream(server.get_url(), reconnect_s=120)) as results:
        before = next(results)
        server.kill()
        wait_until(lambda: len(caplog.records) >= 3)
        restarted_at = len(camera.captured_s)
        server.start()
        after = next(result for result in results if read_frame_index(result.frame) >= restarted_at)
    assert after.index > before.index
    assert after.timestamp_s - before.timestamp_s >= 0.3
    assert re.findall(r"again in ([\d.]+) s", caplog.text)[:3] == ["0.1", "0.2", "0.4"]
    assert PASSWORD not in caplog.text


def test_a_reconnection_timeout_is_an_error(server, camera, brightness_detector):
    with pytest.raises(InputError, match=f"lost rtsp://{server.address}/camera") as caught:
        for _ in brightness_detector.stream(server.get_url(), reconnect_s=0.3):
            server.kill()
    assert PASSWORD not in format_exception_chain(caught.value)
    assert not get_saledge_threads()


def test_a_stalled_camera_times_out_without_blocking_others(server, camera, brightness_detector):
    failed, healthy = [], []
    sources = {"silent": server.get_url(), "healthy": server.get_url("other")}
    timeouts = {"timeout_s": 5, "reconnect_s": 0}
    with closing(Camera(sources["healthy"])):
        for result in brightness_detector.stream(
            sources, on_error=lambda *args: failed.append(args), **timeouts
        ):
            camera.paused |= result.key == "silent"
            if camera.paused and result.key == "healthy":
                healthy.append(len(failed))
            if sum(healthy) >= 3:
                break
    assert [key for key, _ in failed] == ["silent"]
    assert healthy.count(0) >= 5


def test_an_authentication_error_redacts_the_password(server, camera, brightness_detector):
    url = server.get_url(password="wr0ng" + PASSWORD)
    with pytest.raises(InputError, match="401") as caught:
        next(brightness_detector.stream(url, timeout_s=TIMEOUT_S))
    assert PASSWORD not in format_exception_chain(caught.value)


@pytest.mark.parametrize(("output", "stop"), [("json", signal.SIGTERM), ("blur", signal.SIGINT)])
def test_an_interrupted_recording_is_valid_and_contains_no_password(
    server, camera, tmp_path, output, stop
):
    out = tmp_path / "out"
    main = "import sys; from saledge.cli.app import main; sys.exit(main())"
    options = ["-o", out, "--output", output, "--size", "160", "--backend", "cpu"]
    command = [sys.executable, "-c", main, "predict", server.get_url(), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: any(out.glob(".*")))
            time.sleep(0.3)
            process.send_signal(stop)
            messages = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    (written,) = out.iterdir()
    assert process.returncode == 130
    assert "stopped early" in messages
    assert PASSWORD.encode() not in (messages + written.name).encode() + written.read_bytes()
    if output == "json":
        lines = [json.loads(line) for line in written.read_text().splitlines()]
        assert lines[-1]["source"] == f"rtsp://{server.address}/camera"
    else:
        times = read_clip(written).times
        assert times and times == sorted(set(times))
