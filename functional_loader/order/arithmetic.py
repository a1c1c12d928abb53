"""The few operations in which NumPy and a tracing array library must differ."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.hashing import Words
from functional_loader._util.tensors import Array

Integers: TypeAlias = Any
"""A one-dimensional array of signed integers, of the library in use."""


class Arithmetic:
    """NumPy's. The JAX adapter overrides it to run the same orders on a device."""

    xp: Any = np

    def table(self, array: Array) -> Any:
        """A fixed array that an order looks things up in."""
        return array

    def words(self, numbers: tuple[int, ...]) -> tuple[Words, ...]:
        """Fixed words, in a form that combines with this library's `uint32` arrays."""
        return numbers

    def update(
        self, into: Integers, where: Any, values: Integers, fn: Callable[..., Integers]
    ) -> Integers:
        """`into`, with `fn(values)` in the places marked. `fn` accepts those values, and 0."""
        if where.any():
            into[where] = fn(values[where])
        return into

    def ranked(self, hashes: Words, ranks: Integers) -> Integers:
        """Where the hashes of these ranks stand. No two hashes are equal."""
        return self.xp.argsort(hashes)[ranks]

    def walk(self, step: Callable[[Integers], Integers], values: Integers, limit: int) -> Integers:
        """Applies `step` to each value once, and then again until it is below `limit`."""
        values = step(values)
        outside = np.flatnonzero(values >= limit)
        while outside.size:
            values[outside] = stepped = step(values[outside])
            outside = outside[stepped >= limit]
        return values


NUMPY = Arithmetic()
