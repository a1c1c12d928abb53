"""A shuffle that reads storage a few blocks at a time.

The blocks are permuted and laid end to end. That line is cut into one stretch per lane, each
stretch into groups of blocks, and the records of each group are permuted among themselves.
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


class _Line:
    """One epoch's permuted blocks. A *slot* is a block's place, an *offset* a record's."""

    def __init__(self, key: Key, blocks: Blocks) -> None:
        self._key, self.count = key, blocks.count
        self._outer = [0, self.count - 1][: self.count]
        self._outer_slots = permute(fold(key, 0), self.count, np.arange(len(self._outer)))
        # Offsets follow from the usual size by arithmetic. Only blocks of other sizes are listed.
        self._usual = int(blocks.sizes[np.diff(blocks.numbers).argmax()])
        odd = blocks.in_runs(blocks.sizes != self._usual)
        slots = self._slot_of(odd)
        by_slot = slots.argsort()
        odd, self._odd_slots = odd[by_slot], np.append(slots[by_slot], self.count)
        lacking = self._usual - (blocks.start(odd + 1) - blocks.start(odd))
        self._lacking = np.append(0, lacking.cumsum())
        self._odd_ends = self.offset(self._odd_slots[:-1] + 1)

    def _slot_of(self, blocks: Integers) -> Integers:
        slots = np.zeros_like(blocks)
        if (inner := self.count - 2) > 0:
            slots = unpermute(fold(self._key, 1), inner, (blocks - 1).clip(0, inner - 1))
            for slot in sorted(self._outer_slots):
                slots += slots >= slot
        for block, slot in zip(self._outer, self._outer_slots, strict=True):
            slots[blocks == block] = slot
        return slots

    def block(self, slots: Integers) -> Integers:
        blocks = np.zeros_like(slots)
        if (inner := self.count - 2) > 0:
            ranks = slots - (slots[:, None] > self._outer_slots).sum(axis=1)
            blocks = 1 + permute(fold(self._key, 1), inner, np.minimum(ranks, inner - 1))
        for block, slot in zip(self._outer, self._outer_slots, strict=True):
            blocks[slots == slot] = block
        return blocks

    def offset(self, slots: Integers) -> Integers:
        return slots * self._usual - self._lacking[self._odd_slots.searchsorted(slots)]

    def slot(self, offsets: Integers) -> Integers:
        passed = self._odd_ends.searchsorted(offsets, "right")
        return np.minimum((offsets + self._lacking[passed]) // self._usual, self._odd_slots[passed])


class _Group:
    """The records at offsets `start` to `stop` of a line, which are mixed together."""

    def __init__(self, key: Key, line: _Line, blocks: Blocks, start: int, stop: int) -> None:
        first, last = line.slot(np.array([start, stop - 1]))
        edges = line.offset(np.arange(first, last + 2))
        self.start, self.stop = start, stop
        self._key = fold(key, 2, *split(start))
        self._shifts = blocks.start(line.block(np.arange(first, last + 1))) - edges[:-1]
        self._edges = edges.clip(start, stop)
        starts, stops = self._edges[:-1] + self._shifts, self._edges[1:] + self._shifts
        self.ranges: Ranges = list(zip(starts.tolist(), stops.tolist(), strict=True))

    def pick(self, offsets: Integers) -> Integers:
        mixed = self.start + permute(self._key, self.stop - self.start, offsets - self.start)
        return mixed + self._shifts[self._edges.searchsorted(mixed, "right") - 1]


class BlockShuffled(Reorder):
    shuffled, scatters = True, False

    def __init__(self, above: Order, salt: int, stored: Blocks, group: int, lanes: int) -> None:
        super().__init__(above, above.length, seeded=True)
        self._salt, self._stored, self._size, self.lanes = split(salt), stored, group, lanes
        self._line = lru_cache(2)(lambda key: _Line(fold(key, *self._salt), stored))
        self._group = lru_cache(4 * lanes)(self._make_group)
        self._border = lru_cache(2 * lanes)(self._make_border)
        self._stored_ranges = lru_cache(4 * lanes)(self._find_stored_ranges)
        self._latest: dict[int, tuple[Key, _Group]] = {}

    def _lane_start(self, lane: int) -> int:
        each, longer = divmod(self.length, self.lanes)
        return lane * each + min(lane, longer)

    def _make_group(self, key: Key, lane: int, slot: int) -> _Group:
        line = self._line(key)
        start, stop = line.offset(np.array([slot, min(slot + self._size, line.count)])).tolist()
        start, stop = max(start, self._lane_start(lane)), min(stop, self._lane_start(lane + 1))
        return _Group(fold(key, *self._salt), line, self._stored, start, stop)

    def _make_border(self, key: Key, lane: int) -> Ranges:
        """A block shared with the lane before is needed first and last in an epoch: keep it."""
        line, start = self._line(key), self._lane_start(lane)
        if start == self.length or line.offset(line.slot(np.array([start])))[0] == start:
            return []
        ((first, last),) = _Group(key, line, self._stored, start, start + 1).ranges
        return self.above.neighbourhood(key, first, last, None)

    def _find_stored_ranges(self, key: Key, group: _Group) -> Ranges:
        return [r for span in group.ranges for r in self.above.neighbourhood(key, *span, None)]

    def _group_at(self, key: Key, lane: int, offset: int) -> _Group:
        known, group = self._latest.get(lane, (None, None))
        if group is None or known != key or not group.start <= offset < group.stop:
            first, slot = self._line(key).slot(np.array([self._lane_start(lane), offset])).tolist()
            group = self._group(key, lane, slot - (slot - first) % self._size)
            self._latest[lane] = key, group
        return group

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        turns, lanes = np.divmod(positions, self.lanes)
        each, longer = divmod(self.length, self.lanes)
        offsets = lanes * each + np.minimum(lanes, longer) + turns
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
            if lane - 1 in own:
                ranges += self._border(key, lane)
            offset, end = (self._lane_start(lane) - (lane - p) // self.lanes for p in (start, stop))
            while offset < end:
                group = self._group_at(key, lane, offset)
                ranges += self._stored_ranges(key, group)
                offset = group.stop
        return ranges

    def every_epoch(self) -> Array | None:
        return self.above.every_epoch()

    def layouts(self) -> list[int]:
        return [self._stored.digest()]

    @cached_property
    def reach(self) -> int:
        return self.length // max(self._stored.count, 1) * self._size * self.lanes


class Regrouped(Order):
    """The block shuffle of a scattered subset: each stored block holds the subset's part of it."""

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
        few = self.length < self._blocks.count
        edges = (
            self._blocks.start(self._blocks.containing(records))
            if few
            else self._blocks.all_edges()
        )
        blocks = Blocks.at(np.append(records.searchsorted(edges), self.length))
        salt, group, lanes = self._settings
        return BlockShuffled(Listed(self._stored, records), salt, blocks, group, lanes)

    def _of(self, key: Key) -> BlockShuffled:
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


class Unseeded(Order):
    """An order as it is under the key (0, 0), for every seed and epoch."""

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
