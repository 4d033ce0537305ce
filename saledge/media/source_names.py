"""Classification of video sources by name, and redaction of their credentials."""

import os
import re
from pathlib import Path
from typing import Literal

SourceKind = Literal["file", "url", "camera", "pipeline"]

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Up to the last @, since a pasted password may contain an unescaped @, / or #.
_CREDENTIALS = re.compile(r"(://?).*@", re.DOTALL)
# Cameras also take passwords in the query, or as `password=...` in the path.
_PARAMETERS = re.compile(r"[?#;].*|[^/?#;]*=.*", re.DOTALL)
_PIPELINE_WITHOUT_APPSINK = re.compile(r"\s*\w+\s.*=.*\s!\s", re.DOTALL)


def classify_source(source: str | int | os.PathLike[str]) -> SourceKind:
    if isinstance(source, int):
        return "camera"
    text = os.fspath(source)
    if text.startswith(("/dev/video", "/dev/v4l/")):
        return "camera"
    if _URL.match(text):
        return "url"
    if os.path.exists(text):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return "file"
    if text.isdecimal():
        return "camera"
    return "pipeline" if "!" in text and "appsink" in text else "file"


def is_video(source: object) -> bool:
    """Whether `source` names a video file, a camera, a URL or a GStreamer pipeline."""
    if not isinstance(source, str | int | os.PathLike):
        return False
    if classify_source(source) != "file":
        return True
    path = Path(str(source))
    return path.suffix.lower() in VIDEO_SUFFIXES and not os.path.isdir(path)  # noqa: PTH112


def redact_source_name(source: str | int | os.PathLike[str]) -> str:
    """The name for messages and outputs, without any part that could contain a password."""
    text, kind = str(source), classify_source(source)
    if kind == "camera":
        return f"camera {text}"
    if kind == "file" and os.path.lexists(text):
        return text
    if kind == "pipeline" or _PIPELINE_WITHOUT_APPSINK.match(text):
        parts = re.split(r"\s!\s", re.sub(r""""[^"]*"|'[^']*'""", "", text))
        elements = (re.match(r"\s*([\w/-]*)", part) for part in parts)
        return " ! ".join(element[1] for element in elements if element)
    # A mistyped URL, or one that was normalised by Path(), is classified as a file.
    if kind == "url" or re.search(r"\w\w:/", text):
        if re.search(r"[?=].*@", text):  # the @ may be in the credentials or in a parameter
            return text.split(":/")[0] + "://***"
        return _PARAMETERS.sub("", _CREDENTIALS.sub(r"\1", text))
    return re.sub(r"^[^/]+:[^/\\].*@|\?.*=.*", "", text)
