"""A list of strings held as two arrays, so that workers share it instead of copying it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from functional_loader._util.tensors import Array


class Strings(NamedTuple):
    """String `i` is the UTF-8 text of `data[bounds[i] : bounds[i + 1]]`."""

    data: Array
    bounds: Array

    @staticmethod
    def of(strings: Iterable[str]) -> "Strings":
        encoded = [encode(string) for string in strings]
        sizes = np.fromiter(map(len, encoded), np.int64, len(encoded))
        return Strings(np.frombuffer(b"".join(encoded), np.uint8), bounds_of(sizes))

    def get(self, index: int) -> str:
        return decode(self.data[self.bounds.item(index) : self.bounds.item(index + 1)].tobytes())


def bounds_of(sizes: Array) -> Array:
    """Where pieces of these sizes start when laid end to end, and where the last one ends."""
    bounds = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=bounds[1:])
    return bounds


def encode(name: str) -> bytes:
    """A name's bytes. A file's name need not be valid UTF-8."""
    return name.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")
