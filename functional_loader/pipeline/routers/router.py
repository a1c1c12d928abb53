"""What a mix, lanes and a concat share: each position goes to a part with a cursor of its own.

A subclass plans (`take`) and says where the rows of a span come from (`route`). `Router` then
finds the tasks, loads and surveys, asking each part once for all of its rows. `CyclingPart` keeps
the place of a part that goes through its own epochs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext, run_each, survey_each
from functional_loader.pipeline.node import (
    Jumps,
    Node,
    Read,
    Rows,
    difference,
    growth_advice,
    interleave,
    misplaced_shard,
)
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
from functional_loader.pipeline.readers import fetch_together
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import Shard, StageInfo


class Route(NamedTuple):
    """Where some rows of a router's span come from."""

    owners: Sequence[int]
    """The number of each row's part."""
    rows: Mapping[int, Rows]
    """For each of those parts, its rows within the spans that were taken from it."""


class Router(Node):
    """A node whose items are those of its parts. They may be samples or batches."""

    renumbers = True
    """Whether downstream stages draw by an item's position here, rather than in its part."""

    def inputs(self) -> Sequence[Node]:
        raise NotImplementedError

    def node_of(self, part: int) -> Node:
        raise NotImplementedError

    def route(self, seed: int, span: Span, rows: Rows) -> Route:
        raise NotImplementedError

    def spans_by_part(self, span: Span) -> Mapping[int, list[Span]]:
        """What `span` takes from each part. By default, that is all that its detail holds."""
        by_part: Mapping[int, list[Span]] = span.detail
        return by_part

    def with_inputs(self, change: Callable[[Node], Node]) -> Self:
        """This router, with `change` applied to each part's node."""
        raise NotImplementedError

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        if not self.has_tasks:
            return ()
        spans = self.spans_by_part(span)
        tasks: list[Task] = []
        with results.loading(self.share_of_parts(min(results.share, len(rows) / span.size))):
            for part, own in self.route(seed, span, rows).rows.items():
                tasks += self.node_of(part).needs(seed, spans[part], own, results)
        return tuple(tasks)

    def share_of_parts(self, share: float) -> float:
        """The fraction of a part's items that a host loads, if it loads `share` of the router's."""
        return share

    @cached_property
    def reads_ranges(self) -> bool:
        return any(node.reads_ranges for node in self.inputs())

    def _reads(self, seed: int, span: Span, rows: Rows) -> Iterator[Read]:
        return self._reads_of(seed, span, self.route(seed, span, rows))

    def _reads_of(self, seed: int, span: Span, route: Route) -> Iterator[Read]:
        spans = self.spans_by_part(span)
        for part, own in route.rows.items():
            node = self.node_of(part)
            if node.reads_ranges:
                yield from node.reads(seed, spans[part], own)

    def fetch_parts(self, span: Span, route: Route, load: LoadContext) -> None:
        """Fetches the parts' remote records at once. Each part alone would wait for its own."""
        if self.reads_ranges and len(route.rows) > 1:
            fetch_together(self._reads_of(load.seed, span, route), load)

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        route = self.route(load.seed, span, rows)
        self.fetch_parts(span, route, load)
        return run_each(self.ops, self._from_parts(span, rows, route, load), load)

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        route = self.route(load.seed, span, rows)
        return survey_each(self.ops, self._from_parts(span, rows, route, load, survey=True), load)

    def _from_parts(
        self, span: Span, rows: Rows, route: Route, load: LoadContext, survey: bool = False
    ) -> Iterator[Sample]:
        spans = self.spans_by_part(span)
        by_part = {}
        for part, own in route.rows.items():
            node = self.node_of(part)
            read = node.survey if survey else node.load
            by_part[part] = read(spans[part], own, load)
        samples = interleave(route.owners, by_part)
        if not self.renumbers:
            yield from samples
            return
        for row, sample in zip(rows, samples, strict=True):
            sample.epoch, sample.position, sample.draw_path = span.epoch, span.start + row, ()
            yield sample

    # Where the parts give batches. All of them then do, and are sharded alike.

    @cached_property
    def gives_batches(self) -> bool:
        return self.node_of(0).gives_batches

    @property
    def shard(self) -> Shard | None:
        return self.node_of(0).shard if self.gives_batches else None

    @property
    def own_shards(self) -> tuple[int, ...]:
        return self.node_of(0).own_shards

    def origin(self, span: Span) -> tuple[Node, list[Span]]:
        # The span is one batch, so it comes from one part.
        ((part, spans),) = self.spans_by_part(span).items()
        return self.node_of(part).origin(spans[0])

    def check_divides(self, count: int, called: str) -> None:
        for node in self.inputs():
            node.check_divides(count, called)

    def sharded(self, info: StageInfo, own_shards: tuple[int, ...], count: int) -> Self:
        if self.shard or not all(op.passive for op in self.ops):
            raise misplaced_shard(info)
        return self.with_inputs(lambda node: node.sharded(info, own_shards, count))


