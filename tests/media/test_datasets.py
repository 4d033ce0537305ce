import numpy as np
import pytest
from PIL import Image

from saledge.core.errors import InputError
from saledge.media.datasets import (
    Sample,
    find_maps,
    find_samples,
    read_mask,
    read_sample,
    select_evenly,
)

MASK = np.zeros((32, 48), bool)
MASK[8:24, 16:32] = True


def touch_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


LAYOUTS = {
    "own": ("images/a.b c.JPG", "masks/a.b c.png", "depths/a.b c.npy"),
    "nested": ("images/day/é.jpg", "masks/day/é.png"),
    "DUTS": ("DUTS-TE-Image/a.jpg", "DUTS-TE-Mask/a.png"),
    "ECSSD": ("images/0001.jpg", "ground_truth_mask/0001.png"),
    "DUT-OMRON": ("DUT-OMRON-image/im005.jpg", "pixelwiseGT-new-PNG/im005.png"),
    "unpacked twice": ("DUT-OMRON-image/DUT-OMRON-image/im005.jpg", "gt/im005.png"),
    "HKU-IS": ("imgs/0004.png", "gt/0004.png"),
    "PASCAL-S": ("datasets/imgs/pascal/1.jpg", "datasets/masks/pascal/1.png"),
    "NJU2K": ("LR/000001_left.jpg", "GT/000001_left.png", "depth/000001_left.jpg"),
    "NLPR": ("RGB/1_02.jpg", "groundtruth/1_02.jpg", "Depth/smoothedDepth/1_02_Depth.mat"),
}
IGNORED_FILES = {
    "own": ("images/notes.txt", "images/._a.b c.JPG", "masks/Thumbs.db"),
    "PASCAL-S": ("datasets/imgs/bruce/1.jpg", "datasets/masks/ft/1.png"),
    "NJU2K": ("LR/000001_right.jpg",),
    "NLPR": ("Depth/rawDepth/1_02_Depth.mat",),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tmp_path, layout):
    touch_files(tmp_path, *LAYOUTS[layout], *IGNORED_FILES.get(layout, ()))
    (sample,) = find_samples(tmp_path)
    assert sample == Sample(sample.name, *(tmp_path / name for name in LAYOUTS[layout]))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["images/b.jpg", "depths/b.png"], r"no mask in .* for .*b\.jpg"),
        (["masks/b.png"], r"no image in .* for .*masks.b\.png"),
        (["images/b.jpg", "masks/b.png"], r"no depth map in .* for .*b\.jpg"),
        (["depths/b.png"], r"no image in .* for .*depths.b\.png"),
        (["images/a.png"], r"a\.jpg and .*a\.png have the same sample name"),
        ([f"images/{n}.jpg" for n in range(8)], r"4\.jpg and 3 more"),
    ],
)
def test_an_unmatched_or_duplicate_file_is_reported(tmp_path, extra, message):
    touch_files(tmp_path, "images/a.jpg", "masks/a.png", "depths/a.png", *extra)
    with pytest.raises(InputError, match=message):
        find_samples(tmp_path)


def test_depth_can_be_ignored(tmp_path):
    touch_files(tmp_path, "images/a.jpg", "masks/a.png", "depths/other.png")
    assert find_samples(tmp_path, with_depth=False)[0].depth is None


def test_training_and_test_splits_are_never_pooled(tmp_path):
    files = [f"DUTS-{split}-{kind}/a.png" for split in ("TE", "TR") for kind in ("Image", "Mask")]
    touch_files(tmp_path / "flat", *files)
    touch_files(tmp_path / "DUTS", *(f"{name[:7]}/{name}" for name in files))
    with pytest.raises(InputError, match="its own directory"):
        find_samples(tmp_path / "flat")
    with pytest.raises(InputError, match=r"did you mean .*DUTS-TE or .*DUTS-TR"):
        find_samples(tmp_path / "DUTS")


def test_every_mask_needs_a_map(tmp_path):
    touch_files(tmp_path, "masks/a.png", "maps/a.jpg", "maps/spare.png")
    with pytest.warns(UserWarning, match=r"not scored, with no mask in .*spare\.png"):
        assert [s.image.name for s in find_maps(tmp_path, tmp_path / "maps")] == ["a.jpg"]
    touch_files(tmp_path, "masks/b.png")
    with pytest.raises(InputError, match=r"no map in .* for .*b\.png"):
        find_maps(tmp_path, tmp_path / "maps")


def test_select_evenly():
    assert select_evenly(range(10), 3) == [0, 3, 6]
    assert select_evenly(range(2), 5) == select_evenly(range(2), None) == [0, 1]


def draw_mask(foreground, background=0, dtype=np.uint8):
    is_foreground = MASK[:, :, None] if np.ndim(foreground) else MASK
    return Image.fromarray(np.where(is_foreground, foreground, background).astype(dtype))


