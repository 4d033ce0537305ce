"""Writing image files, atomically."""

import struct
from pathlib import Path

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from saledge.core.errors import OutputError
from saledge.core.files import stage_atomic_write, write_atomically

ALPHA_SUFFIXES = (".png", ".webp", ".tif", ".tiff")
WRITABLE_SUFFIXES = (*ALPHA_SUFFIXES, ".jpg", ".jpeg", ".bmp")

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
"""By number of channels."""
PNG_FILTER_UP = 2
SOFTWARE_TEXT = b"Software\0saledge"
BAND_BYTES = 1 << 18


def write_image(path: Path, pixels: NDArray[np.uint8], icc_profile: bytes | None = None) -> None:
    """Write uint8 (H, W) grey, or (H, W, C) grey + alpha, RGB or RGBA, in the suffix's format."""
    if path.suffix.lower() == ".png":
        write_atomically(path, encode_png(pixels, icc_profile))
        return
    from PIL import Image

    image = Image.fromarray(pixels)
    if image.mode == "RGBA" and path.suffix.lower() not in ALPHA_SUFFIXES:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    with stage_atomic_write(path) as temporary_path:
        try:
            image.save(temporary_path, icc_profile=icc_profile or b"", quality=95)
        except ValueError as error:
            raise OutputError(f"cannot write {path}: {error}") from error


def encode_png(pixels: NDArray[np.uint8], icc_profile: bytes | None = None) -> bytes:
    """Encode a PNG with the Up filter and ISA-L's deflate.

    The library encoders are too slow. On one x86-64 core, a 1080p cutout takes 3 ms here, 22 ms
    in `cv2.imencode` and 28 ms in Pillow at level 1; an RGB image takes 19, 65 and 108 ms.
    Inference takes 19 ms, and the cutout's file is 12% larger than OpenCV's.
    """
    height, width = pixels.shape[:2]
    rows = pixels.reshape(height, -1)
    header = struct.pack(">IIBBxxx", width, height, 8, PNG_COLOUR_TYPES[rows.shape[1] // width])
    parts = [PNG_SIGNATURE, *_pack_chunk(b"IHDR", header), *_pack_chunk(b"tEXt", SOFTWARE_TEXT)]
    if icc_profile:
        parts += _pack_chunk(b"iCCP", b"ICC profile\0\0" + isal_zlib.compress(icc_profile))
    deflate = isal_zlib.compressobj(level=2)
    step = max(1, BAND_BYTES // rows.shape[1])
    filtered = np.full((step, 1 + rows.shape[1]), PNG_FILTER_UP, np.uint8)
    for top in range(0, height, step):
        band = rows[top : top + step]
        filtered[0, 1:] = band[0] - rows[top - 1] if top else band[0]
        np.subtract(band[1:], band[:-1], out=filtered[1 : len(band), 1:])
        if data := deflate.compress(filtered[: len(band)].data):
            parts += _pack_chunk(b"IDAT", data)
    return b"".join([*parts, *_pack_chunk(b"IDAT", deflate.flush()), *_pack_chunk(b"IEND", b"")])


def _pack_chunk(kind: bytes, data: bytes) -> list[bytes]:
    checksum = isal_zlib.crc32(data, isal_zlib.crc32(kind))
    return [struct.pack(">I4s", len(data), kind), data, struct.pack(">I", checksum)]


def is_saledge_png(path: Path) -> bool:
    """Whether `encode_png` wrote this file."""
    try:
        with path.open("rb") as file:
            return SOFTWARE_TEXT in file.read(64)
    except OSError:
        return False
