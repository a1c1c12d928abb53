"""Indexed nodes side by side, read as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader.order.blocks import side_by_side
from functional_loader.pipeline.core.columns import columns_in
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Member
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.core.sample import Address, Sample, addresses, kept
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.tensors import Array


class Zipped:
    """A `Reader` whose records are dicts. The parts' orders ignore the seed and the epoch."""

    def __init__(self, parts: dict[Any, IndexedNode]) -> None:
        self.keys, self.parts = list(parts), list(parts.values())
        self.size = self.parts[0].length
        self._compressed = [part for part in self.parts if part.has_tasks]
        self.has_columns = all(part.has_columns for part in self.parts)
        self.has_tasks = bool(self._compressed)
        self.blocks = side_by_side([part.order.blocks for part in self._compressed or self.parts])

    def members(self) -> Iterator[Member]:
        for part in self.parts:
            yield from part.members()

    def addresses(self, index: int) -> tuple[Address, ...]:
        at = np.array([index])
        return sum((part.addresses(part.locate(0, 0, at).item()) for part in self.parts), ())

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        found = (part.block_tasks((0, 0), start, stop, None, track) for part in self._compressed)
        return [task for tasks in found for task in tasks]

    def samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        def sides(whole: bool) -> Iterator[Iterator[Sample]]:
            for part in self.parts:
                yield part.samples(part.locate(0, 0, indices), epoch, positions, load, whole)

        if whole and self.has_columns:
            value = dict(zip(self.keys, map(columns_in, sides(True)), strict=True))
            if all(columns is not None for columns in value.values()):
                yield Sample(value, (), epoch, positions[0], rows=len(indices))
                return
        yield from map(self._join, zip(*(map(_owned, side) for side in sides(False)), strict=True))

    def _join(self, sides: Sequence[Sample]) -> Sample:
        value = dict(zip(self.keys, (side.value for side in sides), strict=True))
        error, first = next((side.error for side in sides if side.error), None), sides[0]
        place = first.epoch, first.position
        return Sample(value, addresses(sides), *place, error=error, owned=True)


def _owned(sample: Sample) -> Sample:
    """The next side may reuse this one's memory, as one source on both sides can."""
    return sample if sample.owned else kept(sample)