_JUMP_STRIDE = 8192
"""How many items to plan at a time, when skipping over a part that cannot jump."""
_EMPTY_LANE_EPOCHS = 64
"""A lane gets other records in each epoch, so a few of its epochs in a row may well be empty."""


class PartPlace(NamedTuple):
    """A cycling part's entry in the carry."""

    fingerprint: int
    epoch: int
    cursor: int
    share: int
    """Its weight, out of `mixture.TICKETS`, when the latest window downstream of the mix opened."""


@dataclass(frozen=True, eq=False)
class CyclingPart:
    """A part of a mix, or a lane: a node that begins its next epoch whenever one ends."""

    name: str
    key: str
    """Its branch, which is also the name of its entry in the carry."""
    node: Node
    fingerprint: Callable[[], int]
    """Computed on demand, since workers build the part too and never need it."""
    in_lane: bool = False

    def empty(self) -> PipelineError:
        """The error for a part that gives nothing. Only a mix's part has a slash in its branch."""
        what = f"The mix's part {self.name!r}" if "/" in self.key else self.name.capitalize()
        advice = " Use fewer lanes." if self.in_lane else ""
        return PipelineError(f"{what} is empty: {self.node.why_empty()}.{advice}")

    def place(self, carry: Entries) -> PartPlace:
        return PartPlace(*carry[self.key])

    def move(self, carry: Entries, **changes: int) -> None:
        carry[self.key] = tuple(self.place(carry)._replace(**changes))

    def admit(self, carry: Entries, adopt: bool) -> None:
        """Checks the part's entries. A part that the state does not know starts afresh."""
        adopt = adopt or self.key not in carry
        own = self.fingerprint()
        place = PartPlace(*entry(carry, self.key, (own, 0, 0, 0), adopt))
        if place.fingerprint != own and not adopt:
            raise StateMismatch(
                f"In the mix's part {self.name!r}, the state comes from "
                f"{difference(place.fingerprint, own)}. {growth_advice(place.fingerprint, own)}"
                "Give the part a new name to start it afresh, or keep its place with "
                "pipeline.adopt(state, inexact=True)."
            )
        self.move(carry, fingerprint=own, cursor=self.node.admit(carry, place.cursor, adopt))

    @cached_property
    def _indexed_length(self) -> int:
        """The part's length, or 0 if it is not indexed, which turns `take_at_once` off."""
        return self.node.length if isinstance(self.node, IndexedNode) else 0

    def take_at_once(self, carry: Entries, count: int) -> list[Span] | None:
        """A faster `take` for an indexed part in the middle of its epoch. Otherwise `None`."""
        fingerprint, epoch, cursor, share = carry[self.key]
        if cursor + count >= self._indexed_length or self.node.grown in carry:
            return None
        carry[self.key] = fingerprint, epoch, cursor + count, share
        return [Span(epoch, cursor, count, None)]

    def take(self, context: PlanContext, count: int) -> Planning[list[Span]]:
        """Exactly `count` items, from as many of the part's epochs as that takes."""
        fingerprint, epoch, cursor, share = context.carry[self.key]
        spans: list[Span] = []
        empty_epochs = 0
        while count:
            found = yield from self.node.take(context, epoch, cursor, count)
            spans += found
            cursor += self.node.passed(found)
            count -= total(found)
            if count or cursor == self.node.length:  # The part's epoch has ended.
                empty_epochs = 0 if cursor else empty_epochs + 1
                if empty_epochs > (_EMPTY_LANE_EPOCHS if self.in_lane else 0):
                    raise self.empty()
                self.node.restart(context.carry)
                epoch, cursor = epoch + 1, 0
        context.carry[self.key] = fingerprint, epoch, cursor, share
        return spans

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        """Moves the carry past `count` items."""
        # Where the data has grown, epochs differ in length.
        if not isinstance(self.node, Jumps) or self.node.grown in context.carry:
            for start in range(0, count, _JUMP_STRIDE):
                context.results.forget()
                yield from self.take(context, min(_JUMP_STRIDE, count - start))
            return
        place = self.place(context.carry)
        epochs, cursor = 0, place.cursor + count
        if self.node.length:
            epochs, cursor = divmod(cursor, self.node.length)
        self.move(context.carry, epoch=place.epoch + epochs, cursor=cursor)
        yield from self.node.jump(context, count)
