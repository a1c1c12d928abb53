"""The node that cuts its input into batches, picks this host's rows of each, and collates them.

A batch is an ordinary item, so a mix, a slice or another `batch` can take from this node. It then
keeps its place in its input in the carry. The last batch node of a pipeline is driven by `Program`,
and its place is the state's own epoch and cursor.

The last batch of an epoch leads to `(epoch + 1, 0)`. Where only the data can tell that a batch is
the last, planning looks one batch ahead.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Self, TypeAlias

from functional_loader._util import trees
from functional_loader.errors import EmptyEpoch, LoaderError, PipelineError, SampleError
from functional_loader.order.epochs import EpochSteps
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.batches.collator import (
    Collate,
    collate_columns,
    collate_into,
    is_built_in,
)
from functional_loader.pipeline.batches.microbatches import in_microbatches
from functional_loader.pipeline.batches.rows import OwnRows, items_at, own_slots, with_filler
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext, run_each
from functional_loader.pipeline.node import Jumps, Node, Rows, misplaced_shard
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    entry,
    total,
)
from functional_loader.pipeline.sample import Address, Sample, kept
from functional_loader.pipeline.site import WHOLE, Shard, StageInfo
from functional_loader.pipeline.windows.window_node import FILLER, GroupOp

BatchSpan: TypeAlias = Span[list[Span]]
"""One batch as an item. Its detail is the spans of the input that make the batch."""


class Balanced(list[Span]):
    """The spans of a balanced batch. Only the planner can tell its order, so that goes along."""

    slots: Rows
    """The slots whose items are this host's rows."""


