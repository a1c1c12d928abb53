"""The order of an epoch in which records were added at the end of the data.

The old records keep the order that they had. Each *delivery* of new records is shuffled by itself,
as the old ones were, and is then spread evenly over what was left of the epoch. So every record
comes once, blocks are still read a few at a time, and each lane keeps its own records.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from functional_loader._util.hashing import Key, fold
from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import Arithmetic, Integers
from functional_loader.order.block_shuffle import BlockShuffled, Regrouped
from functional_loader.order.orders import (
    Lanes,
    OneLane,
    Order,
    Ranges,
    Repeated,
    Shuffled,
    Sliced,
)
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.state import corrupt_state

GROWN = "grown"
"""The entry of the carry that holds the deliveries to an indexed node or a stream."""


def lacked_note(grown: str) -> str:
    """The name of the note that goes with an indexed node's entry `grown`.

    It counts the samples that the epochs before the latest delivery's lack of the present length.
    """
    return f"~{grown.removesuffix(GROWN)}lacked"


class Delivery(NamedTuple):
    """When some records, or a stream's parts, were added."""

    epoch: int
    """The epoch that they join. Earlier epochs lack them."""
    cursor: int
    """The positions of that epoch, or the stream's opened parts, that stay as they were."""
    size: int
    """The records upstream of any shuffle, or the parts, that there were before."""
    window: int = 0
    """For a stream: the first window that may read the new parts."""


Deliveries: TypeAlias = tuple[Delivery, ...]
_WIDTH = len(Delivery._fields)


def deliveries_in(carry: Mapping[str, tuple[int, ...]], name: str, epoch: int = 0) -> Deliveries:
    """Those in the carry's entry `name` that matter from `epoch` on."""
    numbers = carry.get(name, ())
    if len(numbers) % _WIDTH:
        raise corrupt_state(f"its entry {name!r} does not have {_WIDTH} integers for each delivery")
    listed = (Delivery(*numbers[at : at + _WIDTH]) for at in range(0, len(numbers), _WIDTH))
    return tuple(delivery for delivery in listed if delivery.epoch >= epoch)


def write_deliveries(carry: dict[str, tuple[int, ...]], name: str, deliveries: Deliveries) -> None:
    if deliveries:
        carry[name] = tuple(chain(*deliveries))
    else:
        carry.pop(name, None)


def admit_deliveries(
    carry: dict[str, tuple[int, ...]], name: str, size: int | None, adopt: bool
) -> None:
    """Checks the entry `name` against the present `size`. With `adopt`, an unfit one is dropped."""
    sizes = [0, *(delivery.size for delivery in deliveries_in(carry, name)), size or 0]
    if all(before < after for before, after in pairwise(sizes)):
        return
    if not adopt:
        raise corrupt_state(f"its entry {name!r} names records that the data does not have")
    del carry[name]


def sizes_in(epoch: int, deliveries: Deliveries, present: int) -> tuple[Deliveries, list[int]]:
    """The deliveries that join `epoch`, and the data's size before each and after the last."""
    own = tuple(delivery for delivery in deliveries if delivery.epoch == epoch)
    last = next((delivery.size for delivery in deliveries if delivery.epoch > epoch), present)
    return own, [*(delivery.size for delivery in own), last]


def unshuffled_size(order: Order) -> int | None:
    """The length upstream of all shuffles, or None if the order cannot take a delivery."""
    if isinstance(order, OneLane):
        order = order.upstream
    while order.seeded:
        if isinstance(order, Regrouped):
            order = order._subset
        elif isinstance(order, Shuffled | BlockShuffled | Repeated):
            order = order.upstream
        else:
            return None
    return order.length


def grown(order: Order, lanes: int, epoch: int, deliveries: Deliveries) -> Order:
    """What stands in for `order` in this epoch. `lanes` is the number that its shuffle has."""
    present = unshuffled_size(order)
    assert present is not None
    own, sizes = sizes_in(epoch, deliveries, present)
    return _grown(order, lanes, [delivery.cursor for delivery in own], sizes)


