"""The registry that maps a source's name to its `Source` class."""

import os
from pkgutil import resolve_name

from saledge.media.source_names import classify_source
from saledge.streaming.source import Source

SOURCE_CLASSES = {
    "file": "saledge.media.video.reader:VideoReader",
    "url": "saledge.media.video.reader:VideoReader",
    "camera": "saledge.streaming.capture:CaptureSource",
    "pipeline": "saledge.streaming.capture:CaptureSource",
}
"""Each key is a result of `classify_source`, or a lower-case URL scheme such as "realsense://".

A scheme takes precedence over "url". Each value is "module:Class". The class is imported on first
use, and constructed as `Class(name, live, timeout_s)`.
"""


def create_source(
    name: str | int | os.PathLike[str], live: bool | None, timeout_s: float
) -> Source:
    """Construct the source for `name`. It is not opened until `read_frames` is iterated."""
    kind = classify_source(name)
    scheme = str(name).partition("://")[0].lower() + "://"
    key = scheme if kind == "url" and scheme in SOURCE_CLASSES else kind
    source: Source = resolve_name(SOURCE_CLASSES[key])(name, live, timeout_s)
    return source
