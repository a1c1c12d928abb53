"""Opens a sound with the decoder that suits it. The file decides, never what is installed.

soundfile takes the files whose headers give their exact length and on which it is the faster.
FFmpeg takes the rest.
"""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

from functional_loader import extras
from functional_loader.audio.sound import Sound, check_samples
from functional_loader.audio.streamed import Streamed
from functional_loader.sources.media.cut_off import check_whole, cut_off, last_ogg_page
from functional_loader.sources.media.inputs import File, as_encoded, opened
from functional_loader.tensors import Array

_PLAIN = (b"RIFF", b"RF64", b"FORM", b"fLaC", b"NIST", b".snd", b"caff")
_EXACT = ("PCM_", "FLOAT", "DOUBLE", "ULAW", "ALAW", "MPEG_LAYER_III", "VORBIS")
_LOSSY = ("MP3", "OGG")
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


@contextlib.contextmanager
def open_sound(data: Any) -> Iterator[Sound]:
    encoded = as_encoded(data)
    with opened(encoded, "audio") as file:
        check_whole(file, "audio")
        plain = file if file.read_at(0, 4) in _PLAIN or _is_one_ogg(file) else _counted_mp3(file)
        sound = (plain and _indexed(plain)) or Streamed(file, encoded.key)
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
        raise cut_off("audio")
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
                f"audio file is truncated or damaged: {error} Copy or download it again."
            ) from error
        if len(samples) < stop - start:
            raise cut_off("audio")
        return samples
