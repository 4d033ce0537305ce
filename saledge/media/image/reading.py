"""Finding and decoding image and depth files."""

import io
import os
import struct
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from numpy.typing import NDArray

from saledge.core.errors import InputError
from saledge.media.depth import as_depth
from saledge.media.pixel_formats import PixelFormat, to_bgr

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 2**28
"""268 megapixels, which is above the 200 of the largest phone photos."""

HEIF_SUFFIXES = frozenset({".heic", ".heif", ".hif"})
IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".tif", ".tiff"),
    *(".bmp", ".gif", ".jp2", ".ppm", ".pgm", ".pnm"),
}
DEPTH_SUFFIXES = IMAGE_SUFFIXES | {".npy", ".pfm", ".mat"}
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "JPEG2000", "PPM", "HEIF")
"""Pillow would also pass a PostScript file, under any name, to Ghostscript."""
HEIF_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
ORIENTATION_TAG = 0x0112
SUBFILE_TYPE_TAG = 0x00FE
"""In a TIFF, its lowest bit marks a reduced copy of another image."""
ICC_COLOUR_SPACE = slice(16, 20)
PILLOW_CONVERSIONS: dict[tuple[str, bool], tuple[PixelFormat, int | None]] = {
    ("L", False): ("gray", None),
    ("L", True): ("gray", None),
    ("RGB", False): ("rgb", cv2.COLOR_RGBA2RGB),
    ("RGB", True): ("bgr", cv2.COLOR_RGBA2BGR),
    ("RGBA", False): ("rgba", None),
    ("RGBA", True): ("bgra", cv2.COLOR_RGBA2BGRA),
}
"""By mode and `as_bgr`: the pixel format and its OpenCV conversion. Pillow pads RGB to 4 bytes."""
STRIP_ROWS, STRIP_PIXELS = 32, 2**18
"""The minimum rows and pixels copied from Pillow at a time."""

_pillow_limit_lock = threading.Lock()


@dataclass(frozen=True)
class DecodedImage:
    """A decoded image, upright."""

    pixels: NDArray[np.uint8]
    pixel_format: PixelFormat
    icc_profile: bytes | None
    orientation: int
    """The EXIF orientation, 1 to 8, that was applied."""


def find_images(
    directory: Path,
    suffixes: Collection[str] = IMAGE_SUFFIXES,
    on_error: Callable[[InputError], object] | None = None,
) -> list[Path]:
    """Return the image files under `directory`, recursively and sorted, except hidden ones.

    The error for an unreadable directory is passed to `on_error` if that is given, else raised.
    """

    def report_error(cause: OSError) -> None:
        error = InputError(f"cannot read the directory {cause.filename}: {cause.strerror}")
        if on_error is None:
            raise error from cause
        on_error(error)

    image_paths = []
    for parent, subdirectories, names in os.walk(directory, onerror=report_error):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        image_paths += [path for path in paths if path.suffix.lower() in suffixes]
    return sorted(image_paths)


