"""The reverse of `Order.locate`: at which positions of an epoch some records stand.

It is arithmetic for permutations, slices and repeats. Any other order, such as the draws of
`sample`, is searched position by position.
"""

import numpy as np

from functional_loader._util.hashing import Key, fold
from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import NUMPY
from functional_loader.order.block_shuffle import BlockShuffled
from functional_loader.order.growth import Grown
from functional_loader.order.orders import Dealt, InPlace, Joined, Order, Repeated, Shuffled, Sliced
from functional_loader.order.permutation import unpermute

_AT_ONCE = 2**18


def positions_of(order: Order, key: Key, records: Array) -> Array:
    """Every position that holds one of these distinct records, in no particular order."""
    if isinstance(order, InPlace):
        return records[(records >= 0) & (records < order.length)]
    if isinstance(order, Joined):
        found = [positions_of(part, key, records - first) + at for part, at, first in order._parts]
        return np.concatenate([records[:0], *found])
    if isinstance(order, Grown):
        return order.positions_of(key, records, positions_of)
    if not isinstance(order, Shuffled | BlockShuffled | Dealt | Sliced | Repeated):
        return _search(order, key, records)
    picked = positions_of(order.upstream, key, records)
    if isinstance(order, Shuffled):
        return np.asarray(unpermute(fold(key, *order._salt), order.length, picked))
    if isinstance(order, BlockShuffled):
        return np.array([_in_blocks(order, key, each) for each in picked.tolist()], np.int64)
    if isinstance(order, Repeated):
        return np.ravel(picked[:, None] * order._times + np.arange(order._times))
    if isinstance(order, Dealt):
        positions = unpermute(order._key, order.upstream.length, picked) - order._start
    else:
        steps, between = np.divmod(picked - order._picked.start, order._picked.step)
        positions = steps[between == 0]
    return np.asarray(positions[(positions >= 0) & (positions < order.length)])


def _in_blocks(order: BlockShuffled, key: Key, picked: int) -> int:
    """The position at which a block shuffle picks this one of the order upstream."""
    line, block = order._line(key), order._stored.containing(np.array([picked]))
    mixed = (line.offset(line._slot_of(block)) + picked - order._stored.start(block)).item()
    each, longer = divmod(order.length, order.lanes)
    lane = mixed // (each + 1)
    if lane >= longer:
        lane = (mixed - longer) // each
    group = order._group_at(key, lane, mixed)
    place = unpermute(group._key, group.stop - group.start, np.array([mixed - group.start])).item()
    return int((group.start + place - order._lane_start(lane)) * order.lanes + lane)


def _search(order: Order, key: Key, records: Array) -> Array:
    found = [records[:0]]
    for start in range(0, order.length, _AT_ONCE):
        positions = np.arange(start, min(start + _AT_ONCE, order.length))
        found.append(positions[np.isin(order.locate(key, positions, NUMPY), records)])
    return np.concatenate(found)
