"""Parts drawn by weight. Each keeps its own epoch and cursor in the carry, under its name."""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from functional_loader.hashing import Key, fold, key_of, split
from functional_loader.order import mixture
from functional_loader.pipeline.core.load import LoadContext, Sample, run_each
from functional_loader.pipeline.core.node import Rows, SampleNode, entry, interleave
from functional_loader.pipeline.core.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    together,
    total,
)
from functional_loader.pipeline.core.site import WHOLE, StageInfo
from functional_loader.pipeline.mixing.part import MixPart
from functional_loader.tensors import Array

Shares: TypeAlias = tuple[int, ...]
Schedule: TypeAlias = tuple[tuple[int, Shares], ...]

_TICKETS_AHEAD = 8192


class MixNode(SampleNode):
    """Its entry in the carry counts the samples drawn since `init`."""

    what = "a mix, which has no index. Move it into the parts."
    can_jump = True
    _pinned = False

    def __init__(
        self, site: StageInfo, parts: list[MixPart], schedule: Schedule, length: int | None
    ):
        self._site, self._name, self._parts = site, site.entry("mix"), parts
        self._starts, self._shares = zip(*schedule, strict=True)
        self.length, self.endless = length, length is None
        self.has_needs = any(part.stream.has_needs for part in parts)
        self.plannable = all(part.stream.plannable for part in parts)
        self.scheduled = len(schedule) > 1 or any(part.stream.scheduled for part in parts)
        partitions = {part.stream.partition for part in parts} - {WHOLE}
        self.partition = min(partitions, default=WHOLE)
        self._dealt: tuple[int, int, Array] = -1, 0, np.empty(0, np.uint32)

    def members(self) -> Iterator[Any]:
        for part in self._parts:
            yield from part.stream.members()

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        entry(carry, self._name, (0,), adopt)
        for part in self._parts:
            part.admit(carry, adopt)
        return super().admit(carry, cursor, adopt)

    def _with_streams(self, streams: list[SampleNode], **changes: Any) -> "MixNode":
        parts = [copy.copy(part) for part in self._parts]
        for part, stream in zip(parts, streams, strict=True):
            part.stream = stream
        return self.but(_parts=parts, **changes)

    def under_windows(self, site: StageInfo) -> "MixNode":
        for part in self._parts:
            if not part.stream.plannable:
                raise site.refuse(
                    f"cannot follow a mix whose part {part.name!r} is data-dependent or a stream. "
                    "Move it into the parts."
                )
            if part.stream.scheduled:
                raise site.refuse(
                    f"cannot follow a mix whose part {part.name!r} has a schedule of its own. "
                    "Move it into the parts, or give the schedule to the outer mix."
                )
        streams = [part.stream.under_windows(site) for part in self._parts]
        return self._with_streams(streams, _pinned=True)

    def measured(self, site: StageInfo, lengths: Any) -> "MixNode":
        names = [part.name for part in self._parts]
        if lengths is not True and (not isinstance(lengths, Mapping) or set(lengths) != set(names)):
            raise site.refuse(f"follows a mix, so lengths= must be True or a dict for {names}.")
        return self._with_streams(
            [p.stream.measured(site, lengths is True or lengths[p.name]) for p in self._parts]
        )

    def pin(self, carry: Entries) -> int | None:
        shares, lasting = self._scheduled(carry[self._name][0])
        for part, share in zip(self._parts, shares, strict=True):
            carry[part.key] = (*carry[part.key][:3], share)
            part.stream.pin(carry)
        return lasting

    def honours_pins(self, carry: Entries) -> bool:
        drawn = [part for part in self._parts if carry[part.key][3]]
        whole = sum(carry[part.key][3] for part in drawn) == mixture.TICKETS
        return whole and all(part.stream.honours_pins(carry) for part in drawn)

    def _scheduled(self, drawn: int) -> tuple[Shares, int | None]:
        """The shares for sample number `drawn`, and for how many samples they hold."""
        phase = bisect_right(self._starts, drawn)
        lasting = self._starts[phase] - drawn if phase < len(self._starts) else None
        return self._shares[phase - 1], lasting

    def _stretches(self, carry: Entries, count: int) -> Iterator[tuple[int, int, Shares]]:
        """Draws `count` samples, in runs of constant shares: first number, size and shares."""
        while count > 0:
            (drawn,) = carry[self._name]
            shares, lasting = self._scheduled(drawn)
            if self._pinned:
                shares, lasting = tuple(carry[part.key][3] for part in self._parts), None
            size = min(count, lasting or count)
            carry[self._name], count = (drawn + size,), count - size
            yield drawn, size, shares

    def _key(self, seed: int) -> Key:
        return fold(key_of(*split(seed)), *split(self._site.salt))

    def _owners(self, seed: int, drawn: int, size: int, shares: Shares) -> Array:
        known, first, tickets = self._dealt
        if known != seed or drawn < first or drawn + size > first + len(tickets):
            first = drawn
            tickets = mixture.tickets(self._key(seed), drawn, drawn + max(size, _TICKETS_AHEAD))
            self._dealt = seed, first, tickets
        return mixture.owners(_ends(shares), tickets[drawn - first :][:size])

    def _walk_of(self, walk: PlanContext, number: int, shares: Shares) -> PlanContext:
        if not self._parts[number].stream.has_needs:
            return walk
        return replace(walk, share=walk.share * shares[number] / mixture.TICKETS)

    def take(self, walk: PlanContext, epoch: int, cursor: int, count: int) -> Planning[list[Span]]:
        if self.length is not None:
            count = min(count, self.length - cursor)
        spans = []
        for drawn, size, shares in self._stretches(walk.carry, count):
            counts = np.bincount(self._owners(walk.seed, drawn, size, shares))
            drawn_from = counts.nonzero()[0]
            taken, plans = {}, {}
            for number, each in zip(drawn_from.tolist(), counts[drawn_from].tolist(), strict=True):
                if found := self._parts[number].take_at_once(walk.carry, each):
                    taken[number] = found
                else:
                    plans[number] = self._parts[number].take(
                        self._walk_of(walk, number, shares), each
                    )
            taken.update((yield from together(plans)))
            spans.append(Span(epoch, cursor, size, (drawn, shares, taken)))
            cursor += size
        return spans

    def jump(self, walk: PlanContext, count: int) -> Planning[None]:
        for drawn, size, shares in self._stretches(walk.carry, count):
            counts = mixture.counts(self._key(walk.seed), shares, drawn, drawn + size)
            for part, each in zip(self._parts, counts, strict=True):
                if each:
                    yield from part.jump(walk, each)

    def _route(self, seed: int, span: Span, rows: Rows) -> tuple[list[int], dict[int, Rows]]:
        """The part of each row, and each part's own rows within its spans."""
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

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        if not self.has_needs:
            return ()
        return tuple(
            task
            for number, own in self._route(seed, span, rows)[1].items()
            for task in self._parts[number].stream.needs(seed, span.detail[2][number], own, results)
        )

    def _visit(self, method: str, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        owners, own = self._route(load.seed, span, rows)
        taken, parts = span.detail[2], self._parts
        visits = {n: getattr(parts[n].stream, method)(taken[n], r, load) for n, r in own.items()}
        for row, visit in zip(rows, interleave(owners, visits), strict=True):
            visit.epoch, visit.position, visit.draw_path = span.epoch, span.start + row, ()
            yield visit

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return run_each(self.ops, self._visit("load", span, rows, load), load)

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self._visit("survey", span, rows, load)


@lru_cache(64)
def _ends(shares: Shares) -> Array:
    return np.cumsum(shares, dtype=np.int64)
