"""Writes videos with PyAV, and decodes them from the start with nothing of the package's."""

import functools
import io
import tempfile
from fractions import Fraction

import av
import numpy as np

OPEN_GOP = {"x264-params": "open-gop=1:keyint=12:b-adapt=0:bframes=3"}
X265 = {"x265-params": "keyint=12:b-adapt=0:log-level=none:pools=none"}
KINDS = {
    "h264.mp4": ("libx264", {"g": "12", "x264-params": "b-adapt=0"}),
    "open groups.mp4": ("libx264", OPEN_GOP),
    "no key frames.mp4": ("libx264", {"x264-params": "intra-refresh=1:keyint=12"}),
    "hevc.mp4": ("libx265", X265),
    "av1.mp4": ("libsvtav1", {"g": "8", "preset": "12"}),
    "mpeg4.mp4": ("mpeg4", {"g": "12", "bf": "2"}),
    "h264.matroska": ("libx264", OPEN_GOP),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "h264.mpegts": ("libx264", OPEN_GOP),
    "mpeg4.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "h264.avi": ("libx264", {"g": "12"}),
    "mpeg2.mpeg": ("mpeg2video", {"g": "12", "bf": "2"}),
    "bare.h264": ("libx264", {"g": "12"}),
}


def scenes(count, width=64, height=64, seed=0):
    """A pattern that moves, so that no two frames are alike."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    scene = blocks.repeat(8, 0).repeat(8, 1)
    frames = np.stack([np.roll(scene, number, axis=1) for number in range(count)])
    frames[:, :8, :8] = (4 * np.arange(count) % 256)[:, None, None, None]
    return frames


def encode(frames, kind="h264.mp4", *, options=None, times=None, setup=None, muxer=None, rate=25):
    codec, usual = KINDS[kind]
    options = dict(options or usual)
    if codec == "libx264":  # With AVX-512 it gives other bytes each time.
        options["x264-params"] = "asm=0:" + options.get("x264-params", "")
    with av.open(file := io.BytesIO(), "w", kind.partition(".")[2], options=muxer or {}) as out:
        stream = out.add_stream(codec, rate, options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:3]
        stream.codec_context.thread_count = 1
        if setup:
            setup(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


@functools.cache
def film(kind="h264.mp4", count=40):
    return encode(scenes(count), kind)


def remuxed(data, kind, change, **options):
    """The packets that `change` makes of the list of them, in another container."""
    with tempfile.NamedTemporaryFile() as file, av.open(io.BytesIO(data)) as source:
        with av.open(file.name, "w", kind, options=options) as out:
            stream = out.add_stream_from_template(source.streams.video[0])
            for packet in change([packet for packet in source.demux(video=0) if packet.size]):
                packet.stream = stream
                out.mux(packet)
        return file.read()


def from_the_start(data):
    with av.open(io.BytesIO(data)) as container:
        frames = container.decode(container.streams.best("video"))
        return np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in frames])
