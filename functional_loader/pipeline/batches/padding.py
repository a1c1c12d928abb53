"""Pads sequences of unequal lengths so that they stack, for `PadToLongest` and `bucket`.

Padding never adds to the loss: labels get a value that the loss ignores, and masks get 0. A field
is made longer than its longest row only if it is known to be a sequence along that axis.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Number
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arguments import integer, optional_integer, refusal
from functional_loader._util.columns import Ragged, values_of
from functional_loader._util.tensors import Array
from functional_loader.pipeline.batches.collate import (
    Mismatch,
    as_numbers,
    collate,
    collate_column,
    common_dtype,
    stays_a_list,
)
from functional_loader.pipeline.batches.labels import IGNORED, is_labels, is_mask
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.sequences import Shape, lengths_along, shape_of

LEAST_AXIS = -32
"""An array has at most 32 axes in every version of NumPy that is supported."""


@dataclass(frozen=True)
class PadToLongest:
    """A collator for `batch(collate=)` that pads arrays and lists of numbers at their ends.

    Every axis is padded to its greatest size in the batch.

    Args:
        value: What to pad with: one value, or a dict with one for each field, in which 0 is the
            default. Unless a dict names them, integer `labels` get -100 (or the one value, if that
            is negative), and attention masks and loss masks get 0.
        fields: The fields to pad. By default, all that are sequences.
        multiple_of: Rounds the length up, which keeps the number of shapes small. Where a sample's
            sequences differ in length, it needs `fields`.
        axis: The axis that `multiple_of` rounds up: 0 for `(T, 80)` features, and -1 for `(80, T)`.
            Arrays of several axes need it.

    Labels are the integer fields `label`, `labels` and `label_ids`, also with a prefix as in
    `chosen_labels`. Unsigned ones are widened to hold -100. `token_type_ids` count as a mask.

    Examples:
        >>> PadToLongest(-1)([{"tokens": [7, 8, 9]}, {"tokens": [5]}])["tokens"].tolist()
        [[7, 8, 9], [5, -1, -1]]
        >>> PadToLongest()([{"labels": [7, 8]}, {"labels": [5]}])["labels"].tolist()
        [[7, 8], [5, -100]]
    """

    value: Any = 0
    _: KW_ONLY
    fields: Sequence[str] | None = None
    multiple_of: int = 1
    axis: int | None = None

    def __post_init__(self) -> None:
        integer("PadToLongest's multiple_of", self.multiple_of)
        optional_integer("PadToLongest's axis", self.axis, LEAST_AXIS)
        checked_pad("PadToLongest's value", self.value)
        object.__setattr__(self, "fields", field_names(self.fields))

    def __call__(self, samples: Sequence[Any]) -> Any:
        if self.multiple_of > 1:
            for sample in samples:
                self._check({path: shape_of(leaf) for path, leaf in trees.leaves(sample)})
        return collate_padded(samples, self.fields, self.value, self._width, self._rounded_axis)

    def _on_columns(self, columns: Any) -> Any:
        """The same batch, from samples that were read as columns."""
        by_path = dict(trees.leaves(columns))
        if self.multiple_of > 1:
            # Rows that have the same shapes need only one check.
            for shapes in set(zip(*map(_row_shapes, by_path.values()), strict=True)):
                self._check(dict(zip(by_path, shapes, strict=True)))
        padded = _pad_columns(by_path, self.fields, self.value, self._width, self._rounded_axis)
        return trees.with_leaves(columns, padded)

    def _check(self, shapes: dict[str, Shape]) -> None:
        names = shapes if self.fields is None else map(str, self.fields)
        padded = {name: shapes[name] for name in names if shapes.get(name)}
        check_axis_is_known(padded, self.axis)
        lengths = lengths_along(padded, self.axis or 0)
        if self.fields is None:
            check_fields_are_known(lengths, self.value, "fields")

    @property
    def _rounded_axis(self) -> int:
        return (self.axis or 0) if self.multiple_of > 1 else 0

    def _width(self, longest: int) -> int:
        return -(-longest // self.multiple_of) * self.multiple_of


def field_names(fields: Any) -> tuple[Any, ...] | None:
    """A `field=` or `fields=` argument as a tuple."""
    if fields is None:
        return None
    return tuple(fields) if isinstance(fields, list | tuple) else (fields,)


def checked_pad(what: str, pad: Any) -> Any:
    values = pad.values() if isinstance(pad, Mapping) else [pad]
    if not all(isinstance(v, Number) or getattr(v, "shape", None) == () for v in values):
        raise refusal(what, pad, "a number, or a dict of them by field")
    return dict(pad) if isinstance(pad, Mapping) else pad


def check_axis_is_known(shapes: dict[str, Shape], axis: int | None) -> None:
    """Refuses an array of several axes unless it is known which of them is its length.

    It is known if the user gave `axis`, or if a sequence with one axis is as long as its first.
    The error is beyond `on_error`, which would otherwise pass over every sample.
    """
    if axis is not None:
        return
    plain_lengths = {shape[0] for shape in shapes.values() if len(shape) == 1}
    for path, shape in shapes.items():
        if shape[0] not in plain_lengths:
            subject = f"field {path!r}" if path else "the sample"
            advice = ", and name the fields to pad if not all" if len(shapes) > 1 else ""
            why = (
                f"{subject} has the shape {list(shape)}, and any of those axes could be its "
                f"length. Give axis=0 if time comes first, or axis=-1 if it comes last{advice}."
            )
            raise final(Unfit(why))


def check_fields_are_known(lengths: dict[str, int], pad: Any, argument: str) -> None:
    """Refuses sequences of different lengths, since one may be a vector whose size must not change.

    A field that has a pad value of its own is known to be a sequence. `argument` is the name of
    the argument in which the user can list the fields.
    """
    unknown = {path: length for path, length in lengths.items() if path not in _padded_fields(pad)}
    if len(set(unknown.values())) > 1:
        longest = max(unknown, key=unknown.__getitem__)
        why = (
            f"the sample's fields have different lengths, {unknown}, so some may have a fixed "
            f"size. Name those to pad, as in {argument}={longest!r} or {argument}={list(unknown)}."
        )
        raise final(Unfit(why))


def pad_value(pad: Any, field: Any, dtype: Any) -> Array:
    """The value that pads `field`, in the dtype that the padded field is to have.

    That is `dtype`, except that unsigned labels are widened to hold -100.
    """
    dtype = np.dtype(dtype)
    value = pad.get(field, 0) if isinstance(pad, Mapping) else pad
    is_stated = isinstance(pad, Mapping) and field in pad
    if not is_stated and is_mask(field):
        value = 0
    elif not is_stated and is_labels(field) and dtype.kind in "iu":
        value = value if value < 0 else IGNORED
        if dtype.kind == "u":
            dtype = np.dtype(f"i{min(2 * dtype.itemsize, 8)}")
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

    With `then`, it only pads the samples, and passes them to that function to be collated.
    """
    flat = [dict(trees.leaves(sample)) for sample in samples]
    if any(leaves.keys() != flat[0].keys() for leaves in flat):
        return collate(samples)  # This raises an error that says how they differ.
    columns = {path: [leaves[path] for leaves in flat] for path in flat[0]}
    if then is None:
        return trees.with_leaves(samples[0], _pad_columns(columns, fields, pad, width, axis))
    padded = _pad_columns(columns, fields, pad, width, axis, others=lambda column: column)
    return then([trees.with_leaves(samples[0], row) for row in zip(*padded, strict=True)])


