import json
import os
import signal
import sys
import threading
from fractions import Fraction
from itertools import accumulate

import av
import cv2
import numpy as np
import pytest

import saledge
from saledge.media.video import writer as video_writer
from saledge.outputs.registry import Renderer
from tests.media.clips import (
    NTSC,
    create_brightness_detector,
    draw_frame,
    get_square_x,
    read_clip,
    read_frame_index,
    write_clip,
)
from tests.streaming.test_stream import get_saledge_threads, serve_http

VARIABLE_RATE_TICKS = list(accumulate([1001, 500, 3000, 1001, 1001, 7007, 400] * 2, initial=0))


@pytest.fixture(autouse=True)
def _use_stub_detector(detector, monkeypatch):
    monkeypatch.setattr(
        saledge, "load", lambda *_, **__: create_brightness_detector(detector), raising=False
    )
    yield
    assert not get_saledge_threads()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clips") / "clip.mp4", 12, audio_codec="aac")


@pytest.fixture
def run_predict(cli, tmp_path):
    def run_command(source, name, output, *options, decoder=None):
        result = cli("predict", source, "-o", tmp_path / name, "--output", output, *options)
        assert (result.status, result.err) == (0, "")
        return read_clip(tmp_path / name, decoder)

    return run_command


def get_colour_tags(frame):
    return frame.colorspace, frame.color_primaries, frame.color_trc, frame.color_range


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
def test_each_mask_matches_its_frame_losslessly(run_predict, clip, name):
    masks = run_predict(clip, name, "mask")
    assert len(masks.frames) == 12
    for index in range(12):
        mask = masks.get_pixels(index, "gray")
        assert np.unique(mask).tolist() == [0, 255]
        assert cv2.boundingRect(mask) == pytest.approx((get_square_x(index), 16, 32, 32), abs=1)


def test_default_output_is_the_lossless_map(cli, clip, tmp_path):
    assert cli("predict", clip, "-o", tmp_path).status == 0
    maps = read_clip(tmp_path / "clip.mp4")
    for result in saledge.load().stream(clip):
        assert np.array_equal(maps.get_pixels(result.index, "gray"), result.map)


@pytest.mark.parametrize("output", ["overlay", "blur", "map"])
@pytest.mark.parametrize("audio_first", [False, True])
@pytest.mark.parametrize(
    "ticks", [None, VARIABLE_RATE_TICKS, [tick + 5005 for tick in VARIABLE_RATE_TICKS]]
)
def test_frames_timestamps_and_audio_are_kept(run_predict, tmp_path, output, audio_first, ticks):
    source = write_clip(
        tmp_path / "in.mp4", 15, ticks=ticks, audio_codec="aac", audio_first=audio_first
    )
    before, after = read_clip(source), run_predict(source, "out.mp4", output)
    assert after.times == before.times
    assert after.audio == before.audio
    assert after.audio_duration_s == before.audio_duration_s
    assert ticks or after.rate == NTSC
    if output == "overlay":
        assert [read_frame_index(after.get_pixels(index)) for index in range(15)] == list(range(15))


@pytest.mark.parametrize(
    ("source", "audio_codec"),
    [
        ("in.mov", "pcm_s16le"),
        ("in.ts", "aac"),
        ("in.mkv", "libopus"),
        ("in.mkv", "flac"),
        ("in.avi", "mp3"),
        ("in.avi", "pcm_s16le"),
        ("in.mkv", "pcm_s16le"),
    ],
)
@pytest.mark.parametrize("name", ["out.webm", "out.mp4", "out.mov", "out.mkv"])
def test_audio_is_kept_across_containers(run_predict, tmp_path, source, audio_codec, name):
    after = run_predict(write_clip(tmp_path / source, 15, audio_codec=audio_codec), name, "blur")
    assert len(after.frames) == 15
    assert after.times[0] < 0.11
    assert after.audio_duration_s == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("rotation", [(90, False), (180, False), (270, False), (90, True)])
@pytest.mark.parametrize(("name", "output"), [("out.mp4", "overlay"), ("out.mkv", "mask")])
def test_rotation_is_kept(run_predict, tmp_path, rotation, name, output):
    source = write_clip(tmp_path / "in.mp4", 2, rotation=rotation)
    before, after = read_clip(source), run_predict(source, name, output)
    matrices = [bytes(clip.frames[0].side_data["DISPLAYMATRIX"]) for clip in (before, after)]
    assert np.allclose(*(np.frombuffer(matrix, np.int32) for matrix in matrices), atol=1)
    box = cv2.boundingRect(cv2.inRange(after.get_pixels(0, "gray"), 160, 255))
    assert box == pytest.approx((8, 16, 32, 32), abs=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"colorspace": 1, "color_primaries": 1, "color_trc": 1, "color_range": 1},
        {"colorspace": 6, "color_primaries": 12, "color_trc": 13, "color_range": 2},
        {"colorspace": 1, "color_range": 1, "size": (161, 97), "pix_fmt": "yuv444p"},
        {"sample_aspect_ratio": Fraction(4, 3)},
    ],
)
def test_colours_and_their_tags_are_kept(run_predict, tmp_path, settings):
    source = write_clip(tmp_path / "in.mp4", 2, **settings)
    before, after = read_clip(source), run_predict(source, "out.mp4", "overlay")
    assert get_colour_tags(after.frames[0]) == get_colour_tags(before.frames[0])
    assert after.aspect == before.aspect
    assert after.get_pixels(0).shape == before.get_pixels(0).shape
    assert after.get_pixels(0)[88, 140].tolist() == pytest.approx([120, 60, 30], abs=4)


