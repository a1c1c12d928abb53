"""Reads the records of one source, with as few calls of the source as it allows.

A source is made of one or more *leaves*: a dict or tuple of sources has one for each entry. A leaf
is read in bulk in one of two forms: as columns, if no stage needs single samples, or else as rows.
If a bulk read fails, each record is read alone, so that only the bad ones fail, under their own
names. A leaf that is stored in compressed blocks is decoded by tasks, which steps share. One of
uncompressed records at a URL is read as on a disk, from bytes that may have been fetched ahead.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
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
from functional_loader.pipeline.node import Member, Read
from functional_loader.pipeline.plan import Fetch, Summary, Task
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.site import StageInfo
from functional_loader.sources.adapters.description import Description
from functional_loader.sources.arrow.packed_rows import PackedRows
from functional_loader.sources.arrow.rows import ArrowRows

_SPARE_BYTES = 2**16


class Reader(Protocol):
    """Where an indexed node's records come from: a source, or the parts of a zip."""

    size: int
    blocks: Blocks | None
    has_block_tasks: bool
    """Whether any of its leaves has `read_block`, so that tasks decode or fetch its blocks."""
    is_kept: bool
    """Whether one task decodes all of it, as `init` chooses for small data read at random."""
    has_columns: bool
    """Whether all its leaves can be read as columns."""

    def samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        """A sample for each record or, if `whole` allows it, one that holds them as columns."""

    def addresses(self, index: int) -> tuple[Address, ...]:
        """The stored records that make up the record `index`."""

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        """The tasks that decode the records from `start` to `stop`."""

    def runs_in(self, start: int, stop: int) -> Iterator["Run"]:
        """The records from `start` to `stop`, in each source that can fetch them as a run."""

    def reads_of(self, indices: Array) -> Iterator[Read]:
        """These records, in each source that reads remote ranges."""

    def members(self) -> Iterator[Member]: ...


class Run(NamedTuple):
    """Consecutive records of one source."""

    reader: "SourceReader"
    start: int
    stop: int


class Block(NamedTuple):
    """The arguments of the task that decodes a block."""

    column: int
    """The number of the leaf."""
    start: int
    stop: int


