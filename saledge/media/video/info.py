"""The metadata of a video stream."""

from dataclasses import dataclass
from fractions import Fraction

UNSPECIFIED = 2
"""FFmpeg's value for a colour tag that is not set."""


@dataclass(frozen=True)
class VideoInfo:
    """A source's metadata, for progress reports and for encoding an output that matches it."""

    rate: Fraction = Fraction(30)
    """Frames per second."""
    time_base: Fraction = Fraction(1, 90000)
    frame_count: int | None = None
    """From the header, so it may be wrong."""
    orientation: int = 1
    """The EXIF orientation that was applied to the stored frames."""
    pixel_aspect: Fraction | None = None
    colorspace: int = UNSPECIFIED
    color_primaries: int = UNSPECIFIED
    color_trc: int = UNSPECIFIED
    color_range: int = 0
    has_audio: bool = False
    origin_s: Fraction = Fraction(0)
    """The offset that was subtracted from the source's timestamps."""
