"""The vectorised orders against the documented ones, at sizes that the law tests do not reach."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from functional_loader.order import mixture, packing
from functional_loader.order.arithmetic import NUMPY
from functional_loader.order.block_shuffle import BlockShuffled
from functional_loader.order.blocks import Blocks, side_by_side
from functional_loader.order.orders import InPlace
from tests.laws import arithmetic as documented

seeded = settings(max_examples=100, derandomize=True, database=None, deadline=None)
keys = st.tuples(st.integers(0, 2**32 - 1), st.integers(0, 2**32 - 1))


@st.composite
def blocks_with_edges(draw, length):
    size = draw(st.integers(1, 40))
    shift = draw(st.integers(0, size - 1))
    equal = tuple(sorted({0, *range(size - shift, length, size), length}))
    unequal = tuple(sorted({0, *draw(st.lists(st.integers(0, length), max_size=30)), length}))
    forms = [(Blocks.at(np.array(edges)), edges) for edges in (equal, unequal)]
    return draw(
        st.sampled_from(
            [(Blocks.of(length + shift, size).sliced(range(shift, length + shift)), equal), *forms]
        )
    )


any_blocks = st.integers(1, 200).flatmap(blocks_with_edges)


@seeded
@given(keys, any_blocks, st.integers(1, 5), st.integers(1, 7))
def test_a_block_shuffle_is_the_documented_permutation(key, stored, group, lanes):
    blocks, edges = stored
    order = BlockShuffled(InPlace(blocks.length, blocks), 9, blocks, group, lanes)
    found = order.locate(key, np.arange(blocks.length), NUMPY).tolist()
    assert found == documented.block_shuffle(documented.fold(key, 9, 0), edges, group, lanes)
    assert sorted(found) == list(range(blocks.length))
    assert order.layouts() == [documented.layout(edges)]


def test_many_blocks_and_long_groups_are_as_documented():
    blocks, edges = Blocks.of(6001, 3), (*range(0, 6001, 3), 6001)
    order = BlockShuffled(InPlace(6001, blocks), 9, blocks, 400, 2)
    found = order.locate((1, 2), np.arange(6001), NUMPY).tolist()
    assert found == documented.block_shuffle(documented.fold((1, 2), 9, 0), edges, 400, 2)


@seeded
@given(st.integers(1, 200).flatmap(lambda n: st.lists(blocks_with_edges(n), min_size=1)))
def test_blocks_side_by_side_are_as_documented(parts):
    joined = side_by_side([blocks for blocks, _ in parts])
    assert tuple(joined.all_edges()) == documented.common_edges([edges for _, edges in parts])


def test_labels_in_one_chunk_leave_the_images_their_blocks():
    assert side_by_side([Blocks.of(10**6, 10**6), Blocks.of(10**6, 100)]).count == 10**4
    assert side_by_side([Blocks.of(10**6, 250), Blocks.of(10**6, 100)]).count == 2000


@seeded
@given(
    keys,
    st.lists(st.floats(0, 10), min_size=1, max_size=5).filter(any),
    st.sampled_from([0, 2**32 - 300, 10**15]),
    st.integers(0, 600),
    st.integers(0, 900),
)
def test_a_mix_deals_and_counts_the_documented_tickets(key, weights, base, offset, count):
    start, shares = base + offset, mixture.shares(weights)
    assert list(shares) == documented.shares(weights)
    expected = [documented.owner(key, shares, n) for n in range(start, start + count)]
    dealt = mixture.tickets(key, start, start + count)
    assert mixture.owners(np.cumsum(shares), dealt).tolist() == expected
    counted = Counter(expected)
    assert mixture.counts(key, shares, start, start + count) == [
        counted[part] for part in range(len(shares))
    ]


@pytest.mark.parametrize("name", ["cut_rows", "fitted_rows"])
@seeded
@given(st.lists(st.integers(0, 16), max_size=60))
def test_rows_are_laid_out_as_documented(name, lengths):
    rows = getattr(packing, name)(lengths, 16)
    found = [[(d, t) for d, a, b in rows.row(n) for t in range(a, b)] for n in range(rows.size)]
    assert found == getattr(documented, name)(lengths, 16)


@seeded
@given(any_blocks, st.slices(200))
def test_a_slice_keeps_together_what_was_in_one_block(stored, cut):
    blocks, edges = stored
    picked = range(edges[-1])[cut.start : cut.stop : abs(cut.step or 1)]
    expected = sorted({sum(index < edge for index in picked) for edge in edges})
    assert blocks.sliced(picked).all_edges().tolist() == expected
