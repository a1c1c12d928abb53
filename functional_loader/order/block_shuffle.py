"""A shuffle that reads storage a few blocks at a time.

The blocks are permuted and laid end to end, which gives the *line*. The line is cut into one
stretch per lane, each stretch into *groups* of blocks, and the records of each group are permuted
among themselves. Positions take the lanes in turn. So every record comes once in an epoch, and a
lane reads from one group at a time. docs/formats.md has the exact definition.
"""

from functools import cached_property, lru_cache

import numpy as np

from functional_loader._util.hashing import Key, fold, split
from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import NUMPY, Arithmetic, Integers
from functional_loader.order.blocks import Blocks
from functional_loader.order.orders import Lanes, Listed, Order, Ranges, Reorder
from functional_loader.order.permutation import permute, unpermute

_AT_ONCE = 2**16
"""How many positions of a subset are located in one call, which bounds the temporary arrays."""


class _Line:
    """One epoch's permuted blocks, laid end to end.

    A *slot* is a block's place in the line, and an *offset* is a record's. Offsets follow from the
    usual size of a block by arithmetic, so tables are kept only for the *odd* blocks, which have
    another size.
    """

    def __init__(self, key: Key, blocks: Blocks) -> None:
        self._key, self.count = key, blocks.count
        # The first and the last block get their slots from a permutation of their own. The inner
        # blocks fill the remaining slots.
        self._outer = [0, self.count - 1][: self.count]
        self._outer_slots = permute(fold(key, 0), self.count, np.arange(len(self._outer)))
        longest = np.diff(blocks.numbers).argmax()
        self._usual = int(blocks.sizes[longest])
        odd = blocks.in_series(blocks.sizes != self._usual)
        slots = self._slot_of(odd)
        by_slot = slots.argsort()
        odd, self._odd_slots = odd[by_slot], np.append(slots[by_slot], self.count)
        odd_sizes = blocks.start(odd + 1) - blocks.start(odd)
        # Item n is how many records the line's first n odd blocks lack. It may be negative.
        self._lacking = np.append(0, (self._usual - odd_sizes).cumsum())
        self._odd_ends = self.offset(self._odd_slots[:-1] + 1)

    def _slot_of(self, blocks: Integers) -> Integers:
        """The slot of each of these blocks: the inverse of `block`."""
        slots = np.zeros_like(blocks)
        if (inner := self.count - 2) > 0:
            slots = unpermute(fold(self._key, 1), inner, (blocks - 1).clip(0, inner - 1))
            # Step over the outer blocks' slots.
            for slot in sorted(self._outer_slots):
                slots += slots >= slot
        for block, slot in zip(self._outer, self._outer_slots, strict=True):
            slots[blocks == block] = slot
        return slots

    def block(self, slots: Integers) -> Integers:
        """The block in each of these slots."""
        blocks = np.zeros_like(slots)
        if (inner := self.count - 2) > 0:
            # A slot's rank is its number among those that no outer block has.
            ranks = slots - (slots[:, None] > self._outer_slots).sum(axis=1)
            blocks = 1 + permute(fold(self._key, 1), inner, np.minimum(ranks, inner - 1))
        for block, slot in zip(self._outer, self._outer_slots, strict=True):
            blocks[slots == slot] = block
        return blocks

    def offset(self, slots: Integers) -> Integers:
        """The offset at which each of these slots begins."""
        return slots * self._usual - self._lacking[self._odd_slots.searchsorted(slots)]

    def slot(self, offsets: Integers) -> Integers:
        """The slot that holds each of these offsets."""
        odd_before = self._odd_ends.searchsorted(offsets, "right")
        slots = (offsets + self._lacking[odd_before]) // self._usual
        # Within an odd block that is larger than usual, the division overshoots its slot.
        return np.minimum(slots, self._odd_slots[odd_before])


