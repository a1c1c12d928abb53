"""Recognises a field that holds images or clips, and makes small RGB pictures of them."""

from typing import Any, NamedTuple

import numpy as np

from functional_loader.errors import MissingExtra
from functional_loader.images import decode
from functional_loader.tensors import Array

_LEAST_SIDE, _LONGEST_SIDE = 8, 320
_CHANNELS = (1, 3, 4)
_FRAMES_SHOWN = 6
NOT_FINITE = (255, 0, 255)


class Pictures(NamedTuple):
    pixels: list[Array]
    remark: str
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
    finite = [values for image in images if (values := image[np.isfinite(image)]).size]
    least = min((float(values.min()) for values in finite), default=0.0)
    most = max((float(values.max()) for values in finite), default=0.0)
    if least >= 0 and most <= 1:
        high = 1.0
    elif any(image.dtype != np.uint8 for image in images) or most < 32:  # As a mask's classes are.
        low, high = least, most
        remark = f" (black is {low:.4g}, white is {high:.4g})"
    broken = np.full((_LEAST_SIDE, _LEAST_SIDE, 1), np.nan)
    return Pictures([_picture(broken if i is None else i, low, high) for i in found], remark, wide)


def _strip(clip: Any) -> Array | None:
    """A few evenly spaced frames, from the first to the last, side by side."""
    numbers = np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES_SHOWN)).round().astype(int)
    frames = [frame for number in numbers if (frame := _image(clip[number])) is not None]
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
    if (factor := -(-max(image.shape[:2]) // _LONGEST_SIDE)) == 1:
        return image
    rows, columns = (np.arange(0, side, factor) for side in image.shape[:2])
    with np.errstate(all="ignore"):
        sums = np.add.reduceat(np.add.reduceat(image.astype(np.float64), rows), columns, 1)
    areas = np.outer(np.diff(rows, append=len(image)), np.diff(columns, append=image.shape[1]))
    means: Array = sums / areas[..., None]
    return means.round().astype(np.uint8) if image.dtype == np.uint8 else means


def _picture(image: Array, low: float, high: float) -> Array:
    with np.errstate(all="ignore"):
        levels = np.nan_to_num((image - low) / ((high - low) or 1)).clip(0, 1) * 255
    pixels = np.broadcast_to(levels.round().astype(np.uint8), (*image.shape[:2], 3)).copy()
    pixels[~np.isfinite(image).all(axis=2)] = NOT_FINITE
    return pixels
