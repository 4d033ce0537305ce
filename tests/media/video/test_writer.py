from fractions import Fraction

import numpy as np
import pytest

from saledge import Frame, OutputError
from saledge.media.video.info import VideoInfo
from saledge.media.video.writer import ENCODINGS, QUEUE_CAPACITY, VideoWriter, is_saledge_video
from tests.media.clips import draw_frame, read_clip, read_frame_index, read_video, write_clip

NOISE = np.random.default_rng(0).integers(0, 256, (32, 48, 4), np.uint8)


def write_video(path, content, frames, timestamps_s=None, info=None):
    writer = VideoWriter(path, content, info or VideoInfo())
    try:
        for index, frame in enumerate(frames):
            writer.write(frame, timestamps_s[index] if timestamps_s else index / 30)
    finally:
        writer.close()
    return path


@pytest.mark.parametrize("suffix", ENCODINGS["colour"])
@pytest.mark.parametrize("size", [(160, 96), (161, 97)])
def test_frames_round_trip(tmp_path, suffix, size):
    frames = [Frame(draw_frame(index, *size)) for index in range(3)]
    _, decoded, _ = read_video(write_video(tmp_path / f"out{suffix}", "colour", frames))
    assert [read_frame_index(frame.to_bgr()) for frame in decoded] == [0, 1, 2]
    assert (decoded[0].width, decoded[0].height) == size
    assert decoded[0].to_bgr()[88, 140].tolist() == pytest.approx([120, 60, 30], abs=4)


@pytest.mark.parametrize("suffix", ENCODINGS["grey"])
def test_grey_is_lossless(tmp_path, suffix):
    path = write_video(tmp_path / f"out{suffix}", "grey", [Frame(NOISE[:, :, 0], "gray")])
    assert np.array_equal(read_clip(path).get_pixels(0, "gray"), NOISE[:, :, 0])


def test_alpha_is_lossless_in_matroska(tmp_path):
    path = write_video(tmp_path / "out.mkv", "alpha", [Frame(NOISE, "bgra")])
    assert np.array_equal(read_clip(path).get_pixels(0, "bgra"), NOISE)


def test_timestamps_are_preserved_and_duplicates_advance_one_tick(tmp_path):
    frames, timestamps_s = [Frame(draw_frame(0))] * 4, [0, 0.1, 0.1, 0.25]
    path = write_video(tmp_path / "out.mp4", "colour", frames, timestamps_s)
    assert read_clip(path).times == [Fraction(ticks, 90000) for ticks in (0, 9000, 9001, 22500)]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_and_pixel_aspect_round_trip(tmp_path, orientation):
    _, frames, _ = read_video(write_clip(tmp_path / "in.mp4", 1))
    info = VideoInfo(orientation=orientation, pixel_aspect=Fraction(4, 3))
    path = write_video(tmp_path / "out.mp4", "colour", frames, info=info)
    reader, (decoded,), _ = read_video(path)
    assert reader.video_info.orientation == orientation
    assert reader.video_info.pixel_aspect == Fraction(4, 3)
    assert np.abs(decoded.to_bgr().astype(int) - frames[0].to_bgr()).mean() < 4


def test_the_file_is_created_on_close_and_is_identifiable(tmp_path):
    path = tmp_path / "out.mp4"
    writer = VideoWriter(path, "colour", VideoInfo())
    for index in range(2 * QUEUE_CAPACITY):
        writer.write(Frame(draw_frame(index)), index / 30)
    assert not path.exists()
    writer.close()
    assert list(tmp_path.iterdir()) == [path]
    assert is_saledge_video(path) and not is_saledge_video(write_clip(tmp_path / "other.mp4", 1))


def test_no_frames_create_no_file(tmp_path):
    write_video(tmp_path / "out.mp4", "colour", [])
    assert not list(tmp_path.iterdir())


def test_an_unsupported_suffix_is_rejected(tmp_path):
    with pytest.raises(OutputError, match=r"out\.mp4: use \.mov, \.mkv, \.webm"):
        VideoWriter(tmp_path / "out.mp4", "alpha", VideoInfo())


def test_a_write_failure_is_raised_and_does_not_block(tmp_path):
    (tmp_path / "file").touch()
    frames = [Frame(draw_frame(0))] * (3 * QUEUE_CAPACITY)
    with pytest.raises(OutputError, match="cannot write"):
        write_video(tmp_path / "file/out.mp4", "colour", frames)
