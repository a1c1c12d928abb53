"""`tf.train.Example` and `SequenceExample`, read from protobuf's wire format.

Every message on the way holds only length-prefixed fields, except the lists of numbers, which a
writer may pack into one field or store one by one.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import SourceError
from functional_loader.sources.varints import LONGEST, varint

_VARINT, _SIZED, _FOUR_BYTES = 0, 2, 5


def parse_example(record: bytes) -> dict[str, Any]:
    """The features of a serialised `tf.train.Example` or `SequenceExample`, sorted by name.

    A feature is an int64 array, a float32 array or a list of bytes, even if it holds one value.
    One with no type is an empty list. A feature list is a list of features, one for each step.
    """
    if not isinstance(record, bytes | bytearray | memoryview):
        raise TypeError(f"parse_example takes a record's bytes, not {type(record).__name__}.")
    features: dict[str, Any] = {}
    lists: dict[str, Any] = {}
    try:
        for number, message in _messages(memoryview(record)):
            if number == 1:
                features |= {name: _feature(value) for name, value in _entries(message)}
            elif number == 2:
                for name, steps in _entries(message):
                    lists[name] = [_feature(step) for _, step in _messages(steps)]
            else:
                raise ValueError(f"it has a field number {number}")
    except ValueError as error:
        raise SourceError(f"The record is damaged, or is no tf.train.Example: {error}.") from None
    if shared := features.keys() & lists.keys():
        raise SourceError(f"{min(shared)!r} names both a feature and a feature list.")
    return dict(sorted((features | lists).items()))


def _entries(message: memoryview) -> Iterator[tuple[str, memoryview]]:
    """The names and values of a map, in which an empty one may be left out."""
    for _, entry in _messages(message):
        parts = dict(_messages(entry))
        yield str(parts.get(1, b""), "utf-8"), parts.get(2, entry[:0])


def _feature(message: memoryview) -> Any:
    found = list(_messages(message))
    if not found:
        return []
    kind, values = found[-1]
    if kind == 1:
        return [bytes(value) for _, value in _messages(values)]
    if kind not in (2, 3):
        raise ValueError(f"a feature is of the unknown kind {kind}")
    # Numbers stored one by one, once joined, are the packed form.
    single = _FOUR_BYTES if kind == 2 else _VARINT
    packed = b"".join(value for _, value in _messages(values, single))
    return np.frombuffer(packed, "<f4").astype(np.float32) if kind == 2 else _integers(packed)


def _integers(packed: bytes) -> Array:
    """Each has 7 bits to a byte, lowest first, and the top bit set in all bytes but its last."""
    data = np.frombuffer(packed, np.uint8)
    if packed.isascii():
        return data.astype(np.int64)
    stops = np.flatnonzero(data < 128) + 1
    starts = np.concatenate([[0], stops[:-1]])
    if data[-1] >= 128 or (stops - starts).max() > LONGEST:
        raise ValueError("an integer has no end")
    shifts = 7 * (np.arange(len(data)) - np.repeat(starts, stops - starts))
    # A negative number has all 64 bits, and the shift carries the last into the sign.
    return np.bitwise_or.reduceat((data & 127).astype(np.int64) << shifts, starts)


def _messages(data: memoryview, also: int = _SIZED) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field, which is length-prefixed or of wire type `also`."""
    at = 0
    while at < len(data):
        tag, start = varint(data, at)
        if (wire_type := tag & 7) == _SIZED:
            size, start = varint(data, start)
            at = start + size
        elif wire_type == also:
            at = start + 4 if also == _FOUR_BYTES else varint(data, start)[1]
        else:
            raise ValueError(f"field {tag >> 3} has the wire type {wire_type}")
        if at > len(data):
            raise ValueError(f"field {tag >> 3} runs past the end")
        yield tag >> 3, data[start:at]
