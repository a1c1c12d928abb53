"""How storage groups records. Equal blocks cost no memory, however many there are."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import lcm

import numpy as np

from functional_loader.hashing import digest_bytes
from functional_loader.order.arithmetic import Integers
from functional_loader.tensors import Array

_MOST_GROWTH = 16


@dataclass(frozen=True, eq=False)
class Blocks:
    """Cuts `range(length)` at `edges`, or else wherever `index + shift` divides by `size`."""

    length: int
    size: int = 0
    shift: int = 0
    edges: Array | None = None

    @staticmethod
    def at(edges: Array) -> "Blocks":
        """Blocks between these edges, which include 0 and the length. Empty ones are left out."""
        edges = np.unique(edges)
        return Blocks(int(edges[-1]), edges=edges)

    @property
    def count(self) -> int:
        return int(self.containing(self.length - 1)) + 1 if self.length else 0

    def containing(self, records: Integers) -> Integers:
        if self.edges is None:
            return (records + self.shift) // self.size
        return self.edges.searchsorted(records, "right") - 1

    def start(self, blocks: Integers) -> Integers:
        """Each block's first record. The block after the last starts at `length`."""
        if self.edges is None:
            return np.minimum(np.maximum(blocks * self.size - self.shift, 0), self.length)
        return self.edges[blocks]

    def all_edges(self) -> Array:
        return np.asarray(self.start(np.arange(self.count + 1)))

    def digest(self) -> int:
        """Stands for the sizes: each run of equal blocks, as its first one's number and size."""
        numbers = np.arange(self.count) if self.edges is not None else np.array([0, 1, -1])
        numbers = np.unique(numbers % self.count) if self.count else numbers[:0]
        sizes = self.start(numbers + 1) - self.start(numbers)
        runs = np.stack([numbers, sizes], axis=1)[np.diff(sizes, prepend=0) != 0]
        return digest_bytes(runs.astype("<i8").tobytes())

    def between(self, start: int, stop: int) -> "Blocks":
        if self.edges is None:
            return Blocks(stop - start, self.size, (start + self.shift) % self.size)
        return Blocks.at(self.edges.clip(start, stop) - start)

    def covering(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The ranges of the whole blocks that hold records `start` to `stop`."""
        first, last = self.containing(start), self.containing(stop - 1)
        edges = self.start(np.arange(first, last + 2)).tolist()
        return list(itertools.pairwise(edges))


def end_to_end(parts: Sequence[Blocks]) -> Blocks:
    offsets = np.cumsum([0] + [part.length for part in parts])
    return Blocks.at(np.concatenate([p.all_edges() + offsets[i] for i, p in enumerate(parts)]))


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
    if a.edges is None and b.edges is None and not a.shift and not b.shift:
        return Blocks(a.length, min(lcm(a.size, b.size), max(a.length, 1)))
    return Blocks.at(np.intersect1d(a.all_edges(), b.all_edges()))
