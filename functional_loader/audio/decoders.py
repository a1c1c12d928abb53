"""Opens a sound with the decoder that suits it. The file decides, never what is installed.

soundfile takes the files whose headers give their exact length and on which it is the faster.
FFmpeg takes the rest. Both give a `Sound`, any slice of which equals that slice of the whole.
"""

import contextlib
import io
import re
from collections.abc import Callable, Generator, Hashable, Iterator
from typing import Any, Protocol

import numpy as np

from functional_loader._media.containers import (
    best_stream,
    check_whole,
    indexed_bytes,
    is_mp4,
    last_ogg_page,
    pyav,
    truncated,
)
from functional_loader._media.encoded import File, as_encoded, check_fits, corrupt, opened
from functional_loader._media.packets import skipping
from functional_loader._util import extras
from functional_loader._util.lru import Recent
from functional_loader._util.tensors import Array

NO_SAMPLES = "audio has no samples. Leave it out of the data."

_KEPT_VALUES = 2**24  # A sound up to this size is kept while it is counted, not decoded twice.
_counts: Recent[int] = Recent(4096)

_PLAIN = (b"RIFF", b"RF64", b"FORM", b"fLaC", b"NIST", b".snd", b"caff")
_EXACT = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW", "MPEG_LAYER_III", "VORBIS")
_LOSSY = ("MP3", "OGG")
_TAG = re.compile(rb"ID3[\x02-\x04]\0|^TAG|APETAGEX")  # The start of an MP3 file's tags.
_UNKNOWN_LENGTH = 2**62
_ID3_HEADER, _ID3_V1, _TRAILING_TAGS = 10, 128, 512
# A first frame that holds no sound but both counts. Some taggers leave zeros before it.
_XING = re.compile(
    rb"\0*(?P<frame>\xff[\xe0-\xff]).{11,36}(Xing|Info)\0\0\0[\x03\x07\x0b\x0f]"
    rb"(?P<count>.{4})(?P<size>.{4})",
    re.DOTALL,
)
# Of a lossy sound, soundfile holds all that precedes a segment in memory, and FFmpeg does not.
_LONGEST_LOSSY, _MP3_FRAME = 2**23, 1152


class Sound(Protocol):
    """An open sound, at the rate and with the channels that it is stored in."""

    rate: int
    channels: int

    def count(self) -> int:
        """The true number of samples."""

    def read(self, start: int, stop: int | None) -> Array:
        """That slice of the sound, as float32, samples × channels."""


def check_samples(samples: int, channels: int) -> None:
    advice = "Ask for a part of it, with start= and seconds=."
    check_fits("audio", f"{samples:,} × {channels} samples", 4 * samples * channels, advice)


class _Streamed:
    """A `Sound` that FFmpeg decodes from its start, since a jump would change the samples.

    `key` gives what identifies the file, so that a process counts its samples only once.
    """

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
        parts, at = [np.zeros((0, self.channels), np.float32)], 0
        for frame in self._kept or self._from_start():
            if at + frame.samples > start:
                check_samples(at + frame.samples - start, self.channels)
                samples = _samples(frame, self.channels)
                parts.append(samples[max(0, start - at) : None if stop is None else stop - at])
            at += frame.samples
            if stop is not None and at >= stop:
                break
        return np.ascontiguousarray(np.concatenate(parts))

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
            decoder, count, failure, is_joined = stream.codec_context, 0, None, False
            for packet in skipping(stream, 0):
                try:
                    frames = decoder.decode(packet)
                except pyav("audio").InvalidDataError:
                    # Tags and stray bytes often follow an MP3. They are harmless if nothing does.
                    failure = corrupt("audio", f"it does not decode after sample {count:,}")
                    is_joined = is_joined or bool(_TAG.search(bytes(packet)))
                    continue
                if failure and is_joined:
                    raise OSError(
                        "audio file is several files that were joined end to end: their tags lie "
                        f"after sample {count:,}. Use the separate files, or join them with "
                        "ffmpeg's concat demuxer."
                    )
                if failure:
                    raise failure
                count += sum(frame.samples for frame in frames)
                yield from frames
            kind = stream.container.format.name
            if failure and kind != "mp3":
                raise failure
            if kind == "flac" and count < (stream.duration or 0):
                raise truncated("audio")
            yield from decoder.decode(None)


