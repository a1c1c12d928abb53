"""What a preview shows of a batch, as plain text and pixels that either renderer can lay out."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader._util.text import shortened
from functional_loader.errors import MissingExtra, printable
from functional_loader.images import decode

# JOINED: Recognises a field that holds images or clips, and makes small RGB pictures of them.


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


# JOINED: Recognises a field that holds sound, and draws each row's spectrogram.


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


MOST_ROWS = 64
_LONGEST_TEXT = 300
_LONGEST_VECTOR = 8


class Segment(NamedTuple):
    id: int
    length: int
    record: str

    @property
    def colour(self) -> str:
        """Padding is grey. Neighbours' hues are a golden angle apart."""
        rgb = colorsys.hls_to_rgb(self.id * 0.382 % 1, 0.72, 0.62) if self.id else (0.9,) * 3
        return "#" + "".join(f"{round(255 * part):02x}" for part in rgb)


@dataclass
class Sheet:
    title: str
    stages: list[str]
    fields: list[tuple[str, str, str, str]] = field(default_factory=list)
    """Each field's name, shape, dtype and range."""
    records: list[str] = field(default_factory=list)
    """What each row that is shown was made of."""
    values: dict[str, list[str]] = field(default_factory=dict)
    """By field: each row's number or text."""
    pictures: dict[str, Pictures] = field(default_factory=dict)
    segments: dict[str, list[list[Segment]]] = field(default_factory=dict)

    def caption(self, row: int) -> list[str]:
        """The lines beneath a picture."""
        lines = [f"{name}: {values[row]}" for name, values in self.values.items()]
        return [f"{row}  {self.records[row]}", *(shortened(line, 60) for line in lines[:3])]


def sheet_of(batch: Any, rows: Sequence[list[str]], title: str, stages: str, single: bool) -> Sheet:
    """`rows` names each row's records. With `single`, the batch is one sample."""
    shown = rows[:MOST_ROWS]
    if len(rows) > MOST_ROWS:
        title += f": the first {MOST_ROWS} of {len(rows):,} rows"
    sheet = Sheet(printable(title), list(map(printable, stages.split("\n"))))
    sheet.records = [printable(_listed(names)) for names in shown]
    for path, leaf in trees.leaves(batch):
        name = printable(path) or ("sample" if single else "batch")
        leaf = _as_array(leaf)
        sheet.fields.append((name, *_summary(leaf)))
        column = [leaf] if single else leaf
        is_listed = isinstance(column, list) or getattr(column, "ndim", 0) > 0
        if not is_listed or len(column) != len(rows):
            continue  # A stage below batch has rearranged it, so no record can be named.
        items = [_as_array(item) for item in column[:MOST_ROWS]]
        if path.endswith("segment_ids") and all(map(_is_ids, items)):
            sheet.segments[name] = list(map(_segments, items, shown))
        elif found := as_pictures(items) or as_spectrograms(items):
            sheet.pictures[name + found.remark] = found
        elif all(not isinstance(i, np.ndarray) or i.size <= _LONGEST_VECTOR for i in items):
            sheet.values[name] = list(map(_value, items))
    return sheet


def _as_array(value: Any) -> Any:
    if is_tensor(value) or (hasattr(value, "__array__") and hasattr(value, "shape")):
        try:
            return to_numpy(value)
        except (TypeError, RuntimeError):  # A sparse tensor.
            return value
    return value


def _listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _summary(leaf: Any) -> tuple[str, str, str]:
    """Its shape, its dtype and its range."""
    if isinstance(leaf, np.ndarray):
        return str(list(leaf.shape)), printable(str(leaf.dtype)), _range(leaf)
    items = leaf if isinstance(leaf, list) else [leaf]
    kinds = printable(", ".join(sorted({type(item).__name__ for item in items})))
    extent = ""
    if items and all(isinstance(item, str | bytes | list) for item in items):
        extent = f"lengths {min(map(len, items)):,} to {max(map(len, items)):,}"
    elif all(isinstance(item, int | float) for item in items):
        extent = _range(np.array(items))
    return str([len(leaf)] if isinstance(leaf, list) else []), kinds, extent


def _range(array: Array) -> str:
    if not array.size or array.dtype.kind in "OSUTc" or array.dtype.names:
        return ""
    if array.dtype.kind in "biumM":
        return f"{array.min()} to {array.max()}"
    if not np.can_cast(array.dtype, np.longdouble):
        return ""
    array = array.astype(np.float64)
    finite = array[np.isfinite(array)]
    parts = [f"{finite.min():.4g} to {finite.max():.4g}"] if finite.size else []
    counts = {"NaN": np.isnan(array).sum(), "infinite": np.isinf(array).sum()}
    return ", ".join(parts + [f"{count:,} {what}" for what, count in counts.items() if count])


def _value(item: Any) -> str:
    if isinstance(item, np.ndarray):
        item = np.array2string(item, precision=4, max_line_width=999) if item.ndim else item.item()
    text = f"{item:.5g}" if isinstance(item, float) else item
    if not isinstance(text, str):
        text = str(text[:_LONGEST_TEXT] if isinstance(text, bytes | list) else text)
    return printable(shortened(text, _LONGEST_TEXT))


def _is_ids(item: Any) -> bool:
    is_vector = isinstance(item, np.ndarray) and item.ndim == 1 and item.size > 0
    return is_vector and item.dtype.kind in "iu"


def _segments(ids: Array, names: list[str]) -> list[Segment]:
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    lengths = np.diff(starts, append=len(ids)).tolist()
    known = dict(enumerate(names, 1)) if ids.max() == len(names) else {}
    return [
        Segment(number, length, printable(known.get(number, "" if number else "padding")))
        for number, length in zip(ids[starts].tolist(), lengths, strict=True)
    ]
