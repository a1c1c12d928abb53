import math
from collections import Counter

import numpy as np
import pytest

from functional_loader._util.hashing import epoch_key
from functional_loader.order.permutation import permute
from tests.laws import arithmetic as documented


def order(seed, epoch, length, count=None):
    return permute(epoch_key(seed, epoch), length, np.arange(count or length))


def is_even(counts):
    """Whether chi-square is within five standard deviations of what chance gives, either way."""
    counts = np.asarray(counts)
    freedom, expected = counts.size - 1, counts.mean()
    return abs(((counts - expected) ** 2).sum() / expected - freedom) < 5 * math.sqrt(2 * freedom)


def table(a, b, size):
    return np.bincount(a * size + b, minlength=size * size)


def test_every_length_gives_a_permutation():
    near_powers = [2**bits + step for bits in range(7, 18) for step in (-1, 0, 1)]
    for length in [*range(1, 100), *near_powers, 1500, 100_003]:
        assert np.array_equal(np.sort(order(length, 0, length)), np.arange(length))


@pytest.mark.parametrize("length", [3, 1024, 1025, 4097, 2**31 + 1, 2**32, 10**12, 2**62])
def test_it_is_the_documented_permutation(length):
    positions = [*range(3), length // 2, length - 1]
    expected = [documented.permute(documented.key(5, 6), length, p) for p in positions]
    assert permute(epoch_key(5, 6), length, np.array(positions)).tolist() == expected


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_all_orders_of_a_few_records_come_about_equally_often(length):
    counts = Counter(tuple(order(seed, 0, length)) for seed in range(6000))
    assert len(counts) == math.factorial(length)
    assert is_even(list(counts.values()))


@pytest.mark.parametrize("length", [2**14, 2**14 + 1, 50_000, 10**12])
def test_low_bits_follow_neither_the_position_nor_their_neighbours(length):
    records = order(0, 0, length, 2**14)
    assert is_even(table(np.arange(2**14) % 16, records % 16, 16))
    for lag in (1, 2, 64, 128, 1024):
        assert is_even(table(records[:-lag] % 16, records[lag:] % 16, 16))
        assert is_even(table(records[:-lag] * 16 // length, records[lag:] * 16 // length, 16))


@pytest.mark.parametrize("length", [1000, 1025, 20_000])
@pytest.mark.parametrize("other", [(0, 1), (1, 0), (1, 1), (2, 0), (0, 2), (2**32 + 1, 0)])
def test_neighbouring_seeds_and_epochs_share_no_pattern(length, other):
    for place in {(0, 0), (0, 1), (1, 0)} - {other}:
        a, b = order(*place, length), order(*other, length)
        assert (a == b).sum() < 9
        assert is_even(table(a % 8, b % 8, 8))
        assert abs(np.corrcoef(a, b)[0, 1]) < 5 / math.sqrt(length)


def test_the_first_two_records_are_independent_over_seeds():
    pairs = np.array([order(seed, 0, 2048, 2) for seed in range(2000)])
    assert is_even(table(pairs[:, 0] // 256, pairs[:, 1] // 256, 8))
    assert is_even(table(pairs[:, 0] % 8, pairs[:, 1] % 8, 8))
