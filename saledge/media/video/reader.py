"""Decoding of files and network streams with PyAV."""

import os
import threading
import time
from collections.abc import Generator, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import cv2
from av.container import InputContainer
from av.video.stream import VideoStream

from saledge.core.errors import InputError
from saledge.media.frame import Frame
from saledge.media.source_names import classify_source, redact_source_name
from saledge.media.video.frames import FrameConverter, get_orientation
from saledge.media.video.info import UNSPECIFIED, VideoInfo

FORMATS_WITH_DURATION = {"mov", "matroska", "avi", "flv", "mxf"}
"""These containers store their duration, so a shorter stream means a truncated file."""
DURATION_TOLERANCE_S = 0.25
PLAYBACK_TOLERANCE_S = 1.0
"""A network recorder may round a playback's duration to whole seconds."""
TS_PACKET_SIZES = (188, 192, 204)
"""MPEG-TS stores no duration, but a complete file's size is a multiple of its packet size."""
PLAYLIST_FORMATS = {"hls", "dash"}
LENIENT_METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
"""For `av.open`. PyAV before 19, which JetPack 6 is limited to, rejects tags that are not UTF-8."""

Pictures = Iterator[av.VideoFrame]


def open_input(source: str | Path, timeout_s: float) -> InputContainer:
    """Open a file (a Path) or a URL (a str)."""
    options = {}
    if isinstance(source, str):
        options = {"rtsp_transport": "tcp", "fpsprobesize": "0", "analyzeduration": "1000000"}
    try:
        return av.open(
            # FFmpeg would parse a relative path such as `12:30.mp4` as a protocol.
            source if isinstance(source, str) else str(source.absolute()),
            options=options,
            timeout=timeout_s if isinstance(source, str) else None,
            **LENIENT_METADATA_OPTIONS,
        )
    except av.FFmpegError as error:
        reason = _describe_error(error)
        if isinstance(source, str) and isinstance(error, av.EOFError):
            reason = "the server closed the connection, or timed out"
    # Raised outside the handler, since PyAV's error contains the URL's credentials.
    raise InputError(f"cannot open {redact_source_name(source)}: {reason}")


def _describe_error(error: av.FFmpegError) -> str:
    if isinstance(error, av.ExitError):
        return "it timed out"
    if isinstance(error, av.InvalidDataError | av.EOFError):
        return "it is not a video, or is truncated before its index"
    return str(error.strerror)


