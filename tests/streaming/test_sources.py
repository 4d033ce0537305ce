import json
from dataclasses import replace
from itertools import islice

import pytest

import saledge
from saledge.streaming.registry import SOURCE_CLASSES, create_source
from tests.media.clips import create_brightness_detector, draw_frame, read_frame_index, write_clip
from tests.streaming.toy_source import ToyCamera


@pytest.fixture
def _register_toy_scheme(monkeypatch):
    monkeypatch.setitem(SOURCE_CLASSES, "toy://", "tests.streaming.toy_source:ToyCamera")


def test_stream_accepts_a_source_object(brightness_detector):
    camera = ToyCamera()
    results = list(brightness_detector.stream(camera))
    assert [read_frame_index(result.frame) for result in results] == list(range(5))
    assert [result.timestamp_s for result in results] == [0, 0.1, 0.2, 0.3, 0.4]
    assert {(item.id, item.distance_m) for r in results for item in r.objects()} == {(1, 1.5)}
    assert (camera.open_count, camera.close_count) == (1, 1)


@pytest.mark.usefixtures("_register_toy_scheme")
def test_a_list_mixes_objects_registered_names_and_files(brightness_detector, tmp_path):
    sources = [ToyCamera("toy://1"), "TOY://2", write_clip(tmp_path / "clip.mp4", 3)]
    keys = [result.key for result in brightness_detector.stream(sources)]
    assert sorted(keys) == [0, 1, 1, 2, 2, 2]


@pytest.mark.usefixtures("_register_toy_scheme")
def test_the_cli_reads_a_registered_source(cli):
    process = cli("predict", "toy://3", "-o", "-", "--output", "json", "--size", 160)
    assert [json.loads(line)["index"] for line in process.out.splitlines()] == [0, 1, 2]


def test_a_live_source_object_is_reopened_after_it_ends(brightness_detector):
    camera = ToyCamera("toy://1", live=True)
    timestamps_s = [result.timestamp_s for result in islice(brightness_detector.stream(camera), 3)]
    assert camera.open_count == camera.close_count >= 3
    assert timestamps_s == sorted(set(timestamps_s))


def test_built_in_sources_implement_the_protocol(tmp_path):
    (tmp_path / "clip.mp4").touch()
    for name in (0, "rtsp://camera.example/live", tmp_path / "clip.mp4"):
        assert isinstance(create_source(name, None, 1.0), saledge.Source)


def test_an_rgbd_model_rejects_only_sources_without_depth(detector, tmp_path):
    rgbd_detector = create_brightness_detector(detector)
    rgbd_detector.info = replace(detector.info, inputs=("image", "depth"))
    assert len(list(rgbd_detector.stream(ToyCamera()))) == 5
    with pytest.raises(saledge.InputError, match=r"RGB-D model.*clip\.mp4 has no depth"):
        rgbd_detector.stream(write_clip(tmp_path / "clip.mp4", 1))


def test_a_source_that_yields_no_pairs_is_an_input_error(brightness_detector):
    class UnpairedSource(saledge.Source):
        def read_frames(self, stop):
            yield draw_frame(0)

    with pytest.raises(saledge.InputError, match=r"\(frame, timestamp_s\) pairs, got ndarray"):
        next(brightness_detector.stream(UnpairedSource()))