def _padded_fields(pad: Any) -> list[str]:
    """The paths of the fields that have a pad value of their own."""
    return [str(key) for key in pad] if isinstance(pad, Mapping) else []


def _row_shapes(column: Any) -> list[Shape]:
    if isinstance(column, Ragged):
        return [(length,) for length in column.lengths.tolist()]
    if isinstance(column, np.ndarray):
        return [column.shape[1:]] * len(column)
    return list(map(shape_of, column))


def _pad_columns(
    columns: dict[str, Any],
    fields: Sequence[Any] | None,
    pad: Any,
    width: Callable[[int], int],
    axis: int,
    others: Callable[[Any], Any] = collate_column,
) -> list[Any]:
    """Each column as a padded array or, if it is not one to pad, as `others` makes it."""
    names = list(columns) if fields is None else [str(field) for field in fields]
    for name in [*names, *_padded_fields(pad)]:
        if name not in columns:
            raise Unfit(f"there is no field {name!r} to pad: the sample has {list(columns)}.")
    if isinstance(pad, Mapping):
        pad = {str(key): value for key, value in pad.items()}
    collated = []
    for path, column in columns.items():
        try:
            if path not in names:
                padded = None
            elif isinstance(column, list) or axis:
                rows = column if isinstance(column, list) else values_of(column)
                padded = _pad_rows(path, rows, pad, width, axis)
            else:
                padded = _pad_at_once(path, column, pad, width)
            collated.append(others(column) if padded is None else padded)
        except Mismatch as mismatch:
            raise mismatch.at(path) from None
    return collated


