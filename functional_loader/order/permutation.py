"""A keyed permutation of any length up to 2**62, evaluated at any positions without a table."""

from collections.abc import Callable
from typing import Any

from functional_loader._util.hashing import Key, Words, fold, scramble
from functional_loader.order.arithmetic import NUMPY, Arithmetic, Integers

MAX_LENGTH = 2**62

# A Feistel network on very few bits reaches few of the possible orders, so short ones are sorted.
_SORTED_UP_TO = 1024
_ROUNDS = 6


def permute(key: Key, length: int, positions: Integers, on: Arithmetic = NUMPY) -> Integers:
    """What stands at `positions` in the permutation of `range(length)` that `key` names."""
    if length <= _SORTED_UP_TO:
        return on.ranked(_hashes(key, length, on.xp), positions)
    return on.walk(_feistel(key, length, on.xp, backwards=False), positions, length)


def unpermute(key: Key, length: int, values: Integers) -> Integers:
    """Where `values` stand in that permutation."""
    if length <= _SORTED_UP_TO:
        return sorting_order(key, length).argsort()[values]
    return NUMPY.walk(_feistel(key, length, NUMPY.xp, backwards=True), values, length)


def _feistel(key: Key, length: int, xp: Any, backwards: bool) -> Callable[[Integers], Integers]:
    """A bijection of the integers that have as many bits as those below `length`."""
    bits = (length - 1).bit_length()
    low_bits = bits // 2
    low_mask = (1 << low_bits) - 1
    masks = (1 << bits - low_bits) - 1, low_mask
    rounds = [pair for number in range(_ROUNDS // 2) for pair in enumerate(fold(key, number))]

    def apply(values: Integers) -> Integers:
        halves = [(values >> low_bits).astype(xp.uint32), (values & low_mask).astype(xp.uint32)]
        for half, word in reversed(rounds) if backwards else rounds:
            halves[half] = halves[half] ^ (scramble(halves[1 - half] ^ word) & masks[half])
        return (halves[0].astype(values.dtype) << low_bits) | halves[1].astype(values.dtype)

    return apply


def sorting_order(keys: Key, length: int) -> Integers:
    """A whole short permutation for each of a column of keys."""
    return _hashes(keys, length, NUMPY.xp).argsort(axis=-1)


def _hashes(key: Key, length: int, xp: Any) -> Words:
    """One for each of `range(length)`, with no ties."""
    return fold(key, xp.arange(length, dtype=xp.uint32))[1]
