"""Picks this host's rows of each step, and loads them as a batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError, PipelineError, StateError
from functional_loader.order.epochs import EpochSteps
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.batches.collator import (
    Collate,
    collate_columns,
    collate_into,
    is_built_in,
)
from functional_loader.pipeline.draws import entropy, with_seeded_globals
from functional_loader.pipeline.failures import verdict
from functional_loader.pipeline.load import LoadContext, run_each
from functional_loader.pipeline.node import Jumps, Node, Rows, SampleNode
from functional_loader.pipeline.plan import PlanContext, Planning, Span, total
from functional_loader.pipeline.sample import Sample, kept
from functional_loader.pipeline.site import WHOLE, Shard, StageInfo

# JOINED: Cuts a node's samples into steps: integer arithmetic on the epoch and the cursor.
#
# The last batch of an epoch leads to `(epoch + 1, 0)`. Where only the data can tell that a batch is
# the last, planning looks one batch ahead.


@dataclass(eq=False, repr=False)
class Steps(Node):
    samples: SampleNode
    size: int
    remainder: str

    def __post_init__(self) -> None:
        self._least = self.size if self.remainder == "drop" else 1
        length = self.samples.length
        self.arithmetic = None if length is None else EpochSteps(length, self.size, self.remainder)

    def inputs(self) -> Sequence[Node]:
        return [self.samples]

    @property
    def window(self) -> int | None:
        return self.samples.window

    def layouts(self) -> list[int]:
        return self.samples.layouts()

    @property
    def steps_per_epoch(self) -> int | None:
        return self.arithmetic.steps_until(0, 1) if self.arithmetic else None

    def check_not_empty(self) -> None:
        if self.steps_per_epoch == 0:
            raise self._empty(self.samples.length or 0)

    def _empty(self, count: int) -> PipelineError:
        why = self.samples.why_empty()
        if count:
            why = (
                f'its {count} samples do not fill batch({self.size}, remainder="drop"). '
                "Use a smaller batch, or another remainder"
            )
        return PipelineError(f"The pipeline's epoch is empty: {why}.")

    def plan(
        self, context: PlanContext, epoch: int, cursor: int
    ) -> Planning[tuple[list[Span], int, int]]:
        """The spans of the next batch, and the epoch and the cursor after it."""
        samples, length = self.samples, self.samples.length
        spans: list[Span] = []
        taken = 0
        while True:
            found = []
            if length is None or length - cursor >= self._least:
                found = yield from samples.take(context, epoch, cursor, self.size - taken)
            if (count := total(found)) >= self._least:
                spans += found
                taken += count
                cursor += count
                if taken == self.size or self.remainder != "wrap":
                    break
            elif not cursor:
                raise self._empty(count or length or 0)
            samples.restart(context.carry)
            epoch, cursor = epoch + 1, 0

        if length is None:
            over = not samples.endless and (yield from self._runs_out(context, epoch, cursor))
        else:
            over = length - cursor < self._least
        if over:
            samples.restart(context.carry)
            return spans, epoch + 1, 0
        return spans, epoch, cursor

    def _runs_out(self, context: PlanContext, epoch: int, cursor: int) -> Planning[bool]:
        """Whether the epoch has no further batch. If so, the carry moves past what is dropped."""
        ahead = replace(context, carry=dict(context.carry))
        try:
            left = total((yield from self.samples.take(ahead, epoch, cursor, self._least)))
        except LoaderError as error:
            if verdict(error).may_pass:
                raise  # Another host may not meet it, and their states would then differ.
            return False  # Samples may hide behind a failure, which the next step raises.
        if left < self._least:
            context.carry.update(ahead.carry)
        return left < self._least

    def skip(
        self, context: PlanContext, epoch: int, cursor: int, steps: int
    ) -> Planning[tuple[int, int]]:
        """The epoch and the cursor after `steps` steps, by arithmetic where that is possible."""
        if not steps or not isinstance(self.samples, Jumps):
            for _ in range(steps):
                context.results.forget()
                _, epoch, cursor = yield from self.plan(context, epoch, cursor)
            return epoch, cursor
        self.check_not_empty()
        epochs, after, drawn = 0, cursor + steps * self.size, steps * self.size
        if self.arithmetic:
            epochs, after, drawn = self.arithmetic.after(cursor, steps)
        yield from self.samples.jump(context, drawn)
        return epoch + epochs, after


class OwnRows(NamedTuple):
    """This host's rows of a batch, as items of its spans."""

    rows: Rows
    valid: Array | None = None


