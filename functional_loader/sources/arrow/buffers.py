"""An Arrow array's buffers as NumPy views. pyarrow's `to_numpy` imports pandas in every worker."""

from typing import Any

import numpy as np

from functional_loader._util.tensors import Array

DTYPES: dict[str, str] = {
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "halffloat": "float16",
    "float": "float32",
    "double": "float64",
    "bool": "bool",
}
TEXT_OFFSETS = {"string": "i4", "large_string": "i8", "binary": "i4", "large_binary": "i8"}


def view(array: Any, dtype: str, count: int) -> Array:
    if not len(array):
        return np.zeros(count, dtype)
    return np.frombuffer(array.buffers()[1], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _bits(array: Any, buffer: int) -> Array:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)[first:]
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def valid(array: Any) -> Array | None:
    return _bits(array, 0) if array.null_count and array.buffers()[0] is not None else None


def numbers(array: Any) -> Array:
    dtype = DTYPES[str(array.type)]
    return _bits(array, 1) if dtype == "bool" else view(array, dtype, len(array))


def is_list(pa: Any, array: Any) -> bool:
    return type(array.type) in (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def offset_dtype(pa: Any, array: Any) -> str:
    return "i8" if isinstance(array.type, pa.LargeListType) else "i4"
