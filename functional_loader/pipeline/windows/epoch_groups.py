"""`group` with an array of keys, which sorts a whole epoch of indexed records into batches.

The batches are those of a window as long as the epoch, but they are found by arithmetic on arrays,
with no task and no record read. The cursor counts batches and the node keeps nothing in the carry,
so the number of steps is known and any step costs the same to reach. The planning process holds one
integer for each sample of the open epoch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.hashing import digest_bytes
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.order.packing import EpochBatches, batches_by_key
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext, run_each, survey_each
from functional_loader.pipeline.node import Node, Rows
from functional_loader.pipeline.plan import (
    Entries,
    Group,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
)
from functional_loader.pipeline.record_sets import NOTHING
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.windows.grouping import Sorting
from functional_loader.pipeline.windows.window_node import no_substitute, ops_in_group, round_from

_LOCATED_AT_ONCE = 2**20


class Keys(NamedTuple):
    """The records' keys, as numbers that stand for them."""

    distinct: list[Any]
    codes: Array
    """For each record, the place of its key in `distinct`."""


class Members(NamedTuple):
    """The detail of a span, which is one batch. The span's start is the batch's number."""

    positions: Array
    """Where its samples stand in the upstream epoch, in ascending order."""
    group: Group


@dataclass(eq=False, repr=False)
class EpochGroupsNode(Node):
    """Gives one batch's samples whenever it is asked for an item."""

    upstream: IndexedNode
    last: Sorting
    keys: Keys
    counts: Array | None
    """How often each key comes in an epoch, or None if that differs between epochs."""

    what = "group: only maps may, and then batch(). Put it upstream."
    counts_groups = True

    def __post_init__(self) -> None:
        self.uneven = self.upstream.partition.count > 1
        self._drops = self.last.remainder == "drop"
        # A key with no size is in no epoch, or the stage has been refused.
        self._sizes = np.array([self.last.size_of(key) or 1 for key in self.keys.distinct], int)
        if self.counts is not None:
            full, over = np.divmod(self.counts, self._sizes)
            self.length = int(full.sum()) + (0 if self._drops else int(np.count_nonzero(over)))
        self._batches = lru_cache(2)(self._lay_out)  # Prefetching reaches into the next epoch.

    def inputs(self) -> Sequence[Node]:
        return [self.upstream]

    def layouts(self) -> list[int]:
        # With other keys, a cursor that counts batches would mean another place.
        return [*self.upstream.layouts(), digest_bytes(self.keys.codes.astype("<i8").tobytes())]

    def why_empty(self) -> str:
        if not self.upstream.length:
            return self.upstream.why_empty()
        return f'no key fills a batch of {self.last.info.label}. Use remainder="pad"'

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        self.upstream.admit(carry, 0, adopt)
        return super().admit(carry, cursor, adopt)

    def _codes(self, seed: int, epoch: int) -> Array:
        """The number of the key at each position of the epoch."""
        length = self.upstream.length
        codes = np.empty(length, self.keys.codes.dtype)
        for start in range(0, length, _LOCATED_AT_ONCE):
            stop = min(start + _LOCATED_AT_ONCE, length)
            records = self.upstream.locate(seed, epoch, np.arange(start, stop))
            codes[start:stop] = self.keys.codes[records]
        return codes

    def _lay_out(self, seed: int, epoch: int) -> EpochBatches:
        return batches_by_key(self._codes(seed, epoch), self._sizes, self._drops)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Members]]]:
        batches = self._batches(context.seed, epoch)
        if context.strict and not epoch and not cursor:
            counts = dict(zip(self.keys.distinct, np.diff(batches.edges).tolist(), strict=True))
            refusal = self.last.why_a_key_is_lost(counts, "an epoch")
            if refusal:
                raise PipelineError(refusal)
        if cursor >= len(batches.codes):
            return []
        code, positions = batches.codes[cursor], batches.members(cursor)
        group = Group(len(positions), int(self._sizes[code]), self.keys.distinct[code])
        return [Span(epoch, cursor, len(positions), Members(positions, group))]
        yield  # Never reached: it makes this a plan, one that waits for no task.

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        yield from ()

    def _whole_epoch(self, span: Span[Members]) -> list[Span]:
        """The upstream spans whose rows are the epoch's positions."""
        return [Span(span.epoch, 0, self.upstream.length, None)]

    def _needs(
        self, seed: int, span: Span[Members], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        # Most of a batch lies shortly before the sample that filled it. A sample that has waited
        # longer is read alone, since its block would have to be held for as long.
        stop = int(span.detail.positions[-1]) + 1
        size = min(max(self.upstream.order.reach, 1), stop)
        recent = Span(span.epoch, stop - size, size, None)
        with results.loading(min(results.share, len(rows) / span.size)):
            return self.upstream.needs(seed, [recent], range(size), results)

    def _planned(self, span: Span[Members], positions: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.upstream.survey(self._whole_epoch(span), positions, load)

    def _read(self, span: Span[Members], positions: Rows, load: LoadContext) -> Iterator[Sample]:
        """Loads these positions. For an excluded one, it would give a record of any key."""
        return self.upstream.load(self._whole_epoch(span), positions, load)

    def _load(self, span: Span[Members], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        if load.excluded:
            samples = self._substituted(span, rows, load)
        else:
            samples = self._read(span, span.detail.positions[rows].tolist(), load)
        return run_each(ops_in_group(self.ops, partial(self._peers, span)), samples, load)

    def _peers(self, span: Span[Members], first: int, load: LoadContext) -> Iterator[Sample]:
        batches = self._batches(load.seed, span.epoch)
        positions = batches.with_key(batches.codes[span.start])
        for number in range(first, first + len(positions)):
            own = [int(positions[number % len(positions)])]
            if not load.excludes(next(self._planned(span, own, load)).records):
                yield from self._read(span, own, load)

    def _substituted(self, span: Span[Members], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The rows, with others of the batch in place of excluded ones, under their own draws."""
        planned = self._planned(span, span.detail.positions.tolist(), load)
        records = [sample.records for sample in planned]
        sound = {row for row, own in enumerate(records) if not load.excludes(own)}
        others = list(rows)
        if sound:
            for place, row in enumerate(rows):
                if row not in sound:
                    tried = round_from(range(span.size), records[row], span.epoch, load)
                    others[place] = next(other for other in tried if other in sound)
        elif self.last.remainder == "pad":
            load = replace(load, excluded=NOTHING)  # The batch marks all its rows invalid.
        else:
            raise no_substitute(records[rows[0]], load)
        samples = self._read(span, span.detail.positions[others].tolist(), load)
        for sample, row, other in zip(samples, rows, others, strict=True):
            own_path = (*sample.draw_path, int(span.detail.positions[row]))
            yield sample if row == other else replace(sample, draw_path=own_path)

    def _survey(self, span: Span[Members], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        samples = self._planned(span, span.detail.positions[rows].tolist(), load)
        return survey_each(self.ops, samples, load)
