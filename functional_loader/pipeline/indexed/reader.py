"""Reads one source: in bulk where it can, from shared blocks where storage is compressed."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np

from functional_loader.errors import PipelineError, SourceError
from functional_loader.hashing import digest
from functional_loader.order.blocks import Blocks, side_by_side
from functional_loader.pipeline.core.columns import are_collated
from functional_loader.pipeline.core.draws import entropy, with_seeded_globals
from functional_loader.pipeline.core.failures import FAILURES, Fatal, verdict
from functional_loader.pipeline.core.load import LoadContext, log
from functional_loader.pipeline.core.node import Member
from functional_loader.pipeline.core.plan import Summary, Task
from functional_loader.pipeline.core.sample import Address, Record, Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.compressed import Block, CompressedColumn
from functional_loader.sources.adapters.columns import from_records
from functional_loader.sources.adapters.description import Description
from functional_loader.tensors import Array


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

    def __init__(self, offers: Description, info: StageInfo, title: str, seeded: bool) -> None:
        self.offers, self.info, self.title, self._seeded = offers, info, title, seeded
        self.id = digest(info.branch) >> 1
        self.size, self.remote = len(offers.source), offers.remote
        self.blocks, self._columns = _blocks_of(offers), offers.leaves
        self._compressed = {
            number: CompressedColumn(self.id, number, column, blocks)
            for number, column in enumerate(self._columns)
            if column.read_block and (blocks := _blocks_of(column))
        }
        self.has_tasks = bool(self._compressed)
        self.has_columns = not seeded and all(c.is_array or c.read_columns for c in self._columns)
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
        try:
            load.workspace.mark((self.id, start))
            block = load.call(self.info, partial(read_block, start, stop))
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
            if self._seeded:
                draw = entropy(load.seed, self.info.salt, epoch, position)
                sample.value = with_seeded_globals(draw, partial(read, fetched, row, index))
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
        try:
            if column.is_array:
                return column.read_in_bulk(indices)
            if number in self._compressed and load.inputs:
                return self._compressed[number].records(indices, load, whole, self._seeded)
            if self._seeded or (not column.read_block and (_one_by_one(load) or len(indices) < 2)):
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
