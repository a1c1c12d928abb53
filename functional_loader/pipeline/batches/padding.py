"""Pads ragged fields so that they stack."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Number
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import integer
from functional_loader._util.columns import Ragged
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.batches.collate import (
    Mismatch,
    as_numbers,
    collate,
    collate_column,
    common_dtype,
)
from functional_loader.pipeline.failures import Unfit


@dataclass(frozen=True)
class PadToLongest:
    """A collator for `batch(collate=)` that pads arrays and lists of numbers at their ends.

    Args:
        value: What to pad with: one value, or one for each field, where 0 is the default.
        fields: The fields to pad. By default, all that are sequences.
        multiple_of: Rounds the length up, which keeps the number of shapes small.

    Examples:
        >>> PadToLongest(-1)([{"tokens": [7, 8, 9]}, {"tokens": [5]}])["tokens"].tolist()
        [[7, 8, 9], [5, -1, -1]]
    """

    value: Any = 0
    _: KW_ONLY
    fields: Sequence[str] | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        integer("PadToLongest's multiple_of", self.multiple_of)
        checked_pad("PadToLongest's value", self.value)
        object.__setattr__(self, "fields", field_names(self.fields))

    def __call__(self, samples: Sequence[Any]) -> Any:
        return collate_padded(samples, self.fields, self.value, self._width)

    def _on_columns(self, columns: Any) -> Any:
        """The same for samples that were read as columns."""
        padded = _pad_columns(dict(trees.leaves(columns)), self.fields, self.value, self._width)
        return trees.with_leaves(columns, padded)

    def _width(self, longest: int) -> int:
        return -(-longest // self.multiple_of) * self.multiple_of


def field_names(fields: Any) -> tuple[Any, ...] | None:
    if fields is None:
        return None
    return tuple(fields) if isinstance(fields, list | tuple) else (fields,)


def checked_pad(what: str, pad: Any) -> Any:
    values = pad.values() if isinstance(pad, Mapping) else [pad]
    if not all(isinstance(v, Number) or getattr(v, "shape", None) == () for v in values):
        raise PipelineError(f"{what} must be a number, or a dict of them by field, not {pad!r}.")
    return dict(pad) if isinstance(pad, Mapping) else pad


def pad_value(pad: Any, field: Any, dtype: Any) -> Array:
    value = pad.get(field, 0) if isinstance(pad, Mapping) else pad
    with np.errstate(invalid="ignore"):
        cast = np.array(value).astype(dtype)
    if cast.dtype.kind in "iub" and cast.item() != value:
        raise Unfit(f"field {field!r} is {dtype}, which cannot hold the pad value {value!r}.")
    return cast


def collate_padded(
    samples: Sequence[Any],
    fields: Sequence[Any] | None,
    pad: Any,
    width: Callable[[int], int],
    axis: int = 0,
    then: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Collates, with each padded field as long as `width(its longest)` along `axis`.

    With `then`, it only pads, and leaves the collating to that.
    """
    flat = [dict(trees.leaves(sample)) for sample in samples]
    if any(leaves.keys() != flat[0].keys() for leaves in flat):
        return collate(samples)  # It says how they differ.
    columns = {path: [leaves[path] for leaves in flat] for path in flat[0]}
    if then is None:
        return trees.with_leaves(samples[0], _pad_columns(columns, fields, pad, width, axis))
    padded = _pad_columns(columns, fields, pad, width, axis, others=lambda column: column)
    return then([trees.with_leaves(samples[0], row) for row in zip(*padded, strict=True)])


def _pad_columns(
    columns: dict[str, Any],
    fields: Sequence[Any] | None,
    pad: Any,
    width: Callable[[int], int],
    axis: int = 0,
    others: Callable[[Any], Any] = collate_column,
) -> list[Any]:
    names = None if fields is None else [str(field) for field in fields]
    if unknown := [n for n in [*(names or ()), *_keys(pad)] if n not in columns]:
        raise Unfit(f"there is no field {unknown[0]!r} to pad: the sample has {list(columns)}.")
    pad = {str(key): value for key, value in pad.items()} if isinstance(pad, Mapping) else pad
    collated = []
    for path, column in columns.items():
        pad_one = partial(_pad, axis=axis) if isinstance(column, list) else _pad_at_once
        try:
            padded = pad_one(path, column, pad, width) if names is None or path in names else None
            collated.append(others(column) if padded is None else padded)
        except Mismatch as mismatch:
            raise mismatch.at(path) from None
    return collated


def _pad_at_once(path: str, column: Any, pad: Any, width: Callable[[int], int]) -> Array | None:
    """For an array or a `Ragged`. `None` if its rows are single values."""
    if isinstance(column, Ragged):
        length, dtype = width(int(column.lengths.max())), column.values.dtype
        batch = np.full((len(column.lengths), length), pad_value(pad, path, dtype), dtype)
        batch[np.arange(length) < column.lengths[:, None]] = column.values
        return batch
    if column.ndim == 1:
        return None
    rows, length, *rest = column.shape
    batch = np.full((rows, width(length), *rest), pad_value(pad, path, column.dtype), column.dtype)
    batch[:, :length] = column
    return batch


def _keys(pad: Any) -> list[str]:
    return [str(key) for key in pad] if isinstance(pad, Mapping) else []


def _pad(
    path: str, values: list[Any], pad: Any, width: Callable[[int], int], axis: int
) -> Array | None:
    """`None` for values that are no sequences of one kind: `collate` judges those."""
    if isinstance(values[0], str | bytes):
        return None
    arrays: list[Any] = [as_numbers(value, path, row) for row, value in enumerate(values)]
    if any(array is None or not array.ndim for array in arrays):
        null = next((row for row, value in enumerate(values) if value is None), None)
        if null is not None and any(array is not None and array.ndim for array in arrays):
            advice = "Make it empty in a map, or give a table's reader fill={column: []}."
            raise Mismatch(path, {null: "None, which cannot be padded,"}, advice)
        return None
    rows = [row for row, value in enumerate(values) if type(value) is not list or value] or [0]
    lead = arrays[rows[0]]
    promoted = common_dtype(values, arrays)
    for row in rows:
        if arrays[row].ndim != lead.ndim or (promoted is None and arrays[row].dtype != lead.dtype):
            sides = {r: f"{arrays[r].dtype}{list(arrays[r].shape)}" for r in (rows[0], row)}
            raise Mismatch(path, sides, "Give them one dtype and one number of axes in a map.")
    shape = list(map(max, zip(*(arrays[row].shape for row in rows), strict=True)))
    shape[axis], dtype = width(shape[axis]), np.dtype(promoted or lead.dtype)
    batch = np.full((len(values), *shape), pad_value(pad, path, dtype), dtype)
    for row in rows:
        within = tuple(map(slice, map(min, arrays[row].shape, shape)))  # `bucket` may truncate.
        batch[row][within] = arrays[row][within]
    return batch
