"""Turns the values of one Arrow array into Python values, one at a time.

Lists of numbers become NumPy arrays, at any depth. Everything else is what pyarrow's `as_py`
gives. No value shares memory with the Arrow array. Offsets are checked as they are used, so that a
damaged file raises `ValueError` without a whole mapped batch being read to validate it.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from functional_loader.sources.tables import arrow_buffers as buffers
from functional_loader.tensors import Array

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
    if name in buffers.DTYPES:
        numbers = buffers.numbers(array)
        get: Getter = numbers.__getitem__ if stored_types and name != "bool" else numbers.item
    elif name in buffers.TEXT_OFFSETS:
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
    span, decode = _spans(array, buffers.TEXT_OFFSETS[name], len(data)), name.endswith("string")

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
    if str(array.type) in buffers.DTYPES:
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
