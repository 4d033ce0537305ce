import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms

from saledge.backends import registry
from saledge.core.bundled import PACKAGE


@pytest.fixture
def run_predict(cli, tmp_path, monkeypatch, photo_path):
    """Run in a directory that contains `in/a.jpg`."""
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    shutil.copy(photo_path, "in/a.jpg")
    return lambda *arguments: cli("predict", "--size", 160, "--backend", "cpu", *arguments)


def create_image(name, width=40):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (width, 30), "teal").save(name)


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*.*"))


def test_default_output_is_the_map_and_mask_is_its_threshold(run_predict, detector):
    result = detector("in/a.jpg")
    assert vars(run_predict("in/a.jpg", "-o", "out")) == {"status": 0, "out": "", "err": ""}
    assert cv2.absdiff(read_pixels("out/a.png"), result.map).max() <= 1
    run_predict("in/a.jpg", "-o", "mask.PNG", "--output", "mask", "--threshold", 0.8)
    assert np.array_equal(read_pixels("mask.PNG"), (read_pixels("out/a.png") >= 204) * 255)


def test_each_effect_changes_only_its_region(run_predict, detector):
    rgb, probability = read_pixels("in/a.jpg"), detector("in/a.jpg").map
    kernel = np.ones((41, 41), np.uint8)
    inside, outside = cv2.erode(probability, kernel) > 200, cv2.dilate(probability, kernel) < 55
    assert inside.any() and outside.any()
    rendered = {}
    for output in ("cutout", "overlay", "blur", "replace"):
        assert run_predict("in", "-o", output, "--output", output).status == 0
        rendered[output] = read_pixels(f"{output}/a.png")
    for output, kept in [("cutout", inside), ("overlay", outside), ("blur", inside)]:
        assert np.abs(rendered[output][kept, :3].astype(int) - rgb[kept]).mean() < 0.5
    for output, changed in [("overlay", inside), ("blur", outside)]:
        assert np.abs(rendered[output][changed].astype(int) - rgb[changed]).mean() > 2
    assert rendered["cutout"][inside, 3].mean() > 254
    assert rendered["cutout"][outside].mean() < 1, "transparent pixels must be cleared"
    assert rendered["replace"][outside].mean(0) == pytest.approx((0, 255, 0), abs=1)


def test_json_contains_distances_from_a_depth_directory(run_predict):
    create_image("in/b.jpg")
    Path("in/depth").mkdir()
    cv2.imwrite("in/depth/a.png", np.full((240, 256), 10000, np.uint16))
    result = run_predict(
        "in", "-o", "out", "--output", "json", "--depth", "in/depth", "--depth-scale", 2e-4
    )
    assert result.status == 1
    assert result.err == (
        "error: in/b.jpg: depth must contain one file with the image's stem, got none\n"
    )
    assert list_files("out") == ["a.json"]
    record = json.loads(Path("out/a.json").read_text())
    assert (record["format_version"], record["width"], record["height"]) == (1, 512, 480)
    assert record["objects"][0].keys() == {
        "box_xyxy",
        "centroid_xy",
        "area_px",
        "score",
        "distance_m",
    }
    assert record["objects"][0]["distance_m"] == 2