class VideoReader:
    """A file or a URL. It implements the `Source` protocol structurally. A file is never live."""

    can_reconnect = True
    supports_depth = reuses_buffers = False
    video_info = VideoInfo()
    damage: str | None = None

    def __init__(self, source: str | os.PathLike[str], live: bool | None, timeout_s: float) -> None:
        self.name, self.live, self._timeout_s = redact_source_name(source), live, timeout_s
        self._location: str | Path = os.fspath(source)
        if classify_source(source) != "url":
            if not os.path.exists(source):  # noqa: PTH110 (as in classify_source)
                raise InputError(f"cannot read {self.name}: no such file")
            self._location, self.live = Path(source), False

    def read_frames(
        self, stop: threading.Event
    ) -> Generator[tuple[Frame, float | None], None, None]:
        start_s = time.monotonic()
        with open_input(self._location, self._timeout_s) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or stream.codec_context is None:
                raise InputError(f"{self.name} has no decodable video stream")
            if self.live is None:
                self.live = _is_unbounded(container)
            # Each frame thread adds one frame of latency. Half the cores are left for inference.
            stream.codec_context.thread_type = "SLICE" if self.live else "AUTO"  # type: ignore[assignment]
            stream.codec_context.thread_count = min(8, max(1, cv2.getNumberOfCPUs() // 2))
            pictures = self._decode_pictures(container, stream, stop)
            if self.live and _get_format_name(container) in PLAYLIST_FORMATS:
                pictures = _pace_pictures(pictures, stop)
            elif self.live:
                pictures = _skip_backlog(pictures, time.monotonic() - start_s)
            yield from self._convert_pictures(pictures, container, stream)

    def _decode_pictures(
        self, container: InputContainer, stream: VideoStream, stop: threading.Event
    ) -> Pictures:
        position_s, is_corrupt, last_picture_s = 0.0, False, time.monotonic()
        # MP4 stores a duration for each track. A timecode track is one packet that spans the file.
        has_track_duration = _get_format_name(container) == "mov"
        duration_s = (container.duration or 0) / av.time_base
        if has_track_duration:
            duration_s = float((stream.duration or 0) * (stream.time_base or 0))
        try:
            for packet in container.demux():
                if stop.is_set():
                    return
                is_video = packet.stream_index == stream.index
                is_corrupt |= packet.is_corrupt
                if packet.time_base and (is_video or not has_track_duration):
                    end_ticks = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                    position_s = max(position_s, float(end_ticks * packet.time_base))
                if self.live and time.monotonic() - last_picture_s > self._timeout_s:
                    raise InputError(
                        f"{self.name} sent packets, but no video frame within "
                        f"timeout_s={self._timeout_s:g}"
                    )
                if not (is_video and packet.size):
                    continue
                try:
                    pictures = stream.decode(packet)
                except av.FFmpegError:
                    pictures, is_corrupt = [], True
                for picture in pictures:
                    is_corrupt |= picture.is_corrupt
                    yield picture
                    last_picture_s = time.monotonic()
        except av.FFmpegError as error:
            self.damage = f"could not be read to its end ({_describe_error(error)})"
        if self.live:
            # Reconnecting to a recording that has reached its duration would replay it.
            has_ended = duration_s and abs(position_s - duration_s) < PLAYBACK_TOLERANCE_S
            self.can_reconnect = not has_ended
            return
        try:
            yield from stream.decode(None)
        except av.FFmpegError:
            is_corrupt = True
        self.damage = self.damage or _describe_damage(container, position_s, duration_s, is_corrupt)

    def _convert_pictures(
        self, pictures: Pictures, container: InputContainer, stream: VideoStream
    ) -> Iterator[tuple[Frame, float | None]]:
        """Yield upright frames. Unless the source is live, the timestamps strictly increase."""
        converter, last_s, tick_s = None, None, _to_fraction(stream.time_base)
        format_name = _get_format_name(container)
        for picture in pictures:
            if converter is None:
                self.video_info = _read_video_info(container, stream, picture, bool(self.live))
                converter = FrameConverter(self.video_info.orientation)
            interval_s = 1 / self.video_info.rate
            # AVI stores no presentation timestamps, and FFmpeg's estimates are wrong with B-frames.
            ticks = picture.dts if format_name == "avi" else picture.pts
            time_s = None if ticks is None else ticks * tick_s - self.video_info.origin_s
            if self.live:  # the MJPEG demuxer synthesises its timestamps
                time_s = None if format_name == "mpjpeg" else time_s
            elif time_s is not None and last_s is not None and 0 <= last_s - time_s < interval_s:
                time_s = last_s + tick_s  # `interval_s` could stay ahead of a variable frame rate
            elif time_s is None or (last_s is not None and time_s <= last_s):
                time_s = Fraction(0) if last_s is None else last_s + interval_s
            last_s = time_s
            yield converter.to_frame(picture), None if time_s is None else float(time_s)


def _to_fraction(rational: Any) -> Fraction:
    """Convert a PyAV rational. An unset one becomes 0."""
    return Fraction(rational or 0)


def _get_format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def _is_unbounded(container: InputContainer) -> bool:
    """A file on a web server has a duration or a size, and must not drop frames."""
    format_name = _get_format_name(container)
    if format_name in ("rtsp", "rtp", "sdp", "mpjpeg"):
        return True
    return not container.duration and (
        format_name in PLAYLIST_FORMATS or (container.size or 0) <= 0
    )


def _skip_backlog(pictures: Pictures, open_duration_s: float) -> Pictures:
    """Skip the stale pictures that were buffered while the stream was being opened."""
    deadline_s = time.monotonic() + open_duration_s
    first_s = None
    for picture in pictures:
        if picture.time is None or time.monotonic() > deadline_s:
            yield picture
            break
        first_s = picture.time if first_s is None else first_s
        if picture.time - first_s >= open_duration_s:
            yield picture
            break
    yield from pictures


def _pace_pictures(pictures: Pictures, stop: threading.Event) -> Pictures:
    """Yield in real time. Otherwise only the last frame of each playlist segment would be kept."""
    offset_s = None
    for picture in pictures:
        if picture.time is not None:
            now_s = time.monotonic()
            if offset_s is None or abs(picture.time + offset_s - now_s) > 1:
                offset_s = now_s - picture.time
            stop.wait(picture.time + offset_s - now_s)
        yield picture


def _describe_damage(
    container: InputContainer, position_s: float, duration_s: float, is_corrupt: bool
) -> str | None:
    format_name = _get_format_name(container)
    if format_name in FORMATS_WITH_DURATION and position_s < duration_s - DURATION_TOLERANCE_S:
        return f"is truncated at {position_s:.2f} s of {duration_s:.2f} s"
    if format_name == "mpegts" and (size := container.size or 0) > 0:
        is_corrupt |= all(size % packet_size for packet_size in TS_PACKET_SIZES)
    return "is corrupt or truncated, and some frames may be missing" if is_corrupt else None


def _read_video_info(
    container: InputContainer, stream: VideoStream, first_picture: av.VideoFrame, live: bool
) -> VideoInfo:
    rate = _to_fraction(stream.guessed_rate or stream.average_rate or 30)
    if rate > 240:  # at a variable frame rate, `guessed_rate` is the clock frequency
        rate = _to_fraction(stream.average_rate or 30)
    estimated_frame_count = round((container.duration or 0) / av.time_base * rate)
    # A broadcast clock has an arbitrary origin, which would delay the output's start by hours.
    is_broadcast = container.format.flags & av.format.Flags.ts_discont.value  # type: ignore[operator]
    is_rgb = first_picture.format.is_rgb
    return VideoInfo(
        rate=rate,
        time_base=_to_fraction(None if live else stream.time_base) or VideoInfo.time_base,
        frame_count=None if live else stream.frames or estimated_frame_count or None,
        orientation=get_orientation(first_picture),
        pixel_aspect=_to_fraction(stream.sample_aspect_ratio) or None,
        colorspace=UNSPECIFIED if is_rgb else first_picture.colorspace,
        color_primaries=first_picture.color_primaries,
        color_trc=first_picture.color_trc,
        color_range=0 if is_rgb else first_picture.color_range,
        has_audio=bool(container.streams.audio) and not live,
        origin_s=Fraction(container.start_time or 0, av.time_base) if is_broadcast else Fraction(0),
    )
