"""Encoding of frames, on a background thread, with the source's timing and metadata."""

import queue
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from saledge.core.errors import OutputError
from saledge.core.files import stage_atomic_write
from saledge.media.frame import Frame
from saledge.media.video.audio import AudioCopier
from saledge.media.video.frames import BT709, BT2020, build_display_matrix, restore_orientation
from saledge.media.video.info import UNSPECIFIED, VideoInfo
from saledge.media.video.reader import LENIENT_METADATA_OPTIONS

Content = Literal["colour", "grey", "alpha"]

QUEUE_CAPACITY = 4
COMMENT = "Made by saledge"
SMPTE170M = 6
AV_FORMATS = {"i420": "yuv420p", "bgr": "bgr24", "bgra": "bgra", "gray": "gray"}


@dataclass(frozen=True)
class Encoding:
    codec: str
    pixel_format: str
    options: dict[str, str] = field(default_factory=dict)


_VP9_OPTIONS = {"deadline": "realtime", "cpu-used": "6", "row-mt": "1"}
_PRORES_OPTIONS = {"profile": "4444", "global_quality": str(4 * 118)}
"""A fixed quantiser of 4, in FFmpeg's unit, avoids the encoder's search for each slice's."""
_H264 = Encoding("libx264", "yuv420p", {"preset": "veryfast", "crf": "20"})
_LOSSLESS_H264 = Encoding("libx264", "gray", {"preset": "ultrafast", "qp": "0"})
ENCODINGS: dict[Content, dict[str, Encoding]] = {
    "colour": {
        **dict.fromkeys((".mp4", ".mov", ".mkv"), _H264),
        ".webm": Encoding("libvpx-vp9", "yuv420p", {**_VP9_OPTIONS, "crf": "28"}),
    },
    # Maps and masks are data, so they are encoded losslessly.
    "grey": {".mp4": _LOSSLESS_H264, ".mov": _LOSSLESS_H264, ".mkv": Encoding("ffv1", "gray")},
    "alpha": {
        ".mov": Encoding("prores_ks", "yuva444p10le", _PRORES_OPTIONS),
        ".mkv": Encoding("ffv1", "bgra"),
        ".webm": Encoding("libvpx-vp9", "yuva420p", {**_VP9_OPTIONS, "crf": "28"}),
    },
}
"""Keyed by content, then by file suffix. The first suffix of each content is the default."""


def get_encoding(path: Path, content: Content) -> Encoding:
    encodings = ENCODINGS[content]
    if path.suffix.lower() not in encodings:
        labels = {"colour": "a video", "grey": "a map or mask", "alpha": "a video with alpha"}
        raise OutputError(f"cannot write {labels[content]} to {path}: use {', '.join(encodings)}")
    return encodings[path.suffix.lower()]


def is_saledge_video(path: Path) -> bool:
    """Whether a `VideoWriter` wrote this MP4 or QuickTime file."""
    try:
        with av.open(str(path.absolute()), format="mov", **LENIENT_METADATA_OPTIONS) as video:
            return video.metadata.get("comment") == COMMENT
    except av.FFmpegError:
        return False


class VideoWriter:
    """Takes upright I420 or BGR frames ("colour"), grey ones ("grey") or BGRA ones ("alpha").

    The file is created atomically on `close`. Audio is copied from `audio_source`, the file (Path)
    or URL (str) that `info` describes.
    """

    def __init__(
        self, path: Path, content: Content, info: VideoInfo, audio_source: str | Path | None = None
    ) -> None:
        self._path, self._info = path, info
        self._encoding = get_encoding(path, content)
        self._audio_source = audio_source if info.has_audio else None
        self._queue: queue.Queue[tuple[Frame, float] | None] = queue.Queue(QUEUE_CAPACITY)
        self._error: Exception | None = None
        self._complete = self._drained = False
        self._thread = threading.Thread(target=self._run_worker, name="saledge-encode", daemon=True)
        self._thread.start()

    def write(self, frame: Frame, timestamp_s: float) -> None:
        if self._error:
            raise self._error
        self._queue.put((frame, timestamp_s))

    def close(self, complete: bool = True) -> None:
        """Finalise the file. Unless `complete`, the audio ends at the last written frame."""
        self._complete = complete
        self._queue.put(None)
        self._thread.join()
        if self._error:
            raise self._error

    def _dequeue_frame(self) -> tuple[Frame, float] | None:
        item = self._queue.get()
        self._drained = item is None
        return item

    def _run_worker(self) -> None:
        try:
            if first_item := self._dequeue_frame():
                with stage_atomic_write(self._path) as temporary_path:
                    self._encode_frames(temporary_path, first_item)
        except av.FFmpegError as error:
            self._error = OutputError(f"cannot write {self._path}: {error.strerror}")
        except Exception as error:
            self._error = error
        while not self._drained:  # otherwise `write` would block on the full queue
            self._dequeue_frame()

    def _encode_frames(self, path: Path, first_item: tuple[Frame, float]) -> None:
        with ExitStack() as stack:
            output = av.open(str(path.absolute()), "w", options=_get_container_options(path))
            stack.callback(_close_ignoring_errors, output)
            output.metadata["comment"] = COMMENT
            encoder = _Encoder(output, self._encoding, self._info, first_item[0])
            audio = None
            if self._audio_source is not None:
                audio = AudioCopier(self._audio_source, output, self._info.origin_s)
                stack.callback(audio.close)
            item: tuple[Frame, float] | None = first_item
            while item:
                if audio:
                    audio.copy_until(item[1])
                output.mux(encoder.encode(*item))
                item = self._dequeue_frame()
            output.mux(encoder.stream.encode(None))
            if audio:
                if self._complete:
                    audio.copy_until(float("inf"))
                audio.flush()
            output.close()


