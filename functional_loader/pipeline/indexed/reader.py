"""Reads one source: in bulk where it can, from shared blocks where storage is compressed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.hashing import digest
from functional_loader.order.blocks import Blocks
from functional_loader.pickled import SharedList
from functional_loader.pipeline.core.draws import entropy
from functional_loader.pipeline.core.load import FAILURES, Address, LoadContext, Record, Sample
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.core.seeded_globals import with_seeded_globals
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.sources.adapters.arrays import ArrayRows, Columns, read_many, stacks
from functional_loader.tensors import Array


class Reader:
    """Where an indexed stream's records come from: a source, or several side by side."""

    size: int
    blocks: Blocks | None
    compressed: bool
    is_array: bool
    cheap_singly = False
    """Whether one record costs much less than a bulk read."""

    def visits(
        self, indices: list[int], epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Iterator[Sample]:
        raise NotImplementedError

    def visit(self, index: int, epoch: int, position: int, load: LoadContext) -> Sample:
        return next(self.visits([index], epoch, [position], load))

    def gather(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Sample | Iterator[Sample]:
        raise NotImplementedError

    def addresses(self, index: int) -> tuple[Address, ...]:
        raise NotImplementedError

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        raise NotImplementedError

    def members(self) -> Iterator[Any]:
        raise NotImplementedError


class _Timed(NamedTuple):
    """A block of a timed pipeline, with the seconds that each of its records took to decode."""

    block: Any
    seconds: float


class SourceReader(Reader):
    def __init__(self, source: Any, site: StageInfo, title: str, seed_globals: bool) -> None:
        self.source, self.site, self._title, self._seed_globals = source, site, title, seed_globals
        self.id = digest(site.branch) >> 1
        self.size = len(source)
        self.is_array = getattr(source, "_is_array", False)
        self.cheap_singly = type(source) in (ArrayRows, SharedList)
        self.remote = getattr(source, "remote", False) is True
        self.blocks = _blocks_of(source, self.size, site)
        self.compressed = self.blocks is not None and _offers(source, "read_block")
        self._bulk = _offers(source, "__getitems__") and not seed_globals
        self._ours = type(source).__module__.startswith("functional_loader.")
        self.gathers = self.is_array and self._bulk and self._ours and not self.compressed
        """Whether a bulk read gives new arrays that nothing else refers to."""

    def record(self, index: int) -> Record:
        name = self.source.record_name(index) if _offers(self.source, "record_name") else None
        return Record(self._title, index, None if name is None else str(name))

    def addresses(self, index: int) -> tuple[Address, ...]:
        return ((self.id, index),)

    def members(self) -> Iterator[Any]:
        yield self

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        if not self.compressed or self.blocks is None:
            return []
        return [Task((self.id, a), track, args=b) for a, b in self.blocks.covering(start, stop)]

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, None]:
        start, stop = task.key[1], task.args
        load.host.mark((self.id, start))
        started = perf_counter()
        try:
            block = self.source.read_block(start, stop)
            if len(block) != stop - start:
                block = None
        except FAILURES:
            block = None  # Its records are then read directly, and each fails in its own step.
        if load.timed:
            block = _Timed(block, load.clock(self.site, started, None, calls=0) / (stop - start))
        return block, None

    def visits(
        self, indices: list[int], epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Iterator[Sample]:
        started = perf_counter()
        records = self._fetch(indices, load, None) if len(indices) > 1 or self.compressed else None
        return self._visits(records, indices, epoch, positions, load, perf_counter() - started)

    def gather(
        self, indices: Array, epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Sample | Iterator[Sample]:
        started = perf_counter()
        records = self._fetch(indices if self.is_array else indices.tolist(), load, load.host.empty)
        if (batch := stacked(records)) is None:
            spent = perf_counter() - started
            return self._visits(records, indices.tolist(), epoch, positions, load, spent)
        # Another library's source may hand out a view of memory that it goes on using.
        visit = Sample(batch if self._ours else trees.fresh(batch), (), epoch, positions[0])
        if load.timed:
            visit.seconds = load.clock(self.site, started, batch, len(indices))
            visit.seconds += self._decoding(indices, load)
        return visit

    def _decoding(self, indices: Any, load: LoadContext) -> float:
        """These records' share of the time that their blocks' tasks took."""
        if not (load.timed and self.compressed and self.blocks):
            return 0.0
        starts = self.blocks.start(self.blocks.containing(np.asarray(indices))).tolist()
        return sum(load.inputs.get((self.id, start), _Timed(None, 0.0)).seconds for start in starts)

    def _fetch(self, indices: Any, load: LoadContext, empty: Callable[..., Array] | None) -> Any:
        """The records from one read, or `None` if each must be read, and may fail, alone."""
        if load.host.careful and not self.is_array and not self.compressed:
            return None
        load.host.mark(None)
        try:
            if self.compressed and load.inputs:
                return self._from_blocks(indices, load, empty)
            records = self.source.__getitems__(indices) if self._bulk else None
            if records is None or isinstance(records, dict | tuple):
                return None
            return records if len(records) == len(indices) else None
        except FAILURES:
            return None

    def _from_blocks(self, indices: list[int], load: LoadContext, empty: Any) -> Any:
        assert self.blocks is not None
        starts = self.blocks.start(self.blocks.containing(np.array(indices))).tolist()
        blocks: dict[int, Any] = {start: load.inputs.get((self.id, start)) for start in set(starts)}
        if load.timed:
            blocks = {start: timed and timed.block for start, timed in blocks.items()}
        first = blocks[starts[0]]
        if all(type(block) is np.ndarray for block in blocks.values()) and stacks(first):
            rows = [blocks[s][index - s] for s, index in zip(starts, indices, strict=True)]
            if empty is None or len({(b.shape[1:], b.dtype) for b in blocks.values()}) > 1:
                return rows
            batch = empty((len(rows), *first.shape[1:]), first.dtype)
            if first.ndim > 1 and batch.size:
                np.concatenate(rows, out=batch.reshape(-1, *first.shape[2:]))
            else:
                batch[:] = rows
            return batch
        starts = [-1 if blocks[start] is None else start for start in starts]
        wanted: dict[int, list[int]] = {}
        for start, index in zip(starts, indices, strict=True):
            wanted.setdefault(start, []).append(index - max(start, 0))
        found = {s: iter(_listed(blocks.get(s, self.source), own)) for s, own in wanted.items()}
        return [next(found[start]) for start in starts]

    def _visits(
        self,
        records: Any,
        indices: list[int],
        epoch: int,
        positions: Sequence[int],
        load: LoadContext,
        spent: float,
    ) -> Iterator[Sample]:
        rows = range(len(indices))
        visits = map(partial(self._visit, load, epoch, records), indices, positions, rows)
        if not load.timed:
            return visits
        return self._clocked(visits, len(indices), spent, self._decoding(indices, load), load)

    def _clocked(
        self, visits: Iterator[Sample], count: int, spent: float, decoding: float, load: LoadContext
    ) -> Iterator[Sample]:
        for _ in range(count):
            started = perf_counter() - spent / count
            visit = next(visits)
            visit.seconds = decoding / count + load.clock(self.site, started, visit.sample)
            yield visit

    def visit(self, index: int, epoch: int, position: int, load: LoadContext) -> Sample:
        if load.timed or self.compressed:
            return super().visit(index, epoch, position, load)
        return self._visit(load, epoch, None, index, position, 0)

    def _visit(
        self, load: LoadContext, epoch: int, records: Any, index: int, position: int, row: int
    ) -> Sample:
        load.host.mark(address := (self.id, index))
        visit = Sample(None, (address,), epoch, position)
        try:
            if records is not None:
                visit.sample = records[row]
                visit.owned = self.gathers and type(records) is np.ndarray
            elif self._seed_globals:
                draw = entropy(load.seed, self.site.salt, epoch, position)
                visit.sample = with_seeded_globals(draw, partial(self.source.__getitem__, index))
            else:
                visit.sample = self.source[index]
        except FAILURES as cause:
            visit.error = load.failure(self.site, visit, cause)
        return visit

    @cached_property
    def lengths(self) -> Any:
        return getattr(self.source, "lengths", None)


def _offers(source: Any, method: str) -> bool:
    """Asks the class: a wrapper that forwards attributes would have its own indexing bypassed."""
    own = getattr(source, "__dict__", {})
    return callable(own[method] if method in own else getattr(type(source), method, None))


def _listed(source: Any, indices: list[int]) -> list[Any]:
    records = read_many(source, indices)
    return [records[row] for row in range(len(indices))]


def stacked(records: Any) -> Any:
    """The batch that collating `records` would give, if they already have that form."""
    if type(records) is np.ndarray:
        return records if stacks(records) else None
    if not isinstance(records, Columns):
        return None
    columns = [stacked(column) for column in records.columns]
    return None if any(c is None for c in columns) else trees.with_leaves(records.tree, columns)


def _blocks_of(source: Any, size: int, site: StageInfo) -> Blocks | None:
    """A dataset may have a `blocks` that means something else: only one that adds up counts."""
    stated = getattr(source, "blocks", None)
    if isinstance(stated, int | np.integer) and stated > 0:
        return Blocks(size, int(stated))
    is_sizes = isinstance(stated, np.ndarray) and stated.ndim == 1 and stated.dtype.kind in "iu"
    if is_sizes or (
        isinstance(stated, list | tuple) and all(hasattr(n, "__index__") for n in stated)
    ):
        sizes = np.asarray(stated, np.int64)
        if (sizes >= 0).all() and sizes.sum() == size:
            return Blocks.at(np.concatenate([[0], sizes.cumsum()]))
    if stated is not None and _offers(source, "read_block"):
        raise site.refuse(f"has blocks whose sizes do not add up to its {size} records.")
    return None
