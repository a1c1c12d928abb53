"""What stages build: nodes, which plan and load.

A node is never changed once it is built, except for its caches. `stages/compose` decides which
node may follow which.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, ClassVar, Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from functional_loader._util.hashing import digest
from functional_loader.errors import PipelineError
from functional_loader.pipeline.load import LoadContext, Op, join_parts
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Summary,
    Task,
)
from functional_loader.pipeline.sample import Address, Record, Sample
from functional_loader.pipeline.site import WHOLE, Shard, StageInfo
from functional_loader.state import damaged

Rows: TypeAlias = Sequence[int]
"""Which items of some spans are wanted, counted from the first span's start."""


WEIGHTS = "weights"
"""The entry of the carry in which `reweigh` puts the shares of the pipeline's own mix."""


class Member:
    """A piece of a pipeline that tasks and addresses refer to by its `id`."""

    id: int | str
    has_tasks = True
    remote = False
    title: str | None = None
    """What errors and `explain` call it, if it is a source of records."""

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Summary]:
        raise NotImplementedError

    def record(self, index: int) -> Record:
        raise NotImplementedError

    def address(self, index: int, name: str | None) -> Address:
        """The reverse of `record`."""
        raise NotImplementedError


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    ops: tuple[Op, ...] = ()
    """The maps below it, which run on its items as they are loaded."""

    what: ClassVar[str]
    """Completes "cannot follow ...", with advice."""

    def each(self, op: Op) -> Self:
        return replace(self, ops=(*self.ops, op))

    def inputs(self) -> Sequence["Node"]:
        """The nodes directly above it."""
        return ()

    @property
    def partition(self) -> Shard:
        return min({node.partition for node in self.inputs()} - {WHOLE}, default=WHOLE)

    @property
    def gives_batches(self) -> bool:
        """Whether its items are batches. Maps, `shard`, `[:n]`, `batch` and a mix take those."""
        return False

    @property
    def shard(self) -> Shard | None:
        """The shard that its batches are divided by, if they are."""
        return None

    @property
    def runs(self) -> tuple[int, ...]:
        """Which of the `shard.count` equal runs of each batch's rows are this host's."""
        return (0,)

    @property
    def window(self) -> int | None:
        return None

    def members(self) -> Iterator[Member]:
        for node in self.inputs():
            yield from node.members()

    def layouts(self) -> list[int]:
        """A digest of the storage blocks of each block shuffle, since they decide its order."""
        return []


