"""Parts drawn by weight. Each keeps its own epoch and cursor in the carry, under its name."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from functional_loader._util.hashing import Key, digest, fold, key_of, split
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.order import mixture
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import LoadContext, join_parts, run_each
from functional_loader.pipeline.node import (
    WEIGHTS,
    Jumps,
    Rows,
    SampleNode,
    difference,
    interleave,
    placed,
)
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    entry,
    together,
    total,
)
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo

# JOINED: One part of a mix: a node that cycles through its own epochs.


_STRIDE = 8192
_EMPTY_EPOCHS = 64
"""A lane has other records in each epoch, so it may have none to give in a few."""


class PartPlace(NamedTuple):
    """A part's entry in the carry."""

    fingerprint: int
    epoch: int
    cursor: int
    share: int
    """Its weight, out of `mixture.TICKETS`, in the latest window that was cut from the mix."""


@dataclass(frozen=True, eq=False)
class MixPart:
    name: str
    key: str
    """Its branch, which is also the name of its entry."""
    node: SampleNode
    fingerprint: Callable[[], int]
    """Lazy, since workers build the part too and never need it."""
    in_lane: bool = False

    def empty(self) -> PipelineError:
        what = f"The mix's part {self.name!r}" if "/" in self.key else self.name.capitalize()
        advice = " Use fewer lanes." if self.in_lane else ""
        return PipelineError(f"{what} is empty: {self.node.why_empty()}.{advice}")

    def place(self, carry: Entries) -> PartPlace:
        return PartPlace(*carry[self.key])

    def move(self, carry: Entries, **changes: int) -> None:
        carry[self.key] = tuple(self.place(carry)._replace(**changes))

    def admit(self, carry: Entries, adopt: bool) -> None:
        adopt, own = adopt or self.key not in carry, self.fingerprint()
        place = PartPlace(*entry(carry, self.key, (own, 0, 0, 0), adopt))
        if place.fingerprint != own and not adopt:
            raise StateMismatch(
                f"In the mix's part {self.name!r}, the state comes from "
                f"{difference(place.fingerprint, own)}. Give the part a new name to start it "
                "afresh, or keep its place with pipeline.adopt(state)."
            )
        self.move(carry, fingerprint=own, cursor=self.node.admit(carry, place.cursor, adopt))

    @cached_property
    def _positions(self) -> int:
        return self.node.length if isinstance(self.node, IndexedNode) else 0

    def take_at_once(self, carry: Entries, count: int) -> list[Span] | None:
        """As `take`, at a fraction of its cost, if the spans are simply the next positions."""
        fingerprint, epoch, cursor, share = carry[self.key]
        if cursor + count >= self._positions:
            return None
        carry[self.key] = fingerprint, epoch, cursor + count, share
        return [Span(epoch, cursor, count, None)]

    def take(self, context: PlanContext, count: int) -> Planning[list[Span]]:
        fingerprint, epoch, cursor, share = context.carry[self.key]
        spans: list[Span] = []
        empty = 0
        while count:
            found = yield from self.node.take(context, epoch, cursor, count)
            spans += found
            cursor, count = cursor + (taken := total(found)), count - taken
            if count or cursor == self.node.length:
                empty = 0 if cursor else empty + 1
                if empty > _EMPTY_EPOCHS * self.in_lane:
                    raise self.empty()
                self.node.restart(context.carry)
                epoch, cursor = epoch + 1, 0
        context.carry[self.key] = fingerprint, epoch, cursor, share
        return spans

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        if not isinstance(self.node, Jumps):
            for start in range(0, count, _STRIDE):
                context.results.forget()
                yield from self.take(context, min(_STRIDE, count - start))
            return
        place, length = self.place(context.carry), self.node.length
        epochs, cursor = divmod(place.cursor + count, length or 2**64)
        self.move(context.carry, epoch=place.epoch + epochs, cursor=cursor)
        yield from self.node.jump(context, count)


Shares: TypeAlias = tuple[int, ...]
Schedule: TypeAlias = tuple[tuple[int, Shares], ...]
Route: TypeAlias = tuple[list[int], dict[int, Rows]]
"""The part of each row, and each part's own rows within its spans."""

