import threading
from fractions import Fraction

import numpy as np
import pytest

from saledge import InputError
from saledge.media.video.reader import VideoReader
from tests.media.clips import NTSC, draw_frame, read_frame_index, read_video, write_clip


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("601.mp4", {}),
        ("709.mp4", {"colorspace": 1}),
        ("full.mp4", {"colorspace": 1, "color_range": 2}),
        ("10 bits.mkv", {"colorspace": 1, "pix_fmt": "yuv422p10le"}),
        ("full 444.mkv", {"color_range": 2, "pix_fmt": "yuv444p"}),
        ("odd.mp4", {"size": (161, 97), "pix_fmt": "yuv444p", "colorspace": 1}),
        ("padded.mp4", {"size": (162, 98)}),
        ("rgb.mov", {"codec": "png", "pix_fmt": "rgb24"}),
        ("mjpeg.avi", {"codec": "mjpeg", "pix_fmt": "yuvj422p", "color_range": 2}),
        ("b-frames.avi", {}),
        ("12:30 ünï.TS", {}),
        ("raw.h264", {}),
    ],
)
def test_codecs_and_pixel_formats_decode_to_the_same_frames(tmp_path, name, settings):
    reader, frames, timestamps_s = read_video(write_clip(tmp_path / name, 8, **settings))
    assert [read_frame_index(frame.to_bgr()) for frame in frames] == list(range(8))
    assert frames[0].to_bgr()[88, 140].tolist() == pytest.approx([120, 60, 30], abs=4)
    assert np.diff(timestamps_s) == pytest.approx([1001 / 30000] * 7, abs=1e-3)
    assert reader.damage is None


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_frames_are_upright(tmp_path, degrees, mirrored):
    path = write_clip(tmp_path / "rotated.mp4", 1, rotation=(degrees, mirrored))
    expected = np.rot90(draw_frame(0), degrees // 90)[:, :: -1 if mirrored else 1]
    _, (frame,), _ = read_video(path)
    assert np.abs(frame.to_bgr().astype(int) - expected).mean() < 4


def test_a_duplicate_timestamp_does_not_shift_the_others(tmp_path):
    ticks = [0, 1001, 2002, 2010, *range(2500, 9000, 500)]  # Matroska rounds two to one
    _, _, timestamps_s = read_video(write_clip(tmp_path / "clip.mkv", ticks=ticks, max_b_frames=0))
    assert timestamps_s == sorted(set(timestamps_s))
    assert timestamps_s == pytest.approx([tick / 30000 for tick in ticks], abs=2e-3)


def test_timestamps_increase_across_concatenated_recordings(tmp_path):
    path = write_clip(tmp_path / "clip.ts", 4)
    path.write_bytes(path.read_bytes() * 2)
    assert read_video(path)[2] == pytest.approx([index / NTSC for index in range(8)], abs=1e-3)


def test_video_info_describes_the_file(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", 3, audio_codec="aac", colorspace=1)
    info = read_video(path)[0].video_info
    assert (info.rate, info.time_base, info.frame_count) == (NTSC, Fraction(1, 30000), 3)
    assert (info.has_audio, info.colorspace, info.orientation) == (True, 1, 1)


def test_a_file_is_never_live(tmp_path):
    assert VideoReader(write_clip(tmp_path / "clip.mp4", 1), True, 1.0).live is False


def test_stop_ends_decoding_without_reporting_damage(tmp_path):
    reader, stop = VideoReader(write_clip(tmp_path / "clip.mp4"), None, 1.0), threading.Event()
    frames = reader.read_frames(stop)
    next(frames)
    stop.set()
    assert list(frames) == [] and reader.damage is None


def test_truncation_is_reported_with_the_duration(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", 60, options={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    reader, frames, _ = read_video(path)
    assert 0 < len(frames) < 60
    assert reader.damage.startswith("is truncated at") and reader.damage.endswith("of 2.00 s")


def test_a_file_without_video_is_rejected(tmp_path):
    (tmp_path / "subtitles.srt").write_text("1\n00:00:00,000 --> 00:00:01,000\ntext\n")
    with pytest.raises(InputError, match=r"subtitles\.srt has no decodable video stream"):
        read_video(tmp_path / "subtitles.srt")


def test_a_missing_file_is_rejected_on_construction(tmp_path):
    with pytest.raises(InputError, match=r"missing\.mp4: no such file"):
        VideoReader(tmp_path / "missing.mp4", None, 1.0)