@pytest.mark.parametrize("name", ["out.png", "out.webp", "out.tif"])
def test_a_cutout_keeps_transparency_and_the_colour_profile(run_predict, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    rgba = np.dstack([read_pixels("in/a.jpg"), np.full((480, 512), 200, np.uint8)])
    rgba[:240, :, 3] = 0
    Image.fromarray(rgba).save("a.png", icc_profile=profile, compress_level=0)
    assert run_predict("a.png", "-o", name, "--output", "cutout").status == 0
    with Image.open(name) as cutout:
        assert cutout.info["icc_profile"] == profile
    assert (read_pixels(name)[:240, :, 3].max(), read_pixels(name)[240:, :, 3].max()) == (0, 200)


def test_json_lines_are_written_to_stdout(run_predict):
    create_image("in/b.jpg")
    lines = run_predict("in", "-o", "-", "--output", "json").out.splitlines()
    assert sorted(json.loads(line)["source"] for line in lines) == ["in/a.jpg", "in/b.jpg"]
    assert os.listdir() == ["in"]  # noqa: PTH208


def test_grey_cutout_keeps_its_grey_icc_profile(run_predict):
    profile = bytes(16) + b"GRAY" + bytes(108)
    Image.fromarray(read_pixels("in/a.jpg")[:, :, 1]).save("a.jpg", icc_profile=profile)
    run_predict("a.jpg", "-o", "out.png", "--output", "cutout")
    with Image.open("out.png") as cutout:
        assert (cutout.mode, cutout.info["icc_profile"]) == ("LA", profile)


def test_no_two_inputs_share_an_output(run_predict):
    names = ["in/a.png", "in/A.bmp", "in/a.jpg.tif", "in/sub/a.jpg", "in/my фото.v2.JPG", "b/a.png"]
    for width, name in enumerate(names, 1):
        create_image(name, width)
    Path("in/notes.txt").touch()
    assert run_predict("in", "b/a.png", "-o", "out").status == 0
    assert {name: read_pixels(f"out/{name}").shape[1] for name in list_files("out")} == {
        "a.png.png": 1,
        "A.bmp.png": 2,
        "a.jpg.png": 3,
        "sub/a.png": 4,
        "my фото.v2.png": 5,
        "a.png-2.png": 6,
        "a.jpg-2.png": 512,
    }


@pytest.mark.parametrize(
    "arguments",
    [
        ["in/b.png", "-o", "in/b.png"],
        ["in/b.png", "-o", "in/absent/../b.png"],
        ["in", "-o", "in"],
        ["in", "-o", "link"],
        ["in/a.jpg", "-o", "in/b.png", "--depth", "in/b.png"],
        ["in/a.jpg", "-o", "in/b.png", "--output", "replace", "--background", "in/b.png"],
    ],
)
def test_an_output_never_overwrites_an_input(run_predict, arguments):
    create_image("in/b.png")
    Path("link").symlink_to("in")
    before = Path("in/b.png").read_bytes()
    result = run_predict(*arguments)
    assert (result.status, "would overwrite the input in/b.png" in result.err) == (1, True)
    assert (list_files("in"), Path("in/b.png").read_bytes()) == (["a.jpg", "b.png"], before)


@pytest.mark.parametrize(("output", "name"), [("mask", "a.png"), ("json", "a.json")])
def test_foreign_file_in_the_output_directory_is_kept(run_predict, output, name):
    create_image("in/0.jpg")
    create_image("out/a.png")
    Path("out/a.json").write_text('{"shapes": []}')
    before = Path("out", name).read_bytes()
    arguments = ("in", "-o", "out", "--output", output)
    result = run_predict(*arguments)
    assert (result.status, f"would replace out/{name}," in result.err) == (1, True)
    assert (list_files("out"), Path("out", name).read_bytes()) == (["a.json", "a.png"], before)
    assert run_predict(*arguments, "--overwrite").status == 0
    assert Path("out", name).read_bytes() != before
    assert run_predict(*arguments).status == 0, "saledge's outputs must be replaceable"


@pytest.mark.parametrize("name", ["out.jpg", "out.bmp"])
def test_transparent_pixels_are_white_in_a_format_without_alpha(run_predict, name):
    rgba = np.full((64, 64, 4), (0, 128, 128, 255), np.uint8)
    rgba[:32, :, 3] = 0
    Image.fromarray(rgba).save("a.png")
    assert run_predict("a.png", "-o", name, "--output", "blur").status == 0
    assert read_pixels(name)[8, 8].tolist() == pytest.approx((255, 255, 255), abs=2)
    assert read_pixels(name)[56, 8].tolist() == pytest.approx((0, 128, 128), abs=2)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_on_stdout_prints_one_error_line(run_predict):
    command = "-m saledge predict in -o - --output json --size 160 --backend cpu"
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [sys.executable, *command.split()],
            stdout=full,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(PACKAGE.parent)},
            check=False,
        )
    assert (result.returncode, result.stderr) == (1, b"error: No space left on device\n")


