"""Cuts a stream into steps, and turns this host's rows of each into a batch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.errors import PipelineError, SampleError, StateError
from functional_loader.pipeline.collate import Mismatch, Padded, column_for
from functional_loader.pipeline.draws import entropy, with_seeded_globals
from functional_loader.pipeline.load import FAILURES, Load, Visit, run
from functional_loader.pipeline.node import Node, Rows, Stream
from functional_loader.pipeline.site import WHOLE, Shard, Site
from functional_loader.pipeline.stage import Stage
from functional_loader.pipeline.tasks import Planning, Span, Walk, total
from functional_loader.tensors import Array


class Layout(NamedTuple):
    """This host's rows of a batch, as items of its spans."""

    rows: Rows
    valid: Array | None = None


class Batches(Node):
    what = "batch, since it acts on samples. Put it above."
    shard: Shard | None = None
    _parts: tuple[int, ...] = (0,)

    def __init__(
        self,
        site: Site,
        stream: Stream,
        size: int,
        remainder: str,
        collate: Callable[[list[Any]], Any] | None = None,
        seed_globals: bool = False,
    ) -> None:
        self.site, self.stream, self.size, self.remainder = site, stream, size, remainder
        self.collate, self._seed_globals = collate, seed_globals
        self.partition, self.window = stream.partition, stream.window
        self._least = size if remainder == "drop" else 1

    def as_batches(self) -> "Batches":
        return self

    def members(self) -> Iterator[Any]:
        return self.stream.members()

    def sizes(self) -> Iterable[int]:
        return [self.size]

    def sharded(self, site: Site, parts: tuple[int, ...], count: int) -> Node:
        if self.shard or not all(op.passive for op in self.ops):
            return super().sharded(site, parts, count)
        called = f"shard({parts[0]}, {count}) cannot split"
        if self.partition.count > 1 and count > 1:
            raise PipelineError(f"{called} a partition, which is one host's already. Use one.")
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
        return self.but(shard=Shard(parts[0], count), _parts=parts)

    @property
    def steps_per_epoch(self) -> int | None:
        length = self.stream.length
        return None if length is None else self._steps_in(length)

    def _steps_in(self, samples: int) -> int:
        return (samples + self.size - self._least) // self.size

    def check_not_empty(self) -> None:
        if self.steps_per_epoch == 0:
            raise self._empty(self.stream.length or 0)

    def _empty(self, samples: int) -> PipelineError:
        why = self.stream.why_empty()
        if samples:
            why = (
                f'its {samples} samples do not fill batch({self.size}, remainder="drop"). '
                "Use a smaller batch, or another remainder"
            )
        return PipelineError(f"The pipeline's epoch is empty: {why}.")

    def plan(self, walk: Walk, epoch: int, cursor: int) -> Planning[tuple[list[Span], int, int]]:
        """The spans of the next batch, and the epoch and the cursor after it."""
        stream, length = self.stream, self.stream.length
        spans: list[Span] = []
        taken = 0
        while True:
            found = []
            if length is None or length - cursor >= self._least:
                found = yield from stream.take(walk, epoch, cursor, self.size - taken)
            if (count := total(found)) >= self._least:
                spans += found
                taken += count
                cursor += count
                if taken == self.size or self.remainder != "wrap":
                    break
            elif not cursor:
                raise self._empty(count or length or 0)
            stream.restart(walk.carry)
            epoch, cursor = epoch + 1, 0

        if length is not None:
            over = length - cursor < self._least
        elif over := not stream.endless:
            ahead = walk.peek()
            over = total((yield from stream.take(ahead, epoch, cursor, self._least))) < self._least
            if over:
                walk.carry = ahead.carry
        if over:
            stream.restart(walk.carry)
            return spans, epoch + 1, 0
        return spans, epoch, cursor

    @property
    def can_jump(self) -> bool:
        return self.stream.length is not None or self.stream.can_jump

    def jump(self, walk: Walk, epoch: int, cursor: int, steps: int) -> Planning[tuple[int, int]]:
        """The epoch and the cursor after `steps` steps, by arithmetic."""
        length, size = self.stream.length, self.size
        if length is None:
            yield from self.stream.jump(walk, steps * size)
            return epoch, cursor + steps * size
        self.check_not_empty()
        passed = steps * size
        if self.remainder == "wrap":
            epochs, cursor = divmod(cursor + passed, length)
        elif steps < (left := self._steps_in(length - cursor)):
            epochs, cursor = 0, cursor + passed
        else:
            each = self._steps_in(length)
            epochs, rest = divmod(steps - left, each)
            passed = min(left * size, length - cursor) + epochs * min(each * size, length)
            epochs, cursor, passed = epochs + 1, rest * size, passed + rest * size
        yield from self.stream.jump(walk, passed)
        return epoch + epochs, cursor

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

    def load(self, spans: list[Span], load: Load) -> Any:
        rows, valid = self.layout(spans)
        batch = Visit(None, (), spans[0].epoch, spans[0].start, owned=self.collate is None)
        found: Visit | Iterable[Visit]
        if valid is not None and not valid.all():
            distinct = list(dict.fromkeys(rows))
            loaded = dict(
                zip(distinct, map(_kept, self.stream.load(spans, distinct, load)), strict=True)
            )
            found = [loaded[row] for row in rows]
        elif self.collate is None:
            found = self.stream.gather(spans, rows, load)
        else:
            found = self.stream.load(spans, rows, load)
        if isinstance(found, Visit):
            batch.sample, batch.seconds = found.sample, found.seconds
        else:
            self._collate(batch, found, len(rows), spans, load)
        if valid is not None:
            batch.sample = Padded(batch.sample, valid)
        if self.ops and run(self.ops, batch, load).error:
            raise batch.error  # type: ignore[misc]
        return batch.sample

    def _collator(self, spans: list[Span]) -> Callable[[list[Any]], Any] | None:
        return self.collate

    def _collate(
        self, batch: Visit, visits: Iterable[Visit], size: int, spans: list[Span], load: Load
    ) -> None:
        collate, column = self._collator(spans), None
        samples: list[Any] = []
        seen: list[Visit] = []
        own = 0.0
        for row, visit in enumerate(visits):
            if visit.error:
                raise visit.error
            seen.append(Visit(None, visit.records, visit.epoch, visit.position))
            started = perf_counter() if load.timed else 0.0
            try:
                if collate:
                    samples.append(trees.fresh(visit.sample))
                else:
                    column = column or column_for(visit.sample, "", size, load.host.empty)
                    column.add(row, visit.sample)
            except FAILURES as cause:
                error = self._failure(cause, visit, seen, load)
                raise error from error.__cause__
            if load.timed:
                own += perf_counter() - started
                batch.seconds += visit.seconds
        started = perf_counter() - own
        try:
            batch.sample = column.finish() if column else self._call(collate, samples, batch, load)
        except FAILURES as cause:
            error = self._failure(cause, batch, seen, load)
            raise error from error.__cause__
        if load.timed:
            batch.seconds += load.clock(self.site, started, batch.sample)

    def _call(self, collate: Any, samples: list[Any], batch: Visit, load: Load) -> Any:
        if not self._seed_globals:
            return collate(samples)
        draw = entropy(load.seed, self.site.salt, batch.epoch, batch.position, *self.shard or WHOLE)
        return with_seeded_globals(draw, lambda: collate(samples))

    def _failure(
        self, cause: BaseException, visit: Visit, seen: list[Visit], load: Load
    ) -> Exception:
        if not isinstance(cause, Mismatch):
            return load.failure(self.site, visit, cause)
        sides = cause.between(lambda row: load.describe(seen[row]))
        error = SampleError(f"stage {self.site.label!r} cannot collate: {sides}")
        error.stage, error.record = self.site.label, load.index(seen[cause.last_row])
        return error


def _kept(visit: Visit) -> Visit:
    """A map may reuse the memory of what it returned for its next sample."""
    visit.sample = trees.fresh(visit.sample)
    return visit


class Singles(Batches):
    """The steps of a pipeline without `batch`: one sample each."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(Site("", 0, "step", 0, WHOLE), stream, 1, "keep")

    def load(self, spans: list[Span], load: Load) -> Any:
        visit = next(self.stream.load(spans, range(1), load))
        if visit.error:
            raise visit.error
        return trees.fresh(visit.sample)


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Stage):
    size: int
    remainder: str = "keep"
    collate: Callable[[list[Any]], Any] | None = None
    seed_globals: bool = False
    verb = "batch"

    def build(self, above: Node, site: Site) -> Node:
        stream = above.as_stream(site)
        if self.size % stream.lanes:
            raise site.refuse(f"cannot divide {self.size} rows among {stream.lanes} lanes evenly.")
        node = Batches(site, stream, self.size, self.remainder, self.collate, self.seed_globals)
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

    def build(self, above: Node, site: Site) -> Node:
        return above.sharded(site, self.own, self.count)

    def __repr__(self) -> str:
        return f"shard({self.own[0] if len(self.own) == 1 else list(self.own)}, {self.count})"
