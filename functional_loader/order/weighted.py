"""Draws with replacement, each a function of its position alone."""

import numpy as np

from functional_loader._util.hashing import Key, fold, split
from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import Arithmetic, Integers
from functional_loader.order.orders import Order, Reorder

_BITS = 52


def thresholds(weights: Array) -> Array:
    """Where each record's share of `range(2**52)` ends: a row of high words, and one of low."""
    running = np.cumsum(weights / weights.max(), dtype=np.float64)
    ends = np.floor(running / running[-1] * 2.0**_BITS).astype(np.uint64)
    return np.stack([ends >> 32, ends & 0xFFFFFFFF]).astype(np.uint32)


class Weighted(Reorder):
    shuffled = True

    def __init__(self, upstream: Order, salt: int, ends: Array, length: int) -> None:
        super().__init__(upstream, length, seeded=True)
        self._salt, self._ends = split(salt), ends

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        xp, ends = on.xp, on.table(self._ends)
        words = positions.astype(xp.uint32), (positions >> 16 >> 16).astype(xp.uint32)
        high, low = fold(key, *on.words(self._salt), *words)
        high = high >> 64 - _BITS
        # A binary search of our own, because a device may have no 64-bit integers to search in.
        passed = xp.zeros_like(positions)
        for bit in reversed(range(self.upstream.length.bit_length())):
            probe = xp.minimum(passed + ((1 << bit) - 1), self.upstream.length - 1)
            end_high, end_low = ends[0, probe], ends[1, probe]
            beyond = (end_high < high) | ((end_high == high) & (end_low <= low))
            passed = xp.where(beyond, probe + 1, passed)
        return passed
