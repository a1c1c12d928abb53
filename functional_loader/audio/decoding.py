"""Gives a sound, or a segment of it, at a chosen rate, and its true length.

A segment equals that slice of the whole, bit for bit. A resampler's rounding depends on where its
input begins, so a sound is always resampled in the same tiles. Each tile gets a margin from its
neighbours that is longer than soxr's filter.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader._util import arguments, extras
from functional_loader._util.tensors import Array
from functional_loader.audio.decoders import Sound, check_samples, open_sound

_TILE_SECONDS = 4  # Whole seconds begin on a sample at every rate.
_MARGIN = 256  # In samples of the lower rate. The filter reaches about 100.


def length_at(rate: int, samples: int, stored_rate: int) -> int:
    """The number of samples that a sound has at another rate. A half rounds up."""
    return (2 * samples * rate + stored_rate) // (2 * stored_rate)


def resampled(sound: Sound, rate: int, mono: bool, first: int, count: int | None) -> Array:
    """Up to `count` samples from `first` on, both counted at `rate`."""
    if rate == sound.rate:
        return _mixed(sound.read(first, None if count is None else first + count), mono)
    soxr = extras.require("soxr", "audio", "Resampling audio")
    step = sound.rate // math.gcd(rate, sound.rate)  # The two rates' samples meet this often.
    margin = step * math.ceil(_MARGIN * sound.rate / min(rate, sound.rate) / step)
    tile, stored_tile = _TILE_SECONDS * rate, _TILE_SECONDS * sound.rate

    begin = max(0, first // tile * stored_tile - margin)
    end = None if count is None else math.ceil((first + count) / tile) * stored_tile + margin
    stored = _mixed(sound.read(begin, end), mono)
    stop = length_at(rate, begin + len(stored), sound.rate)
    stop = max(first, stop if count is None else min(stop, first + count))
    check_samples(stop - first, 1 if mono else sound.channels)

    out = np.zeros((stop - first, *stored.shape[1:]), np.float32)
    for number in range(first // tile, math.ceil(stop / tile)) if len(out) else ():
        start = max(0, number * stored_tile - margin)
        with_margins = stored[start - begin : (number + 1) * stored_tile + margin - begin]
        low, high = max(first, number * tile), min(stop, (number + 1) * tile)
        skipped = low - start * rate // sound.rate
        made = soxr.resample(with_margins, sound.rate, rate)[skipped : skipped + high - low]
        out[low - first :][: len(made)] = made
    return out


def _mixed(samples: Array, mono: bool) -> Array:
    if not mono:
        return samples
    channels: list[Array] = list(samples.T)
    first, *others = channels
    # Ten times as fast as `mean`, which is slow along a short axis.
    return sum(others, first) / np.float32(samples.shape[1]) if others else first


@dataclasses.dataclass(frozen=True)
class Info:
    """What a sound really holds, whatever its header claims.

    Attributes:
        samples: The number of samples in each channel.
        rate: The samples a second, as they are stored.
        channels: The number of channels.
        seconds: `samples / rate`.
    """

    samples: int
    rate: int
    channels: int
    seconds: float


def info(data: Any) -> Info:
    """Returns a sound's length, rate and channels. It takes and raises what `decode` does."""
    with open_sound(data) as sound:
        samples = sound.count()
        return Info(samples, sound.rate, sound.channels, samples / sound.rate)


def decode(
    data: Any, rate: int, *, mono: bool = True, start: float = 0, seconds: float | None = None
) -> NDArray[np.float32]:
    """Returns a sound as float32: one value for each sample, or samples × channels.

    A segment equals that slice of the whole, so it is shorter where the sound ends within it.

    Args:
        data: Encoded bytes, a path, a URL, or Hugging Face's dict of `bytes` and `path`. Of a
            video, it gives the sound track.
        rate: The result's samples a second.
        mono: Whether to give the mean of the channels.
        start: The seconds to leave out. The result begins at sample `round(start * rate)`.
        seconds: The length of the result, `round(seconds * rate)` samples. By default, all.

    Raises:
        OSError: The file is empty, truncated, corrupt or no sound, or the result is over 4 GiB.
        ValueError: The sound ends before `start`.

    Resampling is soxr's high quality, and may overshoot full scale a little. An encoder's delay is
    left out where the file states it, and AAC keeps up to 1,023 samples of padding at its end. Only
    WAV, AIFF, FLAC and the like decode or fetch a segment alone. A file that changes its rate or
    channels midway is refused, and so are MP3 files that were joined with their tags.
    """
    rate = arguments.count("audio.decode's rate", rate)
    first = round(arguments.amount("audio.decode's start", start, zero=True) * rate)
    count = None if seconds is None else _samples_in("audio.decode", seconds, rate)
    with open_sound(data) as sound:
        samples = resampled(sound, rate, mono, first, count)
        if first and not len(samples):
            length = sound.count() / sound.rate
            raise ValueError(f"start={start} is past the end of a sound of {length:g} seconds.")
        return samples


@dataclasses.dataclass(frozen=True)
class RandomSegment:
    """Takes a segment from a random place in a sound, for `random_map`.

    A sound that is too short is followed by silence.

    Args:
        seconds: The result's length: it has `round(seconds * rate)` samples.
        rate: The result's samples a second.
        mono: Whether to give the mean of the channels.
    """

    seconds: float
    rate: int
    mono: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        arguments.check_fields(
            self, seconds=arguments.amount, rate=arguments.count, mono=arguments.switch
        )
        _samples_in("RandomSegment", self.seconds, self.rate)

    def __call__(self, data: Any, rng: "np.random.Generator") -> NDArray[np.float32]:
        """Takes what `decode` takes, and returns what it returns."""
        count = round(self.seconds * self.rate)
        with open_sound(data) as sound:
            spare = max(0, length_at(self.rate, sound.count(), sound.rate) - count)
            samples = resampled(sound, self.rate, self.mono, int(rng.random() * (spare + 1)), count)
        if len(samples) == count:
            return samples
        return np.pad(samples, [(0, count - len(samples)), (0, 0)][: samples.ndim])


def _samples_in(who: str, seconds: float, rate: int) -> int:
    count = round(arguments.amount(f"{who}'s seconds", seconds) * rate)
    if not count:
        raise arguments.refusal(f"{who}'s seconds", seconds, "at least one sample long")
    return count
