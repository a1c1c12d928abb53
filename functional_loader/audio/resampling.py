"""Changes a sound's rate with soxr, so that a segment is that slice of the whole, bit for bit.

A resampler's rounding depends on where its input begins. So the sound is always resampled in the
same tiles, each with a margin of its neighbours that is longer than the filter.
"""

import math

import numpy as np

from functional_loader import extras
from functional_loader.audio.sound import Sound, check_samples
from functional_loader.tensors import Array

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
        piece = stored[start - begin : (number + 1) * stored_tile + margin - begin]
        low, high = max(first, number * tile), min(stop, (number + 1) * tile)
        made = soxr.resample(piece, sound.rate, rate)[low - start * rate // sound.rate :][
            : high - low
        ]
        out[low - first :][: len(made)] = made
    return out


def _mixed(samples: Array, mono: bool) -> Array:
    if not mono:
        return samples
    channels: list[Array] = list(samples.T)
    first, *others = channels
    # Ten times as fast as `mean`, which is slow along a short axis.
    return sum(others, first) / np.float32(samples.shape[1]) if others else first