def _close_ignoring_errors(output: OutputContainer) -> None:
    with suppress(av.FFmpegError):  # the first failure is the one to report
        output.close()


def _get_container_options(path: Path) -> dict[str, str]:
    # A start offset is stored in the movie's timescale, which by default would round it to 1 ms.
    return {"movie_timescale": "90000"} if path.suffix.lower() in (".mp4", ".mov") else {}


class _Encoder:
    """One video stream, configured from its first frame."""

    def __init__(
        self, output: OutputContainer, encoding: Encoding, info: VideoInfo, first_frame: Frame
    ) -> None:
        self._info = info
        self._last_pts: int | None = None
        self._reformatter = VideoReformatter()
        self._tags = _get_colour_tags(encoding, info, first_frame)
        size = (first_frame.width, first_frame.height)
        width, height = size[::-1] if info.orientation > 4 else size
        pixel_format = encoding.pixel_format
        if (encoding.codec, pixel_format) == ("libx264", "yuv420p") and (width % 2 or height % 2):
            pixel_format = "yuv444p"  # x264 requires even dimensions for 4:2:0
        add_stream: Any = output.add_stream
        self.stream = add_stream(
            encoding.codec,
            info.rate,
            encoding.options,
            width=width,
            height=height,
            time_base=info.time_base,
            pix_fmt=pixel_format,
            thread_type="AUTO",
            **self._tags,
        )
        if info.pixel_aspect:
            self.stream.codec_context.sample_aspect_ratio = info.pixel_aspect
        if info.orientation != 1:
            self.stream.set_display_matrix(build_display_matrix(info.orientation))

    def encode(self, frame: Frame, timestamp_s: float) -> Any:
        info = self._info
        pixels = restore_orientation(frame.pixels, frame.pixel_format, info.orientation)
        picture = av.VideoFrame.from_numpy_buffer(pixels, AV_FORMATS[frame.pixel_format])
        picture = self._convert_picture(picture, frame)
        pts = round(Fraction(timestamp_s) / info.time_base)
        self._last_pts = pts if self._last_pts is None else max(pts, self._last_pts + 1)
        picture.pts, picture.time_base = self._last_pts, info.time_base
        picture.duration = max(1, round(1 / (info.rate * info.time_base)))
        return self.stream.encode(picture)

    def _convert_picture(self, picture: av.VideoFrame, frame: Frame) -> av.VideoFrame:
        codec, tags = self.stream.codec_context, self._tags
        target_format = (codec.width, codec.height, codec.pix_fmt)
        if (picture.width, picture.height, picture.format.name) != target_format:
            matrix = {BT709: Colorspace.ITU709, BT2020: Colorspace.ITU709}.get(
                tags["colorspace"], Colorspace.ITU601
            )
            color_range = tags["color_range"] or ColorRange.MPEG
            picture = self._reformatter.reformat(
                picture,
                *target_format,
                src_colorspace=matrix,
                dst_colorspace=matrix,
                src_color_range=color_range if frame.pixel_format == "i420" else ColorRange.JPEG,
                dst_color_range=color_range,
            )
        for name, value in tags.items():
            setattr(picture, name, value)
        return picture


def _get_colour_tags(encoding: Encoding, info: VideoInfo, first_frame: Frame) -> dict[str, Any]:
    if encoding.pixel_format == "gray":
        return {"colorspace": UNSPECIFIED, "color_range": ColorRange.JPEG}
    tags = {"color_primaries": info.color_primaries, "color_trc": info.color_trc}
    if encoding.pixel_format == "bgra":
        return {**tags, "colorspace": 0, "color_range": ColorRange.JPEG}
    if first_frame.pixel_format == "i420":  # the source's own planes
        color_range = ColorRange.JPEG if first_frame.full_range else info.color_range
        return {**tags, "colorspace": info.colorspace, "color_range": color_range}
    # Tag the matrix used for the RGB conversion, since players otherwise infer it from the size.
    matrix = SMPTE170M if info.colorspace == UNSPECIFIED else info.colorspace
    return {**tags, "colorspace": matrix, "color_range": ColorRange.MPEG}
