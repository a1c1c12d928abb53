"""Writes sounds with soundfile and PyAV."""

import io

import av
import numpy as np
import soundfile


def noise(samples, channels=1):
    return np.random.default_rng(0).uniform(-0.5, 0.5, (samples, channels)).astype(np.float32)


def tone(hertz, seconds, rate):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype("f4")


def written(samples, rate, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


def encoded(samples, rate, kind, codec, **muxer):
    """By FFmpeg. `samples` is mono."""
    with av.open(file := io.BytesIO(), "w", kind, options=muxer) as out:
        stream = out.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        out.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()