def _grown(order: Order, lanes: int, cursors: list[int], sizes: list[int]) -> Order:
    if not order.seeded:
        return Sliced(order, range(sizes[-1]))
    if isinstance(order, OneLane):
        positions = [cursor * lanes + order._lane for cursor in cursors]
        return OneLane(_grown(order.upstream, lanes, positions, sizes), order._lane, lanes)
    if isinstance(order, Repeated):  # A record whose copies have begun gives them all first.
        positions = [-(-cursor // order._times) for cursor in cursors]
        return Repeated(_grown(order.upstream, lanes, positions, sizes), order._times)
    parts = [_restricted(order, range(start, stop)) for start, stop in pairwise([0, *sizes])]
    return Grown(parts, cursors, lanes) if cursors else parts[0]


def _restricted(order: Order, records: range) -> Order:
    """The order that the same shuffles give if only these unshuffled positions exist."""
    if not order.seeded:
        return Sliced(order, records)
    if isinstance(order, Regrouped):
        return Regrouped(_restricted(order._subset, records), order._stored, *order._settings)
    assert isinstance(order, Shuffled | BlockShuffled | Repeated)
    upstream = _restricted(order.upstream, records)
    if isinstance(order, Repeated):
        return Repeated(upstream, order._times)
    low, high = order._salt
    salt = high << 32 | low
    if isinstance(order, Shuffled):
        return Shuffled(upstream, salt)
    assert upstream.blocks is not None
    return BlockShuffled(upstream, salt, upstream.blocks, order._size, order.lanes)


class Spread(NamedTuple):
    """Spreads `after - before` new items evenly among the `before` old ones, from `cursor` on."""

    cursor: Integers
    before: Integers
    after: Integers

    def new_among(self, count: Integers) -> Array:
        """How many of the first `count` items are new."""
        passed, new = np.maximum(count - self.cursor, 0), self.after - self.before
        if int(np.max(passed, initial=0)) * int(np.max(new, initial=0)) > MAX_LENGTH:
            passed = passed.astype(object)  # Python's integers do not overflow.
        return np.asarray(passed * new // np.maximum(self.after - self.cursor, 1), np.int64)

    def places_of(self, items: Array) -> Array:
        """Where these items stand. Those from `after` on are not spread yet, and stay."""
        cursor, before, after, own = (np.asarray(n).astype(object) for n in (*self, items))
        left = after - cursor
        of_old = (own - cursor) * left // np.maximum(before - cursor, 1)
        of_new = ((own - before + 1) * left - 1) // np.maximum(after - before, 1)
        places = cursor + np.where(own < before, of_old, of_new)
        return np.where((own < cursor) | (own >= after), own, places).astype(np.int64)


def unspread(places: Array, spreads: Sequence[Spread]) -> Array:
    """The item at each of these places, where the items are numbered delivery by delivery."""
    is_settled = np.zeros(len(places), bool)
    for spread in reversed(spreads):
        earlier = spread.new_among(places)
        is_new = spread.new_among(places + 1) > earlier
        moved = np.where(is_new, spread.before + earlier, places - earlier)
        places = np.where(is_settled, places, moved)
        is_settled |= is_new
    return places


class Grown(Order):
    """The orders of the old records and of each delivery, spread into one.

    The parts are laid end to end, and lane `k` has the positions `k, k + lanes, ...` of that line,
    which are its *turns*. Spreading moves a record only among the turns of its own lane.
    """

    seeded = shuffled = True

    def __init__(self, parts: Sequence[Order], cursors: Sequence[int], lanes: int) -> None:
        self._parts, self._cursors, self._lanes = parts, cursors, lanes
        self._edges = np.cumsum([0, *(part.length for part in parts)])
        self.length, self.scatters = int(self._edges[-1]), parts[0].scatters

    def _turns(self, positions: Integers, lanes: Array) -> Array:
        """How many turns each of these lanes has before `positions`."""
        return np.asarray(-((lanes - positions) // self._lanes))

    def _spreads(self, lanes: Array) -> list[Spread]:
        spreads = []
        for cursor, edges in zip(self._cursors, pairwise(self._edges[1:]), strict=True):
            before, after = (self._turns(edge, lanes) for edge in edges)
            spreads.append(Spread(np.minimum(self._turns(cursor, lanes), before), before, after))
        return spreads

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        turns, lanes = np.divmod(positions, self._lanes)
        in_line = unspread(turns, self._spreads(lanes)) * self._lanes + lanes
        owners = self._edges.searchsorted(in_line, "right") - 1
        records = np.empty_like(in_line)
        for number in np.unique(owners).tolist():
            is_own = owners == number
            own = in_line[is_own] - self._edges[number]
            records[is_own] = self._parts[number].locate(key_of_delivery(key, number), own, on)
        return records

    def positions_of(
        self, key: Key, records: Array, in_part: Callable[[Order, Key, Array], Array]
    ) -> Array:
        """The reverse of `locate`, given that of the parts."""
        found = [
            in_part(part, key_of_delivery(key, number), records) + self._edges[number]
            for number, part in enumerate(self._parts)
        ]
        turns, lanes = np.divmod(np.concatenate(found), self._lanes)
        for spread in self._spreads(lanes):
            turns = spread.places_of(turns)
        return np.asarray(turns * self._lanes + lanes)

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        own = np.arange(self._lanes) if lanes is None else np.array(lanes)
        first, last = self._turns(start, own), self._turns(stop, own)
        ranges: Ranges = []
        for number, spread in reversed(list(enumerate(self._spreads(own), 1))):
            skipped, reached = spread.new_among(first), spread.new_among(last)
            ranges += self._of_part(
                key, number, own, spread.before + skipped, spread.before + reached
            )
            first, last = first - skipped, last - reached
        return ranges + self._of_part(key, 0, own, first, last)

    def _of_part(self, key: Key, number: int, lanes: Array, first: Array, last: Array) -> Ranges:
        """A part's neighbourhood, for each lane's turns in the line from `first` to `last`."""
        # A step may take nothing of a part. Its next record counts, so that its blocks are kept.
        end = self._turns(self._edges[number + 1], lanes)
        last = np.minimum(np.maximum(last, first + 1), end)
        has_turns = first < last
        if not has_turns.any():
            return []
        shifts = lanes[has_turns] - self._edges[number]
        start = (first[has_turns] * self._lanes + shifts).min()
        stop = ((last[has_turns] - 1) * self._lanes + shifts).max() + 1
        own = tuple(sorted((shifts % self._lanes).tolist()))
        return self._parts[number].neighbourhood(
            key_of_delivery(key, number), int(start), int(stop), own
        )

    @property
    def reach(self) -> int:
        return max(part.reach for part in self._parts)


def key_of_delivery(key: Key, delivery: int) -> Key:
    """Deliveries of equal size must not get the same permutation. The old records are number 0."""
    return fold(key, delivery) if delivery else key
