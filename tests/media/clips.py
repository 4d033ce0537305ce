"""Small videos with the index drawn in each frame, and a detector that needs no model."""

import threading
from dataclasses import dataclass
from fractions import Fraction

import av
import cv2
import numpy as np

from saledge.api.detector import Detector
from saledge.backends.protocol import Backend, HostPrediction
from saledge.media.frame import prepare_image
from saledge.media.video.reader import VideoReader

NTSC = Fraction(30000, 1001)
INDEX_BITS = 12


class BrightnessBackend(Backend):
    """A back end that marks white pixels as salient."""

    name, precision = "cpu", "fp32"

    def __init__(self):
        self.batch_sizes = []

    def run(self, frames):
        self.batch_sizes.append(len(frames))
        maps = [cv2.inRange(prepare_image(f, 160), (160,) * 3, (255,) * 3) for f in frames]
        return [HostPrediction(s, f.height, f.width) for s, f in zip(maps, frames, strict=True)]


def create_brightness_detector(reference_detector):
    return Detector(BrightnessBackend(), reference_detector.info, 160)


def get_square_x(index):
    return 8 + 4 * (index % 24)


def draw_frame(index, width=160, height=96):
    """BGR: a white square of side 32 at (`get_square_x`, 16), above the index in dim binary."""
    pixels = np.full((height, width, 3), (120, 60, 30), np.uint8)
    pixels[16:48, get_square_x(index) : get_square_x(index) + 32] = 255
    return stamp_frame_index(pixels, index)


def stamp_frame_index(pixels, index):
    for bit in range(INDEX_BITS):
        pixels[64:80, 8 * bit : 8 * bit + 8] = 120 * (index >> bit & 1)
    return pixels


def read_frame_index(bgr):
    return sum(int(bgr[72, 8 * bit + 4, 1] > 60) << bit for bit in range(INDEX_BITS))


def write_clip(
    path,
    frame_count=24,
    *,
    ticks=None,
    codec="libx264",
    size=(160, 96),
    audio_codec=None,
    audio_first=False,
    rotation=None,
    options=None,
    metadata=(),
    **settings,
):
    """`ticks` are timestamps in 1/30000 s. `settings` go to the encoder."""
    ticks = [1001 * index for index in range(frame_count)] if ticks is None else ticks
    fixed_rate = path.suffix in (".avi", ".h264")
    with av.open(str(path), "w", options=options) as output:
        output.metadata.update(metadata)
        if audio_codec and audio_first:
            audio = output.add_stream(audio_codec, 48000, layout="stereo")
        video = output.add_stream(codec, NTSC, width=size[0], height=size[1], **settings)
        if not fixed_rate:
            video.codec_context.time_base = video.time_base = Fraction(1, 30000)
        if audio_codec and not audio_first:
            audio = output.add_stream(audio_codec, 48000, layout="stereo")
        if rotation:
            video.set_display_rotation(*rotation)
        for index, tick in enumerate(ticks):
            frame = av.VideoFrame.from_ndarray(draw_frame(index, *size), "bgr24")
            if video.codec_context.pix_fmt.startswith("yuv"):
                frame = frame.reformat(
                    format=video.codec_context.pix_fmt,
                    dst_colorspace="ITU709" if settings.get("colorspace") == 1 else "ITU601",
                    dst_color_range=settings.get("color_range", 1),
                )
            frame.pts, frame.time_base = tick, Fraction(1, 30000)
            frame.duration = 1 if fixed_rate else 1001
            output.mux(video.encode(frame))
        output.mux(video.encode(None))
        if audio_codec:
            tone = np.sin(np.arange(round((ticks[-1] + 1001) * 1.6)) / 17) * 9000
            samples = np.repeat(tone, 2).astype(np.int16)[None]
            frame = av.AudioFrame.from_ndarray(samples, "s16", "stereo")
            frame.sample_rate, frame.pts = 48000, 0
            output.mux(audio.encode(frame) + audio.encode(None))
    return path


def read_video(path):
    """Decode with saledge's reader, and return it with its frames and their timestamps."""
    reader = VideoReader(path, False, 1.0)
    items = list(reader.read_frames(threading.Event()))
    return reader, [frame for frame, _ in items], [timestamp_s for _, timestamp_s in items]


@dataclass
class Clip:
    frames: list
    times: list
    rate: Fraction
    aspect: Fraction
    audio: bytes
    audio_duration_s: float

    def get_pixels(self, index, pixel_format="bgr24"):
        return self.frames[index].to_ndarray(format=pixel_format)


def read_clip(path, decoder=None):
    with av.open(str(path)) as source:
        video, frames, audio, audio_duration_s = source.streams.video[0], [], b"", 0.0
        context = av.CodecContext.create(decoder, "r") if decoder else video.codec_context
        for packet in source.demux():
            if packet.stream.type == "video":
                frames += context.decode(packet)
            else:
                audio += bytes(packet)
                audio_duration_s += sum(part.samples / part.sample_rate for part in packet.decode())
        times = [frame.pts * video.time_base for frame in frames]
        return Clip(
            frames, times, video.average_rate, video.sample_aspect_ratio, audio, audio_duration_s
        )
