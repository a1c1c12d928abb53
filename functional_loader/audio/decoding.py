"""Gives a sound, or a segment of it, at a chosen rate, and its true length."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from functional_loader.audio.opening import open_sound
from functional_loader.audio.resampling import length_at, resampled
from functional_loader.images import arguments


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
        OSError: The file is empty, cut off, damaged or no sound, or the result is over 4 GiB.
        ValueError: The sound ends before `start`.
    """
    rate = arguments.count("audio.decode", "rate", rate)
    first = round(arguments.amount("audio.decode", "start", start, zero=True) * rate)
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
        arguments.settle(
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
    if not (count := round(arguments.amount(who, "seconds", seconds) * rate)):
        raise arguments.refusal(who, "seconds", seconds, "at least one sample long")
    return count
