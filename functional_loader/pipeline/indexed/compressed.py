"""A column that is stored in compressed blocks. A task decodes each, and steps take rows from it.

A block whose task has failed has the result `None`. Its records are then read from the source.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from functional_loader.order.blocks import Blocks
from functional_loader.pipeline.core.columns import are_collated
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.plan import Task
from functional_loader.sources.adapters.columns import from_parts
from functional_loader.sources.adapters.description import Description
from functional_loader.sources.tables.packed_rows import PackedRows
from functional_loader.tensors import Array


class Block(NamedTuple):
    """The arguments of the task that decodes a block."""

    column: int
    start: int
    stop: int


class CompressedColumn:
    def __init__(self, reader: int, number: int, offers: Description, blocks: Blocks) -> None:
        self._reader, self._number, self._offers, self._blocks = reader, number, offers, blocks

    def _key(self, start: int) -> tuple[int, int, int]:
        """Of the task that decodes the block which begins with the record `start`."""
        return self._reader, self._number, start

    def _starts(self, indices: Array) -> Any:
        return self._blocks.start(self._blocks.containing(indices))

    def tasks(self, start: int, stop: int, track: str) -> list[Task]:
        return [
            Task(self._key(first), track, 0, Block(self._number, first, last))
            for first, last in self._blocks.covering(start, stop)
        ]

    def undecoded(self, indices: Array, load: LoadContext) -> Iterator[range]:
        """The blocks of these records that no task provides."""
        for start in np.unique(self._starts(indices)).tolist():
            if load.inputs.get(self._key(start)) is None:
                yield range(*self._blocks.covering(start, start + 1)[0])

    def as_columns(self, indices: Array, load: LoadContext) -> Any:
        """These records as columns, or `None` unless all their blocks can give that."""
        numbers = self._blocks.containing(indices)
        column = self._reader, self._number
        own = (block for key, block in load.inputs.items() if key[:2] == column)
        first = next(own, None)
        is_packed = type(first) is PackedRows and all(map(first.packs_like, own))

        def of_block(number: int, rows: Array) -> Any:
            key = self._key(start := int(self._blocks.start(number)))
            if not hasattr(type(load.inputs.get(key)), "read_columns"):
                return None
            block = load.take(key, len(rows))
            return (block.read_packed if is_packed else block.read_columns)(indices[rows] - start)

        if first is None or not is_packed:
            return from_parts(numbers, of_block, load.workspace.empty)
        packed = from_parts(numbers, of_block)
        return packed and first.unpacked(packed, load.workspace.empty)

    def records(self, indices: Array, load: LoadContext, whole: bool, seeded: bool) -> Any:
        """A list or, if `whole` allows it, an array. `None` if each must be read alone."""
        starts = self._starts(indices)
        listed = starts.tolist()
        places, distinct = list(zip(listed, (indices - starts).tolist(), strict=True)), set(listed)
        blocks = {
            start: block
            for start in distinct
            if (block := load.inputs.get(self._key(start))) is not None
        }
        direct = list(distinct.difference(blocks))
        if load.observer:  # Only that needs the counts.
            counts = Counter(listed)
            for start in blocks:
                load.take(self._key(start), counts[start])
        if whole and not direct and _are_alike(arrays := list(blocks.values())):
            return _stacked([blocks[start][offset] for start, offset in places], arrays[0], load)
        if direct and seeded:
            return None
        wanted: dict[int, list[int]] = {}
        for start, offset in places:
            wanted.setdefault(start, []).append(offset)
        found = {start: iter(_rows_of(block, wanted[start])) for start, block in blocks.items()}
        if direct:
            rest = indices[np.isin(starts, direct)].tolist()
            found.update(dict.fromkeys(direct, iter(self._offers.read(rest))))
        return [next(found[start]) for start, _ in places]


def _are_alike(blocks: list[Any]) -> bool:
    """Whether they are arrays whose rows stack, as collating would stack them."""
    if set(map(type, blocks)) != {np.ndarray}:
        return False
    return len({(b.shape[1:], b.dtype) for b in blocks}) == 1 and are_collated(blocks[:1])


def _rows_of(block: Any, offsets: list[int]) -> Any:
    if hasattr(type(block), "__getitems__"):
        return map(block.__getitems__(offsets).__getitem__, range(len(offsets)))
    return map(block.__getitem__, offsets)


def _stacked(rows: list[Any], block: Array, load: LoadContext) -> Array:
    """Copies the rows once, straight to where the batch will stay."""
    batch = load.workspace.empty((len(rows), *block.shape[1:]), block.dtype)
    if block.ndim > 1 and batch.size:
        np.concatenate(rows, out=batch.reshape(-1, *block.shape[2:]))
    else:
        batch[:] = rows
    return batch
