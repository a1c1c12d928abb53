"""Turns the values of one Arrow array into Python values, one at a time.

Lists of numbers become NumPy arrays, at any depth. Everything else is what pyarrow's `as_py`
gives. No value shares memory with the Arrow array. Offsets are checked as they are used, so that a
damaged file raises `ValueError` without a whole mapped batch being read to validate it.
"""

import functools
import importlib
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.columns import Ragged
from functional_loader._util.tensors import Array
from functional_loader.sources.arrow import buffers
from functional_loader.sources.arrow.buffers import DTYPES, TEXT_OFFSETS

Getter: TypeAlias = Callable[[int], Any]
# None where the range holds a null or lists of unequal lengths, for which an array has no place.
Dense: TypeAlias = Callable[[int, int], Array | None]


def getter(pa: Any, array: Any, stored_types: bool = False) -> Getter:
    """A function from an index in `array` to the value there.

    With `stored_types`, a single number is a NumPy scalar of the array's type.
    """
    if isinstance(array.type, pa.BaseExtensionType):
        return _extension(pa, array, stored_types)
    name, valid = str(array.type), buffers.valid(array)
    if name in DTYPES:
        numbers = buffers.numbers(array)
        get: Getter = numbers.__getitem__ if stored_types and name != "bool" else numbers.item
    elif name in TEXT_OFFSETS:
        get = _text(array, name)
    elif buffers.is_list(pa, array):
        get = _lists(pa, array, stored_types)
    elif isinstance(array.type, pa.StructType):
        get = record_getter(pa, fields_of(array), stored_types)
    else:
        return _as_py(array)
    return get if valid is None else lambda i: get(i) if valid[i] else None


def record_getter(pa: Any, arrays: dict[str, Any], stored_types: bool) -> Getter:
    """A function from an index to the dict of the values that `arrays` have there."""
    getters = [(name, getter(pa, array, stored_types)) for name, array in arrays.items()]
    return lambda i: {name: get(i) for name, get in getters}


def fields_of(struct: Any) -> dict[str, Any]:
    return {field.name: struct.field(number) for number, field in enumerate(struct.type)}


def _as_py(array: Any) -> Getter:
    array.validate(full=True)
    if getattr(array.type, "unit", None) == "ns" and not _has_pandas():
        kind = "M8[ns]" if str(array.type).startswith("timestamp") else "m8[ns]"
        numbers = array.view("int64").to_pylist()
        # Without pandas, `as_py` fails on a time that is finer than a microsecond.
        if any(number % 1000 for number in numbers if number):
            return lambda i: None if numbers[i] is None else np.int64(numbers[i]).view(kind)
    return lambda i: array[i].as_py()


@functools.cache
def _has_pandas() -> bool:
    try:
        return bool(importlib.import_module("pandas"))
    except ImportError:
        return False


def _extension(pa: Any, array: Any, stored_types: bool) -> Getter:
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        flat, shape = getter(pa, array.storage), kind.shape
        axes = kind.permutation or list(range(len(shape)))

        def tensor(i: int) -> Any:
            value = flat(i)
            return value.reshape(shape).transpose(axes) if isinstance(value, np.ndarray) else value

        return tensor
    # Another library's type is known only where that library is imported, so read what it stores.
    built_in = not isinstance(kind, pa.ExtensionType)
    return _as_py(array) if built_in else getter(pa, array.storage, stored_types)


def _spans(array: Any, dtype: str, limit: int) -> Callable[[int], tuple[int, int]]:
    offset = buffers.view(array, dtype, len(array) + 1).item

    def span(i: int) -> tuple[int, int]:
        start, stop = offset(i), offset(i + 1)
        if not 0 <= start <= stop <= limit:
            raise ValueError(f"a value spans {start} to {stop} in a buffer of {limit}")
        return start, stop

    return span


def _text(array: Any, name: str) -> Getter:
    data = memoryview(array.buffers()[2] or b"")
    span, decode = _spans(array, TEXT_OFFSETS[name], len(data)), name.endswith("string")

    def get(i: int) -> str | bytes:
        start, stop = span(i)
        return str(data[start:stop], "utf-8") if decode else bytes(data[start:stop])

    return get


def _lists(pa: Any, array: Any, stored_types: bool) -> Getter:
    if isinstance(array.type, pa.FixedSizeListType):
        size, first = array.type.list_size, array.offset

        def span(i: int, /) -> tuple[int, int]:
            return (first + i) * size, (first + i + 1) * size
    else:
        span = _spans(array, buffers.offset_dtype(pa, array), len(array.values))
    item, dense = getter(pa, array.values, stored_types), _dense(pa, array.values)

    def get(i: int) -> Any:
        start, stop = span(i)
        if dense is not None and (numbers := dense(start, stop)) is not None:
            return numbers.copy()
        return [item(j) for j in range(start, stop)]

    return get


def _dense(pa: Any, array: Any) -> Dense | None:
    """For numbers, or lists of them at any depth: a range of values as one array."""
    if str(array.type) in DTYPES:
        numbers = buffers.numbers(array)

        def view(start: int, stop: int, /) -> Array | None:
            return numbers[start:stop]
    elif buffers.is_list(pa, array) and (inner := _dense(pa, array.values)) is not None:
        view = _dense_lists(pa, array, inner)
    else:
        return None
    valid = buffers.valid(array)
    if valid is None:
        return view
    return lambda start, stop: view(start, stop) if valid[start:stop].all() else None