_TICKETS_AHEAD = 8192


class Drawn(NamedTuple):
    """The detail of a span."""

    first: int
    """The number of its first sample, counted since `init`."""
    shares: Shares
    spans: dict[int, list[Span]]
    """What it takes from each part."""


@dataclass(eq=False, repr=False)
class MixNode(SampleNode):
    """Its entry in the carry counts the samples drawn since `init`."""

    info: StageInfo
    parts: tuple[MixPart, ...]
    schedule: Schedule
    length: int | None = None
    pinned: bool = False
    """Whether windows are cut from it. It then draws by the shares that the carry holds."""
    shuffled: bool = False
    """Whether a `shuffle` below has changed its parts, which their own fingerprints do not say."""

    what = "a mix, which has no index. Move it into the parts."

    def __post_init__(self) -> None:
        self._name, self.endless = self.info.entry("mix"), self.length is None
        self.lanes = max(part.node.lanes for part in self.parts)
        self._starts = [start for start, _ in self.schedule]
        self._dealt: tuple[int, int, Array] = -1, 0, np.empty(0, np.uint32)
        self._mixes = {
            p.key: p.node for p in self.parts if isinstance(p.node, MixNode) and p.node.pinned
        }

    def inputs(self) -> Sequence[SampleNode]:
        return [part.node for part in self.parts]

    def layouts(self) -> list[int]:
        return [n for part in self.parts for n in part.node.layouts()] if self.shuffled else []

    def with_parts(self, change: Callable[[MixPart], SampleNode]) -> Self:
        return replace(self, parts=tuple(replace(p, node=change(p)) for p in self.parts))

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        entry(carry, self._name, (0,), adopt)
        if not self.info.branch and WEIGHTS in carry and not self._fits(carry[WEIGHTS]):
            if not adopt:
                raise StateMismatch(
                    "The state has weights for other parts than this mix's. Give it new ones with "
                    "pipeline.reweigh(state, weights), or None for the mix's own."
                )
            del carry[WEIGHTS]
        for part in self.parts:
            part.admit(carry, adopt)
        return super().admit(carry, cursor, adopt)

    def _fits(self, weights: tuple[int, ...]) -> bool:
        named = weights[:1] == (names_digest([part.name for part in self.parts]),)
        return named and len(weights) == len(self.parts) + 1 and sum(weights[1:]) == mixture.TICKETS

    def pin(self, carry: Entries) -> int | None:
        shares, lasting = self._scheduled(carry)
        for part, share in zip(self.parts, shares, strict=True):
            carry[part.key] = (*carry[part.key][:3], share)
        for mix in self._mixes.values():
            mix.pin(carry)
        return lasting

    def honours_pins(self, carry: Entries) -> bool:
        shares = {part.key: part.place(carry).share for part in self.parts}
        drawn = (mix for key, mix in self._mixes.items() if shares[key])
        return sum(shares.values()) == mixture.TICKETS and all(m.honours_pins(carry) for m in drawn)

    def _scheduled(self, carry: Entries) -> tuple[Shares, int | None]:
        """The shares for the next sample, and for how many samples they hold."""
        if WEIGHTS in carry and not self.info.branch:
            return carry[WEIGHTS][1:], None
        (drawn,) = carry[self._name]
        phase = bisect_right(self._starts, drawn)
        lasting = self._starts[phase] - drawn if phase < len(self._starts) else None
        return self.schedule[phase - 1][1], lasting

    def _stretches(self, carry: Entries, count: int) -> Iterator[tuple[int, int, Shares]]:
        """Draws `count` samples, in runs of constant shares: first number, size and shares."""
        while count > 0:
            (drawn,) = carry[self._name]
            shares, lasting = self._scheduled(carry)
            if self.pinned:
                shares, lasting = tuple(part.place(carry).share for part in self.parts), None
            size = min(count, lasting or count)
            carry[self._name], count = (drawn + size,), count - size
            yield drawn, size, shares

    def _key(self, seed: int) -> Key:
        return fold(key_of(*split(seed)), *split(self.info.salt))

    def _owners(self, seed: int, drawn: int, size: int, shares: Shares) -> Array:
        known, first, tickets = self._dealt
        if known != seed or drawn < first or drawn + size > first + len(tickets):
            first = drawn
            tickets = mixture.tickets(self._key(seed), drawn, drawn + max(size, _TICKETS_AHEAD))
            self._dealt = seed, first, tickets
        return mixture.owners(_ends(shares), tickets[drawn - first :][:size])

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Drawn]]]:
        if self.length is not None:
            count = min(count, self.length - cursor)
        spans = []
        for drawn, size, shares in self._stretches(context.carry, count):
            counts = np.bincount(self._owners(context.seed, drawn, size, shares))
            drawn_from = counts.nonzero()[0]
            taken, plans = {}, {}
            for number, each in zip(drawn_from.tolist(), counts[drawn_from].tolist(), strict=True):
                if found := self.parts[number].take_at_once(context.carry, each):
                    taken[number] = found
                else:
                    share = context.share * shares[number] / mixture.TICKETS
                    plans[number] = self.parts[number].take(replace(context, share=share), each)
            taken.update((yield from together(plans)))
            spans.append(Span(epoch, cursor, size, Drawn(drawn, shares, taken)))
            cursor += size
        return spans

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        for drawn, size, shares in self._stretches(context.carry, count):
            counts = mixture.counts(self._key(context.seed), shares, drawn, drawn + size)
            for part, each in zip(self.parts, counts, strict=True):
                if each:
                    yield from part.jump(context, each)

    def _route(self, seed: int, span: Span[Drawn], rows: Rows) -> Route:
        drawn, shares, taken = span.detail
        owners = self._owners(seed, drawn, span.size, shares)
        if rows == range(span.size):
            return owners.tolist(), {number: range(total(spans)) for number, spans in taken.items()}
        by_part = owners.argsort(kind="stable")
        ranks = np.empty_like(by_part)
        ranks[by_part] = np.arange(span.size) - owners[by_part].searchsorted(owners[by_part])
        chosen = np.asarray(rows, np.int64)
        own: dict[int, Any] = {}
        for owner, rank in zip(owners[chosen].tolist(), ranks[chosen].tolist(), strict=True):
            own.setdefault(owner, []).append(rank)
        return owners[chosen].tolist(), own

    def _needs(
        self, seed: int, span: Span[Drawn], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        if not self.has_tasks:
            return ()
        return tuple(
            task
            for number, own in self._route(seed, span, rows)[1].items()
            for task in self.parts[number].node.needs(seed, span.detail.spans[number], own, results)
        )

    def _joined(
        self, span: Span[Drawn], rows: Rows, route: Route, load: LoadContext, survey: bool
    ) -> Iterator[Sample]:
        (owners, own_rows), spans, samples = route, span.detail.spans, {}
        for number, own in own_rows.items():
            node = self.parts[number].node
            samples[number] = (node.survey if survey else node.load)(spans[number], own, load)
        yield from placed(interleave(owners, samples), span, rows)

    def _load(self, span: Span[Drawn], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        route = self._route(load.seed, span, rows)
        return run_each(self.ops, self._joined(span, rows, route, load, survey=False), load)

    @cached_property
    def has_columns(self) -> bool:
        return all(op.passive for op in self.ops) and all(p.node.has_columns for p in self.parts)

    def _gather(self, span: Span[Drawn], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return run_each(self.ops, self._as_columns(span, rows, load), load)

    def _as_columns(self, span: Span[Drawn], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        owners, own = route = self._route(load.seed, span, rows)
        if self.has_columns:

            def read(number: int, _: object) -> Iterator[Sample]:
                return self.parts[number].node.gather(span.detail.spans[number], own[number], load)

            if joined := join_parts(np.array(owners), read, span.epoch, span.start, load):
                yield joined
                return
        yield from self._joined(span, rows, route, load, survey=False)

    def _survey(self, span: Span[Drawn], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self._joined(span, rows, self._route(load.seed, span, rows), load, survey=True)


def names_digest(names: list[str]) -> int:
    return digest(names) >> 12


@lru_cache(64)
def _ends(shares: Shares) -> Array:
    return np.cumsum(shares, dtype=np.int64)
