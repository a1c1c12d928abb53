"""A digest of what a value holds, equal in every process for values that a trainer finds equal."""

from collections.abc import Iterator, Mapping
from hashlib import blake2b
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.tensors import Array, is_tensor, to_numpy

_PLAIN = (type(None), bool, int, float, complex, str, range)
_DEEPEST = 24


def digest(value: Any, parents: tuple[int, ...] = ()) -> bytes:
    """NaN equals NaN, and the order of a dict's keys or a set's items does not count."""
    hashed = blake2b(digest_size=12)
    if id(value) not in parents and len(parents) < _DEEPEST:
        try:
            for piece in _pieces(value, (*parents, id(value))):
                hashed.update(piece)
        except Exception:  # An open file or a lock has no contents to compare.
            hashed.update(type(value).__name__.encode())
    return hashed.digest()


def _pieces(value: Any, parents: tuple[int, ...]) -> Iterator[bytes]:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        yield from _array(to_numpy(value), parents)
        return
    yield type(value).__name__.encode()
    if isinstance(value, _PLAIN):
        yield ascii(value).encode()
    elif isinstance(value, bytes | bytearray | memoryview):
        yield bytes(value)
    elif isinstance(value, list | tuple):
        plain = set(map(type, value)) <= set(_PLAIN)
        yield from [ascii(value).encode()] if plain else (digest(v, parents) for v in value)
    elif isinstance(value, set | frozenset):
        yield from sorted(digest(item, parents) for item in value)
    elif (branches := trees.children(value)) is not None:
        yield from _mapping(branches, parents)
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        yield from _array(np.asarray(value), parents)
    elif callable(value):
        yield getattr(value, "__qualname__", "").encode()
    else:
        # What pickling would keep: arguments, state, and iterators over items.
        parts = value.__reduce_ex__(4)[1:]
        yield from (digest(list(p) if isinstance(p, Iterator) else p, parents) for p in parts)


def _mapping(branches: Mapping[Any, Any], parents: tuple[int, ...]) -> list[bytes]:
    return sorted(digest(key, parents) + digest(item, parents) for key, item in branches.items())


def _array(array: Array, parents: tuple[int, ...]) -> Iterator[bytes]:
    yield f"{array.dtype}{array.shape}".encode()
    if array.dtype.names:  # The padding between fields, like a long double's, holds anything.
        yield from (digest(array[name], parents) for name in array.dtype.names)
    elif array.dtype.hasobject:
        yield digest(array.tolist(), parents)
    else:
        yield (array.astype(complex) if array.dtype.char in "gG" else array).tobytes()