class _Group:
    """The records at offsets `start` to `stop` of a line, which are mixed together."""

    def __init__(self, key: Key, line: _Line, blocks: Blocks, start: int, stop: int) -> None:
        first, last = line.slot(np.array([start, stop - 1]))
        edges = line.offset(np.arange(first, last + 2))
        self.start, self.stop = start, stop
        self._key = fold(key, 2, *split(start))
        # For each block, what to add to an offset in it to get the upstream position.
        self._shifts = blocks.start(line.block(np.arange(first, last + 1))) - edges[:-1]
        self._edges = edges.clip(start, stop)
        starts, stops = self._edges[:-1] + self._shifts, self._edges[1:] + self._shifts
        self.ranges: Ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))

    def pick(self, offsets: Integers) -> Integers:
        """The upstream position of the record that the shuffle puts at each of these offsets."""
        mixed = self.start + permute(self._key, self.stop - self.start, offsets - self.start)
        return mixed + self._shifts[self._edges.searchsorted(mixed, "right") - 1]


class BlockShuffled(Reorder):
    """The block shuffle of an upstream order whose blocks, `stored`, are still whole.

    `group` is the number of blocks that a lane mixes at a time.
    """

    shuffled, scatters = True, False

    def __init__(self, upstream: Order, salt: int, stored: Blocks, group: int, lanes: int) -> None:
        super().__init__(upstream, upstream.length, seeded=True)
        self._salt, self._stored, self._size, self.lanes = split(salt), stored, group, lanes
        self._line = lru_cache(2)(lambda key: _Line(fold(key, *self._salt), stored))
        self._group = lru_cache(4 * lanes)(self._make_group)
        self._border = lru_cache(2 * lanes)(self._make_border)
        self._stored_ranges = lru_cache(4 * lanes)(self._find_stored_ranges)
        # By lane: the group that was used last, and the key of its epoch.
        self._latest: dict[int, tuple[Key, _Group]] = {}

    def _lane_start(self, lane: int) -> int:
        """The offset at which this lane's stretch of the line begins."""
        each, longer = divmod(self.length, self.lanes)
        return lane * each + min(lane, longer)

    def _make_group(self, key: Key, lane: int, slot: int) -> _Group:
        """The group that begins in `slot`, without the records that belong to other lanes."""
        line = self._line(key)
        start, stop = line.offset(np.array([slot, min(slot + self._size, line.count)])).tolist()
        start, stop = max(start, self._lane_start(lane)), min(stop, self._lane_start(lane + 1))
        return _Group(fold(key, *self._salt), line, self._stored, start, stop)

    def _make_border(self, key: Key, lane: int) -> Ranges:
        """A range in the block that this lane shares with the previous one, if they share one.

        This lane reads that block at the start of the epoch, and the other at the end. Keeping it
        in between saves decoding it twice.
        """
        line, start = self._line(key), self._lane_start(lane)
        if start == self.length:
            return []
        (block_start,) = line.offset(line.slot(np.array([start])))
        if block_start == start:
            return []
        ((first, last),) = _Group(key, line, self._stored, start, start + 1).ranges
        return self.upstream.neighbourhood(key, first, last, None)

    def _find_stored_ranges(self, key: Key, group: _Group) -> Ranges:
        """The group's ranges of upstream positions, as ranges of records."""
        return [r for span in group.ranges for r in self.upstream.neighbourhood(key, *span, None)]

    def _group_at(self, key: Key, lane: int, offset: int) -> _Group:
        """The lane's group that holds `offset`. Groups are counted from the lane's first slot."""
        known, group = self._latest.get(lane, (None, None))
        if group is None or known != key or not group.start <= offset < group.stop:
            first, slot = self._line(key).slot(np.array([self._lane_start(lane), offset])).tolist()
            group = self._group(key, lane, slot - (slot - first) % self._size)
            self._latest[lane] = key, group
        return group

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        turns, lanes = np.divmod(positions, self.lanes)
        each, longer = divmod(self.length, self.lanes)
        offsets = lanes * each + np.minimum(lanes, longer) + turns  # See `_lane_start`.
        # Once they are sorted, the offsets of each group are adjacent and take one call.
        by_offset = offsets.argsort(kind="stable")
        offsets, picked, done = offsets[by_offset], np.empty_like(positions), 0
        while done < len(offsets):
            group = self._group_at(key, int(lanes[by_offset[done]]), int(offsets[done]))
            until = int(offsets.searchsorted(group.stop))
            picked[by_offset[done:until]] = group.pick(offsets[done:until])
            done = until
        return picked

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        ranges: Ranges = []
        own = range(self.lanes) if lanes is None else lanes
        for lane in own:
            if lane - 1 in own:  # This host reads both sides of the border.
                ranges += self._border(key, lane)
            # Of the positions before p, the lane has ceil((p - lane) / lanes). Negating twice
            # makes the division round up.
            offset = self._lane_start(lane) - (lane - start) // self.lanes
            end = self._lane_start(lane) - (lane - stop) // self.lanes
            while offset < end:
                group = self._group_at(key, lane, offset)
                ranges += self._stored_ranges(key, group)
                offset = group.stop
        return ranges

    def every_epoch(self) -> Array | None:
        return self.upstream.every_epoch()

    def layouts(self) -> list[int]:
        return [self._stored.digest()]

    @cached_property
    def reach(self) -> int:
        return self.length // max(self._stored.count, 1) * self._size * self.lanes