class SampleNode(Node):
    """Samples, epoch after epoch. Whoever takes from it keeps the epoch and the cursor."""

    length: int | None = None
    """Samples in an epoch, where the plan alone can tell."""
    endless = False
    uneven = False
    """Whether another host's epoch may have another length."""
    lanes = 1

    @cached_property
    def has_columns(self) -> bool:
        """Whether nothing acts on single samples, and all the sources can be read as columns."""
        return False

    @cached_property
    def has_tasks(self) -> bool:
        return any(member.has_tasks for member in self.members())

    @cached_property
    def entries(self) -> list[str]:
        """The names of its entries in the carry, with those of the nodes above it."""
        carry: Entries = {}
        self.admit(carry, 0, adopt=True)
        return list(carry)

    def for_shard(self, runs: tuple[int, ...], count: int) -> Self:
        """This node, for a host that gets these of the `count` runs of each batch's rows."""
        return self

    # Only for a node that gives batches

    def sharded(self, info: StageInfo, runs: tuple[int, ...], count: int) -> Self:
        """This node, giving only these of the `count` equal runs of each batch's rows."""
        raise misplaced_shard(info)

    def check_divides(self, count: int, called: str) -> None:
        """Raises, with a message that starts with `called`, unless all its batches split evenly."""

    def origin(self, span: Span) -> tuple["SampleNode", list[Span]]:
        """For a span of one batch: the node that collates it, and the spans that it collates."""
        raise NotImplementedError

    # Planning

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span]]:
        """The next `count` items, or fewer where the epoch ends."""
        raise NotImplementedError

    def restart(self, carry: Entries) -> None:
        """Readies the carry for a new epoch."""

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        """Checks this node's part of a state or, to adopt it, mends it. Returns the cursor."""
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

    def why_empty(self) -> str:
        return "it has no records"

    # Loading

    def load(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """The samples in these rows, each loaded only when it is asked for."""
        return _across(self._load, spans, rows, load)

    def gather(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """As `load`, or else one sample that holds all the rows, if they can be read as columns."""
        if len(spans) == 1:
            return self._gather(spans[0], rows, load)
        if self.has_columns:
            owners, divided = _divide(spans, rows)

            def read(number: int, _: object) -> Iterator[Sample]:
                return self._gather(spans[number], dict(divided)[number], load)

            if joined := join_parts(np.array(owners), read, spans[0].epoch, spans[0].start, load):
                return iter([joined])
        return self.load(spans, rows, load)

    def survey(self, spans: list[Span], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        """As `load`, with nothing read. Each value is the length that `lengths=` states."""
        return _across(self._survey, spans, rows, load)

    # The same for one span, which is what a subclass provides

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        raise NotImplementedError

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError

    def _gather(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.load([span], rows, load)

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        raise NotImplementedError


@runtime_checkable
class Jumps(Protocol):
    """A node that can pass over items without planning each of them."""

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        """Moves the carry past `count` items."""


@runtime_checkable
class Weighs(Protocol):
    """A node whose samples depend on weights, which the user may change at a resume."""

    def pin(self, carry: Entries) -> int | None:
        """Writes the weights for a new window to the carry. Returns how long they hold."""

    def honours_pins(self, carry: Entries) -> bool:
        """Whether the open window can still be cut as it was."""


def every_node(node: Node) -> Iterator[Node]:
    yield node
    for above in node.inputs():
        yield from every_node(above)


def misplaced_shard(info: StageInfo) -> PipelineError:
    return info.refuse("must stand directly after batch or bucket, whose rows it divides.")


def _divide(spans: list[Span], rows: Rows) -> tuple[list[int], list[tuple[int, list[int]]]]:
    """The span of each row, and each span's own rows."""
    starts = list(accumulate((span.size for span in spans), initial=0))
    owners = [bisect_right(starts, row) - 1 for row in rows]
    own: dict[int, list[int]] = {}
    for owner, row in zip(owners, rows, strict=True):
        own.setdefault(owner, []).append(row - starts[owner])
    return owners, list(own.items())


def _across(
    one: Callable[[Span, Rows, LoadContext], Iterator[Sample]],
    spans: list[Span],
    rows: Rows,
    load: LoadContext,
) -> Iterator[Sample]:
    if len(spans) == 1:
        return one(spans[0], rows, load)
    owners, own = _divide(spans, rows)
    return interleave(owners, {number: one(spans[number], r, load) for number, r in own})


def interleave(owners: Sequence[int], samples: dict[int, Iterator[Sample]]) -> Iterator[Sample]:
    return map(next, map(samples.__getitem__, owners))


# JOINED: The number by which a state knows its pipeline: half for the data, and half for the
# ordering.


_HALF = 26  # Bits. The two halves still fit the integers that any JSON reader keeps.


def fingerprint(identities: list[Any], orderings: list[Any], node: Node) -> int:
    halves = digest(identities), digest(orderings, node.window, node.layouts())
    data, order = (half % ((1 << _HALF) - 1) + 1 for half in halves)
    return data << _HALF | order


def has_other_data(found: int, expected: int) -> bool:
    return found >> _HALF != expected >> _HALF


def difference(found: int, expected: int) -> str:
    """What two fingerprints disagree about."""
    data, order = divmod(found ^ expected, 2**_HALF)
    other_data = "other data (a source's length or names differ)"
    other_order = "another ordering (an ordering stage, its settings or its blocks differ)"
    return " and ".join([other_data] * bool(data) + [other_order] * bool(order))
