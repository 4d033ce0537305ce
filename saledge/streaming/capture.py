"""Cameras and GStreamer pipelines, through OpenCV, which supports cameras on every platform."""

import os
import threading
from fractions import Fraction
from typing import Any

import cv2

from saledge.core.errors import InputError
from saledge.media.frame import Frame
from saledge.media.source_names import classify_source, redact_source_name
from saledge.media.video.info import VideoInfo
from saledge.streaming.source import Source, TimedFrames


class CaptureSource(Source):
    supports_depth = reuses_buffers = False

    def __init__(
        self, source: str | int | os.PathLike[str], live: bool | None, timeout_s: float
    ) -> None:
        text = str(source)
        self.name = redact_source_name(source)
        self._arguments: tuple[Any, ...] = (int(text) if text.isdecimal() else text,)
        if classify_source(source) == "pipeline":
            if not cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
                raise InputError(
                    f"cannot open {self.name}: this OpenCV has no GStreamer. Use JetPack's or "
                    "your distribution's OpenCV, or pass a URL or a camera index"
                )
            timeout_ms = round(timeout_s * 1000)
            parameters = [cv2.CAP_PROP_OPEN_TIMEOUT_MSEC, timeout_ms]
            parameters += [cv2.CAP_PROP_READ_TIMEOUT_MSEC, timeout_ms]
            self._arguments = (text, cv2.CAP_GSTREAMER, parameters)
            is_finite = "filesrc" in text or "file://" in text or "num-buffers" in text
            self.live = not is_finite if live is None else live

    def read_frames(self, stop: threading.Event) -> TimedFrames:
        capture = cv2.VideoCapture(*self._arguments)
        try:
            if not capture.isOpened():
                raise InputError(f"cannot open {self.name}: it is disconnected or in use")
            rate = capture.get(cv2.CAP_PROP_FPS)
            if 1 <= rate <= 1000:
                self.video_info = VideoInfo(rate=Fraction(rate).limit_denominator(1001))
            while (pixels := capture.read()[1]) is not None:
                timestamp_s = None if self.live else capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
                yield _wrap_pixels(pixels), timestamp_s
        finally:
            capture.release()


def _wrap_pixels(pixels: Any) -> Frame:
    if pixels.ndim == 2:
        return Frame(pixels, "gray")
    return Frame(pixels, "bgra" if pixels.shape[2] == 4 else "bgr")
