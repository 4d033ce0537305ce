import struct
import sys
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from saledge import InputError
from saledge.media.frame import as_frame
from saledge.media.image import reading as images
from saledge.media.image.reading import find_images, read_image
from saledge.media.image.writing import encode_png


@pytest.fixture
def bgr(photo):
    return cv2.resize(photo, (96, 64), interpolation=cv2.INTER_AREA)


@pytest.fixture
def pillow_image(bgr):
    return Image.fromarray(bgr[:, :, ::-1])


def create_exif(orientation):
    tags = Image.Exif()
    tags[images.ORIENTATION_TAG] = orientation
    return tags


@pytest.mark.parametrize(
    ("name", "mode", "options", "tolerance"),
    [
        ("a.JPG", "RGB", {"quality": 98, "progressive": True, "subsampling": 0}, 2),
        ("a.jpg", "CMYK", {"quality": 98}, 2),
        ("a.tif", "CMYK", {}, 0),
        ("a.tif", "CMYK", {"icc_profile": bytes(16) + b"RGB " + bytes(108)}, 0),
        ("a.png", "RGB", {"exif": b"Exif\0\0not really"}, 0),
        ("a.webp", "RGB", {"exif": b"Exif\0\0II*\0", "lossless": True}, 0),
        ("a.tiff", "RGB", {"compression": "tiff_lzw"}, 0),
        ("a.webp", "RGB", {"lossless": True}, 0),
        ("webp with wrong suffix.jpg", "RGB", {"format": "WEBP", "lossless": True}, 0),
        ("фото 写真.v2.png", "RGBA", {}, 0),
        ("a.png", "P", {}, 5),
        ("a.gif", "P", {}, 5),
        ("a.bmp", "RGB", {}, 0),
    ],
)
def test_every_file_format_decodes_to_the_reference_image(
    tmp_path, pillow_image, bgr, name, mode, options, tolerance
):
    (pillow_image.quantize() if mode == "P" else pillow_image.convert(mode)).save(
        tmp_path / name, **options
    )
    assert cv2.absdiff(read_image(tmp_path / name), bgr).mean() <= tolerance


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("is_grey", [False, True])
def test_16_bits_are_scaled_and_not_clipped(tmp_path, bgr, suffix, is_grey):
    pixels = bgr[:, :, 1] if is_grey else bgr
    cv2.imwrite(str(tmp_path / f"a{suffix}"), pixels * np.uint16(257))
    assert np.array_equal(as_frame(tmp_path / f"a{suffix}").pixels, pixels)


@pytest.mark.parametrize("mode", ["P", "L", "LA", "I;16"])
def test_transparency_is_read_in_any_mode(tmp_path, mode):
    image = Image.new(mode, (3, 2))
    image.save(tmp_path / "a.png", **({} if mode == "LA" else {"transparency": 0}))
    frame = as_frame(tmp_path / "a.png")
    assert frame.pixel_format == "bgra"
    assert not frame.pixels[:, :, 3].any()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_image_and_depth(
    tmp_path, pillow_image, orientation, suffix
):
    path = tmp_path / f"a{suffix}"
    pillow_image.save(path)
    stored = Image.open(path).convert("RGB")
    pillow_image.save(path, exif=create_exif(orientation))
    depth = np.asarray(stored)[:, :, 1] * np.uint16(20)
    Image.fromarray(depth).save(tmp_path / "plain.png")
    Image.fromarray(depth).save(tmp_path / "tagged.png", exif=create_exif(orientation))
    stored.getexif()[images.ORIENTATION_TAG] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    oriented_depths = [upright[:, :, 1] * np.uint16(20)] if orientation > 4 else []
    for given_depth in (depth, tmp_path / "plain.png", tmp_path / "tagged.png", *oriented_depths):
        frame = as_frame(path, given_depth)
        assert np.array_equal(frame.pixels[:, :, ::-1], upright)
        assert np.array_equal(frame.depth, upright[:, :, 1] * np.uint16(20))
    with Image.open(path) as opened:
        assert np.array_equal(as_frame(opened).pixels, upright)


