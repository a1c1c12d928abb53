"""Indexed streams side by side, read as one."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader import trees
from functional_loader.order.blocks import side_by_side
from functional_loader.pipeline.core.load import Address, LoadContext, Sample
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.indexed.reader import Reader
from functional_loader.tensors import Array


class Zipped(Reader):
    """The leaves of `tree` stand for `parts`, whose orders ignore the seed and the epoch."""

    def __init__(self, tree: Any, parts: Sequence[IndexedNode]) -> None:
        self.tree, self.parts = trees.map_leaves(lambda _: None, tree), parts
        self.size = parts[0].length
        self.compressed = any(part.has_needs for part in parts)
        self.is_array = all(p.is_bare and p.leaves[0].reader.is_array for p in parts)
        stored = [p.order.blocks for p in parts if p.has_needs or not self.compressed]
        stored_blocks = [blocks for blocks in stored if blocks]
        self.blocks = side_by_side(stored_blocks) if stored_blocks else None

    def members(self) -> Iterator[Any]:
        for part in self.parts:
            yield from part.members()

    def addresses(self, index: int) -> tuple[Address, ...]:
        found = (
            part.addresses(int(part.locate(0, 0, np.array([index]))[0])) for part in self.parts
        )
        return sum(found, ())

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        parts = (part for part in self.parts if part.has_needs)
        return [
            task for part in parts for task in part.block_tasks((0, 0), start, stop, None, track)
        ]

    def visits(
        self, indices: list[int], epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Iterator[Sample]:
        records = [part.locate(0, 0, np.array(indices)).tolist() for part in self.parts]
        sides = [
            p.visits(r, epoch, positions, load) for p, r in zip(self.parts, records, strict=True)
        ]
        return map(self._join, zip(*sides, strict=True))

    def gather(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Sample | Iterator[Sample]:
        if self.is_array and not any(part.leaves[0].ops for part in self.parts):
            sides = [
                part.leaves[0].reader.gather(part.locate(0, 0, indices), epoch, positions, load)
                for part in self.parts
            ]
            stacked = [side for side in sides if isinstance(side, Sample)]
            if len(stacked) == len(sides):
                return self._join(stacked)
        return self.visits(indices.tolist(), epoch, positions, load)

    def _join(self, sides: Sequence[Sample]) -> Sample:
        return Sample(
            trees.with_leaves(self.tree, [side.sample for side in sides]),
            sum((side.records for side in sides), ()),
            sides[0].epoch,
            sides[0].position,
            error=next((side.error for side in sides if side.error), None),
            seconds=sum(side.seconds for side in sides),
        )
