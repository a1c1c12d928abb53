"""Turns Arrow arrays into the values of records, one at a time or as the columns of a batch.

`values_of` is the one place that dispatches on Arrow's types. Lists of numbers become NumPy arrays
at any depth, structs become dicts, and most other values are what pyarrow's `as_py` gives. No value
shares memory with the Arrow array.

Buffers are read as NumPy views, since pyarrow's `to_numpy` would import pandas in every worker.
Offsets are checked as they are used, so a corrupt file raises `ValueError` without a whole mapped
batch being read to validate it.
"""

import datetime
import importlib
from collections.abc import Callable
from functools import cache, cached_property
from itertools import pairwise
from operator import methodcaller
from typing import Any

import numpy as np

from functional_loader._util.columns import Ragged, spans
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array

# NumPy's name for each of Arrow's types of numbers.
DTYPES: dict[str, str] = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "bool": "bool",
}
_TEXT_TYPES = ("string", "large_string", "binary", "large_binary")
_PYTHON_DTYPES = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool))
# From this many texts on, if they are this short on average, decoding them joined is faster.
_MANY_TEXTS, _SHORT_TEXT_BYTES = 256, 32
# Python's dates end at the years 1 and 9999. A day's margin leaves room for any time zone.
_FIRST_DAY, _LAST_DAY = np.datetime64("0001-01-03"), np.datetime64("9999-12-30")


def values_of(array: Any, stored_types: bool = False) -> "Values":
    """The reader for a pyarrow array. With `stored_types`, narrow integers keep their type."""
    import pyarrow as pa

    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _Tensors(array)
    if isinstance(kind, pa.ExtensionType):
        # Another library's type is known only where it is imported, so read what the type stores.
        return values_of(array.storage, stored_types)
    if str(kind) in DTYPES:
        return _Numbers(array, stored_types)
    if str(kind) in _TEXT_TYPES:
        return _Texts(array)
    if type(kind) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType):
        return _Lists(array, stored_types)
    if isinstance(kind, pa.StructType):
        return _Structs(array, stored_types)
    if isinstance(kind, pa.DictionaryType) and str(kind.value_type) in _TEXT_TYPES:
        return _Categories(array)
    if getattr(kind, "unit", None) == "ns" and _pandas() is None and _has_nanoseconds(array):
        return _Nanoseconds(array)
    if isinstance(kind, pa.TimestampType) or pa.types.is_date32(kind):
        return _Dates(array)
    return _Objects(array)


def record_dtype(stored: np.dtype[Any], stored_types: bool) -> np.dtype[Any]:
    """The dtype of single numbers in a batch.

    Narrow integers become int64, so that arithmetic on them does not wrap around and torch takes
    them as labels. Every other type is kept.
    """
    is_narrow = stored.kind in "iu" and stored.itemsize < 8
    return np.dtype(np.int64) if is_narrow and not stored_types else stored


def is_python_number(dtype: np.dtype[Any], stored_types: bool) -> bool:
    """Whether a record holds numbers of this dtype as Python's, which collate to it again."""
    return dtype.kind == "b" or (dtype in _PYTHON_DTYPES and not stored_types)


def numbers_of(array: Any) -> Array:
    """An array of numbers or booleans as a NumPy array, with arbitrary values for its nulls."""
    dtype = DTYPES[str(array.type)]
    return _bits(array, 1) if dtype == "bool" else _view(array, dtype, len(array))


def _view(array: Any, dtype: str, count: int) -> Array:
    """The second buffer of an array, which holds its numbers or its offsets."""
    if not len(array):
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(array: Any, buffer: int) -> Array:
    first_byte, skipped_bits = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[first_byte:]
    bits = np.unpackbits(packed, count=skipped_bits + len(array), bitorder="little")
    return bits[skipped_bits:].view(bool)


@cache
def _pandas() -> Any:
    try:
        return importlib.import_module("pandas")
    except ImportError:
        return None


