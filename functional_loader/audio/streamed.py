"""Decodes a sound with FFmpeg, from its start: in these codecs a jump would change the samples."""

from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any

import numpy as np

from functional_loader.audio.sound import NO_SAMPLES, check_samples
from functional_loader.sources.media.containers import best_stream, indexed_bytes, is_mp4, pyav
from functional_loader.sources.media.cut_off import cut_off
from functional_loader.sources.media.inputs import File, damaged
from functional_loader.sources.media.packets import skipping
from functional_loader.sources.storage.recent import Recent
from functional_loader.tensors import Array

_KEPT_VALUES = 2**24  # A sound up to this size is kept while it is counted, not decoded twice.
_counts: Recent[int] = Recent(4096)


class Streamed:
    """A `Sound`. `key` gives what the file is known by, so that it is counted only once."""

    def __init__(self, file: File, key: Callable[[], Hashable]) -> None:
        self._file, self._key = file, key
        self._kept: list[Any] | None = None
        # Headers may be wrong about both: HE-AAC's gives half the rate and one channel.
        self._frames = self._decode()
        self._first = next(self._frames, None)
        if self._first is None:
            raise OSError(NO_SAMPLES)
        self.rate: int = self._first.sample_rate
        self.channels: int = self._first.layout.nb_channels

    def count(self) -> int:
        return _counts.get(self._key(), self._count)

    def read(self, start: int, stop: int | None) -> Array:
        pieces, at = [np.zeros((0, self.channels), np.float32)], 0
        for frame in self._kept or self._from_start():
            if at + frame.samples > start:
                check_samples(at + frame.samples - start, self.channels)
                piece = _samples(frame, self.channels)
                pieces.append(piece[max(0, start - at) : None if stop is None else stop - at])
            at += frame.samples
            if stop is not None and at >= stop:
                break
        return np.ascontiguousarray(np.concatenate(pieces))

    def _count(self) -> int:
        kept, count = [], 0
        for frame in self._from_start():
            count += frame.samples
            if count * self.channels <= _KEPT_VALUES:
                kept.append(frame)
        self._kept = kept if count * self.channels <= _KEPT_VALUES else None
        return count

    def _from_start(self) -> Iterator[Any]:
        if self._first is None:
            self._frames.close()
            self._frames = self._decode()
        else:
            first, self._first = self._first, None
            yield first
        for frame in self._frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (self.rate, self.channels):
                raise OSError("audio changes its rate or its channels midway. Encode it again.")
            yield frame

    def close(self) -> None:
        self._frames.close()

    def _decode(self) -> Generator[Any, None, None]:
        with best_stream(self._file, "audio") as stream:
            if is_mp4(self._file):
                indexed_bytes(stream, self._file)
            decoder, count, failure = stream.codec_context, 0, None
            for packet in skipping(stream, 0):
                try:
                    frames = decoder.decode(packet)
                except pyav("audio").InvalidDataError:
                    # Tags and stray bytes often follow an MP3. They are harmless if nothing does.
                    failure = damaged("audio", f"it does not decode after sample {count:,}")
                    continue
                if failure:
                    raise failure
                count += sum(frame.samples for frame in frames)
                yield from frames
            kind = stream.container.format.name
            if failure and kind != "mp3":
                raise failure
            if kind == "flac" and count < (stream.duration or 0):
                raise cut_off("audio")
            yield from decoder.decode(None)


def _samples(frame: Any, channels: int) -> Array:
    values: Array = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, channels)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = np.float32(2 ** (8 * values.itemsize - 1))
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / half
