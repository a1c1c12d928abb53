"""Turns a field that holds images, clips or sounds into small RGB pictures.

A field's kind is judged by its shape and values. This decides only what a preview shows. All of a
field's pictures share one scale, so that rows can be compared.
"""

from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import MissingExtra
from functional_loader.images import decode

_LEAST_SIDE, _LONGEST_SIDE = 8, 320
_CHANNELS = (1, 3, 4)
_FRAMES_SHOWN = 6
NOT_FINITE = (255, 0, 255)

_SHORTEST = 4097  # Longer than the usual embeddings, which are vectors of floats too.
_LOUDEST = 4.0  # Full scale is 1, and decoders and augmentations overshoot it.
_WINDOW, _COLUMNS, _DECIBELS = 256, 512, 80
_COLOURS = np.array([(0, 0, 0), (60, 20, 110), (190, 55, 85), (250, 150, 20), (255, 255, 200)])


class Pictures(NamedTuple):
    """The pictures of one field."""

    pixels: list[Array]
    remark: str
    """What to add to the field's heading."""
    wide: bool = False


def as_pictures(items: list[Any]) -> Pictures | None:
    """A picture for each row, or `None` if the field holds no images."""
    wide = all(getattr(item, "ndim", 0) == 4 and len(item) > 1 for item in items)
    found = [_strip(item) if wide else _image(item) for item in items]
    images = [image for image in found if image is not None]
    if not images:
        return None
    low, high, remark = 0.0, 255.0, ""
    # One scale for the whole field, so that rows can be compared.
    finite = [image[np.isfinite(image)] for image in images]
    finite = [values for values in finite if values.size]
    least = min((float(values.min()) for values in finite), default=0.0)
    most = max((float(values.max()) for values in finite), default=0.0)
    if least >= 0 and most <= 1:
        high = 1.0
    elif any(image.dtype != np.uint8 for image in images) or most < 32:
        # Normalised images, and masks with a few classes, are stretched to be visible.
        low, high = least, most
        remark = f" (black is {low:.4g}, white is {high:.4g})"
    broken = np.full((_LEAST_SIDE, _LEAST_SIDE, 1), np.nan)
    return Pictures([_picture(broken if i is None else i, low, high) for i in found], remark, wide)


def _strip(clip: Any) -> Array | None:
    """A few evenly spaced frames, from the first to the last, side by side."""
    numbers = np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES_SHOWN)).round().astype(int)
    found = (_image(clip[number]) for number in numbers)
    frames = [frame for frame in found if frame is not None]
    return np.concatenate(frames, axis=1) if frames else None


def _image(item: Any) -> Array | None:
    """`item` as height × width × 1 or 3 channels, if it looks like an image or a clip's first."""
    if isinstance(item, bytes) or hasattr(item, "getbands"):
        try:
            item = decode(item)
        except (OSError, MissingExtra):
            return None
    if not isinstance(item, np.ndarray) or not np.can_cast(item.dtype, np.float64):
        return None
    if item.ndim == 4 and len(item):
        item = item[0]
    elif item.ndim == 2:
        item = item[..., None]
    if item.ndim == 3 and item.shape[2] not in _CHANNELS:
        item = item.transpose(1, 2, 0)
    if item.ndim != 3 or item.shape[2] not in _CHANNELS or min(item.shape[:2]) < _LEAST_SIDE:
        return None
    item = _shrunk(item[..., :3])
    return item if item.dtype == np.uint8 else item.astype(np.float64)  # type: ignore[no-any-return]


def _shrunk(image: Array) -> Array:
    """The image, with squares of pixels averaged so that it fits `_LONGEST_SIDE`."""
    factor = -(-max(image.shape[:2]) // _LONGEST_SIDE)
    if factor == 1:
        return image
    rows, columns = (np.arange(0, side, factor) for side in image.shape[:2])
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.add.reduceat(image.astype(np.float64), rows), columns, 1)
    areas = np.outer(np.diff(rows, append=len(image)), np.diff(columns, append=image.shape[1]))
    means: Array = sums / areas[..., None]
    return means.round().astype(np.uint8) if image.dtype == np.uint8 else means


def _picture(image: Array, low: float, high: float) -> Array:
    """RGB bytes in which `low` is black and `high` is white."""
    with np.errstate(all="ignore"):
        levels = np.nan_to_num((image - low) / ((high - low) or 1)).clip(0, 1) * 255
    pixels = np.broadcast_to(levels.round().astype(np.uint8), (*image.shape[:2], 3)).copy()
    pixels[~np.isfinite(image).all(axis=2)] = NOT_FINITE
    return pixels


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
    """The spectrum at each of `starts`, as columns with the highest frequency at the top."""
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
