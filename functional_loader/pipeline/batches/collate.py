"""The default collation: stacks samples into a batch that has the same structure.

An array is copied once, into its row, as soon as its sample arrives. Values that do not fit
together raise a `Mismatch`: they are never cast, rounded or left ragged.
"""

from collections.abc import Callable, Sequence
from datetime import date
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.arrays import stacks
from functional_loader._util.columns import Empty, Ragged, values_of
from functional_loader._util.tensors import Array, is_tensor, to_numpy
from functional_loader.errors import SampleError
from functional_loader.pipeline.sequences import PerSegment

_PYTHON_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_TEXT = {str, bytes, type(None)}


class Padded(NamedTuple):
    """A batch of fixed size in which only some rows count.

    Attributes:
        data: The collated rows. Filler rows repeat the global batch's first record.
        valid: One boolean per row: false for filler.
    """

    data: Any
    valid: Array


class Mismatch(SampleError):
    """Rows whose values for the field `path` cannot be stacked. `rows` describes each of them.

    The message names rows. A caller that knows their records can word it again with `between`.
    """

    def __init__(self, path: str, rows: dict[int, str], advice: str = "") -> None:
        self._path, self._rows, self._advice = path, rows, advice
        super().__init__(self.between(lambda row: f"row {row}"))

    def at(self, path: str) -> "Mismatch":
        """The same mismatch, in the field `path`."""
        return Mismatch(path, self._rows, self._advice)

    @property
    def last_row(self) -> int:
        return max(self._rows)

    def between(self, name: Callable[[int], str]) -> str:
        """The message, in which each row is called `name(row)`."""
        subject = f"field {self._path!r}" if self._path else "the sample"
        sides = " but ".join(f"{what} in {name(row)}" for row, what in self._rows.items())
        return f"{subject} is {sides}. {self._advice}".strip()


def collate(samples: Sequence[Any]) -> Any:
    """The batch of these samples."""
    column = column_for(samples[0], "", len(samples), np.empty)
    for row, sample in enumerate(samples):
        column.add(row, sample)
    return column.finish()


def collate_column(column: Array | Ragged | list[Any]) -> Any:
    """What `collate` gives for the column's values."""
    if isinstance(column, np.ndarray):
        # Scalars taken from an array have the native byte order, so collated rows would too.
        swapped = column.ndim == 1 and not column.dtype.isnative and not column.dtype.names
        return np.ascontiguousarray(column, column.dtype.newbyteorder("=") if swapped else None)
    if isinstance(column, Ragged) and (column.lengths == column.lengths[0]).all():
        return column.values.reshape(len(column.lengths), column.lengths[0])
    values = values_of(column)
    return values if stays_a_list(values) else collate(values)


def stays_a_list(values: list[Any]) -> bool:
    """Whether these are texts, dates or lists of them, which collating leaves as they are."""
    kinds = set(map(type, values))
    if kinds == {list}:
        kinds = set(map(type, chain.from_iterable(values)))
    return bool(kinds) and all(kind in _TEXT or issubclass(kind, date) for kind in kinds)


def column_for(first: Any, path: str, size: int, empty: Empty) -> "_Branch | _Arrays | _Values":
    """A collector for `size` values like `first`. Call `add(row, value)`, and then `finish()`."""
    if trees.children(first) is not None:
        return _Branch(first, path, size, empty)
    if _is_array(first):
        array = to_numpy(first)
        if array.ndim and stacks(array[None]):
            return _Arrays(array, path, size, empty)
    return _Values(path)


class _Branch:
    """Collects dicts, tuples or dataclasses, with a collector for each of their fields."""

    def __init__(self, first: Any, path: str, size: int, empty: Empty) -> None:
        branches = trees.children(first) or {}
        self._first, self._path = trees.rebuild(first, dict.fromkeys(branches)), path
        self._columns = {
            key: column_for(branch, trees.join(path, key), size, empty)
            for key, branch in branches.items()
        }

    def add(self, row: int, value: Any) -> None:
        branches = value if type(value) is dict else trees.children(value)
        if branches is None or branches.keys() != self._columns.keys():
            raise Mismatch(self._path, {0: _describe(self._first), row: _describe(value)})
        for key, column in self._columns.items():
            column.add(row, branches[key])

    def finish(self) -> Any:
        return trees.rebuild(self._first, {key: c.finish() for key, c in self._columns.items()})


class _Arrays:
    """Collects arrays of one shape and dtype, straight into the batch's memory."""

    def __init__(self, first: Array, path: str, size: int, empty: Empty) -> None:
        self._path, self._shape, self._dtype = path, first.shape, first.dtype
        self._batch = empty((size, *first.shape), first.dtype)

    def add(self, row: int, value: Any) -> None:
        array = value if type(value) is np.ndarray else as_numbers(value, self._path, row)
        if array is None or array.shape != self._shape or array.dtype != self._dtype:
            if array is not None and array.shape == self._shape and _is_empty_list(value):
                return
            raise _mismatch(self._path, 0, self._batch[0], row, value)
        self._batch[row] = array

    def finish(self) -> Array:
        return self._batch


