import math
from contextlib import closing
from fractions import Fraction

import av
import pytest

from saledge.media.video.audio import AudioCopier
from tests.media.clips import write_clip


def copy_audio(source, path, until_s=math.inf, origin_s=Fraction(0)):
    with av.open(str(path), "w") as output, closing(AudioCopier(source, output, origin_s)) as audio:
        audio.copy_until(until_s)
        audio.flush()
    return path


def read_audio(path):
    """Return the codec's name, the packets' bytes, and their timestamps in seconds."""
    with av.open(str(path)) as container:
        packets = [packet for packet in container.demux(audio=0) if packet.size]
        timestamps_s = [float(packet.pts * packet.time_base) for packet in packets]
        return container.streams.audio[0].codec_context.name, [*map(bytes, packets)], timestamps_s


@pytest.fixture(scope="module")
def aac_clip(tmp_path_factory):
    """0.5 s long."""
    return write_clip(tmp_path_factory.mktemp("audio") / "in.mp4", 15, audio_codec="aac")


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
def test_a_supported_codec_is_remuxed_unchanged(aac_clip, tmp_path, suffix):
    assert read_audio(copy_audio(aac_clip, tmp_path / f"out{suffix}")) == read_audio(aac_clip)


@pytest.mark.parametrize(
    ("source_codec", "suffix", "expected_codec"),
    [("aac", ".webm", "opus"), ("libopus", ".mov", "aac"), ("pcm_s16le", ".mp4", "aac")],
)
def test_an_unsupported_codec_is_transcoded(tmp_path, source_codec, suffix, expected_codec):
    source = write_clip(tmp_path / "in.mkv", 15, audio_codec=source_codec)
    codec, _, timestamps_s = read_audio(copy_audio(source, tmp_path / f"out{suffix}"))
    assert codec == expected_codec
    assert timestamps_s[-1] == pytest.approx(0.5, abs=0.05)


def test_copy_until_stops_at_the_first_packet_past_the_timestamp(aac_clip, tmp_path):
    timestamps_s = read_audio(copy_audio(aac_clip, tmp_path / "out.mp4", until_s=0.2))[2]
    assert timestamps_s[-2] < 0.2 <= timestamps_s[-1]


def test_origin_is_subtracted_from_timestamps(aac_clip, tmp_path):
    path = copy_audio(aac_clip, tmp_path / "out.mp4", origin_s=Fraction(-1))
    expected = [timestamp_s + 1 for timestamp_s in read_audio(aac_clip)[2]]
    assert read_audio(path)[2] == pytest.approx(expected, abs=1e-3)


def test_timestamps_increase_across_concatenated_recordings(tmp_path):
    source = write_clip(tmp_path / "in.ts", 15, audio_codec="aac")
    source.write_bytes(source.read_bytes() * 2)
    timestamps_s = read_audio(copy_audio(source, tmp_path / "out.mkv"))[2]
    assert timestamps_s == sorted(set(timestamps_s))
    assert timestamps_s[-1] - timestamps_s[0] == pytest.approx(1, abs=0.1)


def test_a_truncated_source_copies_its_complete_packets(tmp_path):
    source = write_clip(
        tmp_path / "in.mp4", 60, audio_codec="aac", options={"movflags": "faststart"}
    )
    expected = read_audio(source)[1]
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 3 // 4])
    actual = read_audio(copy_audio(source, tmp_path / "out.mp4"))[1]
    assert 0 < len(actual) < len(expected) and actual == expected[: len(actual)]


def test_every_track_is_copied_with_its_language(aac_clip, tmp_path):
    source = tmp_path / "in.mkv"
    with av.open(str(aac_clip)) as clip, av.open(str(source), "w") as output:
        streams = [output.add_stream_from_template(clip.streams.audio[0]) for _ in range(2)]
        for stream, language in zip(streams, ["eng", "fra"], strict=True):
            stream.metadata["language"] = language
        for index, packet in enumerate(packet for packet in clip.demux(audio=0) if packet.size):
            packet.stream = streams[index % 2]
            output.mux(packet)
    with av.open(str(copy_audio(source, tmp_path / "out.mp4"))) as copy:
        assert [stream.language for stream in copy.streams.audio] == ["eng", "fra"]
        assert all(stream.frames for stream in copy.streams.audio)
