"""Picks this host's rows of each step, and loads them as a batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError, StateError
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.batching.collator import Collate, collate_into
from functional_loader.pipeline.batching.padding import PadToLongest
from functional_loader.pipeline.batching.steps import Steps
from functional_loader.pipeline.core.draws import entropy
from functional_loader.pipeline.core.load import LoadContext, Sample, kept, run
from functional_loader.pipeline.core.node import Node, Rows, SampleNode
from functional_loader.pipeline.core.plan import Span, total
from functional_loader.pipeline.core.seeded_globals import with_seeded_globals
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.tensors import Array


class Layout(NamedTuple):
    """This host's rows of a batch, as items of its spans."""

    rows: Rows
    valid: Array | None = None


class BatchNode(Steps):
    what = "batch, since it acts on samples. Put it above."
    shard: Shard | None = None
    _parts: tuple[int, ...] = (0,)

    def __init__(
        self,
        site: StageInfo,
        stream: SampleNode,
        size: int,
        remainder: str,
        collate: Collate | None = None,
        seed_globals: bool = False,
    ) -> None:
        super().__init__(stream, size, remainder)
        self.site, self.collate, self._seed_globals = site, collate, seed_globals
        self._own_collate = collate is None or type(collate) is PadToLongest

    def as_batches(self) -> "BatchNode":
        return self

    def sizes(self) -> Iterable[int]:
        return [self.size]

    def sharded(self, site: StageInfo, parts: tuple[int, ...], count: int) -> Node:
        if self.shard or not all(op.passive for op in self.ops):
            return super().sharded(site, parts, count)
        called = f"shard({parts[0]}, {count}) cannot split"
        if self.partition.count > 1 and count > 1:
            raise PipelineError(f"{called} a partition, which is one host's already. Use one.")
        self.check_divides(count, called)
        return self.but(shard=Shard(parts[0], count), _parts=parts)

    def check_divides(self, count: int, called: str) -> None:
        """Refuses, in a message that starts with `called`, unless all batches split evenly."""
        for size in self.sizes():
            if over := size % count:
                near = " or ".join(str(n) for n in (size - over, size - over + count) if n)
                raise PipelineError(
                    f"{called} batch({size}): {size} is not a multiple of {count}. "
                    f"Use a batch size of {near}."
                )
        length = self.stream.length
        divides = self.stream.endless or count == 1 or (length is not None and not length % count)
        if self.remainder == "keep" and not divides:
            raise PipelineError(
                f"{called} an epoch's last batch, whose size may not be a multiple of {count}. "
                'Use remainder="drop", "wrap" or "pad".'
            )

    def _full_size(self, spans: list[Span]) -> int:
        return self.size

    def own_rows(self, spans: list[Span]) -> int:
        rows = self._full_size(spans) if self.remainder == "pad" else total(spans)
        return rows // self.shard.count * len(self._parts) if self.shard else rows

    def layout(self, spans: list[Span]) -> Layout:
        count = total(spans)
        padded = self.remainder == "pad"
        slots: Rows = range(self._full_size(spans) if padded else count)
        first = 0
        if (lanes := self.stream.lanes) > 1:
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
            own = [slots[part * each : (part + 1) * each] for part in self._parts]
            slots = own[0] if len(own) == 1 else [slot for part in own for slot in part]
        if not padded:
            return Layout(slots)
        valid = np.asarray(slots) < count
        return Layout(slots if valid.all() else np.where(valid, slots, first).tolist(), valid)

    def load(self, spans: list[Span], load: LoadContext) -> Any:
        rows, valid = self.layout(spans)
        batch = Sample(None, (), spans[0].epoch, spans[0].start, owned=self._own_collate)
        found: Sample | Iterable[Sample]
        if valid is not None and not valid.all():
            distinct = list(dict.fromkeys(rows))
            visits = map(kept, self.stream.load(spans, distinct, load))
            loaded = dict(zip(distinct, visits, strict=True))
            found = [loaded[row] for row in rows]
        elif self.collate is None:
            found = self.stream.gather(spans, rows, load)
        else:
            found = self.stream.load(spans, rows, load)
        if isinstance(found, Sample):
            batch.sample, batch.seconds = found.sample, found.seconds
        else:
            collate_into(batch, found, len(rows), self._collator(spans, load.seed), self.site, load)
        if valid is not None:
            batch.sample = Padded(batch.sample, valid)
        if self.ops:
            load.host.mark(None)
            if error := run(self.ops, batch, load).error:
                raise error
        # User code may go on using the memory that it returned.
        return (
            batch.sample if batch.owned or load.host.copies_batches else trees.fresh(batch.sample)
        )

    def _collator(self, spans: list[Span], seed: int) -> Collate | None:
        collate = self.collate
        if collate is None or not self._seed_globals:
            return collate
        draw = entropy(seed, self.site.salt, spans[0].epoch, spans[0].start, *self.shard or WHOLE)
        return lambda samples: with_seeded_globals(draw, lambda: collate(samples))


class Singles(BatchNode):
    """The steps of a pipeline without `batch`: one sample each."""

    def __init__(self, stream: SampleNode) -> None:
        super().__init__(StageInfo("", 0, "step", 0, WHOLE), stream, 1, "keep")

    def load(self, spans: list[Span], load: LoadContext) -> Any:
        visit = next(self.stream.load(spans, range(1), load))
        if visit.error:
            raise visit.error
        return trees.fresh(visit.sample)


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Stage):
    size: int
    remainder: str = "keep"
    collate: Collate | None = None
    seed_globals: bool = False
    verb = "batch"

    def build(self, above: Node, site: StageInfo) -> Node:
        stream = above.as_stream(site)
        if self.size % stream.lanes:
            raise site.refuse(f"cannot divide {self.size} rows among {stream.lanes} lanes evenly.")
        node = BatchNode(site, stream, self.size, self.remainder, self.collate, self.seed_globals)
        node.check_not_empty()
        return node

    @property
    def runs_user_code(self) -> bool:
        return self.collate is not None


@dataclass(frozen=True, eq=False, repr=False)
class ShardRows(Stage):
    """Of `count` equal runs of rows, the ones numbered `own`. A JAX mesh may ask for several."""

    own: tuple[int, ...]
    count: int
    verb = "shard"

    def build(self, above: Node, site: StageInfo) -> Node:
        return above.sharded(site, self.own, self.count)

    def __repr__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"