@dataclass(eq=False, repr=False)
class BatchNode(Node):
    """Batches of the items of `samples`.

    Methods that take `spans` describe one batch by the spans of `samples` that make it.
    """

    samples: Node
    size: int
    remainder: str
    info: StageInfo
    collate: Collate | None = None
    seed_globals: bool = False
    shard: Shard | None = None
    own_shards: tuple[int, ...] = (0,)
    group_sizes: Sequence[int] = ()
    """Where a window sorts samples into batches: the sizes that a full one can have. `size` is
    then 1, since the window gives a whole group whenever it is asked for a sample."""
    group_collate: Callable[[Any, list[Any]], Any] | None = None
    """Replaces `collate` where collating depends on the group's key, which it is given first."""
    collates: bool = True
    """False for the steps of a pipeline that does not end in `batch`: each is one item as it is."""
    cycles: bool = False
    """Whether its batches run on from one epoch of `samples` into the next, as a mix needs."""
    is_nested: bool = False
    """Whether a slice or another `batch` counts its batches, epoch by epoch."""
    microbatches: int | None = None
    """The size of a first axis that the batch's rows are divided along, if it has one."""
    lane_count: int = 1
    """How many lanes each give an equal share of a batch's rows."""
    balance: Callable[["BatchNode", int, list[Span], Rows, int], Rows] | None = None
    """Says which slots' items move into this host's slots. See `stages/balance.py`."""

    what = "batch, since it acts on samples. Put it upstream of the batch."

    def __post_init__(self) -> None:
        self._fewest_rows = self.size if self.remainder == "drop" else 1
        length = self.samples.length
        self.arithmetic = None if length is None else EpochSteps(length, self.size, self.remainder)
        self.endless = self.cycles or self.samples.endless
        self.uneven = self.samples.uneven and not self.cycles
        if self.arithmetic and self.arithmetic.regular and not self.cycles:
            self.length = self.steps_per_epoch

    def inputs(self) -> Sequence[Node]:
        return [self.samples]

    @property
    def gives_batches(self) -> bool:
        return self.collates or self.samples.gives_batches

    @property
    def is_plain(self) -> bool:
        """Whether each batch is simply the next `size` items, collated."""
        return self.collates and not self.group_sizes

    def may_end_short(self, multiple: int) -> bool:
        """Whether the rows of an epoch's last batch may not be a multiple of `multiple`."""
        if self.remainder != "keep" or self.samples.endless:
            return False
        return self.samples.length is None or self.samples.length % multiple > 0

    def makers(self) -> list["BatchNode"]:
        """The nodes that collate its batches: itself or, in a mix of batches, the parts."""
        return _makers(self)

    @property
    def window(self) -> int | None:
        return self.samples.window

    def layouts(self) -> list[int]:
        # A cursor that counts these batches would mean another place if their size changed.
        own = [self.size] if self.is_nested else []
        return [*self.samples.layouts(), *own]

    @property
    def steps_per_epoch(self) -> int | None:
        return self.arithmetic.steps_until(0, 1) if self.arithmetic else None

    def why_empty(self) -> str:
        return self.samples.why_empty()

    def check_not_empty(self) -> None:
        if self.steps_per_epoch == 0:
            raise self._empty_epoch(self.samples.length or 0)

    def _empty_epoch(self, count: int) -> EmptyEpoch:
        why = self.why_empty()
        if count:
            items = "batches" if self.samples.gives_batches else "samples"
            why = (
                f'its {count} {items} do not fill batch({self.size}, remainder="drop"). '
                "Use a smaller batch, or another remainder"
            )
        return EmptyEpoch(f"The pipeline's epoch is empty: {why}.")

    # Planning

    def plan(
        self, context: PlanContext, epoch: int, cursor: int, this_epoch_only: bool = False
    ) -> Planning[tuple[list[Span], int, int]]:
        """The spans of the next batch, and the epoch and the cursor in `samples` after it.

        If the epoch has no batch left, it is the next epoch's first, or with `this_epoch_only`
        there are no spans.
        """
        cutting = self._cut(context, epoch, cursor, this_epoch_only)
        return self._balanced(cutting, context.seed) if self.balance else cutting

    def _balanced(
        self, cutting: Planning[tuple[list[Span], int, int]], seed: int
    ) -> Planning[tuple[list[Span], int, int]]:
        assert self.balance
        spans, epoch, cursor = yield from cutting
        balanced = Balanced(spans)
        if spans:
            size = self._global_rows(spans)
            balanced.slots = self.balance(self, seed, spans, self._own_slots(size), size)
        return balanced, epoch, cursor

    def _cut(
        self, context: PlanContext, epoch: int, cursor: int, this_epoch_only: bool = False
    ) -> Planning[tuple[list[Span], int, int]]:
        """As `plan`, without deciding the order of the rows."""
        samples, length = self.samples, self.samples.length
        spans: list[Span] = []
        taken = 0
        while True:
            found = []
            if length is None or length - cursor >= self._fewest_rows:
                found = yield from samples.take(context, epoch, cursor, self.size - taken)
            count = len(found) if samples.counts_groups else total(found)
            if count >= self._fewest_rows:
                spans += found
                taken += count
                cursor += count if samples.counts_groups else samples.passed(found)
                if taken == self.size or self.remainder != "wrap":
                    break
            elif not cursor:
                raise self._empty_epoch(count or length or 0)
            samples.restart(context.carry)
            epoch, cursor = epoch + 1, 0
            if this_epoch_only and not spans:
                return spans, epoch, cursor

        if length is not None:
            is_last = length - cursor < self._fewest_rows
        elif samples.endless:
            is_last = False
        else:
            is_last = yield from self._runs_out(context, epoch, cursor)
        if is_last:
            samples.restart(context.carry)
            return spans, epoch + 1, 0
        return spans, epoch, cursor

    def _runs_out(self, context: PlanContext, epoch: int, cursor: int) -> Planning[bool]:
        """Whether the epoch has no further batch. If so, the carry moves past what is dropped."""
        ahead = replace(context, carry=dict(context.carry))
        try:
            left = yield from self.samples.take(ahead, epoch, cursor, self._fewest_rows)
        except LoaderError as error:
            if verdict(error).transient:
                # Another host may not meet this transient error, and the states would then differ.
                raise
            return False  # More samples may follow the failure, which the next step raises.
        runs_out = total(left) < self._fewest_rows
        if runs_out:
            context.carry.update(ahead.carry)
        return runs_out

    def skip(
        self, context: PlanContext, epoch: int, cursor: int, steps: int
    ) -> Planning[tuple[int, int]]:
        """The epoch and the cursor after `steps` batches, by arithmetic where that is possible."""
        samples = self.samples
        # `jump` is told only a count, and batches that end with their epoch need the place too.
        needs_place = isinstance(samples, BatchNode) and not samples.endless
        needs_place |= samples.counts_groups and not self.arithmetic
        if not steps or needs_place or not isinstance(samples, Jumps):
            for _ in range(steps):
                context.results.forget()
                _, epoch, cursor = yield from self._cut(context, epoch, cursor)
            return epoch, cursor
        self.check_not_empty()
        if self.arithmetic:
            epochs, cursor, drawn = self.arithmetic.after(cursor, steps)
        else:
            epochs, drawn = 0, steps * self.size
            cursor += drawn
        yield from samples.jump(context, drawn)
        return epoch + epochs, cursor

    # Batches as the items that another node takes

    @cached_property
    def entry_name(self) -> str:
        """The entry of the carry that holds its epoch and its cursor in `samples`."""
        name = self.info.entry("batch")
        while name in self.samples.entries:
            name += "+"
        return name

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        own_epoch, own_cursor = entry(carry, self.entry_name, (0, 0), adopt)
        carry[self.entry_name] = own_epoch, self.samples.admit(carry, own_cursor, adopt)
        return super().admit(carry, cursor, adopt)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[BatchSpan]]:
        own_epoch, own_cursor = context.carry[self.entry_name]
        if own_epoch < epoch and not self.cycles:
            # A downstream stage ended the epoch early. `restart` cannot handle that, since it is
            # not told the epoch, and a wrapped batch may have begun the new one already.
            self.samples.restart(context.carry)
            own_epoch, own_cursor = epoch, 0
        batches: list[BatchSpan] = []
        while len(batches) < count:
            # Every epoch has a first batch, even if the last one wrapped past all of that epoch.
            is_first = cursor + len(batches) == 0
            if own_epoch > epoch and not is_first and not self.cycles:
                break
            spans, own_epoch, own_cursor = yield from self.plan(
                context, own_epoch, own_cursor, this_epoch_only=not self.cycles
            )
            if spans:
                batches.append(Span(epoch, cursor + len(batches), 1, spans))
        context.carry[self.entry_name] = own_epoch, own_cursor
        return batches

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        epoch, cursor = context.carry[self.entry_name]
        context.carry[self.entry_name] = yield from self.skip(context, epoch, cursor, count)

    def _needs(self, seed: int, span: BatchSpan, rows: Rows, results: Results) -> tuple[Task, ...]:
        node, spans = self.resolve(span.detail)
        return node.batch_needs(seed, spans, results)

    def _load(self, span: BatchSpan, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        for _ in rows:
            try:
                batch = self._batch(span.detail, load)
            except LoaderError as error:
                batch = Sample(None, (), span.epoch, span.start, error=error)
            yield batch

    def _survey(self, span: BatchSpan, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        node, spans = self.resolve(span.detail)
        own, valid = node.own_rows(spans)
        records: list[Address] = []
        for row, sample in enumerate(node.samples.survey(spans, own, load)):
            if valid is None or valid[row]:
                records += sample.records
        for _ in rows:
            yield Sample(None, tuple(records), span.epoch, span.start)

    def origin(self, span: BatchSpan) -> tuple[Node, list[Span]]:
        return self.resolve(span.detail)

    def resolve(self, spans: list[Span]) -> tuple["BatchNode", list[Span]]:
        """The node that collates this batch, and its spans. In a mix of batches, it is a part."""
        if self.collates or not self.samples.gives_batches:
            return self, spans
        node, own = self.samples.origin(spans[0])
        assert isinstance(node, BatchNode)
        return node, own

    # This host's rows

    def sharded(self, info: StageInfo, own_shards: tuple[int, ...], count: int) -> Self:
        if self.shard or not all(op.passive for op in self.ops):
            raise misplaced_shard(info)
        if self.collates:
            called = f"shard({own_shards[0]}, {count}) cannot split"
            if self.partition.count > 1 and count > 1:
                raise PipelineError(
                    f"{called} a partition, which is one host's already. Use one of the two."
                )
            self.check_divides(count, called)
            samples = self.samples.for_shard(own_shards, count)
        else:
            samples = self.samples.sharded(info, own_shards, count)
        return replace(
            self, samples=samples, shard=Shard(own_shards[0], count), own_shards=own_shards
        )

    def check_divides(self, count: int, called: str) -> None:
        if not self.collates:
            self.samples.check_divides(count, called)
            return
        if count > 1 and self.remainder == "keep" and self.group_sizes:
            raise PipelineError(
                f'{called} a group\'s short batches. Use remainder="pad" or "drop".'
            )
        if self._skips_rows and self.remainder != "pad" and count > 1:
            raise PipelineError(
                f'{called} groups from which on_error("skip") takes rows. Use '
                'on_error("replace"), or remainder="pad".'
            )
        multiple = count * (self.microbatches or 1)
        of_microbatches = f", microbatches={self.microbatches}" if self.microbatches else ""
        for size in self.group_sizes or [self.size]:
            if over := size % multiple:
                nearest = [str(n) for n in (size - over, size - over + multiple) if n]
                raise PipelineError(
                    f"{called} batch({size}{of_microbatches}): {size} is not a multiple of "
                    f"{multiple}. Use a batch size of {' or '.join(nearest)}."
                )
        if count > 1 and self.may_end_short(multiple):
            raise PipelineError(
                f"{called} an epoch's last batch, whose size may not be a multiple of {multiple}. "
                'Use remainder="drop", "wrap" or "pad".'
            )

    def _global_rows(self, spans: list[Span]) -> int:
        """The batch's rows over all hosts, filler included."""
        return self.full_size(spans) if self.remainder == "pad" else total(spans)

    def full_size(self, spans: list[Span]) -> int:
        """The rows that the batch would have over all hosts, if it were not short."""
        return int(spans[0].detail.group.size) if self.group_sizes else self.size

    def count_rows(self, spans: list[Span]) -> int:
        """How many rows this host's batch has, filler included."""
        rows = self._global_rows(spans)
        return rows // self.shard.count * len(self.own_shards) if self.shard else rows

    def own_rows(self, spans: list[Span]) -> OwnRows:
        """This host's rows, microbatch after microbatch. `rows.py` explains their order."""
        size, lanes = self._global_rows(spans), self.samples.lanes
        slots = spans.slots if isinstance(spans, Balanced) else self._own_slots(size)
        items = items_at(slots, spans, size, lanes) if lanes > 1 else slots
        return with_filler(items, spans, size, lanes) if self.remainder == "pad" else OwnRows(items)

    def _own_slots(self, size: int) -> Rows:
        if not self.shard and not self.microbatches:
            return range(size)
        shards = self.shard.count if self.shard else 1
        return own_slots(size, self.microbatches or 1, self.lane_count, self.own_shards, shards)

    def batch_needs(self, seed: int, spans: list[Span], results: Results) -> tuple[Task, ...]:
        """The tasks whose results this host's rows are loaded from."""
        if not self.samples.has_tasks:
            return ()
        return self.samples.needs(seed, spans, self.own_rows(spans).rows, results)

    # Loading

    def value(self, spans: list[Span], load: LoadContext) -> Any:
        """The batch as the caller gets it: in memory that nothing else will change."""
        batch = self._batch(spans, load)
        if batch.error:
            raise batch.error
        if self.gives_batches and (batch.owned or load.workspace.copies_batches):
            return batch.value
        return trees.fresh(batch.value)  # User code may go on using the memory that it returned.

    def _batch(self, spans: list[Span], load: LoadContext) -> Sample:
        if not self.collates:
            return next(self.samples.load(spans, range(1), load))
        return next(run_each(self.ops, self._before_maps(spans, load), load))

    def _before_maps(self, spans: list[Span], load: LoadContext) -> Iterator[Sample]:
        """Yields the one batch. It is lazy so that a downstream `profile` stage can time it."""
        rows, valid = self.own_rows(spans)
        if not self._skips_rows and (valid is None or valid.all()):
            work = partial(self._gathered, spans, rows, load)
        else:
            # Filler repeats a row, which must not be loaded a second time.
            distinct = list(dict.fromkeys(rows))
            found = map(kept, self.samples.load(spans, distinct, load))
            by_row = dict(zip(distinct, found, strict=True))
            samples = [by_row[row] for row in rows]
            if valid is not None:
                valid &= [sample.valid != FILLER for sample in samples]
            else:
                samples = _without_skipped(samples)
            work = partial(self.collated, samples, len(samples), spans, load)
        batch = load.call(self.info, work)
        if valid is not None:
            if load.excluded:  # Such rows hold substitutes, which an evaluation must not count.
                planned = self.samples.survey(spans, rows, load)
                valid &= [not load.excludes(sample.records) for sample in planned]
            batch.value = Padded(batch.value, valid)
        if self.microbatches:
            batch.value = in_microbatches(batch.value, len(rows), self.microbatches)
        yield batch

    @cached_property
    def _skips_rows(self) -> bool:
        """Whether `on_error("skip")` stands between a `group` and this node."""
        return any(isinstance(op, GroupOp) and op.skips_rows for op in self.samples.ops)

    def _gathered(self, spans: list[Span], rows: Rows, load: LoadContext) -> Sample:
        """Collates whole columns if the input has them and no user's collator needs the rows."""
        if load.loaded:
            return self.collated(load.loaded, len(rows), spans, load)
        if not load.excluded and is_built_in(self.collate):
            samples = self.samples.gather(spans, rows, load)
            first = next(samples)
            if not first.rows:
                return self.collated(chain([first], samples), len(rows), spans, load)
            value = collate_columns(first.value, self.collate)
            if value is not None:
                return Sample(value, (), spans[0].epoch, spans[0].start, owned=True)
        return self.collated(self.samples.load(spans, rows, load), len(rows), spans, load)

    def collated(
        self, samples: Iterable[Sample], size: int, spans: list[Span], load: LoadContext
    ) -> Sample:
        """The batch of these `size` samples, before any map and without its `Padded`."""
        batch = Sample(None, (), spans[0].epoch, spans[0].start, owned=is_built_in(self.collate))
        collate = self.collate
        if self.group_collate:
            collate = partial(self.group_collate, spans[0].detail.group.key)
        if collate is not None:
            place = batch.epoch, batch.position, *(self.shard or WHOLE)
            collate = partial(load.call_user, self.info, place, collate)
        collate_into(batch, samples, size, collate, self.info, load)
        return batch


def _makers(node: Node) -> list[BatchNode]:
    if isinstance(node, BatchNode) and node.collates:
        return [node]
    if not node.gives_batches:
        return []
    return [maker for upstream in node.inputs() for maker in _makers(upstream)]


def _without_skipped(samples: list[Sample]) -> list[Sample]:
    """The samples of a group that `on_error("skip")` has not marked as filler."""
    left = [sample for sample in samples if sample.error or sample.valid != FILLER]
    if not left:
        raise SampleError(
            'on_error("skip") has left no row of a group\'s batch. Use on_error("replace"), or '
            'remainder="pad".'
        )
    return left
