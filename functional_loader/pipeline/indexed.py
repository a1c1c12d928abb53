"""The node for data with an index, where a position alone decides the record.

An `IndexedNode` is an `Order`, which maps positions to records, over one or more readers. Any
position costs the same to reach. It keeps nothing in the carry, except in an epoch in which its
data has grown: each addition of records is a *delivery*, which `order/growth.py` fits into the
epoch. A span's `detail` holds those deliveries, if any. `Zipped` makes several nodes into a reader.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple, Self

import numpy as np

from functional_loader._util.hashing import Key, entropy, epoch_key
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order import growth
from functional_loader.order.arithmetic import NUMPY
from functional_loader.order.blocks import side_by_side
from functional_loader.order.orders import InPlace, Lanes, OneLane, Order, Ranges
from functional_loader.pipeline.fetches import FetchPlanner
from functional_loader.pipeline.load import LoadContext, Op, columns_in, join_parts, run, run_each
from functional_loader.pipeline.node import Member, Node, Read, Rows, interleave
from functional_loader.pipeline.plan import (
    Ahead,
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
)
from functional_loader.pipeline.readers import Reader, Run, SourceReader, fetch_together
from functional_loader.pipeline.sample import Address, Sample, addresses, kept
from functional_loader.pipeline.site import WHOLE, Shard, StageInfo
from functional_loader.sources.adapters.description import Description

# An order locates thousands of positions almost as fast as one, so some are located in advance.
_LEAST_AHEAD, _MOST_AHEAD, _SPANS_AHEAD = 1024, 32768, 256

_LONG_SPAN = 4096
"""For spans this long, nothing is located in advance: another worker gets the next span."""

_MOST_SUBSTITUTES = 4096
"""How many random records are tried in place of an excluded one."""

_FEW_ARRAY_ROWS = 4
"""Up to this many rows of an array are read faster one by one than in bulk."""

_epoch_key = lru_cache(256)(epoch_key)


class Leaf(NamedTuple):
    """A reader with all its maps, both upstream and downstream of the ordering stages."""

    reader: Reader
    ops: tuple[Op, ...] = ()


@dataclass(eq=False, repr=False)
class IndexedNode(Node):
    """An order over the records of its leaves, which are numbered one leaf after another."""

    info: StageInfo
    leaves: tuple[Leaf, ...]
    order: Order
    lanes: int = 1
    stride: Shard = WHOLE
    """Its partition or lane, as (index, count). Position `p` draws as `p * count + index`, which is
    its position in the undivided order, so that no two hosts get the same draws."""
    uneven: bool = False
    """Whether a partition has left hosts with epochs of different lengths."""
    stated: Callable[[Array], list[Any]] | None = None
    """Gives some records' lengths or measures, where the user has stated them."""

    what = "shuffle(lanes=), whose lanes it would break up. Put it before that shuffle."

    def __post_init__(self) -> None:
        self.length: int = self.order.length
        # The number of each leaf's first record, and then the total.
        self.firsts = list(accumulate((leaf.reader.size for leaf in self.leaves), initial=0))
        self._track, self.grown = self.info.entry("blocks"), self.info.entry(growth.GROWN)
        # The latest (seed, epoch), a first position, and the records from that position on.
        self._located: tuple[tuple[int, int] | None, int, Array] = None, 0, np.empty(0, np.int64)
        # The latest ranges of records in `block_tasks`, and the tasks that decode them.
        self._blocks: tuple[Ranges | None, tuple[Task, ...]] = None, ()

    @staticmethod
    def of(info: StageInfo, reader: Reader) -> "IndexedNode":
        return IndexedNode(info, (Leaf(reader),), InPlace(reader.size, reader.blocks))

    def each(self, op: Op) -> Self:
        return replace(self, leaves=tuple(Leaf(reader, (*ops, op)) for reader, ops in self.leaves))

    @property
    def partition(self) -> Shard:
        return WHOLE if isinstance(self.order, OneLane) else self.stride

    @cached_property
    def is_bare(self) -> bool:
        """Whether the samples are one reader's records, untouched."""
        return len(self.leaves) == 1 and all(op.passive for op in self.leaves[0].ops)

    @cached_property
    def has_columns(self) -> bool:
        are_passive = all(op.passive for leaf in self.leaves for op in leaf.ops)
        return are_passive and all(leaf.reader.has_columns for leaf in self.leaves)

    @cached_property
    def has_block_tasks(self) -> bool:
        """Whether tasks decode or fetch its blocks. Orders depend on this, not on `_fetches`."""
        return any(leaf.reader.has_block_tasks for leaf in self.leaves)

    @cached_property
    def has_tasks(self) -> bool:
        return self.has_block_tasks or self._fetches is not None

    @cached_property
    def reads_ranges(self) -> bool:
        return any(member.names_ranges for member in self.members())

    @cached_property
    def _fetches(self) -> FetchPlanner | None:
        """What plans its fetches, unless the order or the sources leave nothing to gain."""
        if not self.reads_ranges or self.order.scatters:
            return None
        readers = [member for member in self.members() if isinstance(member, SourceReader)]
        stored = sum(reader.stored_bytes(0, reader.size) for reader in readers)
        if not stored or not self.length:
            return None
        records = self.firsts[-1]
        blocks = sum(reader.blocks.count if reader.blocks else 1 for reader, _ in self.leaves)
        track = self.info.entry("fetches")
        planner = FetchPlanner(self.order, self.runs_in, stored / records, records / blocks, track)
        return planner if planner.pays(share=1) else None

    def runs_in(self, start: int, stop: int) -> Iterator[Run]:
        """The sources' records that a range from `Order.neighbourhood` stands for."""
        leaf = bisect_right(self.firsts, start) - 1
        first = self.firsts[leaf]
        return self.leaves[leaf].reader.runs_in(start - first, stop - first)

    @property
    def arrays(self) -> Description | None:
        """The source, if the samples are simply the rows of its arrays."""
        reader = self.leaves[0].reader
        offers = reader.offers if self.is_bare and isinstance(reader, SourceReader) else None
        return offers if offers and offers.is_array else None

    def offered_lengths(self, field: Any = None) -> Any:
        """Each record's length, if all the sources state theirs."""
        readers = (leaf.reader for leaf in self.leaves)
        found: list[Any] = [
            r.offers.lengths_of(field) if isinstance(r, SourceReader) else None for r in readers
        ]
        if any(lengths is None for lengths in found):
            return None
        return found[0] if len(found) == 1 else np.concatenate(found)

    def members(self) -> Iterator[Member]:
        for leaf in self.leaves:
            yield from leaf.reader.members()

    def layouts(self) -> list[int]:
        return self.order.layouts()

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        if self.grown in carry:
            growth.admit_deliveries(carry, self.grown, growth.unshuffled_size(self.order), adopt)
        return super().admit(carry, cursor, adopt)

    @cached_property
    def in_epoch(self) -> Callable[[int, growth.Deliveries], "IndexedNode"]:
        """A cached function from an epoch and deliveries to the node with that epoch's order."""
        lanes = self.stride.count if isinstance(self.order, OneLane) else self.lanes

        def make(epoch: int, deliveries: growth.Deliveries) -> IndexedNode:
            if not deliveries:
                return self
            return replace(self, order=growth.grown(self.order, lanes, epoch, deliveries))

        return lru_cache(4)(make)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[growth.Deliveries | None]]]:
        length, deliveries = self.length, None
        if self.grown in context.carry:
            deliveries = growth.deliveries_in(context.carry, self.grown, epoch)
            length = self.in_epoch(epoch, deliveries).length
        count = min(count, length - cursor)
        return [Span(epoch, cursor, count, deliveries)] if count > 0 else []
        yield  # Never reached: it makes this a plan, one that waits for no task.

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        yield from ()  # It keeps nothing in the carry.

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        if not self.has_tasks or not rows:
            return ()
        if span.detail:
            stand_in = self.in_epoch(span.epoch, span.detail)
            return stand_in._needs(seed, span._replace(detail=None), rows, results)
        key, stop = _epoch_key(seed, span.epoch), span.start + span.size
        lanes = None
        if self.lanes > 1 and len(set(rows)) < span.size:  # This host reads only some lanes.
            lanes = tuple(sorted({(span.start + row) % self.lanes for row in rows}))
        tasks: tuple[Task, ...] = ()
        if self.has_block_tasks:
            tasks = self._blocks_needed(key, span.start, stop, lanes, results)
        fetches, of_lanes = self._fetches, len(lanes) / self.lanes if lanes else 1
        share = min(results.share, len(rows) / span.size / of_lanes)
        if fetches and fetches.pays(share) and fetches.fits(results.room, of_lanes):
            next_key = _epoch_key(seed, span.epoch + 1)
            tasks += fetches.needs(key, next_key, span.start, stop, lanes, results)
        return tasks

    def _blocks_needed(
        self, key: Key, start: int, stop: int, lanes: Lanes, results: Results
    ) -> tuple[Task, ...]:
        """The tasks of these positions' blocks. It asks `results` to prefetch the next ones."""
        tasks = self.block_tasks(key, start, stop, lanes, self._track)

        def following(_: int) -> Ahead:
            end = min(stop + self.order.reach, self.length)
            return Ahead(self.block_tasks(key, stop, end, lanes, self._track) if stop < end else ())

        if tasks:
            results.expect(self._track, (key, tasks[0].key, tasks[-1].key), following)
        return tasks

    def block_tasks(
        self, key: Key, start: int, stop: int, lanes: Lanes, track: str
    ) -> tuple[Task, ...]:
        """The tasks that decode the blocks which positions `start` to `stop` need at hand."""
        ranges = self.order.neighbourhood(key, start, stop, lanes)
        blocks = self.leaves[0].reader.blocks
        if not ranges and blocks and blocks.count == 1:
            ranges = [(0, self.firsts[1])]  # However scattered the reads, they share this block.
        ranges = ranges or self._kept
        known, tasks = self._blocks
        if known != ranges:
            found = {}
            for begin, end in ranges:  # A range never crosses from one leaf to the next.
                leaf = bisect_right(self.firsts, begin) - 1
                first, reader = self.firsts[leaf], self.leaves[leaf].reader
                for task in reader.block_tasks(begin - first, end - first, track):
                    found[task.key] = task
            tasks = tuple(found.values())
            self._blocks = ranges, tasks
        return tasks

    @cached_property
    def _kept(self) -> Ranges:
        """The records of the readers that are decoded once and kept."""
        spans = zip(self.leaves, pairwise(self.firsts), strict=True)
        return [span for leaf, span in spans if leaf.reader.is_kept and leaf.reader.size]

    def locate(self, seed: int, epoch: int, positions: Array) -> Array:
        """The record at each of these positions."""
        return self.order.locate(_epoch_key(seed, epoch), positions, NUMPY)  # type: ignore[no-any-return]

    def records(self, seed: int, span: Span, rows: Rows) -> Array:
        """The records of these rows of a span. It locates those of the next spans in advance."""
        epoch, start, size, deliveries = span
        if deliveries:
            return self.in_epoch(epoch, deliveries).records(seed, span._replace(detail=None), rows)
        if size >= _LONG_SPAN or (self.lanes > 1 and len(rows) < size):
            own = np.arange(rows.start, rows.stop, rows.step) if type(rows) is range else rows
            return self.locate(seed, epoch, np.add(own, start))
        known, first, records = self._located
        if known != (seed, epoch) or start < first or start + size > first + len(records):
            ahead = min(max(size * _SPANS_AHEAD, _LEAST_AHEAD), _MOST_AHEAD)
            ahead = max(ahead // self.stride.count, 2 * size)  # A host may hold many lanes.
            first = max(start - 8 * size, 0)  # Threads take spans slightly out of order.
            first = max(first, start - ahead // 4)  # Most of what is located must lie ahead.
            records = self.locate(seed, epoch, np.arange(first, min(first + ahead, self.length)))
            self._located = (seed, epoch), first, records
        start -= first
        if type(rows) is range:
            return records[start + rows.start : start + rows.stop : rows.step]
        return records[start:][rows]

    def _positions(self, span: Span, rows: Rows) -> Sequence[int]:
        """The positions by which these rows draw. See `stride`."""
        index, count = self.stride
        every = range(span.start * count + index, (span.start + span.size) * count + index, count)
        if type(rows) is range:
            return every[rows.start : rows.stop : rows.step]
        return [every[row] for row in rows]

    @cached_property
    def _few(self) -> int:
        """Up to how many rows are read one by one. A wide mix asks each part for very few."""
        reader = self.leaves[0].reader
        if len(self.leaves) > 1 or not isinstance(reader, SourceReader) or reader.has_block_tasks:
            return 0
        return _FEW_ARRAY_ROWS if reader.offers.is_array and not reader.remote else 1

    def load(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        if len(rows) > self._few or len(spans) > 1 or load.excluded or load.observer:
            return super().load(spans, rows, load)
        return map(self._one, repeat(spans[0]), rows, repeat(load))

    def _one(self, span: Span, row: int, load: LoadContext) -> Sample:
        """Loads one row. It inlines `records` and `_positions`, whose calls slow a wide mix."""
        reader, ops = self.leaves[0]
        index, count = self.stride
        assert isinstance(reader, SourceReader)
        known, first, records = self._located
        position = span.start + row
        is_located = known == (load.seed, span.epoch) and 0 <= position - first < len(records)
        if is_located and not span.detail:
            record = records.item(position - first)
        else:
            record = self.records(load.seed, span, [row]).item()
        sample = reader.sample(record, span.epoch, position * count + index, load)
        return run(ops, sample, load) if ops else sample

    def _gather(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self._load(span, rows, load, whole=self.is_bare or self.has_columns)

    def _load(
        self, span: Span, rows: Rows, load: LoadContext, whole: bool = False
    ) -> Iterator[Sample]:
        records = self.records(load.seed, span, rows)
        if load.excluded:
            records = np.array(
                [self.substitute(n, span.epoch, load) for n in records.tolist()], int
            )
        if self._reads_several_sources:
            fetch_together(self.reads_of(records), load)
        return self.samples(records, span.epoch, self._positions(span, rows), load, whole)

    def _reads(self, seed: int, span: Span, rows: Rows) -> Iterator[Read]:
        return self.reads_of(self.records(seed, span, rows))

    def reads_of(self, records: Array) -> Iterator[Read]:
        """What reading these records takes from each source."""
        if len(self.leaves) == 1:
            yield from self.leaves[0].reader.reads_of(records)
            return
        owners = np.searchsorted(self.firsts, records, "right") - 1
        for owner in set(owners.tolist()):
            own = records[owners == owner] - self.firsts[owner]
            yield from self.leaves[owner].reader.reads_of(own)

    @cached_property
    def _reads_several_sources(self) -> bool:
        readers = (member for member in self.members() if isinstance(member, SourceReader))
        return self.reads_ranges and sum(len(reader.offers.leaves) for reader in readers) > 1

    def substitute(self, record: int, epoch: int, load: LoadContext) -> int:
        """The record or, if it is excluded, another: the same for all its repeats in an epoch."""
        other = record
        for attempt in range(_MOST_SUBSTITUTES):
            if not load.excludes(self.addresses(other)):
                return other
            draw = int.from_bytes(entropy(load.seed, epoch, record, attempt)[:16], "little")
            other = self.locate(load.seed, epoch, np.array([draw % self.length])).item()
        raise PipelineError(
            f"exclude finds no substitute for {load.catalogue(self.addresses(record)[0])}, since "
            "nearly all of its source is excluded. Take a subset instead, or give it no weight."
        )

    def samples(
        self, records: Array, epoch: int, positions: Sequence[int], load: LoadContext, whole: bool
    ) -> Iterator[Sample]:
        """These records, through their maps, which draw as they would at these positions.

        With `whole`, the result may be a single sample that holds all the rows as columns.
        """
        if len(self.leaves) == 1:
            reader, ops = self.leaves[0]
            return run_each(ops, reader.samples(records, epoch, positions, load, whole), load)
        owners = np.searchsorted(self.firsts, records, "right") - 1

        def of_leaf(owner: int, rows: Array, whole: bool = True) -> Iterator[Sample]:
            reader, ops = self.leaves[owner]
            indices = records[rows] - self.firsts[owner]
            own_positions = [positions[row] for row in rows.tolist()]
            return run_each(ops, reader.samples(indices, epoch, own_positions, load, whole), load)

        joined = join_parts(owners, of_leaf, epoch, positions[0], load) if whole else None
        if joined:
            return iter([joined])
        found = {n: of_leaf(n, np.flatnonzero(owners == n), False) for n in set(owners.tolist())}
        return interleave(owners.tolist(), found)

    def addresses(self, record: int) -> tuple[Address, ...]:
        leaf = bisect_right(self.firsts, record) - 1
        return self.leaves[leaf].reader.addresses(record - self.firsts[leaf])

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        records = self.records(load.seed, span, rows)
        lengths = self.stated(records) if self.stated else records.tolist()
        positions = self._positions(span, rows)
        for record, length, position in zip(records.tolist(), lengths, positions, strict=True):
            sample = self.surveyed(record, span.epoch, position, load)
            sample.value = length
            yield sample

    def surveyed(self, record: int, epoch: int, position: int, load: LoadContext) -> Sample:
        """A sample with no value, which names all that loading `record` there would read."""
        leaf = bisect_right(self.firsts, record) - 1
        reader, ops = self.leaves[leaf]
        index = record - self.firsts[leaf]
        if isinstance(reader, Zipped):
            records = reader.surveyed(index, epoch, position, load)
        else:
            records = reader.addresses(index)
        sample = Sample(None, records, epoch, position)
        for op in ops:
            op.survey(sample, load)
        return sample


class Zipped:
    """A `Reader` whose records are dicts, with one entry from each of several indexed nodes.

    `fl.zip` takes no shuffled part, so the parts are located with a seed and an epoch of 0.
    """

    def __init__(self, parts: dict[Any, IndexedNode]) -> None:
        self.keys, self.parts = list(parts), list(parts.values())
        self.size = self.parts[0].length
        self._compressed = [part for part in self.parts if part.has_block_tasks]
        self.has_columns = all(part.has_columns for part in self.parts)
        self.has_block_tasks = bool(self._compressed)
        readers = [leaf.reader for part in self._compressed for leaf in part.leaves]
        decoded = [reader for reader in readers if reader.has_block_tasks]
        self.is_kept = bool(decoded) and all(reader.is_kept for reader in decoded)
        self.blocks = side_by_side([part.order.blocks for part in self._compressed or self.parts])

    def members(self) -> Iterator[Member]:
        for part in self.parts:
            yield from part.members()

    def addresses(self, index: int) -> tuple[Address, ...]:
        at = np.array([index])
        return sum((part.addresses(part.locate(0, 0, at).item()) for part in self.parts), ())

    def surveyed(
        self, index: int, epoch: int, position: int, load: LoadContext
    ) -> tuple[Address, ...]:
        """As `addresses`, with the records that stages within the parts attach at this place."""
        records: tuple[Address, ...] = ()
        for part in self.parts:
            record = part.locate(0, 0, np.array([index])).item()
            records += part.surveyed(record, epoch, position, load).records
        return records

    def block_tasks(self, start: int, stop: int, track: str) -> list[Task]:
        found = (part.block_tasks((0, 0), start, stop, None, track) for part in self._compressed)
        return [task for tasks in found for task in tasks]

    def runs_in(self, start: int, stop: int) -> Iterator[Run]:
        for part in self.parts:
            if part.order.density == 1:
                for records in part.order.neighbourhood((0, 0), start, stop, None):
                    yield from part.runs_in(*records)

    def reads_of(self, indices: Array) -> Iterator[Read]:
        for part in self.parts:
            yield from part.reads_of(part.locate(0, 0, indices))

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
        owned_sides = [map(_owned, side) for side in sides(False)]
        yield from map(self._join, zip(*owned_sides, strict=True))

    def _join(self, sides: Sequence[Sample]) -> Sample:
        value = dict(zip(self.keys, (side.value for side in sides), strict=True))
        error = next((side.error for side in sides if side.error), None)
        epoch, position = sides[0].epoch, sides[0].position
        return Sample(value, addresses(sides), epoch, position, error=error, owned=True)


def _owned(sample: Sample) -> Sample:
    """Copies the value if need be: with one source on two sides, the next read may reuse it."""
    return sample if sample.owned else kept(sample)
