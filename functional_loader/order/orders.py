"""Orders: pure functions from a position in an epoch to the number of a record.

Each ordering stage wraps the order upstream of it. Records are numbered across all the sources, one
source after another. An order also tells which records are read near a position, so that their
storage blocks can be decoded once and shared. docs/formats.md defines every order exactly.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import numpy as np

from functional_loader._util.hashing import Key, fold, key_of, split
from functional_loader._util.tensors import Array
from functional_loader.order.arithmetic import NUMPY, Arithmetic, Integers
from functional_loader.order.blocks import Blocks, end_to_end
from functional_loader.order.permutation import permute

Ranges: TypeAlias = list[tuple[int, int]]
"""Ranges of records, each as a start and an exclusive stop."""
Lanes: TypeAlias = tuple[int, ...] | None
"""The lanes that a host reads, or `None` for all."""


class Order:
    """The base of all orders. Its defaults suit one that reads at random, like a full shuffle."""

    length: int
    seeded: bool
    """Whether the order changes with the seed and the epoch."""
    shuffled = False
    """Whether neighbouring positions hold unrelated records."""
    scatters = True
    """Whether reads jump between blocks, so that a block is decoded again for each record."""

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        """The record at each position, in the epoch that `key` names. `on` is NumPy or JAX."""
        raise NotImplementedError

    @property
    def blocks(self) -> Blocks | None:
        """The storage blocks as ranges of positions, or `None` if this order breaks them up."""
        return None

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        """The records whose blocks to keep decoded while positions `start` to `stop` are read."""
        return []

    @property
    def reach(self) -> int:
        """How far to prefetch: about how many consecutive positions need the same blocks."""
        return 0

    @property
    def density(self) -> float:
        """About what fraction of the records in its neighbourhoods the order gives."""
        return 1.0

    def layouts(self) -> list[int]:
        """For the fingerprint: a digest of the blocks of each block shuffle in this order."""
        return []

    def every_epoch(self) -> Array | None:
        """The records of an epoch in any order, or None if they may differ between epochs."""
        if self.seeded:
            return None
        return np.asarray(self.locate((0, 0), np.arange(self.length), NUMPY))


@dataclass(frozen=True, eq=False)
class InPlace(Order):
    """The records as they are stored: each position is the number of its record."""

    length: int
    stored: Blocks | None = None
    seeded = scatters = False

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return positions

    @property
    def blocks(self) -> Blocks | None:
        return self.stored

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        return [(start, stop)]

    @cached_property
    def reach(self) -> int:
        return self.length // max(self.stored.count, 1) if self.stored else 0


class Reorder(Order):
    """An order that picks positions of the upstream order, `upstream`."""

    def __init__(self, upstream: Order, length: int, *, seeded: bool = False) -> None:
        self.upstream, self.length, self.seeded = upstream, length, seeded or upstream.seeded

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        """The upstream position for each of these positions."""
        raise NotImplementedError

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return self.upstream.locate(key, self.pick(key, positions, on), on)

    @property
    def density(self) -> float:
        return self.upstream.density

    def layouts(self) -> list[int]:
        return self.upstream.layouts()


class Shuffled(Reorder):
    """A full shuffle, with a new permutation for each seed and epoch."""

    shuffled = True

    def __init__(self, upstream: Order, salt: int) -> None:
        super().__init__(upstream, upstream.length, seeded=True)
        self._salt = split(salt)

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return permute(fold(key, *on.words(self._salt)), self.length, positions, on)

    def every_epoch(self) -> Array | None:
        return self.upstream.every_epoch()


class Dealt(Reorder):
    """A part of a `split`: a slice of a permutation that is the same for every seed and epoch."""

    def __init__(self, upstream: Order, salt: int, start: int, stop: int) -> None:
        super().__init__(upstream, stop - start)
        self._key, self._start = key_of(*split(salt)), start

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        first, second = on.words(self._key)
        return permute((first, second), self.upstream.length, positions + self._start, on)


class Sliced(Reorder):
    """The upstream positions in the range `picked`, which may run backwards."""

    def __init__(self, upstream: Order, picked: range) -> None:
        super().__init__(upstream, len(picked))
        self.shuffled, self.scatters = upstream.shuffled, upstream.scatters
        # A slice of one position may have a step that overflows the arrays, so drop its step.
        self._picked = picked if len(picked) != 1 else range(picked.start, picked.start + 1)

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return positions * self._picked.step + self._picked.start

    @cached_property
    def blocks(self) -> Blocks | None:
        blocks = self.upstream.blocks
        return None if blocks is None or self._picked.step < 0 else blocks.sliced(self._picked)

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        if abs(self._picked.step) > self.upstream.reach:  # Most of the blocks between are not read.
            return []
        first, last = sorted((self._picked[start], self._picked[stop - 1]))
        return self.upstream.neighbourhood(key, first, last + 1, lanes)

    @property
    def reach(self) -> int:
        return self.upstream.reach // abs(self._picked.step)

    @property
    def density(self) -> float:
        upstream, step = self.upstream, abs(self._picked.step)
        # A short slice of a block shuffle still needs a whole group.
        group = min(upstream.reach, upstream.length) if upstream.layouts() else 0
        return upstream.density * self.length / max(self.length * step, group, 1)


class OneLane(Sliced):
    """Every `lanes`-th upstream position, from `lane` on. It needs only that lane's blocks."""

    def __init__(self, upstream: Order, lane: int, lanes: int) -> None:
        super().__init__(upstream, range(lane, upstream.length, lanes))
        self._lane = lane

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        first, last = self._picked[start], self._picked[stop - 1]
        return self.upstream.neighbourhood(key, first, last + 1, (self._lane,))

    @property
    def density(self) -> float:
        return self.upstream.density


