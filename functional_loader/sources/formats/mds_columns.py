"""A sample of an MDS shard: the sizes of its variable columns, and then every column's bytes."""

import json
import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from functional_loader.extras import require
from functional_loader.tensors import Array

Decoder = Callable[[bytes], Any]

# By the code that stands before an array: its bits, plus 1 if it is signed and 2 if it is a float.
_DTYPES = {
    bits + offset: f"{kind}{bits}"
    for offset, kind in enumerate(("uint", "int", "float"))
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("float", 8)
}


@cache
def decoder(encoding: str) -> Decoder:
    """What turns a column's bytes into its value. A `LookupError` says why nothing does."""
    kind, *details = encoding.split(":")
    if kind == "ndarray" and (not details or details[0] in _DTYPES.values()):
        shape = tuple(map(int, details[1].split(","))) if details[1:] else None
        return partial(_array, details[0] if details else None, shape)
    if encoding in _DTYPES.values():
        return lambda data: _array(encoding, (1,), data)[0]
    if encoding == "pkl":
        raise LookupError("is pickled, and reading a pickle can run any code")
    if encoding not in _DECODERS:
        raise LookupError(f"has the unknown encoding {encoding!r}")
    return _DECODERS[encoding]


def split_sample(data: bytes, sizes: Sequence[int | None]) -> list[bytes]:
    """Each column's bytes. `sizes` has None for a column whose size varies."""
    count = sum(not size for size in sizes)
    stored = iter(struct.unpack_from(f"<{count}I", data))
    return _cut(data, 4 * count, [size or next(stored) for size in sizes])


def _cut(data: bytes, start: int, sizes: Sequence[int]) -> list[bytes]:
    bounds = list(accumulate(sizes, initial=start))
    if bounds[-1] != len(data):
        raise ValueError(f"its parts take {bounds[-1]} bytes, but it has {len(data)}")
    return [data[first:last] for first, last in pairwise(bounds)]


def _array(dtype: str | None, shape: tuple[int, ...] | None, data: bytes) -> Array:
    """What the encoding's name leaves open stands before the values."""
    at = 0
    if dtype is None:
        dtype, at = _DTYPES[data[0]], 1
    if shape is None:
        axes, width = divmod(data[at], 4)
        lengths = np.frombuffer(data, f"<u{2**width}", axes, at + 1)
        shape, at = tuple(lengths.tolist()), at + 1 + lengths.nbytes
    return np.frombuffer(data, dtype, offset=at).reshape(shape).copy()


def _items(skipped: int, decode: Decoder, data: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, skipped)
    sizes = np.frombuffer(data, "<u4", count, skipped + 4).tolist()
    return list(map(decode, _cut(data, skipped + 4 + 4 * count, sizes)))


def _pillow_image(data: bytes) -> Any:
    width, height, size = struct.unpack_from("<3I", data)
    image = require("PIL.Image", "images", "An MDS column of the encoding pil")
    mode, pixels = data[12 : 12 + size].decode(), data[12 + size :]
    if width * height > 8 * len(pixels):  # Pillow would reserve the memory before it noticed.
        raise ValueError(f"an image of {width} × {height} has only {len(pixels)} bytes")
    return image.frombytes(mode, (width, height), pixels)


_DECODERS: dict[str, Decoder] = {
    **dict.fromkeys(("bytes", "jpeg", "png"), bytes),
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_items, 0, bytes)),
    **dict.fromkeys(("list[jpeg]", "list[png]"), partial(_items, 4, bytes)),
    "pil": _pillow_image,
    "list[pil]": partial(_items, 4, _pillow_image),
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    "json": json.loads,
}