def _pad_at_once(path: str, column: Any, pad: Any, width: Callable[[int], int]) -> Array | None:
    """Pads the first axis of the rows of an array or a `Ragged`. None if they are scalars."""
    if isinstance(column, Ragged):
        length = width(int(column.lengths.max()))
        batch = np.full((len(column.lengths), length), pad_value(pad, path, column.values.dtype))
        batch[np.arange(length) < column.lengths[:, None]] = column.values
        return batch
    if column.ndim == 1:
        return None
    rows, length, *rest = column.shape
    batch = np.full((rows, width(length), *rest), pad_value(pad, path, column.dtype))
    batch[:, :length] = column
    return batch


def _pad_rows(
    path: str, values: list[Any], pad: Any, width: Callable[[int], int], axis: int
) -> Array | None:
    """Pads one field's values. None unless all are sequences: `collate` then deals with them."""
    if isinstance(values[0], str | bytes) or (values[0] is not None and stays_a_list(values)):
        return None
    arrays: list[Any] = [as_numbers(value, path, row) for row, value in enumerate(values)]
    are_sequences = [array is not None and array.ndim > 0 for array in arrays]
    if not all(are_sequences):
        nulls = [row for row, value in enumerate(values) if value is None]
        if nulls and any(are_sequences):
            advice = "Make it empty in a map, or give a table's reader fill={column: []}."
            raise Mismatch(path, {nulls[0]: "None, which cannot be padded,"}, advice)
        return None
    # An empty list says nothing of the field's dtype or axes, so it fits any other row.
    rows = [row for row, value in enumerate(values) if type(value) is not list or value] or [0]
    lead = arrays[rows[0]]
    promoted = common_dtype(values, arrays)
    for row in rows:
        if arrays[row].ndim != lead.ndim or (promoted is None and arrays[row].dtype != lead.dtype):
            sides = {r: f"{arrays[r].dtype}{list(arrays[r].shape)}" for r in (rows[0], row)}
            raise Mismatch(path, sides, "Give them one dtype and one number of axes in a map.")
    shape = [max(sizes) for sizes in zip(*(arrays[row].shape for row in rows), strict=True)]
    shape[axis] = width(shape[axis])
    batch = np.full((len(values), *shape), pad_value(pad, path, promoted or lead.dtype))
    for row in rows:
        # The row may be longer than the batch, if `bucket` truncates.
        within = tuple(map(slice, map(min, arrays[row].shape, shape)))
        batch[row][within] = arrays[row][within]
    return batch