def draw_palette_mask(*colours):
    image = draw_mask(1)
    image.putpalette(colours)
    return image


def fill_box(image, box, colour):
    image.paste(colour, box)
    return image


MASKS = {
    "255.png": draw_mask(255),
    "1.png": draw_mask(1),
    "class.png": draw_mask(7),
    "two shades.png": draw_mask(38),
    "grey background.png": draw_mask(250, 30),
    "bits.png": Image.fromarray(MASK),
    "16-bit.png": draw_mask(65535, 300, np.uint16),
    "16-bit 255.png": draw_mask(255, 0, np.uint16),
    "16-bit 1.png": draw_mask(1, 0, np.uint16),
    "float.tif": draw_mask(0.9, 0.1, np.float32),
    "lossy.jpg": draw_mask(255),
    "lossy rgb.jpg": draw_mask((255, 255, 255)),
    "rgb 1.png": draw_mask((1, 1, 1)),
    "red.png": draw_mask((255, 0, 0)),
    "classes.png": draw_palette_mask(0, 0, 0, 128, 0, 0),
    "opaque.png": draw_mask((255, 255, 255, 255), (0, 0, 0, 255)),
    "layer.png": draw_mask((0, 0, 0, 255), (255, 255, 255, 0)),
    "stray alpha.png": fill_box(draw_mask((255,) * 4, (0, 0, 0, 255)), (0, 0, 48, 1), (0,) * 4),
    "outlined.png": fill_box(fill_box(draw_mask(0), (15, 7, 33, 25), 255), (16, 8, 32, 24), 1),
    "almost black.png": fill_box(draw_mask(255, 1), (0, 0, 1, 1), 0),
}


@pytest.mark.parametrize("name", MASKS)
def test_every_mask_encoding_is_binarised(tmp_path, name):
    MASKS[name].save(tmp_path / name)
    mask = read_mask(tmp_path / name)
    assert mask.dtype == bool
    assert np.array_equal(mask, MASK)


@pytest.mark.parametrize(("name", "level"), [("a.png", 0), ("a.png", 3), ("a.jpg", 0)])
def test_an_empty_mask_stays_empty(tmp_path, name, level):
    draw_mask(level, level).save(tmp_path / name)
    assert not read_mask(tmp_path / name).any()


def test_a_cutout_of_a_printed_page_is_read_by_its_alpha(tmp_path):
    page = fill_box(Image.new("RGBA", (50, 50)), (5, 5, 45, 45), (255,) * 4)
    fill_box(page, (10, 10, 40, 20), (0, 0, 0, 255)).save(tmp_path / "page.png")
    assert read_mask(tmp_path / "page.png").sum() == 40 * 40


LOW_CONTRAST_MASKS = {
    "1 and 2.png": draw_mask(2, 1),
    "1.jpg": draw_mask(1),
    "12-bit.png": Image.fromarray(MASK * np.arange(48, dtype=np.uint16) * np.uint16(128)),
}


@pytest.mark.parametrize("name", LOW_CONTRAST_MASKS)
def test_a_low_contrast_mask_is_rejected(tmp_path, name):
    LOW_CONTRAST_MASKS[name].save(tmp_path / name, quality=100)
    with pytest.raises(InputError, match="the object is unclear"):
        read_mask(tmp_path / name)


def test_a_colour_mapped_or_damaged_mask_is_reported(tmp_path):
    draw_mask((253, 231, 37), (68, 1, 84)).save(tmp_path / "viridis.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "viridis.png").read_bytes()[:60])
    with pytest.raises(InputError, match=r"viridis\.png: it is coloured"):
        read_mask(tmp_path / "viridis.png")
    with pytest.raises(InputError, match=r"cut\.png"):
        read_mask(tmp_path / "cut.png")


def test_an_exif_rotated_image_requires_an_upright_mask(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    sample = Sample("a", tmp_path / "a.jpg", tmp_path / "a.png")
    draw_mask(255).save(sample.image, exif=exif)
    draw_mask(255).save(sample.mask, exif=exif)
    frame, mask = read_sample(sample)
    assert np.array_equal(frame.pixels > 128, mask)
    draw_mask(255).save(sample.mask)
    with pytest.raises(InputError, match="rotate one of them by 90 degrees"):
        read_sample(sample)


def test_nlprs_matlab_depth(tmp_path):
    savemat = pytest.importorskip("scipy.io").savemat
    sample = Sample("a", tmp_path / "a.jpg", tmp_path / "a.png", tmp_path / "a_Depth.mat")
    depth = np.where(MASK, 900, 3000).astype(np.uint16)
    savemat(sample.depth, {"smoothedDepth": depth})
    for path in (sample.image, sample.mask):
        draw_mask(255).save(path)
    assert np.array_equal(read_sample(sample)[0].depth, depth)
