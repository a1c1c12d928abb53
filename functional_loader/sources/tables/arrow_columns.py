"""Takes many rows of an Arrow array at once, as a column that collates to what its values would.

Where a type or some rows have no faster form, the column is the list of the values themselves.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from functional_loader.sources.adapters.columns import Ragged
from functional_loader.sources.tables import arrow_buffers as buffers
from functional_loader.sources.tables.arrow_values import fields_of, getter
from functional_loader.tensors import Array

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
    if name in buffers.DTYPES:
        numbers = buffers.numbers(array)
        return numbers.take if stored_types else lambda rows: widened(numbers.take(rows))
    if name in buffers.TEXT_OFFSETS:
        return _text(array, name)
    if isinstance(kind, pa.StructType):
        return record_taker(pa, fields_of(array), stored_types)
    if isinstance(kind, pa.DictionaryType) and str(kind.value_type) in buffers.TEXT_OFFSETS:
        array.validate(full=True)
        words, codes = taker(pa, array.dictionary, False), buffers.numbers(array.indices)
        return lambda rows: words(codes[rows].astype(np.int64))
    if isinstance(kind, pa.ExtensionType):
        return _fast(pa, array.storage, stored_types)
    if (dense := _dense(pa, array)) is not None:
        return lambda rows: dense[rows] if dense.flags.c_contiguous else dense[rows].copy()
    if buffers.is_list(pa, array) and not isinstance(kind, pa.FixedSizeListType):
        return _ragged(pa, array) if str(kind.value_type) in buffers.DTYPES else None
    return None


def widened(numbers: Array) -> Array | list[int]:
    """As Python's numbers collate. An integer that int64 cannot hold is left for that to report."""
    column: Array = numbers.astype(_AS_PYTHON[numbers.dtype.kind], copy=False)
    return numbers.tolist() if numbers.dtype == np.uint64 and column.min() < 0 else column


def _spans(offsets: Array, rows: Array, limit: int) -> tuple[Array, Array]:
    starts, stops = offsets[rows].astype(np.int64), offsets[rows + 1].astype(np.int64)
    if ((starts < 0) | (starts > stops) | (stops > limit)).any():
        raise ValueError(f"a value reaches outside a buffer of {limit}")
    return starts, stops


def _text(array: Any, name: str) -> Taker:
    data = memoryview(array.buffers()[2] or b"")
    offsets = buffers.view(array, buffers.TEXT_OFFSETS[name], len(array) + 1)

    def take(rows: Array) -> list[str] | list[bytes]:
        starts, stops = _spans(offsets, rows, len(data))
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        if name.endswith("string"):
            return [str(data[start:stop], "utf-8") for start, stop in spans]
        return [bytes(data[start:stop]) for start, stop in spans]

    return take


def _ragged(pa: Any, array: Any) -> Taker:
    numbers, valid = buffers.numbers(array.values), buffers.valid(array.values)
    offsets = buffers.view(array, buffers.offset_dtype(pa, array), len(array) + 1)

    def take(rows: Array) -> Ragged | None:
        starts, stops = _spans(offsets, rows, len(numbers))
        if valid is not None and not Ragged.cut(valid, starts, stops - starts).values.all():
            return None
        return Ragged.cut(numbers, starts, stops - starts)

    return take


def _dense(pa: Any, array: Any) -> Array | None:
    """The whole array as a view, if it is numbers in lists of fixed sizes that hold no null."""
    kind = array.type
    if str(kind) in buffers.DTYPES:
        return buffers.numbers(array)
    if (
        isinstance(kind, pa.FixedShapeTensorType)
        and (flat := _dense(pa, array.storage)) is not None
    ):
        axes = [axis + 1 for axis in kind.permutation or range(len(kind.shape))]
        return flat.reshape(len(array), *kind.shape).transpose(0, *axes)
    if not isinstance(kind, pa.FixedSizeListType) or not kind.list_size:
        return None
    values = array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size)
    inner = None if values.null_count else _dense(pa, values)
    return None if inner is None else inner.reshape(len(array), kind.list_size, *inner.shape[1:])