class Values:
    """The values of one Arrow array. This class handles nulls, and a subclass one kind of type.

    Attributes:
        valid: False for each null. None if there is no null.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        has_nulls = array.null_count and array.buffers()[0] is not None
        self.valid = _bits(array, 0) if has_nulls else None

    def getter(self) -> Callable[[int], Any]:
        """A function from a row to its value. It is called for every field of every record."""
        get, valid = self._getter(), self.valid
        if valid is None:
            return get
        return lambda row: get(row) if valid[row] else None

    def take(self, rows: Array) -> Any:
        """These rows as a column (see `_util.columns`) that collates to what their values would."""
        if self.valid is None or self.valid[rows].all():
            column = self._take(rows)
            if column is not None:
                return column
        return list(map(self.getter(), rows.tolist()))

    def stacked(self, start: int, stop: int) -> Array | None:
        """A view of these rows as one array, if they are numbers or equal lists, with no null."""
        if self.valid is None or self.valid[start:stop].all():
            return self._stacked(start, stop)
        return None

    def _getter(self) -> Callable[[int], Any]:
        """As `getter`, for rows that are not null."""
        raise NotImplementedError

    def _take(self, rows: Array) -> Any:
        """As `take`, for rows that are not null. None leaves them to be read one by one."""
        return None

    def _stacked(self, start: int, stop: int) -> Array | None:
        """As `stacked`, for rows that are not null."""
        return None


class _Numbers(Values):
    def __init__(self, array: Any, stored_types: bool) -> None:
        super().__init__(array)
        self.numbers = numbers_of(array)
        self._dtype = record_dtype(self.numbers.dtype, stored_types)
        self._as_python = is_python_number(self._dtype, stored_types)

    def _getter(self) -> Callable[[int], Any]:
        return self.numbers.item if self._as_python else self.numbers.__getitem__

    def _take(self, rows: Array) -> Array:
        return self.numbers.take(rows).astype(self._dtype, copy=False)

    def _stacked(self, start: int, stop: int) -> Array:
        return self.numbers[start:stop]


class _Offsets:
    """Where each value of an array of texts or lists lies among `limit` bytes or items."""

    def __init__(self, array: Any, limit: int) -> None:
        dtype = "i8" if str(array.type).startswith("large_") else "i4"
        self.bounds, self._limit = _view(array, dtype, len(array) + 1), limit

    def span(self, row: int) -> tuple[int, int]:
        start, stop = self.bounds.item(row), self.bounds.item(row + 1)
        if not 0 <= start <= stop <= self._limit:
            raise ValueError(f"a value spans {start} to {stop} in a buffer of {self._limit}")
        return start, stop

    def spans(self, rows: Array) -> tuple[Array, Array]:
        starts, stops = self.bounds[rows].astype(np.int64), self.bounds[rows + 1].astype(np.int64)
        if ((starts < 0) | (starts > stops) | (stops > self._limit)).any():
            raise ValueError(f"a value reaches outside a buffer of {self._limit}")
        return starts, stops


class _Texts(Values):
    """Strings or bytes."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._data = memoryview(array.buffers()[2] or b"")
        self._offsets = _Offsets(array, len(self._data))
        self._is_string = str(array.type).endswith("string")

    def _getter(self) -> Callable[[int], str | bytes]:
        data, span, is_string = self._data, self._offsets.span, self._is_string

        def get(row: int) -> str | bytes:
            start, stop = span(row)
            return str(data[start:stop], "utf-8") if is_string else bytes(data[start:stop])

        return get

    def _take(self, rows: Array) -> list[str] | list[bytes]:
        starts, stops = self._offsets.spans(rows)
        if self._is_string and len(rows) >= _MANY_TEXTS:
            strings = self._short_strings(starts, stops - starts)
            if strings is not None:
                return strings
        data, pairs = self._data, zip(starts.tolist(), stops.tolist(), strict=True)
        if self._is_string:
            return [str(data[start:stop], "utf-8") for start, stop in pairs]
        return [bytes(data[start:stop]) for start, stop in pairs]

    def _short_strings(self, starts: Array, lengths: Array) -> list[str] | None:
        """Decodes the strings joined by zero bytes. None if they are long or hold such a byte."""
        if not 0 < lengths.sum() <= _SHORT_TEXT_BYTES * len(lengths):
            return None
        joined = np.frombuffer(self._data, np.uint8).take(spans(starts, lengths + 1), mode="clip")
        joined[np.cumsum(lengths + 1) - 1] = 0
        strings = joined[:-1].tobytes().decode().split("\0")
        return strings if len(strings) == len(lengths) else None


class _Lists(Values):
    """Lists of any type, of one fixed size or of varying sizes."""

    def __init__(self, array: Any, stored_types: bool) -> None:
        super().__init__(array)
        self._items, self._item_count = values_of(array.values, stored_types), len(array.values)
        self._size: int = getattr(array.type, "list_size", 0)
        self._first_row: int = array.offset
        is_fixed = hasattr(array.type, "list_size")
        self._offsets = None if is_fixed else _Offsets(array, self._item_count)

    def _fixed_span(self, row: int) -> tuple[int, int]:
        start = (self._first_row + row) * self._size
        return start, start + self._size

    def _getter(self) -> Callable[[int], Any]:
        span = self._fixed_span if self._offsets is None else self._offsets.span
        stacked, get_item = self._items.stacked, self._items.getter()

        def get(row: int) -> Any:
            start, stop = span(row)
            numbers = stacked(start, stop)
            return list(map(get_item, range(start, stop))) if numbers is None else numbers.copy()

        return get

    def _stacked(self, start: int, stop: int) -> Array | None:
        first, size = self._fixed_span(start)[0], self._size
        if self._offsets is not None and start < stop:
            bounds = self._offsets.bounds
            sizes = bounds[start + 1 : stop + 1] - bounds[start:stop]
            first, size = bounds.item(start), sizes.item(0)
            if (sizes != size).any():
                return None
        last = first + size * (stop - start)
        items = self._items.stacked(first, last) if 0 <= first <= last <= self._item_count else None
        return None if items is None else items.reshape(stop - start, size, *items.shape[1:])

    @cached_property
    def matrix(self) -> Array | None:
        """A view of all rows, if they are numbers in lists of fixed sizes that hold no null."""
        items = self._items
        has_fixed_items = isinstance(items, _Numbers) or getattr(items, "matrix", None) is not None
        return self._stacked(0, len(self._array)) if self._size and has_fixed_items else None

    def _take(self, rows: Array) -> Any:
        if self._offsets is None:
            return None if self.matrix is None else self.matrix[rows]
        starts, stops = self._offsets.spans(rows)
        lengths, items = stops - starts, self._items
        if isinstance(items, _Numbers):
            places = spans(starts, lengths)
            has_nulls = items.valid is not None and not items.valid[places].all()
            return None if has_nulls else Ragged(items.numbers.take(places), lengths)
        if isinstance(items, _Texts | _Categories | _Dates):
            flat = items.take(spans(starts, lengths))
            return [flat[start:stop] for start, stop in pairwise(bounds_of(lengths).tolist())]
        return None


