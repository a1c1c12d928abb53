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

from functional_loader.tensors import Array

Getter: TypeAlias = Callable[[int], Any]
# None where the range holds a null or lists of unequal lengths, for which an array has no place.
Dense: TypeAlias = Callable[[int, int], Array | None]

_DTYPES: dict[str, str] = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "bool": "bool",
}
_TEXT_OFFSETS = {"string": "i4", "large_string": "i8", "binary": "i4", "large_binary": "i8"}


def getter(pa: Any, array: Any) -> Getter:
    """A function from an index in `array` to the value there."""
    if isinstance(array.type, pa.BaseExtensionType):
        return _extension(pa, array)
    name, valid = str(array.type), _valid(array)
    if name in _DTYPES:
        get: Getter = _numbers(array).item
    elif name in _TEXT_OFFSETS:
        get = _text(array, name)
    elif _is_list(pa, array):
        get = _lists(pa, array)
    elif isinstance(array.type, pa.StructType):
        get = record_getter(pa, array.type, [array.field(i) for i in range(array.type.num_fields)])
    else:
        return _as_py(array)
    return get if valid is None else lambda i: get(i) if valid[i] else None


def record_getter(pa: Any, fields: Any, arrays: list[Any]) -> Getter:
    """A function from an index to the dict of the values that `arrays` have there."""
    getters = [(field.name, getter(pa, array)) for field, array in zip(fields, arrays, strict=True)]
    return lambda i: {name: get(i) for name, get in getters}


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


def _extension(pa: Any, array: Any) -> Getter:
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
    return _as_py(array) if built_in else getter(pa, array.storage)


# These read the buffers themselves because pyarrow's `to_numpy` imports pandas in every worker.
def _view(array: Any, dtype: str, count: int) -> Array:
    if not len(array):
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(array: Any, buffer: int) -> Array:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _valid(array: Any) -> Array | None:
    return _bits(array, 0) if array.null_count and array.buffers()[0] is not None else None


def _numbers(array: Any) -> Array:
    dtype = _DTYPES[str(array.type)]
    return _bits(array, 1) if dtype == "bool" else _view(array, dtype, len(array))


def _spans(array: Any, dtype: str, limit: int) -> Callable[[int], tuple[int, int]]:
    offset = _view(array, dtype, len(array) + 1).item

    def span(i: int) -> tuple[int, int]:
        start, stop = offset(i), offset(i + 1)
        if not 0 <= start <= stop <= limit:
            raise ValueError(f"a value spans {start} to {stop} in a buffer of {limit}")
        return start, stop

    return span


def _text(array: Any, name: str) -> Getter:
    data = memoryview(array.buffers()[2] or b"")
    span, decode = _spans(array, _TEXT_OFFSETS[name], len(data)), name.endswith("string")

    def get(i: int) -> str | bytes:
        start, stop = span(i)
        return str(data[start:stop], "utf-8") if decode else bytes(data[start:stop])

    return get


def _is_list(pa: Any, array: Any) -> bool:
    return type(array.type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def _offset_dtype(pa: Any, array: Any) -> str:
    return "i8" if isinstance(array.type, pa.LargeListType) else "i4"


def _lists(pa: Any, array: Any) -> Getter:
    if isinstance(array.type, pa.FixedSizeListType):
        size, first = array.type.list_size, array.offset

        def span(i: int, /) -> tuple[int, int]:
            return (first + i) * size, (first + i + 1) * size
    else:
        span = _spans(array, _offset_dtype(pa, array), len(array.values))
    item, dense = getter(pa, array.values), _dense(pa, array.values)

    def get(i: int) -> Any:
        start, stop = span(i)
        if dense is not None and (numbers := dense(start, stop)) is not None:
            return numbers.copy()
        return [item(j) for j in range(start, stop)]

    return get


def _dense(pa: Any, array: Any) -> Dense | None:
    """For numbers, or lists of them at any depth: a range of values as one array."""
    if str(array.type) in _DTYPES:
        numbers = _numbers(array)

        def view(start: int, stop: int, /) -> Array | None:
            return numbers[start:stop]
    elif _is_list(pa, array) and (inner := _dense(pa, array.values)) is not None:
        view = _dense_lists(pa, array, inner)
    else:
        return None
    valid = _valid(array)
    if valid is None:
        return view
    return lambda start, stop: view(start, stop) if valid[start:stop].all() else None


def _dense_lists(pa: Any, array: Any, inner: Dense) -> Dense:
    fixed, limit = isinstance(array.type, pa.FixedSizeListType), len(array.values)
    offsets = None if fixed else _view(array, _offset_dtype(pa, array), len(array) + 1)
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
