"""Recognises a field that holds sound, and draws each row's spectrogram."""

from typing import Any

import numpy as np

from functional_loader.tensors import Array
from functional_loader.tools.pictures import NOT_FINITE, Pictures

_SHORTEST = 4097  # Longer than the usual embeddings, which are vectors of floats too.
_LOUDEST = 4.0  # Full scale is 1, and decoders and augmentations overshoot it.
_WINDOW, _COLUMNS, _DECIBELS = 256, 512, 80
_COLOURS = np.array([(0, 0, 0), (60, 20, 110), (190, 55, 85), (250, 150, 20), (255, 255, 200)])


def as_spectrograms(items: list[Any]) -> Pictures | None:
    """Time runs to the right, and frequency up to half the rate. `None` if this is no sound."""
    if not all(map(_is_sound, items)) or max(map(len, items), default=0) < _SHORTEST:
        return None
    # One scale of time and of loudness for the whole field, so that rows can be compared.
    starts = np.linspace(0, max(map(len, items)) - _WINDOW, _COLUMNS).astype(np.int64)
    levels = [_decibels(item, starts) for item in items]
    loudest = max(
        float(level.max(where=np.isfinite(level), initial=-_DECIBELS)) for level in levels
    )
    pixels = [_coloured(1 + (level - loudest) / _DECIBELS) for level in levels]
    return Pictures(pixels, " (spectrograms)", wide=True)


def _is_sound(item: Any) -> bool:
    """Floats at the scale of sound: samples, or samples × 1 or 2 channels."""
    if not isinstance(item, np.ndarray) or item.dtype.kind != "f" or not item.size:
        return False
    has_shape = item.ndim == 1 or (item.ndim == 2 and item.shape[1] <= 2)
    return has_shape and bool(np.abs(item).max(where=np.isfinite(item), initial=0) <= _LOUDEST)


def _decibels(sound: Array, starts: Array) -> Array:
    places = starts[:, None] + np.arange(_WINDOW)
    with np.errstate(all="ignore"):
        windows = sound.reshape(len(sound), -1)[places.clip(max=len(sound) - 1)].mean(axis=2)
        windows = np.where(places < len(sound), windows, 0) * np.hanning(_WINDOW)
        levels: Array = 20 * np.log10(np.abs(np.fft.rfft(windows)) + 1e-12)
    return levels.T[::-1]


def _coloured(shares: Array) -> Array:
    steps = np.linspace(0, 1, len(_COLOURS))
    channels = [np.interp(np.nan_to_num(shares), steps, channel) for channel in _COLOURS.T]
    pixels = np.stack(channels, axis=2).round().astype(np.uint8)
    pixels[~np.isfinite(shares)] = NOT_FINITE
    return pixels
