import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from saledge import InputError, OutputError
from saledge.outputs import OutputKind, register_output_kind, write_outputs
from saledge.outputs.registry import OUTPUT_KINDS
from tests.media.clips import read_clip
from tests.outputs.outline_kind import render_outline


@pytest.fixture(autouse=True)
def _restore_registry():
    built_in_names = set(OUTPUT_KINDS)
    yield
    for name in OUTPUT_KINDS.keys() - built_in_names:
        del OUTPUT_KINDS[name]


@pytest.mark.parametrize("kind", list(OUTPUT_KINDS))
def test_every_kind_writes_and_replaces_images_and_video(detector, kind):
    for _ in range(2):
        jobs = write_outputs(detector, ["photos/a.jpg", "clip.mp4"], "out", kind)
        assert [job.frame_count for job in jobs] == [1, 6]
        assert sorted(Path("out").iterdir()) == [job.output_path for job in jobs]


def test_registered_kind_serves_images_and_video_in_the_cli(cli, detector):
    register_output_kind("outline", OutputKind("grey", render_outline))
    options = ("--output", "outline", "--backend", "cpu", "--size", 160)
    result = cli("predict", "photos/a.jpg", "clip.mp4", "-o", "out", *options)
    assert (result.status, result.err) == (0, "")
    outline = cv2.imread("out/a.png", cv2.IMREAD_UNCHANGED)
    assert np.unique(outline).tolist() == [0, 255]
    assert np.count_nonzero(outline) < detector("photos/a.jpg").mask().sum() / 5
    assert len(read_clip(Path("out/clip.mp4")).frames) == 6


def test_registered_json_kind_adds_its_fields_to_each_record(detector):
    register_output_kind("peak", OutputKind("json", lambda r, _: {"peak": int(r.map.max())}))
    write_outputs(detector, ["photos/a.jpg", "clip.mp4"], "out", "peak")
    record = json.loads(Path("out/a.json").read_text())
    assert list(record) == ["format_version", "source", "width", "height", "peak"]
    assert Path("out/clip.jsonl").read_text().count('"peak"') == 6


@pytest.mark.parametrize("source", ["photos/a.jpg", "clip.mp4"])
def test_wrong_render_type_raises_output_error(detector, source):
    register_output_kind("array", OutputKind("grey", lambda result, _: result.map))
    with pytest.raises(OutputError, match="'array' must render a gray Frame, got ndarray"):
        write_outputs(detector, source, "out", "array")
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("map", "grey", "registered output kind 'map'"), ("new", "rgb", "content must be .* 'rgb'")],
)
def test_invalid_registration_raises_input_error(name, content, message):
    with pytest.raises(InputError, match=message):
        register_output_kind(name, OutputKind(content, render_outline))


def test_unknown_kind_is_a_cli_usage_error(cli):
    result = cli("predict", "photos", "-o", "out", "--output", "outline")
    assert result.status == 2 and "got 'outline'" in result.err
