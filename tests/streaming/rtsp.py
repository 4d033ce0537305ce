"""A real RTSP server on loopback, and a camera that publishes numbered frames to it."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress

import av

from tests.media.clips import draw_frame

MEDIAMTX = shutil.which(os.environ.get("MEDIAMTX", "mediamtx"))
PASSWORD = "hunter2secret"
TIMEOUT_S = 60


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


class Server:
    """mediamtx with one listener: RTSP over TCP on 127.0.0.1."""

    def __init__(self, directory):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        disabled_services = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
        permissions = [{"action": "publish"}, {"action": "read"}]
        settings = dict.fromkeys(disabled_services, False) | {
            "rtspAddress": self.address,
            "readTimeout": f"{TIMEOUT_S}s",
            "rtspTransports": ["tcp"],
            "authInternalUsers": [{"user": "admin", "pass": PASSWORD, "permissions": permissions}],
            "paths": {"all_others": {}},
        }
        self._settings_path, self._log_path = directory / "mediamtx.yml", directory / "mediamtx.log"
        self._settings_path.write_text(json.dumps(settings))
        self.start()

    def get_url(self, path="camera", password=PASSWORD):
        return f"rtsp://admin:{password}@{self.address}/{path}"

    def read_log(self):
        return self._log_path.read_text()

    def start(self):
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen([MEDIAMTX, self._settings_path], stdout=log)
        wait_until(lambda: "listener opened" in self.read_log() or self._process.poll() is not None)
        assert self._process.poll() is None, self.read_log()

    def kill(self):
        self._process.kill()
        self._process.wait()


class Camera:
    """Publishes `draw(n)` as H.264 in real time, and again after each server restart."""

    def __init__(self, url, draw=draw_frame, fps=30):
        self.captured_s = {}
        """For each frame index, the time at which it was passed to the encoder."""
        self.paused = False
        self._url, self._draw, self._fps = url, draw, fps
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run_publisher, daemon=True)
        self._thread.start()
        wait_until(lambda: len(self.captured_s) > 3)

    def close(self):
        self._stop.set()
        self._thread.join()

    def _run_publisher(self):
        while not self._stop.is_set():
            options = {"rtsp_transport": "tcp"}
            with suppress(av.FFmpegError), av.open(self._url, "w", "rtsp", options) as output:
                self._publish_frames(output)
            self._stop.wait(0.05)

    def _publish_frames(self, output):
        height, width = self._draw(0).shape[:2]
        options = {"preset": "ultrafast", "tune": "zerolatency", "g": "10"}
        video = output.add_stream("libx264", self._fps, options, width=width, height=height)
        output.start_encoding()
        started, tick = time.monotonic(), 0
        while not self._stop.is_set():
            index = len(self.captured_s)
            frame = av.VideoFrame.from_ndarray(self._draw(index), "bgr24")
            frame = frame.reformat(format="yuv420p")
            frame.pts = tick = max(tick + 1, int((time.monotonic() - started) * self._fps))
            self._stop.wait(started + tick / self._fps - time.monotonic())
            if not self.paused:
                self.captured_s[index] = time.monotonic()
                output.mux(video.encode(frame))
