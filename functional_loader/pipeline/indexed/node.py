"""A stream in which a position alone decides the record: an order over one or more readers."""

import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, repeat
from typing import Any, NamedTuple

import numpy as np

from functional_loader.hashing import Key, epoch_key
from functional_loader.order.arithmetic import NUMPY
from functional_loader.order.block_shuffle import BlockShuffled
from functional_loader.order.orders import InPlace, Lanes, Order, Shuffled, Sliced
from functional_loader.order.permutation import MAX_LENGTH
from functional_loader.pipeline.core.load import Address, LoadContext, Op, Sample, run, run_each
from functional_loader.pipeline.core.node import Rows, SampleNode, interleave
from functional_loader.pipeline.core.plan import PlanContext, Planning, Results, Span, Task
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.pipeline.indexed.reader import Reader
from functional_loader.tensors import Array

# An order costs about as much for thousands of positions as for one, so they are located ahead.
_LEAST_AHEAD, _MOST_AHEAD, _SPANS_AHEAD = 1024, 32768, 256

_epoch_key = lru_cache(256)(epoch_key)


class Leaf(NamedTuple):
    """A reader with all the maps below it. They commute with the ordering stages."""

    reader: Reader
    ops: tuple[Op, ...] = ()


class IndexedNode(SampleNode):
    what = "shuffle(lanes=): only maps may stand between it and batch."
    plannable = True
    length: int
    _lengths: Array | None = None
    _stride = WHOLE
    """Maps positions back to the stream that `partition` divided, so that hosts' draws differ."""

    def __init__(self, site: StageInfo, leaves: Sequence[Leaf], order: Order) -> None:
        self._track, self.leaves = site.entry("blocks"), tuple(leaves)
        self.firsts = list(accumulate((leaf.reader.size for leaf in leaves), initial=0))
        self.has_needs = any(leaf.reader.compressed for leaf in leaves)
        # A mix of many parts asks each for a row or two, which a bulk read would not repay.
        self._few = 0 if len(leaves) > 1 else 4 if leaves[0].reader.cheap_singly else 1
        self._use(site, order)

    @staticmethod
    def of(site: StageInfo, reader: Reader) -> "IndexedNode":
        return IndexedNode(site, [Leaf(reader)], InPlace(reader.size, reader.blocks))

    def _use(self, site: StageInfo, order: Order) -> None:
        if order.length > MAX_LENGTH:
            raise site.refuse(f"gives {order.length} samples an epoch. The limit is 2**62.")
        self.order, self.length = order, order.length
        self._located: tuple[Any, int, Array] = None, 0, np.empty(0, np.int64)
        self._blocks: tuple[Any, tuple[Task, ...]] = None, ()

    def reordered(self, site: StageInfo, order: Order, **changes: Any) -> "IndexedNode":
        other = self.but(**changes)
        other._use(site, order)
        return other

    def each(self, op: Op) -> "IndexedNode":
        return self.but(leaves=tuple(Leaf(reader, (*ops, op)) for reader, ops in self.leaves))

    def as_indexed(self, site: StageInfo) -> "IndexedNode":
        if self.lanes > 1:
            raise site.refuse(f"cannot follow {self.what}")
        return self

    def under_windows(self, site: StageInfo) -> "IndexedNode":
        return self.as_indexed(site)

    def shuffled(self, site: StageInfo, blocks: int | None, lanes: int) -> "IndexedNode":
        order = self.as_indexed(site).order
        if blocks is None:
            return self.reordered(site, Shuffled(order, site.salt))
        if order.blocks is None:
            raise site.refuse(
                "has no storage blocks to permute: the source offers no `blocks`, or a stage above "
                "has scattered them. Put it above that stage, or leave out blocks=."
            )
        order = BlockShuffled(order, site.salt, order.blocks, blocks, lanes)
        return self.reordered(site, order, lanes=lanes)

    def warn_if_thrashing(self) -> None:
        for reader, _ in self.leaves:
            if reader.compressed and reader.blocks and 1 < reader.blocks.count <= reader.size / 2:
                warnings.warn(
                    f"shuffle() decompresses a block of about {reader.size // reader.blocks.count} "
                    "records for each record that it reads. With shuffle(blocks=32), each block is "
                    "decompressed once an epoch.",
                    stacklevel=3,
                )
                return

    def partitioned(self, site: StageInfo, partition: Shard) -> "IndexedNode":
        own = range(self.as_indexed(site).length)[partition.index :: partition.count]
        uneven = self.length % partition.count > 0
        changes = {"partition": partition, "_stride": partition, "uneven": uneven}
        return self.reordered(site, Sliced(self.order, own), **changes)

    def measured(self, site: StageInfo, lengths: Any) -> "IndexedNode":
        if lengths is True:
            offered: list[Any] = [getattr(leaf.reader, "lengths", None) for leaf in self.leaves]
            if any(found is None for found in offered):
                raise site.refuse("has lengths=True, but a source above it offers no `lengths`.")
            lengths = offered[0] if len(offered) == 1 else np.concatenate(offered)
        table = np.asarray(None if isinstance(lengths, Mapping) else lengths)
        if table.shape != (self.firsts[-1],) or table.dtype.kind not in "iu":
            raise site.refuse(
                f"needs lengths= to be True, or one integer for each of the {self.firsts[-1]} "
                f"records in the sources above it. It has {table.dtype}{list(table.shape)}."
            )
        return self.but(_lengths=table)

    def members(self) -> Iterator[Any]:
        for leaf in self.leaves:
            yield from leaf.reader.members()

    def layouts(self) -> list[int]:
        return self.order.layouts()

    def take(self, walk: PlanContext, epoch: int, cursor: int, count: int) -> Planning[list[Span]]:
        count = min(count, self.length - cursor)
        return [Span(epoch, cursor, count)] if count > 0 else []
        yield

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        if not self.has_needs or not rows:
            return ()
        key, stop, lanes = _epoch_key(seed, span.epoch), span.start + span.size, None
        if self.lanes > 1 and len(set(rows)) < span.size:
            lanes = tuple(sorted({(span.start + row) % self.lanes for row in rows}))
        tasks = self.block_tasks(key, span.start, stop, lanes, self._track)

        def following(_: int) -> Sequence[Task]:
            end = min(stop + self.order.reach, self.length)
            return self.block_tasks(key, stop, end, lanes, self._track) if stop < end else ()

        if tasks:
            results.expect(self._track, (key, tasks[0].key, tasks[-1].key), following)
        return tasks

    def block_tasks(
        self, key: Key, start: int, stop: int, lanes: Lanes, track: str
    ) -> tuple[Task, ...]:
        ranges = self.order.neighbourhood(key, start, stop, lanes)
        if not ranges and all(r.blocks and r.blocks.count == 1 for r, _ in self.leaves[:1]):
            ranges = [(0, self.firsts[1])]  # However scattered the reads, they share this block.
        known, tasks = self._blocks
        if known != ranges:
            found = {}
            for first, last in ranges:  # A range never crosses from one leaf to the next.
                leaf = bisect_right(self.firsts, first) - 1
                at, reader = self.firsts[leaf], self.leaves[leaf].reader
                found.update({t.key: t for t in reader.block_tasks(first - at, last - at, track)})
            tasks = tuple(found.values())
            self._blocks = ranges, tasks
        return tasks

    def locate(self, seed: int, epoch: int, positions: Array) -> Array:
        return self.order.locate(_epoch_key(seed, epoch), positions, NUMPY)  # type: ignore[no-any-return]

    def records(self, seed: int, span: Span, rows: Rows) -> Array:
        epoch, start, size, _ = span
        if size > _MOST_AHEAD // 2 or (self.lanes > 1 and len(rows) < size):
            return self.locate(seed, epoch, np.asarray(rows) + start)
        known, first, records = self._located
        if known != (seed, epoch) or start < first or start + size > first + len(records):
            ahead = min(max(size * _SPANS_AHEAD, _LEAST_AHEAD), _MOST_AHEAD)
            first = max(start - 8 * size, 0)  # Threads take spans slightly out of order.
            first = max(first, start - ahead // 4)
            records = self.locate(seed, epoch, np.arange(first, min(first + ahead, self.length)))
            self._located = (seed, epoch), first, records
        start -= first
        if type(rows) is range:
            return records[start + rows.start : start + rows.stop : rows.step]
        return records[start:][rows]

    def _positions(self, span: Span, rows: Rows) -> Sequence[int]:
        index, count = self._stride
        every = range(span.start * count + index, (span.start + span.size) * count + index, count)
        if type(rows) is range:
            return every[rows.start : rows.stop : rows.step]
        return [every[row] for row in rows]

    def load(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        if len(rows) > self._few or len(spans) > 1:
            return super().load(spans, rows, load)
        return map(self._load_one, repeat(spans[0]), rows, repeat(load))

    def _load_one(self, span: Span, row: int, load: LoadContext) -> Sample:
        (reader, ops), (index, count) = self.leaves[0], self._stride
        known, first, records = self._located
        position = span.start + row
        if known == (load.seed, span.epoch) and 0 <= position - first < len(records):
            record = records.item(position - first)
        else:
            record = self.records(load.seed, span, [row]).item()
        visit = reader.visit(record, span.epoch, position * count + index, load)
        return run(ops, visit, load) if ops else visit

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        records = self.records(load.seed, span, rows).tolist()
        return self.visits(records, span.epoch, self._positions(span, rows), load)

    def visits(
        self, records: list[int], epoch: int, positions: Sequence[int], load: LoadContext
    ) -> Iterator[Sample]:
        """These records, through their maps, which draw as they would at these positions."""
        if len(self.leaves) == 1:
            reader, ops = self.leaves[0]
            return run_each(ops, reader.visits(records, epoch, positions, load), load)
        owners = [bisect_right(self.firsts, record) - 1 for record in records]
        own: dict[int, tuple[list[int], list[int]]] = {owner: ([], []) for owner in set(owners)}
        for owner, record, position in zip(owners, records, positions, strict=True):
            own[owner][0].append(record - self.firsts[owner])
            own[owner][1].append(position)
        visits = {}
        for owner, (indices, places) in own.items():
            reader, ops = self.leaves[owner]
            visits[owner] = run_each(ops, reader.visits(indices, epoch, places, load), load)
        return interleave(owners, visits)

    @property
    def is_bare(self) -> bool:
        """Whether the samples are one reader's records, untouched."""
        ops = self.leaves[0].ops
        return len(self.leaves) == 1 and (not ops or all(op.passive for op in ops))

    def gather(self, spans: list[Span], rows: Rows, load: LoadContext) -> Sample | Iterator[Sample]:
        if len(spans) > 1 or not self.is_bare:
            return self.load(spans, rows, load)
        (reader, ops), span = self.leaves[0], spans[0]
        records = self.records(load.seed, span, rows)
        found = reader.gather(records, span.epoch, self._positions(span, rows), load)
        if not isinstance(found, Sample):
            return run_each(ops, found, load)
        for _ in rows if ops else ():
            run(ops, Sample(None, (), span.epoch, 0, seconds=found.seconds / len(rows)), load)
        return found

    def addresses(self, record: int) -> tuple[Address, ...]:
        leaf = bisect_right(self.firsts, record) - 1
        return self.leaves[leaf].reader.addresses(record - self.firsts[leaf])

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        records = self.records(load.seed, span, rows)
        lengths = (records if self._lengths is None else self._lengths[records]).tolist()
        positions = self._positions(span, rows)
        for record, length, position in zip(records.tolist(), lengths, positions, strict=True):
            yield Sample(length, self.addresses(record), span.epoch, position)
