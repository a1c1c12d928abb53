"""A keyed permutation of any length up to 2**62, evaluated at any positions without a table."""

from typing import Any

from functional_loader.hashing import Key, Words, fold, scramble
from functional_loader.order.arithmetic import NUMPY, Arithmetic, Integers

MAX_LENGTH = 2**62

# A Feistel network on very few bits reaches few of the possible orders, so short ones are sorted.
_SORTED_UP_TO = 1024
_ROUNDS = 6


def permute(key: Key, length: int, positions: Integers, on: Arithmetic = NUMPY) -> Integers:
    """What stands at `positions` in the permutation of `range(length)` that `key` names."""
    xp = on.xp
    if length <= _SORTED_UP_TO:
        return on.ranked(_hashes(key, length, xp), positions)

    bits = (length - 1).bit_length()
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << bits - low_bits) - 1
    round_keys = [fold(key, number) for number in range(_ROUNDS // 2)]

    def feistel(values: Integers) -> Integers:
        high = (values >> low_bits).astype(xp.uint32)
        low = (values & low_mask).astype(xp.uint32)
        for first, second in round_keys:
            high = high ^ (scramble(low ^ first) & high_mask)
            low = low ^ (scramble(high ^ second) & low_mask)
        return (high.astype(values.dtype) << low_bits) | low.astype(values.dtype)

    return on.walk(feistel, positions, length)


def sorting_order(keys: Key, length: int) -> Integers:
    """A whole short permutation for each of a column of keys."""
    return _hashes(keys, length, NUMPY.xp).argsort(axis=-1)


def _hashes(key: Key, length: int, xp: Any) -> Words:
    """One for each of `range(length)`, with no ties."""
    return fold(key, xp.arange(length, dtype=xp.uint32))[1]
