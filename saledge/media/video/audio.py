"""Copying of a source's audio tracks to the output video."""

import io
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
from av.container import OutputContainer

from saledge.media.video.reader import open_input

TIMEOUT_S = 30.0
MATROSKA_FORMATS = ("matroska", "webm")


def _supports_stream(container_format: str, stream: Any) -> bool:
    """Write a trial header: MOV lists Opus among its codecs, but rejects it in the header."""
    # Few players support PCM in MP4, and PCM from AVI has no channel layout, so it fails on close.
    if container_format == "mp4" and stream.codec_context.name.startswith("pcm_"):
        return False
    try:
        with av.open(io.BytesIO(), "w", container_format) as trial:
            trial.add_stream_from_template(stream)
            trial.start_encoding()
    except (ValueError, av.FFmpegError):
        return False
    return True


class AudioCopier:
    """Remuxes every audio track, or transcodes it if the container does not support its codec.

    It opens the source separately, so that audio never passes through the frame queues.
    """

    def __init__(self, source: str | Path, output: OutputContainer, origin_s: Fraction) -> None:
        self._input = open_input(source, TIMEOUT_S)
        self._output, self._origin_s = output, origin_s
        self._remuxed_streams: dict[int, Any] = {}
        self._transcoded_streams: dict[int, Any] = {}
        self._trimmed_indices: set[int] = set()
        for stream in self._input.streams.audio:
            if stream.codec_context is not None:  # phones add tracks that have no decoder
                self._add_stream(stream)
        self._packets = self._read_packets()
        self._position_s = float("-inf")
        self._last_timing: dict[int, tuple[int, int]] = {}

    def _add_stream(self, stream: Any) -> None:
        if _supports_stream(self._output.format.name, stream):
            output_stream = self._output.add_stream_from_template(stream)
            self._remuxed_streams[stream.index] = output_stream
            # MP4 keeps trimmed audio at negative timestamps. Unless FFmpeg reports it as padding,
            # Matroska cannot skip it, and would delay the video stream by its duration.
            has_padding = getattr(stream.codec_context, "initial_padding", 0)
            is_mp4 = self._input.format.name.startswith("mov")
            if is_mp4 and self._output.format.name in MATROSKA_FORMATS and not has_padding:
                self._trimmed_indices.add(stream.index)
        else:
            codec = "libopus" if self._output.format.name == "webm" else "aac"
            layout = {1: "mono", 6: "5.1"}.get(stream.codec_context.channels, "stereo")
            output_stream = self._output.add_stream(codec, 48000, layout=layout)
            self._transcoded_streams[stream.index] = output_stream
        if stream.language:
            output_stream.metadata["language"] = stream.language

    def _read_packets(self) -> Iterator[Any]:
        try:
            for packet in self._input.demux(self._input.streams.audio):
                if packet.size and packet.pts is not None and not packet.is_corrupt:
                    yield packet
        except av.FFmpegError:
            return  # VideoReader reports the same truncation

    def copy_until(self, time_s: float) -> None:
        while self._position_s < time_s and (packet := next(self._packets, None)) is not None:
            index = packet.stream.index
            if index in self._trimmed_indices and packet.pts < 0:
                if packet.pts + (packet.duration or 0) / 2 < 0:
                    continue
                packet.pts = 0
            self._adjust_timestamps(packet)
            self._position_s = float(packet.pts * packet.time_base)
            if index in self._remuxed_streams:
                packet.stream = self._remuxed_streams[index]
                self._output.mux(packet)
            elif index in self._transcoded_streams:
                self._transcode_packet(packet, self._transcoded_streams[index])

    def _adjust_timestamps(self, packet: Any) -> None:
        """Keep timestamps increasing across concatenated recordings, as `VideoReader` does."""
        ticks = packet.pts - round(self._origin_s / packet.time_base)
        if packet.stream.index in self._last_timing:
            last_ticks, duration = self._last_timing[packet.stream.index]
            if ticks < last_ticks + duration // 2:
                ticks = last_ticks + max(duration, 1)
        packet.pts = packet.dts = ticks
        self._last_timing[packet.stream.index] = ticks, packet.duration or 0

    def _transcode_packet(self, packet: Any, stream: Any) -> None:
        try:
            audio_frames = packet.decode()
        except av.FFmpegError:
            return  # a corrupt packet leaves a gap
        for audio_frame in audio_frames:
            self._output.mux(stream.encode(audio_frame))

    def flush(self) -> None:
        for stream in self._transcoded_streams.values():
            self._output.mux(stream.encode(None))

    def close(self) -> None:
        self._input.close()
