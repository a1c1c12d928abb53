from collections import Counter
from itertools import accumulate, compress

import numpy as np
import pytest

from functional_loader.order.dealing import by_size


@pytest.mark.parametrize(("parts", "lanes"), [(12, 8), (100, 64), (48, 64), (2, 50), (900, 3)])
def test_each_sample_has_one_lane_and_the_lanes_are_even(parts, lanes):
    sizes = np.random.default_rng(parts).lognormal(11 - np.log(parts), 1, parts).astype(int) + 1
    edges = list(accumulate(sizes.tolist(), initial=0))
    takers, totals = Counter(), []
    for lane in range(lanes):
        share = by_size(edges, lane, lanes)
        own = [
            sample
            for part in share.ordinals
            for sample in compress(range(edges[part], edges[part + 1]), share.takes(part))
        ]
        takers.update(own)
        totals.append(len(own))
    assert takers == Counter(range(edges[-1]))
    assert np.abs(np.array(totals) / np.mean(totals) - 1).max() < 0.04


def test_parts_of_nearly_one_size_are_not_shared():
    edges = [0, 1000, 2005, 2998, 4000]
    shares = [by_size(edges, lane, 4) for lane in range(4)]
    assert [tuple(share.ordinals) for share in shares] == [(0,), (1,), (2,), (3,)]
    assert {(share.low, share.high) for share in shares} == {(0, 2**32)}
