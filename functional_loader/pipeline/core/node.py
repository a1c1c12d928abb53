"""What stages build: nodes, which plan and load. A node is never changed once it is built.

A stage asks the node above it for what it needs, and a node that cannot give it refuses with
advice. So each rule of composition lives with the node that it concerns.
"""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from functional_loader.pipeline.core.load import LoadContext, Op, Sample
from functional_loader.pipeline.core.plan import Entries, PlanContext, Planning, Results, Span, Task
from functional_loader.pipeline.core.site import WHOLE, Shard, StageInfo
from functional_loader.state import damaged

if TYPE_CHECKING:
    from functional_loader.pipeline.batching.node import BatchNode
    from functional_loader.pipeline.indexed.node import IndexedNode
    from functional_loader.pipeline.windows.outputs import WindowStep

Rows: TypeAlias = Sequence[int]
"""Which items of some spans are wanted, counted from the first span's start."""


class Node:
    what: str
    """Completes "cannot follow ...", with advice."""
    partition: Shard = WHOLE
    window: int | None = None
    ops: tuple[Op, ...] = ()

    def but(self, **changes: Any) -> Self:
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def each(self, op: Op) -> "Node":
        return self.but(ops=(*self.ops, op))

    def as_stream(self, site: StageInfo) -> "SampleNode":
        raise site.refuse(f"cannot follow {self.what}")

    def as_indexed(self, site: StageInfo) -> "IndexedNode":
        raise site.refuse(f"cannot follow {self.what}")

    def shuffled(self, site: StageInfo, blocks: int | None, lanes: int) -> "Node":
        raise site.refuse(f"cannot follow {self.what}")

    def warn_if_thrashing(self) -> None:
        """For a node that is about to be shuffled in full."""

    def as_batches(self) -> "BatchNode":
        """The node that cuts the steps."""
        raise NotImplementedError

    def sharded(self, site: StageInfo, parts: tuple[int, ...], count: int) -> "Node":
        raise site.refuse("must stand directly after batch or bucket, whose rows it divides.")

    def members(self) -> Iterator[Any]:
        """Everything beneath this node that computes tasks or names records."""
        raise NotImplementedError

    def layouts(self) -> list[int]:
        """A digest of the storage blocks of each block shuffle, since they decide its order."""
        return []


class SampleNode(Node):
    """Samples, epoch after epoch. Its owner keeps the epoch and the cursor; it keeps the carry."""

    length: int | None = None
    """Samples in an epoch, where the plan alone can tell."""
    endless = False
    uneven = False
    """Whether another host's epoch may have another length."""
    lanes = 1
    has_needs = False
    can_jump = False
    """Whether `jump` works although an epoch never ends."""
    plannable = False
    """Whether `take` never waits, so that windows can be cut from it."""
    scheduled = False
    """Whether it is, or holds, a mix whose weights change on the way."""

    def take(self, walk: PlanContext, epoch: int, cursor: int, count: int) -> Planning[list[Span]]:
        """The next `count` items, or fewer where the epoch ends."""
        raise NotImplementedError

    def jump(self, walk: PlanContext, count: int) -> Planning[None]:
        """Moves the carry past `count` items. Only for a stream with a length or `can_jump`."""
        yield from ()

    def restart(self, carry: Entries) -> None:
        """Readies the carry for a new epoch."""

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        """Checks this stream's part of a state or, to adopt it, mends it. Returns the cursor."""
        if self.length is None or cursor <= self.length:
            return cursor
        if adopt:
            return self.length
        raise damaged(f"its cursor, {cursor}, lies past the {self.length} samples of an epoch")

    def needs(self, seed: int, spans: list[Span], rows: Rows, results: Results) -> tuple[Task, ...]:
        """The tasks whose results `load` uses."""
        if len(spans) == 1:
            return self._needs(seed, spans[0], rows, results)
        found = (self._needs(seed, spans[n], own, results) for n, own in _divide(spans, rows)[1])
        return tuple({task.key: task for tasks in found for task in tasks}.values())

    def load(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The samples in these rows, each loaded only when it is asked for."""
        return _across(self._load, spans, rows, load)

    def survey(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The same visits with nothing read. Their samples are lengths, once `measured`."""
        return _across(self._survey, spans, rows, load)

    def gather(self, spans: list[Span], rows: Rows, load: LoadContext) -> Sample | Iterator[Sample]:
        """The rows as one collated visit, if they can be read that way, or else as `load`."""
        return self.load(spans, rows, load)

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        raise NotImplementedError

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError

    def why_empty(self) -> str:
        return "it has no records"

    def as_stream(self, site: StageInfo) -> "SampleNode":
        return self

    def as_batches(self) -> "BatchNode":
        from functional_loader.pipeline.batching.node import Singles

        return Singles(self)

    def through(self, step: "WindowStep") -> "SampleNode":
        """This stream, with a data-dependent stage below it."""
        return self._windows(step.site).through(step)

    def partitioned(self, site: StageInfo, partition: Shard) -> "SampleNode":
        return self._windows(site).partitioned(site, partition)

    def _windows(self, site: StageInfo) -> "SampleNode":
        from functional_loader.pipeline.windows.node import WindowNode
        from functional_loader.pipeline.windows.range_feed import RangeFeed

        return WindowNode(site, RangeFeed(site, self.under_windows(site)))

    def under_windows(self, site: StageInfo) -> "SampleNode":
        """This stream, ready to have windows cut from it."""
        raise NotImplementedError

    def pin(self, carry: Entries) -> int | None:
        """Notes in the carry the weights for a new window. Returns how long they hold."""
        return None

    def honours_pins(self, carry: Entries) -> bool:
        """Whether the open window can still be cut as it was."""
        return True

    def measured(self, site: StageInfo, lengths: Any) -> "SampleNode":
        """This stream, with `survey` giving the lengths that the user stated."""
        raise NotImplementedError


def entry(carry: Entries, name: str, first: tuple[int, ...], adopt: bool) -> tuple[int, ...]:
    """The carry's entry `name`. To adopt a state, one that is missing or unfit becomes `first`."""
    if len(carry.get(name, ())) != len(first):
        if not adopt:
            raise damaged(f"its carry lacks the {len(first)} integers of the entry {name!r}")
        carry[name] = first
    return carry[name]


def _divide(spans: list[Span], rows: Rows) -> tuple[list[int], list[tuple[int, list[int]]]]:
    """The span of each row, and each span's own rows."""
    starts = list(accumulate((span.size for span in spans), initial=0))
    owners = [bisect_right(starts, row) - 1 for row in rows]
    own: dict[int, list[int]] = {}
    for owner, row in zip(owners, rows, strict=True):
        own.setdefault(owner, []).append(row - starts[owner])
    return owners, list(own.items())


def _across(
    visit: Callable[[Span, Rows, LoadContext], Iterator[Sample]],
    spans: list[Span],
    rows: Rows,
    load: LoadContext,
) -> Iterator[Sample]:
    if len(spans) == 1:
        return visit(spans[0], rows, load)
    owners, own = _divide(spans, rows)
    return interleave(owners, {number: visit(spans[number], r, load) for number, r in own})


def interleave(owners: Sequence[int], visits: dict[int, Iterator[Sample]]) -> Iterator[Sample]:
    return map(next, map(visits.__getitem__, owners))
