"""What a preview shows of a batch, as plain text and pixels that either renderer can lay out."""

import colorsys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.errors import printable
from functional_loader.tensors import Array, is_tensor, to_numpy
from functional_loader.text import shortened
from functional_loader.tools.pictures import Pictures, as_pictures
from functional_loader.tools.spectrograms import as_spectrograms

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
