"""Reads one source: in bulk where it can, from shared blocks where storage is compressed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from functional_loader._util.columns import from_parts, from_records
from functional_loader._util.hashing import digest
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.order.blocks import Blocks, side_by_side
from functional_loader.pipeline.failures import FAILURES, Fatal, verdict
from functional_loader.pipeline.load import LoadContext, are_collated, log
from functional_loader.pipeline.node import Member
from functional_loader.pipeline.plan import Summary, Task
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.sources.adapters.description import Description
from functional_loader.sources.arrow.packed_rows import PackedRows

# JOINED: A column that is stored in compressed blocks. A task decodes each, and steps take rows
# from it.
#
# A block whose task has failed has the result `None`. Its records are then read from the source.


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


class Reader(Protocol):
    """Where an indexed node's records come from: a source, or the sides of a zip."""

    size: int
    blocks: Blocks | None
    has_tasks: bool
    has_columns: bool

    def samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        """A sample for each record or, if `whole` allows it, one that holds them as columns."""

    def addresses(self, index: int) -> tuple[Address, ...]: ...

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]: ...

    def members(self) -> Iterator[Member]: ...


class SourceReader(Member):
    """A plain source is read as one column, so that columns behave as they do alone."""

    id: int
    title: str

    def __init__(self, offers: Description, info: StageInfo, title: str) -> None:
        self.offers, self.info, self.title = offers, info, title
        self.id = digest(info.branch) >> 1
        self.size, self.remote = len(offers.source), offers.remote
        self.blocks, self._columns = _blocks_of(offers), offers.leaves
        self._compressed = {
            number: CompressedColumn(self.id, number, column, blocks)
            for number, column in enumerate(self._columns)
            if column.read_block and (blocks := _blocks_of(column))
        }
        self.has_tasks = bool(self._compressed)
        self.has_columns = all(c.is_array or c.read_columns for c in self._columns)
        self._unfetched = [None] * len(self._columns)

    def record(self, index: int) -> Record:
        name = self.offers.record_name(index) if self.offers.record_name else None
        return Record(self.title, index, None if name is None else str(name))

    def address(self, index: int, name: str | None) -> Address:
        if index >= self.size:
            raise PipelineError(
                f"{self.title or 'The source'} has no record {index}, only {self.size}."
            )
        return self.id, index

    def addresses(self, index: int) -> tuple[Address, ...]:
        return ((self.id, index),)

    def members(self) -> Iterator[Member]:
        yield self

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        return [task for c in self._compressed.values() for task in c.tasks(start, stop, track)]

    def compute(self, task: Task[Block], load: LoadContext) -> tuple[Any, Summary]:
        (column, start, stop), block = task.args, None
        read_block = self._columns[column].read_block
        assert read_block is not None
        place = column, start, stop
        try:
            load.workspace.mark((self.id, start))
            block = load.call(
                self.info, partial(load.call_user, self.info, place, read_block, start, stop)
            )
            if len(block) != stop - start:
                raise ValueError(f"it gave {len(block)} records")
        except Fatal:
            block = [Fatal] * (stop - start)  # Read directly, each would cost workers too.
        except FAILURES as error:
            _raise_if_outage(error, load)
            # Some of its records may be sound. Read directly, each fails in its own step.
            block = None
            log.warning(
                "read_block(%d, %d) of stage %r failed, so its records are read one by one, which "
                "may decode the block for each of them: %r",
                *(start, stop, self.info.label, error),
            )
        return block, Summary(stop - start, {})

    def samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        if load.observer:
            undecoded = {b for c in self._compressed.values() for b in c.undecoded(indices, load)}
            load.observer.reading(self.info, indices, epoch, undecoded)
        return load.watched(self.info, self._samples(indices, epoch, positions, load, whole))

    def _samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        load.workspace.mark(None)
        numbers = range(len(self._columns))
        if load.seeding.wants_single_calls(self.info.id):
            whole = False
        if whole and self.has_columns:
            fetched = [self._as_columns(number, indices, load) for number in numbers]
            whole = all(columns is not None for columns in fetched)
        if not (whole and self.has_columns):
            fetched = [self._fetch(number, indices, load, whole) for number in numbers]
            whole = whole and are_collated(fetched)
        if whole:
            batch = self.offers.join(iter(fetched))
            yield Sample(batch, (), epoch, positions[0], owned=True, rows=len(indices))
        else:
            owned = not self.has_tasks and all(records is not None for records in fetched)
            for row, (index, position) in enumerate(zip(indices.tolist(), positions, strict=True)):
                yield self.sample(index, epoch, position, load, fetched, row, owned)

    def sample(
        self,
        index: int,
        epoch: int,
        position: int,
        load: LoadContext,
        fetched: list[Any] | None = None,
        row: int = 0,
        owned: bool = False,
    ) -> Sample:
        """`fetched` has each column's records, or `None` for a column to read record by record."""
        sample = Sample(None, (address := (self.id, index),), epoch, position, (), None, owned)
        read = self._read_columns if self.offers.columns else self._read
        fetched = fetched or self._unfetched
        try:
            load.workspace.mark(address)
            if load.seeding.stages:
                sample.value = load.call_user(
                    self.info, (epoch, position), read, fetched, row, index
                )
            else:
                sample.value = read(fetched, row, index)
        except FAILURES as cause:
            sample.error = load.failure(self.info, sample, cause)
        return sample

    def _read(self, fetched: list[Any], row: int, index: int, column: int = 0) -> Any:
        if (records := fetched[column]) is None:
            return self._columns[column].source[index]
        if (record := records[row]) is Fatal:
            raise Fatal
        return record

    def _read_columns(self, fetched: list[Any], row: int, index: int) -> Any:
        return self.offers.join(self._read(fetched, row, index, n) for n in range(len(fetched)))

    def _as_columns(self, number: int, indices: Array, load: LoadContext) -> Any:
        """A leaf's records as columns, or `None` if each must be read, and may fail, alone."""
        read, columns = self._columns[number].read_columns, None
        with suppress(*FAILURES):
            if read and number in self._compressed and load.inputs:
                columns = self._compressed[number].as_columns(indices, load)
            elif read and not _one_by_one(load):
                columns = read(indices)
        if columns is None and (records := self._fetch(number, indices, load, True)) is not None:
            return from_records(records)
        return columns

    def _fetch(self, number: int, indices: Array, load: LoadContext, whole: bool) -> Any:
        """A column's records from one read, or `None` if each must be read, and may fail, alone."""
        column = self._columns[number]
        seeded = load.seeding.wants_single_calls(self.info.id)
        try:
            if column.is_array:
                return column.read_in_bulk(indices)
            if number in self._compressed and load.inputs:
                return self._compressed[number].records(indices, load, whole, seeded)
            if seeded or (not column.read_block and (_one_by_one(load) or len(indices) < 2)):
                return None
            return column.read_in_bulk(indices.tolist())
        except FAILURES as error:
            _raise_if_outage(error, load)
            return None


def _one_by_one(load: LoadContext) -> bool:
    return load.workspace.careful or bool(load.observer and load.observer.one_by_one)


def _raise_if_outage(error: BaseException, load: LoadContext) -> None:
    """The package's readers have waited it out already, and would do so again for one record."""
    if isinstance(error, SourceError) and verdict(error).outage and not load.can_skip(error):
        raise error


def _blocks_of(offers: Description) -> Blocks | None:
    if offers.columns:
        compressed = [c for c in offers.columns if any(leaf.read_block for leaf in c.leaves)]
        return side_by_side([_blocks_of(column) for column in compressed or offers.columns])
    if isinstance(offers.blocks, int):
        return Blocks.of(len(offers.source), offers.blocks)
    return None if offers.blocks is None else Blocks.at(np.append(0, offers.blocks.cumsum()))