def _dense_lists(pa: Any, array: Any, inner: Dense) -> Dense:
    fixed, limit = isinstance(array.type, pa.FixedSizeListType), len(array.values)
    offsets = (
        None if fixed else buffers.view(array, buffers.offset_dtype(pa, array), len(array) + 1)
    )
    fixed_size, skipped = array.type.list_size if fixed else 0, array.offset

    def view(start: int, stop: int) -> Array | None:
        size, first = fixed_size, (skipped + start) * fixed_size
        if offsets is not None and start < stop:
            first, sizes = offsets.item(start), offsets[start + 1 : stop + 1] - offsets[start:stop]
            size = sizes.item(0)
            if (sizes != size).any():
                return None
        last = first + size * (stop - start)
        flat = inner(first, last) if 0 <= first <= last <= limit else None
        return None if flat is None else flat.reshape(stop - start, size, *flat.shape[1:])

    return view


# JOINED: Takes many rows of an Arrow array at once, as a column that collates to what its values
# would.
#
# Where a type or some rows have no faster form, the column is the list of the values themselves.


Taker: TypeAlias = Callable[[Array], Any]

_AS_PYTHON = {"i": np.int64, "u": np.int64, "f": np.float64, "b": np.bool_}


def record_taker(pa: Any, arrays: dict[str, Any], stored_types: bool) -> Taker:
    takers = [(name, taker(pa, array, stored_types)) for name, array in arrays.items()]
    return lambda rows: {name: take(rows) for name, take in takers}


def taker(pa: Any, array: Any, stored_types: bool) -> Taker:
    """A function from some indices in `array` to the column of the values there."""
    fast, valid = _fast(pa, array, stored_types), buffers.valid(array)
    single = cache(lambda: getter(pa, array, stored_types))

    def take(rows: Array) -> Any:
        if fast and (valid is None or valid[rows].all()) and (column := fast(rows)) is not None:
            return column
        return list(map(single(), rows.tolist()))

    return take


def _fast(pa: Any, array: Any, stored_types: bool) -> Taker | None:
    """For rows that are not null. The function gives None for rows that it has no form for."""
    kind, name = array.type, str(array.type)
    if name in DTYPES:
        numbers = buffers.numbers(array)
        return numbers.take if stored_types else lambda rows: widened(numbers.take(rows))
    if name in TEXT_OFFSETS:
        return _text_taker(array, name)
    if isinstance(kind, pa.StructType):
        return record_taker(pa, fields_of(array), stored_types)
    if isinstance(kind, pa.DictionaryType) and str(kind.value_type) in TEXT_OFFSETS:
        array.validate(full=True)
        words, codes = taker(pa, array.dictionary, False), buffers.numbers(array.indices)
        return lambda rows: words(codes[rows].astype(np.int64))
    if isinstance(kind, pa.ExtensionType):
        return _fast(pa, array.storage, stored_types)
    if (dense := _dense_numbers(pa, array)) is not None:
        return lambda rows: dense[rows] if dense.flags.c_contiguous else dense[rows].copy()
    if buffers.is_list(pa, array) and not isinstance(kind, pa.FixedSizeListType):
        return _ragged(pa, array) if str(kind.value_type) in DTYPES else None
    return None


def widened(numbers: Array) -> Array | list[int]:
    """As Python's numbers collate. An integer that int64 cannot hold is left for that to report."""
    column: Array = numbers.astype(_AS_PYTHON[numbers.dtype.kind], copy=False)
    return numbers.tolist() if numbers.dtype == np.uint64 and column.min() < 0 else column


def _row_spans(offsets: Array, rows: Array, limit: int) -> tuple[Array, Array]:
    starts, stops = offsets[rows].astype(np.int64), offsets[rows + 1].astype(np.int64)
    if ((starts < 0) | (starts > stops) | (stops > limit)).any():
        raise ValueError(f"a value reaches outside a buffer of {limit}")
    return starts, stops


def _text_taker(array: Any, name: str) -> Taker:
    data = memoryview(array.buffers()[2] or b"")
    offsets = buffers.view(array, TEXT_OFFSETS[name], len(array) + 1)

    def take(rows: Array) -> list[str] | list[bytes]:
        starts, stops = _row_spans(offsets, rows, len(data))
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        if name.endswith("string"):
            return [str(data[start:stop], "utf-8") for start, stop in spans]
        return [bytes(data[start:stop]) for start, stop in spans]

    return take


def _ragged(pa: Any, array: Any) -> Taker:
    numbers, valid = buffers.numbers(array.values), buffers.valid(array.values)
    offsets = buffers.view(array, buffers.offset_dtype(pa, array), len(array) + 1)

    def take(rows: Array) -> Ragged | None:
        starts, stops = _row_spans(offsets, rows, len(numbers))
        if valid is not None and not Ragged.cut(valid, starts, stops - starts).values.all():
            return None
        return Ragged.cut(numbers, starts, stops - starts)

    return take


def _dense_numbers(pa: Any, array: Any) -> Array | None:
    """The whole array as a view, if it is numbers in lists of fixed sizes that hold no null."""
    kind = array.type
    if str(kind) in DTYPES:
        return buffers.numbers(array)
    if (
        isinstance(kind, pa.FixedShapeTensorType)
        and (flat := _dense_numbers(pa, array.storage)) is not None
    ):
        axes = [axis + 1 for axis in kind.permutation or range(len(kind.shape))]
        return flat.reshape(len(array), *kind.shape).transpose(0, *axes)
    if not isinstance(kind, pa.FixedSizeListType) or not kind.list_size:
        return None
    values = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
    inner = None if values.null_count else _dense_numbers(pa, values)
    return None if inner is None else inner.reshape(len(array), kind.list_size, *inner.shape[1:])
