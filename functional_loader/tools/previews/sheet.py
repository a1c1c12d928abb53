"""`Sheet`: what a preview shows of a batch, as text and pixels that either renderer can lay out.

Whatever is shown for a row is captioned with that row's records. An array that cannot be assigned
to rows gets only its shape, dtype and range.
"""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader._util.text import shortened
from functional_loader.errors import printable
from functional_loader.tools.previews.pictures import Pictures, as_pictures, as_spectrograms

MOST_ROWS = 64
_LONGEST_TEXT = 300
_LONGEST_VECTOR = 8


class Segment(NamedTuple):
    """A document, or the padding, in a packed row."""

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
    """The content of one preview. All its text is printable."""

    title: str
    stages: list[str]
    fields: list[tuple[str, str, str, str]] = field(default_factory=list)
    """Each field's name, shape, dtype and range."""
    records: list[str] = field(default_factory=list)
    """What each row that is shown was made of."""
    values: dict[str, list[str]] = field(default_factory=dict)
    """By field: each row's number or text."""
    pictures: dict[str, tuple[Pictures, list[int]]] = field(default_factory=dict)
    """By heading: the pictures, and the row that each belongs to."""
    segments: dict[str, list[list[Segment]]] = field(default_factory=dict)

    def caption(self, row: int) -> list[str]:
        """The lines beneath a picture."""
        lines = [f"{name}: {values[row]}" for name, values in self.values.items()]
        return [f"{row}  {self.records[row]}", *(shortened(line, 60) for line in lines[:3])]


def sheet_of(
    batch: Any,
    rows: Sequence[list[str]],
    title: str,
    stages: str,
    single: bool,
    samples: Sequence[Any] = (),
) -> Sheet:
    """The sheet of a batch, or with `single` of one sample.

    `rows` names each row's records. `samples` are what a user's collator made the batch of, since
    the first axis of its arrays need not be the rows.
    """
    shown = rows[:MOST_ROWS]
    if len(rows) > MOST_ROWS:
        title += f": the first {MOST_ROWS} of {len(rows):,} rows"
    sheet = Sheet(printable(title), list(map(printable, stages.split("\n"))))
    sheet.records = [printable(_listed(names)) for names in shown]
    origins = _Origins(samples)
    for path, leaf in trees.leaves(batch):
        name = printable(path) or ("sample" if single else "batch")
        leaf = _as_array(leaf)
        sheet.fields.append((name, *_summary(leaf)))
        if origins.is_unstacked(leaf):
            _add_unstacked(sheet, name, leaf, origins)
            continue
        column = [leaf] if single else leaf
        is_listed = isinstance(column, list) or getattr(column, "ndim", 0) > 0
        if not is_listed or len(column) != len(rows):
            continue  # A stage after batch has rearranged it, so no record can be named.
        items = [_as_array(item) for item in column[:MOST_ROWS]]
        if path.endswith("segment_ids") and all(map(_is_ids, items)):
            sheet.segments[name] = list(map(_segments, items, shown))
        elif found := as_pictures(items) or as_spectrograms(items):
            sheet.pictures[name + found.remark] = found, list(range(len(items)))
        elif all(not isinstance(i, np.ndarray) or i.size <= _LONGEST_VECTOR for i in items):
            sheet.values[name] = list(map(_value, items))
    return sheet


class _Origins:
    """Finds which samples a batch's array came from, where a user's collator did not stack it."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self._fields: dict[str, dict[int, Array]] = {}
        for row, sample in enumerate(samples):
            for path, leaf in trees.leaves(sample):
                array = _as_array(leaf)
                if isinstance(array, np.ndarray) and array.ndim:
                    self._fields.setdefault(path, {})[row] = array
        self._unclaimed = [pair for arrays in self._fields.values() for pair in arrays.items()]
        self._shapes = {array.shape for _, array in self._unclaimed}

    def is_unstacked(self, leaf: Any) -> bool:
        """Whether `leaf` is one sample's array, or several joined along their own first axis."""
        if not isinstance(leaf, np.ndarray):
            return False
        has_a_samples_shape = leaf.shape in self._shapes and leaf.shape[1:] not in self._shapes
        is_a_samples = any(np.array_equal(leaf, array) for _, array in self._unclaimed)
        return has_a_samples_shape or is_a_samples or bool(self.joined_rows(leaf))

    def claim(self, leaf: Array) -> int | None:
        """The row whose array `leaf` is. Each is claimed once, since rows may have equal ones."""
        for number, (row, array) in enumerate(self._unclaimed):
            if np.array_equal(leaf, array):
                del self._unclaimed[number]
                return row
        return None

    def joined_rows(self, leaf: Array) -> list[int]:
        """If `leaf` is a field of all samples end to end, the row of each of its items."""
        for arrays in self._fields.values():
            fits = all(array.shape[1:] == leaf.shape[1:] for array in arrays.values())
            rows = [row for row, array in arrays.items() for _ in array] if fits else []
            is_one_each = rows == list(arrays)
            if (
                rows
                and not is_one_each
                and np.array_equal(np.concatenate([*arrays.values()]), leaf)
            ):
                return rows
        return []


def _add_unstacked(sheet: Sheet, name: str, leaf: Array, origins: _Origins) -> None:
    """Adds the pictures in an array whose first axis is not the rows, if their rows are known."""
    row = origins.claim(leaf)
    if row is None:
        rows = origins.joined_rows(leaf)[:MOST_ROWS]
        found = as_pictures(list(leaf[: len(rows)]))
    else:  # It is one picture, or several, such as the masks of a sample's objects.
        found = as_pictures([leaf]) or as_spectrograms([leaf]) or as_pictures([*leaf[:MOST_ROWS]])
        rows = [row] * len(found.pixels) if found else []
    if found and max(rows) < len(sheet.records):
        sheet.pictures[name + found.remark] = found, rows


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
    """One row's value of a field, as a short line."""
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
    """The runs of a row's `segment_ids`. They are named if the row has a record for each."""
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    lengths = np.diff(starts, append=len(ids)).tolist()
    known = dict(enumerate(names, 1)) if ids.max() == len(names) else {}
    return [
        Segment(number, length, printable(known.get(number, "" if number else "padding")))
        for number, length in zip(ids[starts].tolist(), lengths, strict=True)
    ]