def test_outputs_inside_the_source_directory_are_not_inputs(run_predict):
    for _ in range(2):
        assert run_predict("in", "-o", "in/maps").status == 0
    assert list_files("in") == ["a.jpg", "maps/a.png"]
    create_image("in/maps/a.png")
    assert "would overwrite" in run_predict("in", "-o", "in/maps").err


def test_invalid_files_are_reported_and_the_rest_are_processed(run_predict):
    Path("in/0\n.png").write_text("no image")
    create_image("in/z.png")
    result = run_predict("in", "absent.jpg", "-o", "out", "--threads", 2)
    assert (result.status, list_files("out")) == (1, ["a.png", "z.png"])
    absent, corrupt = result.err.splitlines()
    assert "absent.jpg: no such file" in absent
    assert r"in/0\n.png: it is not an image" in corrupt


def test_a_full_disk_stops_the_run_and_keeps_the_old_result(run_predict, monkeypatch):
    create_image("in/b.png")
    create_image("out/a.png", width=7)

    def write_until_disk_full(path, data):
        with path.open("wb") as file:
            file.write(data[:10])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_until_disk_full)
    result = run_predict("in", "-o", "out", "--overwrite")
    assert (result.status, result.err) == (
        1,
        "error: cannot write out/a.png: No space left on device\n",
    )
    assert (list_files("out"), read_pixels("out/a.png").shape[1]) == (["a.png"], 7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.jpg -o out", "no such file"),
        ("notes.txt -o out", "not an image"),
        ("empty -o out", "no images in source empty"),
        ("in other.png -o out.png", "(-o) must be a directory for 2 sources"),
        ("in other.png -o notes.txt", "is a file"),
        ("in other.png -o notes.txt/out", "cannot write"),
        ("in other.png -o out --depth other.png", "(--depth) must be a directory for 2 images"),
        ("in -o out --depth in", "no images in source in except depth"),
        ("in -o out --output replace --background red", "#rrggbb"),
        ("in -o out --depth absent.png", "no such file"),
        ("in -o out --depth other.png", "colourised"),
        ("in -o out.jpg --output cutout", "cannot store"),
        ("in -o out.png --output json", "cannot store"),
        ("in -o out --threshold 128", "threshold must be in [0, 1], got 128"),
        ("in -o -", "--output json"),
        ("in -o out --threads 0", "threads"),
        ("in -o out --background #ffffff", "--output replace"),
        ("in -o out --model mcsnet", "saledge train"),
        ("in -o out --backend tensorrt", "needs CuPy"),
    ],
)
def test_invalid_argument_prints_one_error_line(run_predict, monkeypatch, arguments, message):
    monkeypatch.setattr(registry, "is_installed", lambda module: module == "onnxruntime")
    Path("notes.txt").write_text("no image")
    Path("empty").mkdir()
    create_image("other.png")
    result = run_predict(*arguments.split())
    (line,) = result.err.splitlines()
    assert result.status == 1
    assert line.startswith("error: ") and message in line
    assert not list(Path().glob("out*"))


def test_unreadable_directory_is_reported_and_the_rest_are_processed(run_predict, monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if str(path).endswith("lost+found"):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return scandir(path)

    Path("in/lost+found").mkdir()
    monkeypatch.setattr(os, "scandir", scan_directory)
    result = run_predict("in", "-o", "out")
    assert (result.status, list_files("out")) == (1, ["a.png"])
    assert result.err == "error: cannot read the directory in/lost+found: Permission denied\n"