class SourceReader(Member):
    """The `Reader` of one source."""

    id: int
    title: str

    def __init__(self, offers: Description, info: StageInfo, title: str) -> None:
        self.offers, self.info, self.title = offers, info, title
        self.id = digest(info.branch) >> 1
        self.size, self.remote = len(offers.source), offers.remote
        self.blocks, self._leaves = blocks_of(offers), offers.leaves
        self.is_kept = bool(info.chosen("keep"))
        self._compressed: dict[int, CompressedLeaf] = {}
        self._ranged: list[Description] = []
        self.has_block_tasks = False
        for number, leaf in enumerate(self._leaves):
            blocks = blocks_of(leaf) if leaf.read_block else None
            if blocks:
                self.has_block_tasks = True
                blocks = Blocks.of(self.size, self.size) if self.is_kept else blocks
            # A single block serves any order, even one that fetches do not.
            if blocks and (blocks.count == 1 or not leaf.stored_ranges):
                self._compressed[number] = CompressedLeaf(self.id, number, leaf, blocks)
            elif leaf.stored_ranges:
                self._ranged.append(leaf)
        self.has_tasks = self.has_block_tasks  # Its node decides whether there are fetches too.
        self.names_ranges = bool(self._ranged)
        self.has_columns = all(leaf.read_columns for leaf in self._leaves)
        # A decoded block may turn out to be an array, whose rows are a column too.
        self._may_have_columns = all(leaf.read_columns or leaf.read_block for leaf in self._leaves)
        self._nothing_fetched = [None] * len(self._leaves)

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
        leaves = self._compressed.values()
        return [task for leaf in leaves for task in leaf.tasks(start, stop, track)]

    def runs_in(self, start: int, stop: int) -> Iterator[Run]:
        if self._ranged:
            yield Run(self, start, stop)

    def reads_of(self, indices: Array) -> Iterator[Read]:
        for leaf in self._ranged:
            assert leaf.stored_ranges is not None
            yield Read(self.info, leaf.stored_ranges(indices))

    def stored_bytes(self, start: int, stop: int) -> int:
        """About how many bytes a fetch of these records takes."""
        leaves = self._ranged if start < stop else ()
        return sum(leaf.source._stored_bytes(start, stop) for leaf in leaves)

    def compute(self, task: Task[Block | Fetch], load: LoadContext) -> tuple[Any, Summary]:
        """A fetch or a block. If it fails the result is None, and steps read the source instead."""
        if isinstance(task.args, Fetch):
            return self._fetch(task.args, load)
        leaf, start, stop = task.args
        decode = self._decode_all if self.is_kept else self._decode
        try:
            block = load.call(self.info, partial(decode, leaf, start, stop, load))
        except Fatal:
            # Decoding it has killed workers, and so would reading any of its records.
            block = [Fatal] * (stop - start)
        except FAILURES as error:
            _raise_if_outage(error, load)
            # Some of its records may be sound. Read alone, the others fail in their own steps.
            block = None
            log.warning(
                "read_block(%d, %d) of stage %r failed, so its records are read one by one, which "
                "may decode the block for each of them: %r",
                *(start, stop, self.info.label, error),
            )
        return block, Summary(stop - start, {})

    def _fetch(self, fetch: Fetch, load: LoadContext) -> tuple[Any, Summary]:
        from functional_loader.storage.prefetching import fetch_runs

        workspace = load.workspace
        indices = np.concatenate([np.arange(*records) for records in fetch.ranges])
        # Where sizes vary within a file the estimate may be low, but not without limit.
        limit = 2 * fetch.size + _SPARE_BYTES
        allocate, progress = partial(workspace.empty, dtype=np.uint8), partial(workspace.mark, None)
        leaves = [read.ranges for read in self.reads_of(indices)]
        work = partial(fetch_runs, leaves, limit, allocate, progress)
        fetched = None
        with _leaving_failures_to_reads(load):
            fetched = load.call(self.info, work, gives=False)
        return fetched, Summary(len(indices), {})

    def _decode(self, leaf: int, start: int, stop: int, load: LoadContext) -> Any:
        read_block = self._leaves[leaf].read_block
        assert read_block is not None
        load.workspace.mark((self.id, start))
        block = load.call_user(self.info, (leaf, start, stop), read_block, start, stop)
        if len(block) != stop - start:
            raise ValueError(f"it gave {len(block)} records")
        return block

    def _decode_all(self, leaf: int, start: int, stop: int, load: LoadContext) -> Any:
        """All of a leaf's blocks as one, from which a scattered batch is a single gather."""
        from functional_loader.storage.block_reads import JoinedBlocks

        stored = blocks_of(self._leaves[leaf])
        assert stored is not None
        blocks = [self._decode(leaf, *span, load) for span in stored.covering(start, stop)]
        if _are_alike(blocks):
            return np.concatenate(blocks)
        kinds: set[Any] = set(map(type, blocks))
        if kinds in ({PackedRows}, {ArrowRows}):
            return kinds.pop().joined(blocks) or JoinedBlocks(blocks)
        return JoinedBlocks(blocks)

    def samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        if load.observer:
            undecoded: set[range] = set()
            for leaf in self._compressed.values():
                undecoded.update(leaf.undecoded(indices, load))
            load.observer.reading(self.info, indices, epoch, undecoded)
        return load.watched(self.info, self._samples(indices, epoch, positions, load, whole))

    def _samples(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        load.workspace.mark(None)
        is_seeded = load.seeding.wants_single_calls(self.info)
        whole = whole and not is_seeded
        columns = self._columns(indices, load) if whole and self._may_have_columns else None
        if columns is None:
            fetched = [self._rows(n, indices, load, is_seeded) for n in range(len(self._leaves))]
            columns = fetched if whole and are_collated(fetched) else None
        if columns is not None:
            value = self.offers.join(iter(columns))
            yield Sample(value, (), epoch, positions[0], owned=True, rows=len(indices))
            return
        # Bulk reads give copies. A record from a shared block is not one, and a record that is read
        # alone is one only if its leaf says so.
        leaves = zip(self._leaves, fetched, strict=True)
        are_copies = all(leaf.reads_alone or records is not None for leaf, records in leaves)
        owned = are_copies and not self.has_block_tasks
        places = zip(indices.tolist(), positions, strict=True)
        is_read = owned and not self.offers.columns and fetched[0] is not None
        if is_read and not load.one_by_one and not load.seeding.stages:
            # No user code is left to run and nothing can fail, so `sample` would only cost time.
            mark = load.workspace.mark
            for (index, position), value in zip(places, fetched[0], strict=True):
                mark(address := (self.id, index))
                yield Sample(value, (address,), epoch, position, (), None, True)
            return
        for row, (index, position) in enumerate(places):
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
        """The sample of one record, or its failure.

        Args:
            fetched: For each leaf, the rows of a bulk read, or None to read the record now.
            row: The record's place in those rows.
        """
        address = self.id, index
        sample = Sample(None, (address,), epoch, position, (), None, owned)
        read = self._read_leaves if self.offers.columns else self._read_leaf
        fetched = fetched or self._nothing_fetched
        try:
            load.workspace.mark(address)
            if load.seeding.stages:
                place = epoch, position
                sample.value = load.call_user(self.info, place, read, fetched, row, index)
            else:  # The same, one call cheaper.
                sample.value = read(fetched, row, index)
        except FAILURES as cause:
            sample.error = load.failure(self.info, sample, cause)
        return sample

    def _read_leaf(self, fetched: list[Any], row: int, index: int, number: int = 0) -> Any:
        records = fetched[number]
        if records is None:
            return self._leaves[number].source[index]
        record = records[row]
        if record is Fatal:
            raise Fatal
        return record

    def _read_leaves(self, fetched: list[Any], row: int, index: int) -> Any:
        values = (self._read_leaf(fetched, row, index, number) for number in range(len(fetched)))
        return self.offers.join(values)

    def _columns(self, indices: Array, load: LoadContext) -> list[Any] | None:
        """Each leaf's records as columns, or None if they must be read as rows."""
        found = []
        for number, leaf in enumerate(self._leaves):
            columns = None
            with suppress(*FAILURES):  # Reading rows will meet the failure again, and report it.
                if number in self._compressed and load.inputs:
                    columns = self._compressed[number].columns(indices, load)
                elif leaf.read_columns and (leaf.is_array or not load.one_by_one):
                    columns = leaf.read_columns(indices)
            if columns is None and self.has_columns:
                rows = self._rows(number, indices, load, is_seeded=False)
                columns = None if rows is None else from_records(rows)
            if columns is None:
                return None
            found.append(columns)
        return found

    def _rows(self, number: int, indices: Array, load: LoadContext, is_seeded: bool) -> Any:
        """A leaf's records from one read, or None if each must be read, and may fail, alone."""
        leaf = self._leaves[number]
        if leaf.reads_alone:
            return None
        try:
            if leaf.is_array:
                return leaf.read_rows(indices)
            if number in self._compressed and load.inputs:
                return self._compressed[number].rows(indices, load, is_seeded)
            is_better_alone = not leaf.read_block and (load.one_by_one or len(indices) < 2)
            return None if is_seeded or is_better_alone else leaf.read_rows(indices.tolist())
        except FAILURES as error:
            _raise_if_outage(error, load)
            return None


def fetch_together(reads: Iterable[Read], load: LoadContext) -> None:
    """Fetches the records of several sources concurrently, and holds them until `load` ends."""
    from functional_loader.storage.prefetching import fetch_scattered

    if load.one_by_one:
        return
    found = list(reads)
    if found:
        leaves = [read.ranges for read in found]
        load.workspace.mark(None)
        with _leaving_failures_to_reads(load):
            load.call(found[0].info, partial(fetch_scattered, leaves), gives=False)


@contextmanager
def _leaving_failures_to_reads(load: LoadContext) -> Iterator[None]:
    """For fetching ahead. Each record's own read will meet the failure again, and name it."""
    try:
        yield
    except FAILURES as error:
        _raise_if_outage(error, load)


def _raise_if_outage(error: BaseException, load: LoadContext) -> None:
    """The package's sources retry an outage for long. Do not repeat that for every record."""
    if isinstance(error, SourceError) and verdict(error).outage and not load.can_skip(error):
        raise error


def blocks_of(offers: Description) -> Blocks | None:
    """How a source's records are grouped in storage, as docs/formats.md defines it."""
    if offers.columns:
        compressed = [c for c in offers.columns if any(leaf.read_block for leaf in c.leaves)]
        return side_by_side([blocks_of(column) for column in compressed or offers.columns])
    if offers.blocks is None:
        return None
    if isinstance(offers.blocks, int):
        return Blocks.of(len(offers.source), offers.blocks)
    return Blocks.at(np.append(0, offers.blocks.cumsum()))


class CompressedLeaf:
    """A leaf with `read_block`. It names the tasks that decode it, and reads from their results."""

    def __init__(self, reader: int, number: int, offers: Description, blocks: Blocks) -> None:
        self._reader, self._number, self._offers, self._blocks = reader, number, offers, blocks

    def _key(self, start: int) -> tuple[int, int, int]:
        """The key of the task that decodes the block which begins with the record `start`."""
        return self._reader, self._number, start

    def _starts(self, indices: Array) -> Any:
        """For each record, the first record of its block."""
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

    def _decoded(self, starts: list[int], load: LoadContext) -> dict[int, Any]:
        """The blocks that tasks have decoded for these records, by their first record."""
        blocks = {start: load.inputs.get(self._key(start)) for start in set(starts)}
        return {start: block for start, block in blocks.items() if block is not None}

    def _count_use(self, starts: list[int], blocks: dict[int, Any], load: LoadContext) -> None:
        if load.observer:
            counts = Counter(starts)
            for start in blocks:
                load.take(self._key(start), counts[start])

    def rows(self, indices: Array, load: LoadContext, is_seeded: bool) -> list[Any] | None:
        """These records. Those of blocks that are not decoded come from the source itself.

        Gives None if there are any such and each read of the source must be seeded.
        """
        starts = self._starts(indices)
        listed = starts.tolist()
        blocks = self._decoded(listed, load)
        self._count_use(listed, blocks, load)
        missing = list(set(listed).difference(blocks))
        if missing and is_seeded:
            return None
        offsets: dict[int, list[int]] = {}
        for start, offset in zip(listed, (indices - starts).tolist(), strict=True):
            offsets.setdefault(start, []).append(offset)
        found = {start: _rows_of(block, offsets[start]) for start, block in blocks.items()}
        if missing:
            rest = indices[np.isin(starts, missing)].tolist()
            found.update(dict.fromkeys(missing, iter(self._offers.read(rest))))
        return [next(found[start]) for start in listed]

    def columns(self, indices: Array, load: LoadContext) -> Any:
        """These records as columns, or None unless all their blocks can give that."""
        leaf = self._reader, self._number
        blocks = (block for key, block in load.inputs.items() if key[:2] == leaf)
        first = next(blocks, None)
        if type(first) is np.ndarray:
            return self._stacked(indices, load)
        if not self._offers.read_columns:
            return None
        is_packed = type(first) is PackedRows and all(map(first.packs_like, blocks))

        def of_block(number: int, rows: Array) -> Any:
            start = int(self._blocks.start(number))
            if not hasattr(type(load.inputs.get(self._key(start))), "read_columns"):
                return None
            block = load.take(self._key(start), len(rows))
            read = block.read_packed if is_packed else block.read_columns
            return read(indices[rows] - start)

        numbers = self._blocks.containing(indices)
        if first is None or not is_packed:
            return from_parts(numbers, of_block, load.workspace.empty)
        packed = from_parts(numbers, of_block)
        return packed and first.unpacked(packed, load.workspace.empty)

    def _stacked(self, indices: Array, load: LoadContext) -> Array | None:
        """Rows of blocks that are arrays, copied once, straight to where the batch will stay."""
        starts = self._starts(indices)
        listed = starts.tolist()
        blocks = self._decoded(listed, load)
        arrays = list(blocks.values())
        if len(blocks) < len(set(listed)) or not _are_alike(arrays):
            return None
        self._count_use(listed, blocks, load)
        places = zip(listed, (indices - starts).tolist(), strict=True)
        rows = [blocks[start][offset] for start, offset in places]
        first = arrays[0]
        batch = load.workspace.empty((len(rows), *first.shape[1:]), first.dtype)
        if first.ndim > 1 and batch.size:
            np.concatenate(rows, out=batch.reshape(-1, *first.shape[2:]))
        else:
            batch[:] = rows
        return batch


def _are_alike(blocks: list[Any]) -> bool:
    """Whether they are arrays whose rows stack, as collating would stack them."""
    if set(map(type, blocks)) != {np.ndarray}:
        return False
    layouts = {(block.shape[1:], block.dtype) for block in blocks}
    return len(layouts) == 1 and are_collated(blocks[:1])


def _rows_of(block: Any, offsets: list[int]) -> Iterator[Any]:
    if hasattr(type(block), "__getitems__"):
        return map(block.__getitems__(offsets).__getitem__, range(len(offsets)))
    return map(block.__getitem__, offsets)