@pytest.mark.parametrize(
    ("name", "decoder"), [("out.mov", None), ("out.mkv", None), ("out.webm", "libvpx-vp9")]
)
def test_cutout_has_alpha_and_cleared_transparent_pixels(run_predict, tmp_path, name, decoder):
    source = write_clip(tmp_path / "in.mp4", 3, colorspace=1)
    bgra = run_predict(source, name, "cutout", decoder=decoder).get_pixels(2, "bgra")
    assert bgra[32, get_square_x(2) + 16].tolist() == pytest.approx([255] * 4, abs=4)
    assert bgra[88, 140].tolist() == pytest.approx([0] * 4, abs=4)


def test_a_background_is_replaced_or_blurred(run_predict, clip):
    replaced = run_predict(clip, "red.mp4", "replace", "--background", "#c80000").get_pixels(11)
    assert replaced[72, 4].tolist() == pytest.approx([0, 0, 200], abs=5)
    assert replaced[32, get_square_x(11) + 16].min() > 245
    edge = np.s_[72, 12:20, 1]
    blurred = run_predict(clip, "blur.mp4", "blur").get_pixels(11)
    max_gradients = [np.abs(np.diff(p[edge].astype(int))).max() for p in (blurred, draw_frame(11))]
    assert max_gradients[0] < max_gradients[1] / 3


def test_json_lines_are_written_to_a_file_or_stdout(cli, clip, tmp_path):
    assert cli("predict", clip, "-o", tmp_path, "--output", "json").status == 0
    text = (tmp_path / "clip.jsonl").read_text()
    assert cli("predict", clip, "-o", "-", "--output", "json").out == text
    lines = [json.loads(line) for line in text.splitlines()]
    assert [line["index"] for line in lines] == list(range(12))
    assert lines[3]["timestamp_s"] == 0.1001
    assert {item["id"] for line in lines for item in line["objects"]} == {1}


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP"])
def test_signal_leaves_a_playable_file(cli, tmp_path, monkeypatch, request, name):
    if not hasattr(signal, name):
        pytest.skip(f"this system has no {name}")
    number = getattr(signal, name)
    previous_handler = signal.signal(
        number, lambda *_: None
    )  # the tests themselves may run under nohup
    request.addfinalizer(lambda: signal.signal(number, previous_handler))

    def render_and_signal(self, result):
        if result.index == 6:
            signal.raise_signal(number)
            signal.raise_signal(number)
        return result.source

    monkeypatch.setattr(Renderer, "render", render_and_signal)
    source = write_clip(tmp_path / "in.mp4", 60, audio_codec="aac")
    result = cli("predict", source, "-o", tmp_path / "out.mp4", "--output", "blur")
    written = read_clip(tmp_path / "out.mp4")
    assert (result.status, len(written.frames)) == (130, 7)
    assert 0.15 < written.audio_duration_s < 0.35


def test_truncated_input_is_processed_and_reported(cli, tmp_path):
    source = write_clip(tmp_path / "in.mp4", 90, options={"movflags": "faststart"})
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    result = cli("predict", source, "-o", tmp_path / "out.mp4")
    assert result.status == 1 and "in.mp4 is truncated" in result.err
    assert len(read_clip(tmp_path / "out.mp4").frames) > 20


def test_invalid_file_is_reported_and_the_rest_are_processed(cli, clip, tmp_path):
    (tmp_path / "bad.mp4").write_text("no")
    same_stem_clip = write_clip(tmp_path / "clip.mkv", 2)
    out = tmp_path / "out"
    result = cli(
        "predict", tmp_path / "bad.mp4", tmp_path / "gone.mp4", clip, same_stem_clip, "-o", out
    )
    assert result.status == 1 and "bad.mp4" in result.err and "gone.mp4" in result.err
    assert sorted(path.name for path in out.iterdir()) == ["clip.mkv.mp4", "clip.mp4.mp4"]


