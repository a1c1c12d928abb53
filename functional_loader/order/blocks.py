"""How storage groups records. A series of equal blocks costs no memory, however long it is."""

import itertools
import warnings
from collections.abc import Sequence
from math import lcm

import numpy as np

from functional_loader._util.hashing import digest_bytes
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order.arithmetic import Integers

_MOST_GROWTH = 16
_MANY_UNEQUAL, _MOST_UNEQUAL = 2**24, 2**28


class Blocks:
    """Cuts `range(length)` into series, and each series into blocks of one size.

    Attributes:
        starts: Each series' first record, and then the length.
        numbers: Each series' first block, and then the count.
        sizes: The size of each series' blocks.
    """

    def __init__(self, starts: Array, sizes: Array) -> None:
        filled = np.diff(starts) > 0
        firsts, sizes = starts[:-1][filled], sizes[filled]
        differs = np.diff(sizes, prepend=0) != 0
        self.starts, self.sizes = np.append(firsts[differs], starts[-1]), sizes[differs]
        self.numbers = np.append(0, np.cumsum(np.diff(self.starts) // self.sizes))
        self.length, self.count = int(self.starts[-1]), int(self.numbers[-1])
        self._steps = np.append(self.sizes, 1)

    @staticmethod
    def of(length: int, size: int) -> "Blocks":
        """Equal blocks, but for a shorter last one."""
        size = min(size, length) or 1
        return Blocks(
            np.array([0, length - length % size, length]), np.array([size, length % size])
        )

    @staticmethod
    def at(edges: Array) -> "Blocks":
        """Blocks between these ascending edges, which include 0 and the length."""
        return Blocks(edges, np.diff(edges))

    def containing(self, records: Integers) -> Integers:
        series = self.starts.searchsorted(records, "right") - 1
        return self.numbers[series] + (records - self.starts[series]) // self._steps[series]

    def start(self, blocks: Integers) -> Integers:
        """Each block's first record. The block after the last starts at `length`."""
        series = self.numbers.searchsorted(blocks, "right") - 1
        return self.starts[series] + (blocks - self.numbers[series]) * self._steps[series]

    def in_series(self, chosen: Array) -> Array:
        """The numbers of all blocks in the series that this mask marks."""
        counts = np.diff(self.numbers)[chosen]
        _check_table(int(counts.sum()))
        shifts = self.numbers[:-1][chosen] - (counts.cumsum() - counts)
        return np.asarray(np.arange(counts.sum()) + shifts.repeat(counts))

    def all_edges(self) -> Array:
        return np.append(self.start(self.in_series(self.sizes > 0)), self.length)

    def digest(self) -> int:
        """Stands for the sizes: each series, as its first block's number and its blocks' size."""
        return digest_bytes(np.stack([self.numbers[:-1], self.sizes], 1).astype("<i8").tobytes())

    def _sizes_between(self, cuts: Array) -> Array:
        sizes = self._steps[self.starts.searchsorted(cuts[:-1], "right") - 1]
        return np.asarray(np.minimum(sizes, np.diff(cuts)))

    def sliced(self, picked: range) -> "Blocks":
        """The blocks of the records that a forward slice picks."""
        if not picked:
            return Blocks.of(0, 1)
        start, stop, step = picked.start, picked[-1] + 1, picked.step
        inner = self.start(self.containing(np.array([start, stop - 1])) + np.array([1, 0]))
        cuts = np.unique(np.concatenate([self.starts, inner]).clip(start, stop))
        whole = Blocks(cuts - start, self._sizes_between(cuts))
        # Where the step does not divide the size, the blocks keep unequal numbers of records.
        uneven = (whole.sizes > step) & (whole.sizes % step > 0)
        cuts = np.union1d(whole.starts, whole.start(whole.in_series(uneven)))
        sizes, kept = whole._sizes_between(cuts), -(-cuts // step)
        is_one_block = sizes == np.diff(cuts)
        return Blocks(kept, np.where(is_one_block, np.diff(kept), np.maximum(sizes // step, 1)))

    def covering(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of the whole blocks that hold records `start` to `stop`."""
        first, last = self.containing(np.array([start, stop - 1])).tolist()
        return list(itertools.pairwise(self.start(np.arange(first, last + 2)).tolist()))


def _check_table(count: int) -> None:
    if count > _MANY_UNEQUAL:
        why = (
            f"{count:,} blocks of unequal sizes need tables of about {count * 64 / 1e9:,.0f} GB in "
            "each process. Put partition after shuffle(blocks=), slice by a step that divides the "
            "blocks' size, and mix or shuffle separately the parts whose blocks differ."
        )
        if count > _MOST_UNEQUAL:
            raise PipelineError(f"{why} The limit is 2**28 such blocks.")
        warnings.warn(why, stacklevel=2)


def end_to_end(parts: Sequence[Blocks]) -> Blocks:
    offsets = np.cumsum([0] + [part.length for part in parts])
    starts = [part.starts[:-1] + offsets[number] for number, part in enumerate(parts)]
    return Blocks(np.concatenate([*starts, offsets[-1:]]), np.concatenate([p.sizes for p in parts]))


def side_by_side(parts: Sequence[Blocks | None]) -> Blocks | None:
    """The smallest blocks that cut no block of any part, unless that would make them huge.

    Labels in one chunk beside images in thousands must not turn all the images into one block.
    """
    if not any(parts):
        return None
    joined, *others = sorted(filter(None, parts), key=lambda part: -part.count)
    most = joined.count
    for other in others:
        if (common := _common(joined, other)).count * _MOST_GROWTH >= most:
            joined = common
    return joined


def _common(a: Blocks, b: Blocks) -> Blocks:
    sizes = [int(each.sizes[0]) if each.count else 1 for each in (a, b)]
    if [a.digest(), b.digest()] == [Blocks.of(a.length, size).digest() for size in sizes]:
        return Blocks.of(a.length, lcm(*sizes))
    return Blocks.at(np.intersect1d(a.all_edges(), b.all_edges()))
