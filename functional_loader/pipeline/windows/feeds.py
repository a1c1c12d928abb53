"""Feeds, which cut samples into windows and keep the open window's place in the carry.

`Feed` is what a `WindowNode` needs of one. `RangeFeed` cuts the positions of another node. The
other feed, for streams, is in `streams.py`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Generic, NamedTuple, Protocol, TypeAlias

from functional_loader._util.hashing import digest
from functional_loader.errors import LoaderError, StateMismatch
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import WEIGHTS, Member, Node, Weighs
from functional_loader.pipeline.plan import (
    Entries,
    Own,
    PlanContext,
    Planning,
    Span,
    Summary,
    Task,
    WithoutPrefetch,
    entry,
    total,
)
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import Shard
from functional_loader.state import corrupt_state, is_note


class WindowInput(NamedTuple, Generic[Own]):
    """One window as its feed has planned it, before any sample is loaded."""

    key: tuple[int, ...]
    """Tells this window from all others of its feed."""
    args: Own
    """What the feed's `load` needs."""
    needs: tuple[Task, ...]
    after: Entries
    """The carry's entries once the window has closed, as far as the plan alone can tell."""


class WindowSpec(NamedTuple):
    """How windows are cut: their size, and which of their samples are this partition's."""

    size: int
    own: Shard

    def rows(self, start: int, count: int) -> range:
        """This partition's places in a window of `count` samples from position `start`."""
        return range((self.own.index - start) % self.own.count, count, self.own.count)