@pytest.mark.parametrize(
    ("out", "output", "message"),
    [
        ("in.mp4", "blur", "overwrite the input"),
        (".", "blur", "overwrite the input"),
        ("out.mp4", "cutout", "use .mov, .mkv, .webm"),
        ("out.png", "map", "use .mp4"),
        ("out.mp4", "json", "use .jsonl"),
        ("in.mp4/out.mp4", "blur", "cannot write"),
        ("in.mp4/out.jsonl", "json", "cannot write"),
    ],
)
def test_unwritable_output_prints_one_error_line(cli, tmp_path, out, output, message):
    source = write_clip(tmp_path / "in.mp4", 12)
    before = source.read_bytes()
    result = cli("predict", source, "-o", tmp_path / out, "--output", output)
    assert result.status == 1 and message in result.err and result.err.count("\n") == 1
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


def test_a_full_disk_is_an_error_and_keeps_the_old_file(cli, clip, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(video_writer._Encoder, "encode", raise_disk_full)
    (tmp_path / "out.mp4").write_text("old")
    result = cli("predict", clip, "-o", tmp_path / "out.mp4")
    assert result.status == 1 and "No space left" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_terminal_shows_progress(cli, clip, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "300")
    assert "12 frames" in cli("predict", clip, "-o", tmp_path).err


@pytest.mark.parametrize(("output", "name"), [("blur", "clip.mp4"), ("cutout", "clip.mov")])
def test_only_saledge_videos_are_replaced_in_a_directory(cli, tmp_path, output, name):
    source, foreign_path = write_clip(tmp_path / "clip.mkv", 2), write_clip(tmp_path / name, 3)
    arguments = ("predict", source, "-o", tmp_path, "--output", output)
    assert "add --overwrite" in cli(*arguments).err
    assert len(read_clip(foreign_path).frames) == 3
    assert (cli(*arguments, "--overwrite").status, cli(*arguments).status) == (0, 0)
    assert len(read_clip(foreign_path).frames) == 2


def test_a_cameras_earlier_recording_is_kept(cli, clip, tmp_path, monkeypatch):
    assert cli("predict", clip, "-o", tmp_path / "camera-97.mp4").status == 0
    monkeypatch.setattr(saledge, "load", lambda *_, **__: pytest.fail("it went on to record"))
    assert "add --overwrite" in cli("predict", 97, "-o", tmp_path).err


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.webm"])
def test_concatenated_recordings_keep_the_first_size_and_monotonic_timestamps(
    run_predict, tmp_path, name
):
    sizes = [(160, 96), (320, 192)]
    parts = [
        write_clip(tmp_path / "in.ts", 12, audio_codec="aac", size=s).read_bytes() for s in sizes
    ]
    (tmp_path / "in.ts").write_bytes(b"".join(parts))
    after = run_predict(tmp_path / "in.ts", name, "overlay")
    assert np.diff(np.float64(after.times)) == pytest.approx([1 / NTSC] * 23, abs=1e-3)
    assert after.audio_duration_s == pytest.approx(0.8, abs=0.1)
    assert after.get_pixels(23).shape == (96, 160, 3)
    assert after.get_pixels(23)[88, 140].tolist() == pytest.approx([120, 60, 30], abs=4)


@pytest.mark.parametrize("name", ["out.mp4", "out.mkv", "out.webm"])
def test_frames_trimmed_by_an_edit_list_are_not_written(run_predict, tmp_path, name):
    original, trimmed = (
        write_clip(tmp_path / "whole.mp4", 30, audio_codec="aac"),
        tmp_path / "in.mp4",
    )
    with av.open(str(original)) as source, av.open(str(trimmed), "w") as output:
        streams = [output.add_stream_from_template(stream) for stream in source.streams]
        for packet in filter(lambda packet: packet.size, source.demux()):
            shift = round(15 / NTSC / packet.time_base)
            packet.pts, packet.dts = packet.pts - shift, packet.dts - shift
            packet.stream = streams[packet.stream.index]
            output.mux(packet)
    after = run_predict(trimmed, name, "overlay")
    assert (read_frame_index(after.get_pixels(0)), len(after.frames), after.times[0]) == (15, 15, 0)
    assert after.audio_duration_s == pytest.approx(0.5, abs=0.04)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_is_read_once(run_predict, tmp_path):
    content, pipe = (
        write_clip(tmp_path / "in.ts", 12, audio_codec="aac").read_bytes(),
        tmp_path / "p.ts",
    )
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(content,), daemon=True).start()
    assert len(run_predict(pipe, "out.mp4", "blur").frames) == 12


def test_urls_that_differ_only_in_parameters_get_unique_names(cli, clip):
    with serve_http(clip.parent) as (url, _):
        channels = [f"{url}/clip.mp4?channel={number}&pwd=SECRET" for number in (1, 2)]
        result = cli("predict", *channels, "-o", "-", "--output", "json")
    names = sorted(json.loads(line)["source"] for line in result.out.splitlines())
    assert names == [f"{url}/clip.mp4 #{number}" for number in (1, 2) for _ in range(12)]
