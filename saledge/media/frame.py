"""A frame: pixels in any format and optional depth, validated once at construction."""

import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media import pixel_formats
from saledge.media.arrays import get_dtype_name, get_shape, is_array, is_on_gpu, to_host
from saledge.media.depth import as_depth, check_depth_scale, get_metres_per_unit, has_aspect_ratio
from saledge.media.image import reading as images
from saledge.media.pixel_formats import Matrix, PixelFormat
from saledge.media.resize import MAX_SAMPLES, count_axis_samples
from saledge.media.source_names import classify_source, redact_source_name


@dataclass(frozen=True, eq=False)
class Frame:
    """References its arrays without copying, and validates them against the format."""

    pixels: Any
    """uint8, on the host or a GPU, in OpenCV's shape for `pixel_format`."""
    pixel_format: PixelFormat = "bgr"
    matrix: Matrix = "bt601"
    full_range: bool = False
    depth: Any = None
    """Raw (h, w) uint8, uint16 or float at the frame's aspect ratio, on the host or a GPU."""
    depth_scale: float | None = None
    """Metres per unit of `depth`, or None for its dtype's default."""
    icc_profile: bytes | None = field(default=None, repr=False)
    height: int = field(init=False)
    width: int = field(init=False)

    def __post_init__(self) -> None:
        if not is_array(self.pixels):
            raise InputError(f"pixels must be a uint8 array, got {type(self.pixels).__name__}")
        if get_dtype_name(self.pixels) != "uint8":
            raise InputError(
                f"the frame has dtype {get_dtype_name(self.pixels)}: pass uint8 pixels in 0..255"
            )
        height, width = pixel_formats.get_frame_size(get_shape(self.pixels), self.pixel_format)
        if height * width > images.MAX_PIXELS:
            raise InputError(images.format_size_error(f"frame size {width}x{height}"))
        if self.matrix not in ("bt601", "bt709"):
            raise InputError(f"matrix must be bt601 or bt709, got {self.matrix!r}")
        check_depth_scale(self.depth_scale)
        object.__setattr__(self, "height", height)
        object.__setattr__(self, "width", width)
        if self.depth is not None:
            object.__setattr__(self, "depth", as_depth(self.depth))
            if not has_aspect_ratio(self.depth, height, width):
                rows, columns = get_shape(self.depth)
                raise InputError(
                    f"depth is {columns}x{rows} and the frame is {width}x{height}: register depth "
                    "to the colour frame, so that they have the same aspect ratio"
                )

    @property
    def on_gpu(self) -> bool:
        return is_on_gpu(self.pixels)

    @property
    def metres_per_unit(self) -> float | None:
        """The unit of `depth`, or None where it is absent or relative."""
        return None if self.depth is None else get_metres_per_unit(self.depth, self.depth_scale)

    def to_bgr(self) -> NDArray[np.uint8]:
        """uint8 (H, W, 3) BGR on the host. It may be `pixels` itself: copy it before drawing."""
        return pixel_formats.to_bgr(
            to_host(self.pixels), self.pixel_format, self.matrix, self.full_range
        )


def prepare_image(frame: Frame, size: int, max_samples: int = MAX_SAMPLES) -> NDArray[np.uint8]:
    """The network's input: uint8 (size, size, 3) RGB. Alpha is ignored."""
    samples = count_axis_samples(frame.height, frame.width, size, max_samples)
    return pixel_formats.to_rgb_square(
        to_host(frame.pixels), frame.pixel_format, frame.matrix, frame.full_range, size, samples
    )


def as_frame(
    source: Any,
    depth: Any = None,
    *,
    pixel_format: PixelFormat = "bgr",
    matrix: Matrix = "bt601",
    full_range: bool = False,
    depth_scale: float | None = None,
) -> Frame:
    """Convert an array, a path, a Pillow image or a Frame. `depth` may be any of the first three.

    The format keywords apply only to arrays. A Frame keeps its own format and `depth_scale`.
    """
    if isinstance(source, Frame):
        if depth is None and (source.depth is None or source.depth_scale or not depth_scale):
            return source
        depth = source.depth if depth is None else _load_depth(depth)[0]
        return replace(source, depth=depth, depth_scale=source.depth_scale or depth_scale)
    if isinstance(source, str) and classify_source(source) == "url":
        raise InputError(
            f"{redact_source_name(source)} is a URL, not a frame: use detector.stream()"
        )
    if isinstance(source, str | os.PathLike):
        return _create_frame_from_image(images.decode_image(source), depth, depth_scale)
    if is_pillow_image(source):
        with images.wrap_read_errors("the Pillow image"):
            image = images.from_pillow(source)
        return _create_frame_from_image(image, depth, depth_scale)
    if not is_array(source):
        actual = "None, as from a failed read" if source is None else type(source).__name__
        raise InputError(f"frame must be a uint8 array, a path or a Pillow image, got {actual}")
    if not is_on_gpu(source) and get_dtype_name(source) == "uint8":
        source = to_host(source)
        if pixel_format == "gray" and source.shape[2:] == (1,):
            source = source[:, :, 0]
    return Frame(source, pixel_format, matrix, full_range, _load_depth(depth)[0], depth_scale)


def _create_frame_from_image(
    image: images.DecodedImage, depth: Any, depth_scale: float | None
) -> Frame:
    depth, orientation = _load_depth(depth)
    if depth is not None and orientation == 1 and image.orientation != 1:
        # Depth with no EXIF orientation is aligned with the stored pixels, unless only the
        # upright image has its aspect ratio.
        oriented_depth = images.apply_orientation(to_host(as_depth(depth)), image.orientation)
        if has_aspect_ratio(oriented_depth, *image.pixels.shape[:2]):
            depth = oriented_depth
    return Frame(
        image.pixels,
        image.pixel_format,
        depth=depth,
        depth_scale=depth_scale,
        icc_profile=image.icc_profile,
    )


def _load_depth(depth: Any) -> tuple[Any, int]:
    """Return an array or None, and the EXIF orientation that was applied."""
    if isinstance(depth, str | os.PathLike):
        return images.read_oriented_depth(Path(depth))
    if is_pillow_image(depth):
        with images.wrap_read_errors("the Pillow depth image"):
            return images.depth_from_pillow(depth)
    return depth, 1


def is_pillow_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, getattr(pillow, "Image", ()))