def read_image(path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    """An image file as upright uint8 (H, W, 3) BGR."""
    decoded = decode_image(path)
    return to_bgr(decoded.pixels, decoded.pixel_format, "bt601", False)


def decode_image(path: str | os.PathLike[str]) -> DecodedImage:
    """An image file as BGR, BGRA or grey, with its colour profile."""
    with open_image(Path(path)) as image:
        return from_pillow(image, as_bgr=True)


def read_depth(path: str | os.PathLike[str]) -> NDArray[Any]:
    """A depth file as upright (H, W) uint8, uint16 or float, in the file's own unit."""
    return read_oriented_depth(Path(path))[0]


def read_oriented_depth(path: Path) -> tuple[NDArray[Any], int]:
    """`read_depth`, and the EXIF orientation that it applied."""
    if path.suffix.lower() == ".npy":
        with wrap_read_errors(path):
            return np.array(as_depth(np.lib.format.open_memmap(path, mode="r"))), 1
    if path.suffix.lower() == ".mat":
        with wrap_read_errors(path):
            return as_depth(_read_matlab_array(path)), 1
    with open_image(path) as image:
        if len(image.getbands()) == 1 or not any(";16" in str(tile[3]) for tile in image.tile):
            return depth_from_pillow(image)
        # Pillow would keep only 8 of these 16 bits a channel.
        file_orientation, pending_orientation = _load_pixels(image)
        channels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
        return apply_orientation(as_depth(channels), pending_orientation), file_orientation


def _read_matlab_array(path: Path) -> NDArray[Any]:
    """Read the single array of a MATLAB file, the format of NLPR's depth."""
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise InputError(".mat files need `pip install scipy`") from error
    arrays = [value for name, value in loadmat(path).items() if not name.startswith("__")]
    if len(arrays) != 1:
        raise InputError(f"a .mat file must contain 1 variable, the depth map, got {len(arrays)}")
    return np.ascontiguousarray(arrays[0])


def depth_from_pillow(image: "Image") -> tuple[NDArray[Any], int]:
    """Upright (H, W) depth, and the EXIF orientation that was applied."""
    file_orientation, pending_orientation = _load_pixels(image)
    is_single_channel = image.mode in ("L", "F") or image.mode.startswith("I")
    depth = np.asarray(image if is_single_channel else image.convert("RGBA"))
    if image.mode == "I" and depth.min() >= 0 and depth.max() <= 0xFFFF:
        depth = depth.astype(np.uint16)
    return apply_orientation(as_depth(depth), pending_orientation), file_orientation


def from_pillow(image: "Image", *, as_bgr: bool = False) -> DecodedImage:
    """A Pillow image of any mode as RGB, RGBA or grey; or as BGR, BGRA or grey."""
    file_orientation, pending_orientation = _load_pixels(image)
    profile = image.info.get("icc_profile") or None
    if image.mode == "F" or image.mode.startswith("I"):
        image = _reduce_to_8_bits(image)
    elif image.mode in ("CMYK", "LAB"):
        image, profile = _to_srgb(image, profile), None
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    pixel_format, conversion = PILLOW_CONVERSIONS[mode, as_bgr]
    return DecodedImage(
        _copy_oriented_pixels(image, pending_orientation, conversion),
        pixel_format,
        profile,
        file_orientation,
    )


def _copy_oriented_pixels(
    image: "Image", orientation: int, conversion: int | None
) -> NDArray[np.uint8]:
    """Copy in strips: `np.asarray`, rotation and conversion would each copy the whole image."""
    from PIL import Image

    is_transposed, band_count = orientation > 4, len(image.getbands())
    height, width = image.size if is_transposed else image.size[::-1]
    pixels = np.empty((height, width, band_count) if band_count > 1 else (height, width), np.uint8)
    step = max(STRIP_ROWS, STRIP_PIXELS // width)
    for top in range(0, height, step):
        rows, strip = min(step, height - top), image
        if rows < height:  # `crop` would apply the host application's pixel limit again
            start = height - top - rows if orientation in (3, 4, 7, 8) else top
            strip = Image.new(image.mode, (rows, width) if is_transposed else (width, rows), None)
            strip.paste(image, (-start, 0) if is_transposed else (0, -start))
        buffer = strip.tobytes("raw", "RGBX" if band_count == 3 else strip.mode)
        part = np.frombuffer(buffer, np.uint8).reshape(strip.height, strip.width, -1)
        part = apply_orientation(part, orientation)
        if conversion is None:
            pixels[top : top + rows] = part.reshape(rows, *pixels.shape[1:])
        else:
            cv2.cvtColor(part, conversion, pixels[top : top + rows])
    return pixels


def apply_orientation(array: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate and flip the first two axes so that an array with this EXIF orientation is upright."""
    if orientation == 1:
        return array
    flip = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    if array.dtype == np.float16:  # OpenCV 4 does not support float16.
        array = array.astype(np.float32)
    if orientation > 4:
        array = cv2.transpose(array)
    return array if flip is None else cv2.flip(array, flip)


@contextmanager
def open_image(path: Path) -> Iterator["ImageFile"]:
    """Open a file within the pixel limit. Any failure to decode it in the block names the file."""
    from PIL import Image
    from PIL import PngImagePlugin as png

    with wrap_read_errors(path), path.open("rb") as file:
        _load_plugins(file.peek(12)[:12])
        # Pillow's own limits are global, and too low for phone photos and for Photoshop's metadata.
        # They are restored immediately, since the host application may rely on them.
        with _pillow_limit_lock:
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            text_limit, png.MAX_TEXT_CHUNK = png.MAX_TEXT_CHUNK, png.MAX_TEXT_MEMORY
            try:
                image = _open_known_format(file)
                if limit and image.width * image.height > limit:
                    image.load()
            finally:
                Image.MAX_IMAGE_PIXELS, png.MAX_TEXT_CHUNK = limit, text_limit
        yield image


def _open_known_format(file: io.BufferedReader) -> "ImageFile":
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(file, formats=[name for name in PILLOW_FORMATS if name in Image.OPEN])
    except UnidentifiedImageError as error:
        raise InputError("it is not an image in a known format, or it is damaged") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        # Pillow reports the pixel count only in its message: "Image size (N pixels) exceeds ...".
        raise InputError(format_size_error(str(error).partition(" exceeds")[0])) from error
    _check_size(image)
    if image.format == "TIFF" and image.getexif().get(SUBFILE_TYPE_TAG, 0) & 1:
        raise InputError("it opens as a preview, as camera raw files do: export it as JPEG or TIFF")
    return image


def format_size_error(size: str) -> str:
    return f"{size} has more pixels than the limit of {MAX_PIXELS:,}: downscale it first"


def _check_size(image: "Image") -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        size = f"image size {image.width}x{image.height}"
        raise InputError(f"{size} is empty" if 0 in image.size else format_size_error(size))


@contextmanager
def wrap_read_errors(source: Path | str) -> Iterator[None]:
    """Convert any exception in the block to a one-line InputError that names `source`."""
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"cannot read {source}: {reason}") from error


def _load_plugins(header: bytes) -> None:
    from PIL import Image

    Image.preinit()
    if not header.startswith((b"\xff\xd8", b"\x89PNG")):  # Other plugins are slow to import.
        Image.init()
    if header[4:] in HEIF_BRANDS:
        try:
            import pillow_heif
        except ImportError as error:
            raise InputError("HEIC files need `pip install pillow-heif`") from error
        pillow_heif.register_heif_opener()


def _load_pixels(image: "Image") -> tuple[int, int]:
    """Decode, and return the file's orientation and the one still to apply.

    They differ for a TIFF, which Pillow orients itself.
    """
    _check_size(image)
    file_orientation = _get_orientation(image) if image.format == "TIFF" else None
    image.load()
    pending_orientation = _get_orientation(image)
    return file_orientation or pending_orientation, pending_orientation


def _get_orientation(image: "Image") -> int:
    try:
        orientation = image.getexif().get(ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # Viewers also ignore corrupt EXIF data.
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1


def _reduce_to_8_bits(image: "Image") -> "Image":
    from PIL import Image

    grey = np.asarray(image)
    if grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > 0xFFFF:
        raise InputError(
            f"pixels must be unsigned with 8 or 16 bits, got {grey.dtype} in mode {image.mode}"
        )
    reduced = Image.fromarray((grey >> 8).astype(np.uint8))
    if "transparency" in image.info:
        reduced.putalpha(Image.fromarray(grey != image.info["transparency"]))
    return reduced


def _to_srgb(image: "Image", profile: bytes | None) -> "Image":
    if profile is None or profile[ICC_COLOUR_SPACE] != b"CMYK":
        return image.convert("RGB")
    from PIL import ImageCms

    source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
    return ImageCms.buildTransform(source, srgb, image.mode, "RGB").apply(image)