def test_heic_is_decoded_or_the_error_names_the_package(tmp_path, pillow_image, bgr, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(pillow_image).save(tmp_path / "a.HEIC", quality=95, chroma=444)
    assert cv2.absdiff(read_image(tmp_path / "a.HEIC"), bgr).mean() < 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match="pip install pillow-heif"):
        read_image(tmp_path / "a.HEIC")


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif", ".bmp"])
@pytest.mark.parametrize("fraction", [0, 0.01, 0.6])
@pytest.mark.filterwarnings("ignore")
def test_truncated_file_error_names_the_file(tmp_path, pillow_image, suffix, fraction):
    path = tmp_path / f"cut{suffix}"
    pillow_image.save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"cannot read .*cut{suffix}"):
        read_image(path)


def test_float_pixels_are_rejected(tmp_path):
    Image.new("F", (4, 4)).save(tmp_path / "a.tif")
    with pytest.raises(InputError, match="8 or 16 bits"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("side", [17_000, 60_000])
@pytest.mark.filterwarnings("ignore:Image size")
def test_oversized_image_is_rejected_from_its_header(tmp_path, side):
    data = bytearray(encode_png(np.zeros((1, 1), np.uint8)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(InputError, match="limit of 268,435,456"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
@pytest.mark.filterwarnings("error")
def test_pillow_pixel_limit_is_raised_temporarily_and_restored(
    tmp_path, pillow_image, monkeypatch, suffix
):
    assert images.MAX_PIXELS > 16320 * 12240
    pillow_image.save(tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(tmp_path / f"a{suffix}").shape == (64, 96, 3)
    assert Image.MAX_IMAGE_PIXELS == 100


def test_find_images_skips_hidden_and_non_image_files(tmp_path):
    for name in ["b.JPG", "x/y/a.b.png", "notes.txt", "._b.JPG", ".git/c.png", "d.jpg/Thumbs.db"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_images(tmp_path) == [tmp_path / "b.JPG", tmp_path / "x/y/a.b.png"]


def test_cmyk_is_converted_by_its_profile(tmp_path):
    # A printer's profile by which all four inks give black, and fewer give L* 50: grey 119.
    ramp = bytes(range(256))
    table = (
        b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + struct.pack(">9i", *[65536, 0, 0, 0] * 2, 65536)
    )
    table += ramp * 4 + bytes([128] * 3 * 15 + [0, 128, 128]) + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    Image.new("CMYK", (2, 2), (255, 0, 0, 0)).save(tmp_path / "a.tif", icc_profile=profile)
    frame = as_frame(tmp_path / "a.tif")
    assert np.abs(frame.pixels.astype(int) - 119).max() <= 2
    assert frame.icc_profile is None


def test_raw_file_preview_is_rejected(pillow_image, tmp_path):
    pillow_image.save(tmp_path / "a.dng", "TIFF", tiffinfo={images.SUBFILE_TYPE_TAG: 1})
    with pytest.raises(InputError, match="camera raw"):
        read_image(tmp_path / "a.dng")


@given(st.integers(1, 40), st.integers(1, 40), st.sampled_from(["L", "RGB", "RGBA"]), st.data())
def test_strip_copy_matches_exif_transpose(height, width, mode, data):
    noise = np.random.default_rng(0).bytes(height * width * len(mode))
    image = Image.frombytes(mode, (width, height), noise)
    image.getexif()[images.ORIENTATION_TAG] = data.draw(st.integers(1, 8))
    upright = np.asarray(ImageOps.exif_transpose(image))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "STRIP_ROWS", data.draw(st.integers(1, 9)))
        patch.setattr(images, "STRIP_PIXELS", 1)
        patch.setattr(Image, "MAX_IMAGE_PIXELS", 1)
        rgb, reordered = (images.from_pillow(image, as_bgr=bgr).pixels for bgr in (False, True))
    assert np.array_equal(rgb, upright)
    assert np.array_equal(
        reordered, upright if mode == "L" else upright[..., [2, 1, 0, 3][: len(mode)]]
    )


def test_a_png_with_megabytes_of_metadata_is_read(tmp_path, pillow_image, bgr):
    limit, text = PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.PngInfo()
    text.add_text("XML:com.adobe.xmp", "x" * 3 * limit, zip=True)
    pillow_image.save(tmp_path / "a.png", pnginfo=text)
    assert np.array_equal(read_image(tmp_path / "a.png"), bgr)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.parametrize(("size", "message"), [((0, 5), "empty"), ((20, 20), "more pixels")])
def test_a_pillow_image_is_checked_before_it_is_decoded(monkeypatch, size, message):
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    image = Image.new("RGB", size)
    monkeypatch.setattr(image, "load", None)
    with pytest.raises(InputError, match=message):
        as_frame(image)
