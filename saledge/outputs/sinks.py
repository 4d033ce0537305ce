"""Writing rendered results: to an image file, a video file, or JSON in a file or on stdout."""

import json
import os
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import cv2
from numpy.typing import NDArray

from saledge.core.files import stage_atomic_write, write_atomically
from saledge.core.versioned import FileFormat
from saledge.detection.saliency import Saliency
from saledge.media.frame import Frame
from saledge.media.image.reading import ICC_COLOUR_SPACE
from saledge.media.image.writing import ALPHA_SUFFIXES, WRITABLE_SUFFIXES, write_image
from saledge.media.planes import iterate_tiles
from saledge.media.source_names import classify_source
from saledge.outputs.jobs import Job
from saledge.outputs.registry import Content, OutputKind, Renderer

if TYPE_CHECKING:
    from saledge.media.video.writer import VideoWriter
    from saledge.tracking.tracker import StreamResult

RESULT_FORMAT = FileFormat()
JSON_PREFIX = b'{"format_version": %d, "source": ' % RESULT_FORMAT.version
JSON_SUFFIXES = (".jsonl", ".json")
IMAGE_OUTPUT_SUFFIXES = {
    "grey": WRITABLE_SUFFIXES,
    "colour": WRITABLE_SUFFIXES,
    "alpha": ALPHA_SUFFIXES,
    "json": (".json",),
}
"""By content type. The first suffix is the default."""

_stdout_lock = threading.Lock()


def get_video_suffixes(content: Content) -> tuple[str, ...]:
    """The first suffix is the default."""
    from saledge.media.video.writer import ENCODINGS

    return JSON_SUFFIXES if content == "json" else tuple(ENCODINGS[content])


def is_saledge_json(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(JSON_PREFIX)) == JSON_PREFIX
    except OSError:
        return False


def _format_record(job: Job, renderer: Renderer, result: Saliency, **frame_fields: Any) -> str:
    header = RESULT_FORMAT.to_table({"source": job.name, **frame_fields})
    size = {"width": result.source.width, "height": result.source.height}
    return json.dumps(header | size | renderer.render(result))


def write_image_result(job: Job, renderer: Renderer, result: Saliency) -> None:
    if job.output_path is None:
        with _stdout_lock:
            print(_format_record(job, renderer, result), flush=True)
    elif renderer.kind.content == "json":
        write_atomically(job.output_path, f"{_format_record(job, renderer, result)}\n".encode())
    else:
        frame = renderer.render(result)
        write_image(job.output_path, *_convert_for_image_file(frame, result.source, renderer.kind))


def _convert_for_image_file(
    frame: Frame, source: Frame, kind: OutputKind
) -> tuple[NDArray[Any], bytes | None]:
    """Return pixels for `write_image`, with the source's alpha and ICC profile where they apply."""
    if kind.content == "grey":
        return frame.pixels, None
    profile = source.icc_profile
    # A grey ICC profile is valid only in a grey file.
    is_grey_profile = profile is not None and profile[ICC_COLOUR_SPACE] == b"GRAY"
    if kind.content == "alpha":
        rgba = _convert_in_place(frame.pixels, cv2.COLOR_BGRA2RGBA)
        return rgba[:, :, 2:] if is_grey_profile else rgba, profile
    pixels = _convert_in_place(frame.to_bgr(), cv2.COLOR_BGR2RGB)
    if source.pixel_format == "bgra" and not kind.uses_background:
        pixels = cv2.merge([pixels, cv2.extractChannel(source.pixels, 3)])
    return pixels, None if is_grey_profile else profile


def _convert_in_place(pixels: NDArray[Any], conversion: int) -> NDArray[Any]:
    """Convert tile by tile: OpenCV's in-place conversion first copies the whole image."""
    for box in iterate_tiles(*pixels.shape[:2]):
        pixels[box] = cv2.cvtColor(pixels[box], conversion)
    return pixels


class VideoSink:
    """Encodes a stream's results. The file is opened on the first one."""

    def __init__(self, job: Job, renderer: Renderer) -> None:
        self._job, self._renderer = job, renderer
        self._writer: VideoWriter | None = None

    def write(self, result: "StreamResult") -> None:
        self._writer = self._writer or self._open_writer(result)
        self._writer.write(self._renderer.render(result), result.timestamp_s)

    def _open_writer(self, result: "StreamResult") -> "VideoWriter":
        from saledge.media.video.writer import VideoWriter

        source, path, content = self._job.source, self._job.output_path, self._renderer.kind.content
        assert path is not None and content != "json"
        # The audio is copied by opening the source again, which a named pipe does not allow.
        audio_file = Path(source) if os.path.isfile(source) else None  # noqa: PTH113
        audio_source = source if classify_source(source) == "url" else audio_file
        return VideoWriter(path, content, result.video_info, audio_source)

    def close(self) -> None:
        if self._writer:
            self._writer.close(not self._job.is_interrupted)


class JsonLinesSink:
    """Writes one line for each of a stream's results. The file is opened on the first one."""

    def __init__(self, job: Job, renderer: Renderer) -> None:
        self._job, self._renderer = job, renderer
        self._stack = ExitStack()
        self._file: TextIO | None = None

    def write(self, result: "StreamResult") -> None:
        line = _format_record(
            self._job,
            self._renderer,
            result,
            index=result.index,
            timestamp_s=round(result.timestamp_s, 6),
            dropped=result.dropped,
        )
        try:
            self._file = self._file or self._open_file()
            print(line, file=self._file, flush=self._job.output_path is None)
        except OSError:
            # `stage_atomic_write` raises an OutputError and deletes the partial file.
            with self._stack:
                raise

    def _open_file(self) -> TextIO:
        if self._job.output_path is None:
            return sys.stdout
        temporary_path = self._stack.enter_context(stage_atomic_write(self._job.output_path))
        return self._stack.enter_context(temporary_path.open("w", encoding="utf-8"))

    def close(self) -> None:
        self._stack.close()
