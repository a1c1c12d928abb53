"""Which part of a mix each sample comes from.

Sample number n gets a 32-bit ticket that depends on the seed and on n, never on the weights; the
weights only divide the tickets among the parts. Tickets step round by the golden ratio, so every
stretch of them is evenly spread and can be counted without being listed. They are dealt in
shuffled rounds, so that no row of a batch, and hence no host, follows a pattern.
"""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np

from functional_loader._util.hashing import Key, fold
from functional_loader._util.tensors import Array
from functional_loader.order.permutation import sorting_order

TICKETS = 2**32
_STRIDE = 0x9E3779B9
_ROUND = 256


def shares(weights: Sequence[float]) -> tuple[int, ...]:
    """How many tickets each weight gets, by exact arithmetic."""
    running = list(accumulate(map(Fraction, weights), initial=Fraction(0)))
    ends = [total * TICKETS // running[-1] for total in running]
    return tuple(b - a for a, b in pairwise(ends))


def tickets(key: Key, start: int, stop: int) -> Array:
    """The tickets of samples `start` to `stop`."""
    rounds = np.arange(start // _ROUND, -(-stop // _ROUND))[:, None]
    round_keys = fold(key, rounds.astype(np.uint32), (rounds >> 32).astype(np.uint32))
    numbers = (rounds * _ROUND + sorting_order(round_keys, _ROUND)).astype(np.uint32).ravel()
    return np.asarray(numbers[start % _ROUND :][: stop - start] * np.uint32(_STRIDE) + key[0])


def owners(ends: Array, dealt: Array) -> Array:
    """The part that holds each ticket, given the running sum of the shares."""
    return np.asarray(ends.searchsorted(dealt, "right"))


def counts(key: Key, part_shares: Sequence[int], start: int, stop: int) -> list[int]:
    """How many of samples `start` to `stop` each part gives, in time that ignores how many."""
    ends = np.cumsum(part_shares)
    first = min(-(-start // _ROUND) * _ROUND, stop)
    last = max(stop // _ROUND * _ROUND, first)
    loose = np.concatenate([tickets(key, start, first), tickets(key, last, stop)])
    listed = np.bincount(owners(ends, loose), minlength=len(ends)).tolist()
    # A ticket x mod M is at least e exactly when (x + M - e) // M exceeds x // M.
    base = key[0] + first * _STRIDE
    at_least = [_floor_sum(last - first, _STRIDE, base + TICKETS - e) for e in (0, *ends.tolist())]
    return [n + at_least[i] - at_least[i + 1] for i, n in enumerate(listed)]


def _floor_sum(count: int, slope: int, offset: int, modulus: int = TICKETS) -> int:
    """The sum of `(slope * i + offset) // modulus` over `range(count)`, by Euclid's reduction."""
    if not count:
        return 0
    whole = slope // modulus * (count * (count - 1) // 2) + offset // modulus * count
    slope, offset = slope % modulus, offset % modulus
    height, rest = divmod(slope * count + offset, modulus)
    return whole + _floor_sum(height, modulus, rest, slope)
