"""Decodes a large cached sample without copying the array that makes up most of it.

MessagePack's own decoder copies an array's bytes three times. So this walks over the sample's dicts
and lists itself. A large array becomes a view of the stored bytes, or else a single copy of them.
"""

from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.caching.column_decoding import BODY, COUNTED, NESTED, WIDTH
from functional_loader.caching.format import ARRAY, TEXT_ERRORS, decode, dtype_of

# The tags of a dict and a list of up to 15 items and of a text of up to 31 bytes hold their length.
# The tags before these are integers, whose value is the tag.
_DICT, _LIST, _TEXT, _AFTER_TEXT = 0x80, 0x90, 0xA0, 0xC0
_LARGE_EXTENSION = 0xC9  # 64 KiB or more.
_FORMS = list(zip(WIDTH.tolist(), BODY.tolist(), COUNTED.tolist(), NESTED.tolist(), strict=True))


class _LongContainer(Exception):
    """A dict or a list has so many items that `decode` may well be the faster."""


def decode_in_place(data: memoryview) -> Any:
    """What `decode` gives. The sample takes `data` over, which must be writable."""
    try:
        return _value(data, 0)[0]
    except (_LongContainer, RecursionError):
        return decode(data)


def _value(data: memoryview, at: int) -> tuple[Any, int]:
    """The value that begins at an offset, and the offset after it."""
    tag, after = data[at], at + 1
    if tag < _DICT:
        return tag, after
    if tag < _LIST:
        fields = {}
        for _ in range(tag - _DICT):
            key, after = _value(data, after)
            fields[key], after = _value(data, after)
        return fields, after
    if tag < _TEXT:
        items = []
        for _ in range(tag - _LIST):
            item, after = _value(data, after)
            items.append(item)
        return items, after
    if tag < _AFTER_TEXT:
        end = after + tag - _TEXT
        return str(data[after:end], "utf-8", TEXT_ERRORS), end
    width, size, is_counted, is_nested = _FORMS[tag]
    if is_nested:
        raise _LongContainer
    body = after + width
    end = body + size + (int.from_bytes(data[after:body]) if is_counted else 0)
    if tag == _LARGE_EXTENSION and data[body] == ARRAY:
        return _array(data, body + 1), end
    return decode(data[at:end]), end


def _array(data: memoryview, at: int) -> Array:
    """The array whose `[dtype, shape, bytes]` begins at an offset."""
    described, at = _value(data, at + 1)
    shape, at = _value(data, at)
    width = _FORMS[data[at]][0]
    array: Array = np.ndarray(shape, dtype_of(described), data, at + 1 + width)
    # A view keeps all of the record in memory, and compiled code may need aligned numbers.
    is_most_of_it = 2 * array.nbytes > len(data)
    return array if is_most_of_it and array.flags.aligned else array.copy()