class Listed(Reorder):
    """The upstream positions in the array `picked`. Blocks are shared only if they ascend."""

    def __init__(self, upstream: Order, picked: Array) -> None:
        super().__init__(upstream, len(picked))
        self._picked = picked
        self.scatters = upstream.scatters or upstream.seeded or _ever_descends(picked)

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return on.table(self._picked)[positions]

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        stored = None if self.scatters else self.upstream.blocks
        if stored is None:
            return []
        ranges, picked = [], self._picked
        while start < stop:  # Block by block, since those between may hold none of these records.
            first = int(picked[start])
            _, block_stop = stored.covering(first, first + 1)[0]
            start = int(picked.searchsorted(block_stop))
            last = int(picked[min(start, stop) - 1])
            ranges += self.upstream.neighbourhood(key, first, last + 1, lanes)
        return ranges

    @property
    def reach(self) -> int:
        return 0 if self.scatters else -(-self.upstream.reach * self.length // self.upstream.length)

    @property
    def density(self) -> float:
        if self.scatters or not self.length:
            return 0.0
        spanned = int(self._picked[-1] - self._picked[0]) + 1
        return self.upstream.density * min(self.length / spanned, 1)


def _ever_descends(numbers: Array) -> bool:
    return bool((numbers[1:] < numbers[:-1]).any())


class Repeated(Reorder):
    """Each upstream position `times` times in a row."""

    def __init__(self, upstream: Order, times: int) -> None:
        super().__init__(upstream, upstream.length * times)
        self._times, self.scatters = times, upstream.scatters

    def pick(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        return positions // self._times

    def every_epoch(self) -> Array | None:
        records = self.upstream.every_epoch()
        return None if records is None else records.repeat(self._times)

    @cached_property
    def blocks(self) -> Blocks | None:
        blocks = self.upstream.blocks
        return blocks and Blocks(blocks.starts * self._times, blocks.sizes * self._times)

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        return self.upstream.neighbourhood(
            key, start // self._times, -(-stop // self._times), lanes
        )

    @property
    def reach(self) -> int:
        return self.upstream.reach * self._times


class Joined(Order):
    """The orders in `parts`, end to end.

    `records` has the number of records in each part's sources. The numbers of the next part's
    records start after them, so parts over the same sources are given 0.
    """

    def __init__(self, parts: Sequence[Order], records: Sequence[int]) -> None:
        starts = list(accumulate((part.length for part in parts), initial=0))
        firsts = accumulate(records, initial=0)
        # Each part that is not empty, with its first position and the number of its first record.
        self._parts = [p for p in zip(parts, starts, firsts, strict=False) if p[0].length]
        self._starts = np.array([start for _, start, _ in self._parts], np.int64)
        self._shifts = np.array([first - start for _, start, first in self._parts], np.int64)
        # A shift alone locates a part that is in place. Only the others must be asked.
        self._moving = [p for p in self._parts if type(p[0]) is not InPlace]
        self.length, self.seeded = starts[-1], any(part.seeded for part in parts)
        self.scatters = any(part.scatters for part in parts)

    def locate(self, key: Key, positions: Integers, on: Arithmetic) -> Integers:
        xp = on.xp
        owners = xp.searchsorted(on.table(self._starts), positions, side="right") - 1
        records = positions + on.table(self._shifts)[owners]
        for part, start, first in self._moving:
            inside = (positions >= start) & (positions < start + part.length)
            records = on.update(
                records,
                inside,
                positions - start,
                lambda p, o=part, f=first: o.locate(key, p, on) + f,
            )
        return records

    def every_epoch(self) -> Array | None:
        found = [np.empty(0, np.int64)]
        for part, _, first in self._parts:
            records = part.every_epoch()
            if records is None:
                return None
            found.append(records + first)
        return np.concatenate(found)

    @cached_property
    def blocks(self) -> Blocks | None:
        found = [part.blocks for part, _, _ in self._parts]
        return end_to_end([b for b in found if b]) if found and all(found) else None

    def neighbourhood(self, key: Key, start: int, stop: int, lanes: Lanes) -> Ranges:
        low, high = self._starts.searchsorted([start, stop - 1], "right")
        ranges: Ranges = []
        for part, part_start, first in self._parts[low - 1 : high]:
            own_start, own_stop = max(start - part_start, 0), min(stop - part_start, part.length)
            own_ranges = part.neighbourhood(key, own_start, own_stop, None)
            ranges += [(first + begin, first + end) for begin, end in own_ranges]
        return ranges

    @cached_property
    def reach(self) -> int:
        return max((part.reach for part, _, _ in self._parts), default=0)

    @cached_property
    def density(self) -> float:
        return min((part.density for part, _, _ in self._parts), default=1.0)

    def layouts(self) -> list[int]:
        return [layout for part, _, _ in self._parts for layout in part.layouts()]