class Feed(Protocol[Own]):
    """What windows are cut from. In its methods, `begun` says that a window has given outputs."""

    window: int | None
    """The size that the user asked for."""
    default_window: int
    endless: bool
    lanes: int
    partition: Shard
    grown: str
    """As for `Node`."""

    @property
    def shuffles(self) -> bool:
        """Whether it shuffles the samples within each window."""

    def admit(
        self, carry: Entries, cursor: int, spec: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        """Checks or mends the feed's entries. Returns whether the open window still stands."""

    def restart(self, carry: Entries) -> None:
        """Moves the carry to the start of an epoch."""

    def open(
        self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool
    ) -> Planning[WindowInput[Own] | None]:
        """The window that the carry names, or `None` after the epoch's last."""

    def close(self, carry: Entries, window: WindowInput[Own], summary: Summary) -> None:
        """Moves the carry past a window that has given its last output."""

    def following(
        self, context: PlanContext, window: WindowInput[Own], spec: WindowSpec, count: int
    ) -> tuple[list[WindowInput[Own]], list[Task]]:
        """Up to `count` windows after the open one, and the tasks needed to plan any more."""

    def load(
        self, args: Own, spec: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        """A window's samples, and the place that `close` will find in its summary."""

    def inputs(self) -> Sequence[Node]: ...

    def members(self) -> Iterator[Member]: ...

    def layouts(self) -> list[int]: ...


Range: TypeAlias = WindowInput[list[Span]]


@dataclass(eq=False, repr=False)
class RangeFeed:
    """Cuts windows from ranges of another node's positions.

    Its entry in the carry is the open window's start and stop. The upstream node's entries stay at
    that start until the window closes, so the window can always be planned again.
    """

    name: str
    upstream: Node

    window: int | None = field(default=None, init=False)
    default_window = 0
    grown = ""
    shuffles = False

    def __post_init__(self) -> None:
        self.endless, self.partition = self.upstream.endless, self.upstream.partition
        self.lanes = self.upstream.lanes
        self.limit = f"{self.name}:limit"
        """The entry that holds the most positions in a window, or 0. `mixed.py` writes it."""
        self._weighs = self.upstream if isinstance(self.upstream, Weighs) else None
        self._weights: tuple[int, ...] | None = None
        self._planned = lru_cache(256)(lambda *where: list[Range | None]())

    def inputs(self) -> Sequence[Node]:
        return [self.upstream]

    def members(self) -> Iterator[Member]:
        return self.upstream.members()

    def layouts(self) -> list[int]:
        return self.upstream.layouts()

    def admit(
        self, carry: Entries, cursor: int, spec: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        start, stop = entry(carry, self.name, (cursor, cursor), adopt)
        start = self.upstream.admit(carry, start, adopt)
        if self.limit in carry:
            entry(carry, self.limit, (0,), adopt)
        least = 1 if begun else 0
        fits = least <= stop - start <= spec.size and stop <= (self.upstream.length or stop)
        lacks_a_part = (
            begun and self._weighs is not None and not self._weighs.has_parts_of_window(carry)
        )
        if fits and not lacks_a_part:
            return True
        if adopt:
            carry[self.name] = start, start
            return False
        if not fits:
            raise corrupt_state(f"its window, from {start} to {stop}, is none of this pipeline's")
        raise StateMismatch(
            "The state's open window draws on a part that the mix no longer has. Keep the part, "
            "with a weight of 0, or begin that window again with "
            "pipeline.adopt(state, inexact=True)."
        )

    def restart(self, carry: Entries) -> None:
        carry[self.name] = 0, 0
        self.upstream.restart(carry)

    def open(
        self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool
    ) -> Planning[Range | None]:
        carry, length = context.carry, self.upstream.length
        start, stop = carry[self.name]
        if not begun:
            if length is not None and start >= length:
                return None
            # A window also ends where a schedule moves on, so that it has one set of weights.
            lasting = self._weighs.open_window(carry) if self._weighs else None
            stop = start + min(spec.size - start % spec.size, lasting or spec.size)
            (limit,) = carry.get(self.limit, (0,))
            stop = min(stop, length or stop, start + limit if limit else stop)
            carry[self.name] = start, stop
        place = tuple(map(carry.get, self.upstream.entries))
        # Each step asks for the open window again, and planning it may have waited for tasks.
        known = self._planned(context.seed, epoch, start, stop, place, spec)
        if not known:
            known.append((yield from self._plan(context, epoch, spec)))
        return known[0]

    def _plan(self, context: PlanContext, epoch: int, spec: WindowSpec) -> Planning[Range | None]:
        """Takes the open window's positions from the upstream node, on a copy of its entries."""
        seed = context.seed
        start, stop = context.carry[self.name]
        carry = {
            name: context.carry[name] for name in self.upstream.entries if name in context.carry
        }
        key = seed, epoch, start, stop, digest([carry[n] for n in carry if not is_note(n)])
        own = replace(context, carry=carry, feeds_window=True)
        spans = yield from self.upstream.take(own, epoch, start, stop - start)
        if not spans:
            return None
        rows = spec.rows(start, total(spans))
        needs = self.upstream.needs(seed, spans, rows, WithoutPrefetch(context.results))
        return WindowInput(key, spans, needs, {**carry, self.name: (stop, stop)})

    def close(self, carry: Entries, window: Range, summary: Summary) -> None:
        carry.update(window.after)

    def following(
        self, context: PlanContext, window: Range, spec: WindowSpec, count: int
    ) -> tuple[list[Range], list[Task]]:
        found: list[Range] = []
        ahead = replace(context, carry={**context.carry, **window.after})
        weights, self._weights = self._weights, context.carry.get(WEIGHTS)
        if weights != self._weights or any(context.carry.get(self.limit, ())):
            # The mix has new weights, or may have them before the next window opens.
            return [], []
        first = epoch = window.args[0].epoch
        while len(found) < count:
            try:
                # If the plan yields, it is waiting for tasks, and no more can be planned now.
                return found, next(self.open(ahead, epoch, spec, begun=False))
            except StopIteration as end:
                later = end.value
            except LoaderError:
                break  # The step that gets there will raise it.
            if later:
                found.append(later)
                ahead.carry.update(later.after)
            elif epoch - first < min(context.results.further_epochs, count):
                self.restart(ahead.carry)
                epoch += 1
            else:
                break
        return found, []

    def load(
        self, args: list[Span], spec: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        rows = spec.rows(args[0].start, total(args))
        return self.upstream.load(args, rows, load) if rows else iter(()), ()