@dataclass(eq=False, repr=False)
class BatchNode(Steps):
    info: StageInfo
    collate: Collate | None = None
    seed_globals: bool = False
    shard: Shard | None = None
    runs: tuple[int, ...] = (0,)
    """Which of the shard count's runs of rows are this host's. A JAX mesh may ask for several."""

    what = "batch, since it acts on samples. Put it above."

    def sizes(self) -> Iterable[int]:
        """The sizes that a full batch can have."""
        return [self.size]

    def resolve(self, spans: list[Span]) -> tuple["BatchNode", list[Span]]:
        """The node whose batch a step is, with its spans. In a mix of batches, that is a part."""
        return self, spans

    def check_shardable(self, info: StageInfo) -> None:
        if self.shard or not all(op.passive for op in self.ops):
            raise info.refuse("must stand directly after batch or bucket, whose rows it divides.")

    def sharded(self, info: StageInfo, runs: tuple[int, ...], count: int) -> "BatchNode":
        self.check_shardable(info)
        called = f"shard({runs[0]}, {count}) cannot split"
        if self.partition.count > 1 and count > 1:
            raise PipelineError(f"{called} a partition, which is one host's already. Use one.")
        self.check_divides(count, called)
        samples = self.samples.for_shard(runs, count)
        return replace(self, samples=samples, shard=Shard(runs[0], count), runs=runs)

    def check_divides(self, count: int, called: str) -> None:
        """Refuses, in a message that starts with `called`, unless all batches split evenly."""
        for size in self.sizes():
            if over := size % count:
                near = " or ".join(str(n) for n in (size - over, size - over + count) if n)
                raise PipelineError(
                    f"{called} batch({size}): {size} is not a multiple of {count}. "
                    f"Use a batch size of {near}."
                )
        length = self.samples.length
        divides = self.samples.endless or count == 1 or (length is not None and not length % count)
        if self.remainder == "keep" and not divides:
            raise PipelineError(
                f"{called} an epoch's last batch, whose size may not be a multiple of {count}. "
                'Use remainder="drop", "wrap" or "pad".'
            )

    def _full_size(self, spans: list[Span]) -> int:
        return self.size

    def count_rows(self, spans: list[Span]) -> int:
        rows = self._full_size(spans) if self.remainder == "pad" else total(spans)
        return rows // self.shard.count * len(self.runs) if self.shard else rows

    def own_rows(self, spans: list[Span]) -> OwnRows:
        count = total(spans)
        padded = self.remainder == "pad"
        slots: Rows = range(self._full_size(spans) if padded else count)
        first = 0
        if (lanes := self.samples.lanes) > 1:
            places = [np.arange(span.start, span.start + span.size) for span in spans]
            places.append(places[-1][-1] + np.arange(1, len(slots) - count + 1))
            slots = np.argsort(np.concatenate(places) % lanes, kind="stable").tolist()
            first = next(slot for slot in slots if slot < count)
        if self.shard:
            each, over = divmod(len(slots), self.shard.count)
            if over:
                raise StateError(
                    f"From this state the epoch's last batch has {len(slots)} rows, which "
                    f'{self.shard.count} shards cannot split. Use another remainder than "keep".'
                )
            own = [slots[run * each : (run + 1) * each] for run in self.runs]
            slots = own[0] if len(own) == 1 else [slot for run in own for slot in run]
        if not padded:
            return OwnRows(slots)
        valid = np.asarray(slots) < count
        return OwnRows(slots if valid.all() else np.where(valid, slots, first).tolist(), valid)

    def load(self, spans: list[Span], load: LoadContext) -> Any:
        batch = next(run_each(self.ops, self._collated(spans, load), load))
        if batch.error:
            raise batch.error
        # User code may go on using the memory that it returned.
        is_safe = batch.owned or load.workspace.copies_batches
        return batch.value if is_safe else trees.fresh(batch.value)

    def _collated(self, spans: list[Span], load: LoadContext) -> Iterator[Sample]:
        """The one batch, made lazily so that a `profile` stage below can time it."""
        rows, valid = self.own_rows(spans)
        if valid is not None and not valid.all():
            distinct = list(dict.fromkeys(rows))
            found = map(kept, self.samples.load(spans, distinct, load))
            samples = map(dict(zip(distinct, found, strict=True)).__getitem__, rows)
            work = partial(self.collated, samples, len(rows), spans, load)
        else:
            work = partial(self._gathered, spans, rows, load)
        batch = load.call(self.info, work)
        if valid is not None:
            if load.excluded:  # Such rows hold substitutes, which an evaluation must not count.
                valid &= [
                    not load.excludes(s.records) for s in self.samples.survey(spans, rows, load)
                ]
            batch.value = Padded(batch.value, valid)
        yield batch

    def _gathered(self, spans: list[Span], rows: Rows, load: LoadContext) -> Sample:
        """By columns, if the nodes above can give them and no function of the user's needs rows."""
        if load.loaded:
            return self.collated(load.loaded, len(rows), spans, load)
        if not load.excluded and is_built_in(self.collate):
            samples = self.samples.gather(spans, rows, load)
            if not (first := next(samples)).rows:
                return self.collated(chain([first], samples), len(rows), spans, load)
            if (value := collate_columns(first.value, self.collate)) is not None:
                return Sample(value, (), spans[0].epoch, spans[0].start, owned=True)
        return self.collated(self.samples.load(spans, rows, load), len(rows), spans, load)

    def collated(
        self, samples: Iterable[Sample], size: int, spans: list[Span], load: LoadContext
    ) -> Sample:
        batch = Sample(None, (), spans[0].epoch, spans[0].start, owned=is_built_in(self.collate))
        collate_into(batch, samples, size, self._collator(spans, load.seed), self.info, load)
        return batch

    def _collator(self, spans: list[Span], seed: int) -> Collate | None:
        collate = self.collate
        if collate is None or not self.seed_globals:
            return collate
        draw = entropy(seed, self.info.salt, spans[0].epoch, spans[0].start, *self.shard or WHOLE)
        return lambda samples: with_seeded_globals(draw, lambda: collate(samples))


class Singles(BatchNode):
    """The steps of a pipeline without `batch`: one sample each."""

    def load(self, spans: list[Span], load: LoadContext) -> Any:
        sample = next(self.samples.load(spans, range(1), load))
        if sample.error:
            raise sample.error
        return trees.fresh(sample.value)
