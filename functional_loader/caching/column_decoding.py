"""Decodes many cached samples at once, a field at a time, into columns.

The first sample says which fields and types to expect. If another sample differs, the samples are
decoded one by one. Each function takes `at`, the offset in every sample at which one value begins,
and returns the values' column and the offsets at which they end.
"""

from contextlib import suppress
from typing import Any

import numpy as np

from functional_loader._util.columns import Ragged, from_records
from functional_loader._util.strings import bounds_of
from functional_loader._util.tensors import Array
from functional_loader.caching.format import decode, encode

# A MessagePack value is a tag, a big-endian number of `WIDTH[tag]` bytes, and then a body. The
# body has `BODY[tag]` bytes, and as many more as that number if the tag is `COUNTED`.
WIDTH, BODY = np.zeros((2, 256), np.int64)
WIDTH[0xC4:0xD4] = 1, 2, 4, 1, 2, 4, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8
WIDTH[0xD9:0xDC] = 1, 2, 4
BODY[0xA0:0xC0], BODY[0xC7:0xCA], BODY[0xD4:0xD9] = range(32), 1, (2, 3, 5, 9, 17)
COUNTED, _EXTENSION, NESTED, _INTEGER, _SIGNED = np.zeros((5, 256), bool)
COUNTED[0xC4:0xCA] = COUNTED[0xD9:0xDC] = True
_EXTENSION[0xC7:0xCA] = _EXTENSION[0xD4:0xD9] = True
NESTED[0x80:0xA0] = NESTED[0xDC:0xE0] = True
_INTEGER[:0x80] = _INTEGER[0xCC:0xD4] = _INTEGER[0xE0:] = True
_SIGNED[0xD0:0xD4] = _SIGNED[0xE0:] = True
_SHIFT = 64 - 8 * np.maximum(WIDTH, 1)
_FALSE, _TRUE = 0xC2, 0xC3
_LEAST_SAMPLES = 24  # With fewer, NumPy's cost for each field outweighs the gain.

Found = tuple[Any, Array]


class _OtherForm(Exception):
    """Some sample does not have the form that was expected."""


def joined(samples: list[bytes]) -> tuple[Array, Array]:
    """The samples end to end, and their bounds. Spare bytes let any number be read as 8 bytes."""
    sizes = np.fromiter(map(len, samples), np.int64, len(samples))
    return np.frombuffer(b"".join([*samples, bytes(8)]), np.uint8), bounds_of(sizes)


def decode_columns(data: Array, starts: Array, stops: Array) -> Any:
    """The columns of some of the `joined` samples, or None if they have different fields."""
    if len(starts) >= _LEAST_SAMPLES:
        with suppress(_OtherForm):
            return _column(data, starts, decode(data.data[starts[0] : stops[0]]))[0]
    return from_records(map(decode, _slices(data, starts, stops)))


def _column(data: Array, at: Array, first: Any) -> Found:
    """Decodes one value of every sample. `first` is that of the first sample."""
    kind = type(first)
    if kind is dict:
        return _fields(data, at, first)
    with suppress(_OtherForm):
        if kind in (int, bool):
            return _integers(data, at)
        if kind is float:
            return _fixed(data, at, b"\xcb", np.empty((), ">f8"))
        is_array = isinstance(first, np.generic) or (kind is np.ndarray and first.ndim)
        if is_array and first.dtype.kind in "biufc" and first.dtype.isnative:
            with suppress(_OtherForm):
                return _fixed(data, at, encode(first)[: -first.nbytes or None], first)
            return _ragged(data, at, first.dtype)
    return _one_by_one(data, at)


def _fields(data: Array, at: Array, first: dict[Any, Any]) -> Found:
    count, columns = len(first), {}
    head = bytes([0x80 + count]) if count < 16 else b"\xde" + (count % 2**16).to_bytes(2)
    at = _past(data, at, head)
    for key, value in first.items():
        columns[key], at = _column(data, _past(data, at, encode(key)), value)
    return columns, at


def _integers(data: Array, at: Array) -> Found:
    tags, numbers, ends = _heads(data, at)
    if ((tags == _FALSE) | (tags == _TRUE)).all():
        return tags == _TRUE, ends
    if not _INTEGER.take(tags).all() or ((numbers < 0) & ~_SIGNED.take(tags)).any():
        raise _OtherForm  # Not an integer, or an unsigned one that int64 cannot hold.
    return numbers, ends


def _fixed(data: Array, at: Array, head: bytes, like: Any) -> Found:
    """Numbers or arrays of one type and shape."""
    if not like.nbytes:
        raise _OtherForm
    at = _past(data, at, head)
    values = _gather(data, at, f"V{like.nbytes}").view(like.dtype).reshape(-1, *like.shape)
    return values.astype(like.dtype.newbyteorder("="), copy=False), at + like.nbytes


def _ragged(data: Array, at: Array, dtype: np.dtype[Any]) -> Found:
    """Arrays of one type and one axis: extension 1, which holds `[dtype, [length], bytes]`."""
    tags, _, at = _heads(data, at)
    if not _EXTENSION.take(tags).all():
        raise _OtherForm
    _, lengths, at = _heads(data, _past(data, at, b"\x01\x93" + encode(dtype.str) + b"\x91"))
    _, sizes, at = _heads(data, at)
    values = np.frombuffer(bytearray().join(_slices(data, at, at + sizes)), dtype)
    return Ragged(values, lengths), at + sizes


def _one_by_one(data: Array, at: Array) -> Found:
    """Text, and any other value whose size can be read from its first bytes."""
    tags, numbers, ends = _heads(data, at)
    if NESTED.take(tags).any():
        raise _OtherForm
    ends += BODY.take(tags) + numbers * COUNTED.take(tags)
    column = from_records(map(decode, _slices(data, at, ends)))
    if column is None:
        raise _OtherForm
    return column, ends


def _heads(data: Array, at: Array) -> tuple[Array, Array, Array]:
    """The values' tags, their numbers, and where their bodies begin. A small integer is its tag."""
    tags = data.take(at).astype(np.intp)
    widths, shifts = WIDTH.take(tags), _SHIFT.take(tags)
    words = _gather(data, at + (widths > 0), ">u8").astype(np.uint64)
    unsigned = (words >> shifts.view(np.uint64)).view(np.int64)
    numbers = np.where(_SIGNED.take(tags), words.view(np.int64) >> shifts, unsigned)
    return tags, numbers, at + 1 + widths


def _past(data: Array, at: Array, expected: bytes) -> Array:
    """The offsets after `expected`, which every sample must have at its offset."""
    after = at + len(expected)
    if after.max() > len(data) or (
        _gather(data, at, f"V{len(expected)}").tobytes() != expected * len(at)
    ):
        raise _OtherForm
    return after


def _gather(data: Array, at: Array, dtype: str) -> Array:
    """The item of this type that begins at each offset."""
    count = len(data) - np.dtype(dtype).itemsize + 1
    items: Array = np.ndarray(count, dtype, data.data, strides=(1,))[at]
    return items


def _slices(data: Array, starts: Array, stops: Array) -> list[memoryview]:
    view = data.data
    return [view[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