def _samples(frame: Any, channels: int) -> Array:
    """A decoded frame as float32, samples × channels, with full scale at 1."""
    values: Array = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(-1, channels)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    half = np.float32(2 ** (8 * values.itemsize - 1))
    return (values.astype(np.float32) - (half if values.dtype.kind == "u" else 0)) / half


@contextlib.contextmanager
def open_sound(data: Any) -> Iterator[Sound]:
    """Opens what `audio.decode` takes, and closes it afterwards."""
    encoded = as_encoded(data)
    with opened(encoded, "audio") as file:
        check_whole(file, "audio")
        plain = file if file.read_at(0, 4) in _PLAIN or _is_one_ogg(file) else _counted_mp3(file)
        sound = (plain and _indexed(plain)) or _Streamed(file, encoded.key)
        with contextlib.closing(sound):
            yield sound


def _is_one_ogg(file: File) -> bool:
    """Of streams that were joined end to end, soundfile would give only the first."""
    head, serial = file.read_at(0, 18), slice(14, 18)
    return head.startswith(b"OggS") and head[serial] == last_ogg_page(file)[serial]


def _counted_mp3(file: File) -> io.BytesIO | None:
    """The frames of a short MP3 whose Xing header counts them all. soundfile would guess others."""
    tag, start = file.read_at(0, _ID3_HEADER), 0
    if tag.startswith(b"ID3"):
        start = _ID3_HEADER + sum(byte << 7 * n for n, byte in enumerate(reversed(tag[6:])))
    found = _XING.match(file.read_at(start, 128))
    if not found:
        return None
    start, stated = start + found.start("frame"), int.from_bytes(found["size"])
    # Some encoders count the tags as well.
    if stated > file.size - start and abs(stated - file.size) > _ID3_V1:
        raise truncated("audio")
    # Files that were joined end to end have the first one's header.
    is_joined = file.size - start > stated + _TRAILING_TAGS
    if is_joined or int.from_bytes(found["count"]) * _MP3_FRAME > _LONGEST_LOSSY:
        return None
    return io.BytesIO(file.read_at(start, file.size))


def _indexed(file: File | io.BytesIO) -> "_Indexed | None":
    soundfile = extras.require("soundfile", "audio", "Decoding audio")
    try:
        sound = soundfile.SoundFile(file, "r")
    except soundfile.SoundFileError:
        return None  # Such as FLAC of 12 bits.
    longest = _LONGEST_LOSSY if sound.format in _LOSSY else _UNKNOWN_LENGTH
    if sound.subtype.startswith(_EXACT) and 0 < sound.frames < longest:
        return _Indexed(sound, soundfile.SoundFileError)
    sound.close()
    return None


class _Indexed:
    """A `Sound` that soundfile reads. Its header gives its exact length."""

    def __init__(self, sound: Any, failure: type[Exception]) -> None:
        self._sound, self._failure = sound, failure
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels

    def count(self) -> int:
        self.read(0, 0)
        return int(self._sound.frames)

    def read(self, start: int, stop: int | None) -> Array:
        start, stop, _ = slice(start, stop).indices(self._sound.frames)
        check_samples(stop - start, self.channels)
        if self._sound.format == "FLAC" and stop < self._sound.frames:
            self._read(self._sound.frames - 1, self._sound.frames)  # Only this shows a cut.
        # A lossy frame depends on those before it, so a jump would change the first samples.
        begin = 0 if self._sound.format in _LOSSY and start < stop else start
        return self._read(begin, stop)[start - begin :]

    def close(self) -> None:
        self._sound.close()

    def _read(self, start: int, stop: int) -> Array:
        try:
            if start != self._sound.tell():
                self._sound.seek(start)
            samples: Array = self._sound.read(stop - start, "float32", always_2d=True)
        except self._failure as error:
            raise OSError(
                f"audio file is truncated or corrupt: {error} Copy or download it again."
            ) from error
        if len(samples) < stop - start:
            raise truncated("audio")
        return samples