class Regrouped(Order):
    """The block shuffle of an order that has broken up its blocks, such as a part of a `split`.

    The records of `subset` are listed and sorted, which takes 8 bytes for each. Those that lie in
    one block of `stored`, the order of the storage, then count as one block.
    """

    seeded, shuffled, scatters = True, True, False

    def __init__(self, subset: Order, stored: Order, salt: int, group: int, lanes: int) -> None:
        assert stored.blocks is not None
        self._subset, self._stored, self._blocks = subset, stored, stored.blocks
        self.length, self._settings = subset.length, (salt, group, lanes)
        self._made = lru_cache(2)(self._make)

    def _make(self, key: Key) -> BlockShuffled:
        records = np.empty(self.length, np.int64)
        for start in range(0, self.length, _AT_ONCE):
            positions = np.arange(start, min(start + _AT_ONCE, self.length))
            records[positions] = self._subset.locate(key, positions, NUMPY)
        records.sort()
        if self.length < self._blocks.count:  # Both give the same blocks. Take the shorter table.
            edges = self._blocks.start(self._blocks.containing(records))
        else:
            edges = self._blocks.all_edges()
        blocks = Blocks.at(np.append(records.searchsorted(edges), self.length))
        salt, group, lanes = self._settings
        return BlockShuffled(Listed(self._stored, records), salt, blocks, group, lanes)

    def _of(self, key: Key) -> BlockShuffled:
        """The shuffle for this epoch. A subset that never changes is listed only once."""
        return self._made(key if self._subset.seeded else (0, 0))

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return self._of(key).locate(key, positions, on)

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        return self._of(key).neighbourhood(key, start, stop, lanes)

    def every_epoch(self) -> Array | None:
        return self._subset.every_epoch()

    def layouts(self) -> list[int]:
        return [self._blocks.digest()]

    @property
    def reach(self) -> int:
        _, group, lanes = self._settings
        return -(-self.length // self._blocks.count) * group * lanes

    @property
    def density(self) -> float:
        return min(self.length / self._stored.length, 1)


class Unseeded(Order):
    """Freezes an order as it is under the key (0, 0), for a `split` that is read by blocks."""

    seeded = scatters = False

    def __init__(self, order: Order) -> None:
        self._order, self.length = order, order.length

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return self._order.locate((0, 0), positions, on)

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        return self._order.neighbourhood((0, 0), start, stop, lanes)

    def layouts(self) -> list[int]:
        return self._order.layouts()

    @property
    def reach(self) -> int:
        return self._order.reach

    @property
    def density(self) -> float:
        return self._order.density