class _Values:
    """Collects numbers, lists and objects. Their form in the batch depends on all of them."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._values: list[Any] = []

    def add(self, row: int, value: Any) -> None:
        plain = type(value) in _PYTHON_NUMBERS or isinstance(value, np.number)
        self._values.append(value if plain else trees.fresh(value))

    def finish(self) -> Any:
        values, path = self._values, self._path
        kinds = set(map(type, values))
        if kinds <= _TEXT:
            return values
        scalars = _stack_scalars(values, kinds)
        if scalars is not None:
            return scalars
        arrays = [as_numbers(value, path, row) for row, value in enumerate(values)]
        lead = next((row for row, value in enumerate(values) if not _is_empty_list(value)), 0)
        if arrays[lead] is None:
            for row, (value, array) in enumerate(zip(values, arrays, strict=True)):
                numeric = array is not None and not _is_empty_list(value)
                if numeric or trees.children(value) is not None:
                    raise _mismatch(path, lead, values[lead], row, value)
            return values
        return _stack(path, values, arrays, lead)


def _stack_scalars(values: list[Any], kinds: set[type]) -> Array | None:
    """The fast path for numbers of one type, or Python's ints and floats. None for other values."""
    kind = type(values[0])
    dtype: Any
    if kinds == {int, float}:
        dtype = np.float64
    elif len(kinds) > 1 or kind is np.timedelta64:  # Durations may differ in their units.
        return None
    elif issubclass(kind, np.number):
        dtype = None
    elif kind in _PYTHON_NUMBERS:
        dtype = _PYTHON_NUMBERS[kind]
    else:
        return None
    try:
        return np.array(values, dtype)
    except OverflowError:
        return None  # The slow path raises an error that names the row.


def _stack(path: str, values: list[Any], arrays: list[Any], lead: int) -> Array:
    """Stacks `arrays`, which are the `values` converted. All must be like the row `lead`."""
    dtype = common_dtype(values, arrays)
    for row, (value, array) in enumerate(zip(values, arrays, strict=True)):
        if array is None or array.shape != arrays[lead].shape:
            raise _mismatch(path, lead, values[lead], row, value)
        if dtype is None and array.dtype != arrays[lead].dtype and not _is_empty_list(value):
            raise _mismatch(path, lead, values[lead], row, value)
    return np.array(arrays, dtype or arrays[lead].dtype)


def common_dtype(values: Sequence[Any], arrays: Sequence[Any]) -> Any:
    """One dtype for Python's ints and floats. None for NumPy's values, which are never promoted."""
    pairs = [(v, a) for v, a in zip(values, arrays, strict=True) if not _is_empty_list(v)]
    if all(a is not None and type(_innermost(v)) in (int, float) for v, a in pairs):
        return np.float64 if any(a.dtype == np.float64 for _, a in pairs) else np.int64
    return None


def as_numbers(value: Any, path: str, row: int) -> Array | None:
    """`value` as an array, if it is a number, an array, or lists of them."""
    if _is_array(value):
        array = to_numpy(value)
        return array if stacks(array[None]) else None
    inner = _innermost(value)
    if _is_empty_list(inner) and not np.array(value, object).size:
        return np.array(value, np.int64)
    if not (_is_array(inner) or isinstance(inner, int | float | complex) or _is_empty_list(inner)):
        return None
    try:
        array = np.array([to_numpy(item) for item in value] if is_tensor(inner) else value)
    except ValueError:
        advice = "Make it rectangular, or a tuple or a dict."
        raise Mismatch(path, {row: "a list of unequal items"}, advice) from None
    if type(inner) is int and array.dtype != np.int64 and _has_huge_integer(value):
        raise Mismatch(
            path, {row: "too large for int64"}, "Give it a NumPy dtype, or make it text."
        )
    return array if stacks(array[None]) and array.dtype.kind not in "US" else None


def _has_huge_integer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_huge_integer, value))
    return type(value) is int and not -(2**63) <= value < 2**63


def _has_null(value: Any) -> bool:
    return any(map(_has_null, value)) if isinstance(value, list) else value is None


def _is_array(value: Any) -> bool:
    # A Pillow image offers only __array_interface__, and stays an object.
    has_array = hasattr(value, "__array__") and hasattr(value, "shape")
    return isinstance(value, np.ndarray) or (has_array and not isinstance(value, str | bytes))


def _is_empty_list(value: Any) -> bool:
    return type(value) is list and not value


def _innermost(value: Any) -> Any:
    """The first scalar of a nested list. Any other value is returned as it is."""
    if isinstance(value, list):
        while isinstance(value, list | tuple) and len(value) and type(value) is not PerSegment:
            value = value[0]
    return value


def _describe(value: Any) -> str:
    """A few words on what `value` is, for an error."""
    branches = trees.children(value)
    if branches is not None:
        return f"a {type(value).__name__} with the fields {list(branches)}"
    if _is_array(value):
        return f"{to_numpy(value).dtype}{list(value.shape)}"
    if isinstance(value, list) and _has_null(value):
        return f"a list of {len(value)} items with a null (None) in it"
    if isinstance(value, list):
        return f"a list of {len(value)} {type(_innermost(value)).__name__ if value else 'items'}"
    return "None" if value is None else f"a Python {type(value).__name__}"


def _mismatch(path: str, row: int, value: Any, other_row: int, other: Any) -> Mismatch:
    first, second = as_numbers(value, path, row), as_numbers(other, path, other_row)
    advice = "Make them alike in a map."
    if value is None or other is None:
        advice = "Replace the None in a map or, for a table, with its reader's fill=."
    if first is not None and second is not None and first.ndim == second.ndim:
        ragged = "Make them alike in a map, or pad them: batch(collate=fl.PadToLongest())."
        advice = ragged if first.shape != second.shape else "Cast them to one dtype in a map."
    sides = sorted([(row, _describe(value)), (other_row, _describe(other))])
    return Mismatch(path, dict(sides), advice)