class _Tensors(Values):
    """Arrow's fixed-shape tensors, with their axes in the logical order."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._flat = _Lists(array.storage, stored_types=False)
        self._shape = array.type.shape
        self._axes = array.type.permutation or list(range(len(self._shape)))

    def _getter(self) -> Callable[[int], Any]:
        get_flat = self._flat.getter()

        def get(row: int) -> Any:
            flat = get_flat(row)
            is_array = isinstance(flat, np.ndarray)  # A tensor that holds a null is a list.
            return flat.reshape(self._shape).transpose(self._axes) if is_array else flat

        return get

    def _take(self, rows: Array) -> Array | None:
        if self._flat.matrix is None:
            return None
        stored = self._flat.matrix[rows].reshape(len(rows), *self._shape)
        return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in self._axes)))


class Fields:
    """Named arrays of one length, such as a table's columns. A row of them is a dict."""

    def __init__(self, arrays: dict[str, Any], stored_types: bool) -> None:
        self._fields = [(name, values_of(array, stored_types)) for name, array in arrays.items()]

    def getter(self) -> Callable[[int], dict[str, Any]]:
        getters = [(name, values.getter()) for name, values in self._fields]
        return lambda row: {name: get(row) for name, get in getters}

    def take(self, rows: Array) -> dict[str, Any]:
        return {name: values.take(rows) for name, values in self._fields}


class _Structs(Values):
    def __init__(self, array: Any, stored_types: bool) -> None:
        super().__init__(array)
        arrays = {field.name: array.field(number) for number, field in enumerate(array.type)}
        self._fields = Fields(arrays, stored_types)

    def _getter(self) -> Callable[[int], Any]:
        return self._fields.getter()

    def _take(self, rows: Array) -> Any:
        return self._fields.take(rows)


class _Objects(Values):
    """Any other type, as pyarrow converts it."""

    def __init__(self, array: Any) -> None:
        array.validate(full=True)  # pyarrow trusts the offsets, and a corrupt one would crash it.
        super().__init__(array)

    def _getter(self) -> Callable[[int], Any]:
        array = self._array
        return lambda row: array[row].as_py()


class _Categories(_Objects):
    """Texts that are stored as numbers into a dictionary."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._words, self._codes = _Texts(array.dictionary), numbers_of(array.indices)

    def _take(self, rows: Array) -> Any:
        return self._words.take(self._codes[rows].astype(np.int64))


class _Dates(_Objects):
    """Dates and timestamps. A column of them is converted at once, to the same objects."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        self._unit = getattr(array.type, "unit", "D")
        self._ticks = _view(array, "i4" if self._unit == "D" else "i8", len(array))

    def _take(self, rows: Array) -> Any:
        if not len(rows):
            return []
        times = self._ticks.take(rows).astype(f"M8[{self._unit}]")
        zone = getattr(self._array[rows.item(0)].as_py(), "tzinfo", None)
        if self._unit == "ns" and _pandas() is not None:
            index = _pandas().DatetimeIndex(times)
            return (index.tz_localize("UTC").tz_convert(zone) if zone else index).tolist()
        if self._unit == "ns":
            times = times.astype("M8[us]")
        if not _FIRST_DAY < times.min() <= times.max() < _LAST_DAY:
            return None
        if zone is None:
            return times.tolist()
        epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
        in_utc = map(epoch.__add__, (times - np.datetime64(0, "s")).tolist())
        return list(map(methodcaller("astimezone", zone), in_utc))


def _has_nanoseconds(array: Any) -> bool:
    """Whether an array of times in nanoseconds has one that is no whole microsecond."""
    ticks, valid = _view(array, "i8", len(array)), Values(array).valid
    present = ticks if valid is None else ticks[valid]
    return bool((present % 1000).any())


class _Nanoseconds(Values):
    """Times finer than a microsecond, which `as_py` can give only as objects of pandas."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        is_timestamp = str(array.type).startswith("timestamp")
        self._times = _view(array, "M8[ns]" if is_timestamp else "m8[ns]", len(array))

    def _getter(self) -> Callable[[int], Any]:
        return self._times.__getitem__

    def _take(self, rows: Array) -> Array:
        return self._times.take(rows)
