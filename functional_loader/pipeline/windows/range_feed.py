"""Cuts windows from ranges of another node's positions.

The carry's entry is the open window's start and stop. The other node's entries stay at that start.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TypeAlias

from functional_loader.errors import StateMismatch
from functional_loader.hashing import digest
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Member, SampleNode, Weighs
from functional_loader.pipeline.core.plan import (
    Entries,
    PlanContext,
    Results,
    Span,
    Summary,
    at_once,
    entry,
    total,
)
from functional_loader.pipeline.core.sample import Sample
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.windows.feed import WindowInput, WindowSpec
from functional_loader.state import damaged

Range: TypeAlias = WindowInput[list[Span]]


class RangeFeed:
    window: int | None = None
    default_window = 0

    def __init__(self, info: StageInfo, above: SampleNode) -> None:
        self._name, self.above = info.entry("window"), above
        self.endless, self.partition = above.endless, above.partition
        self._weighs = above if isinstance(above, Weighs) else None
        self._range = lru_cache(256)(self._plan_range)

    def members(self) -> Iterator[Member]:
        return self.above.members()

    def layouts(self) -> list[int]:
        return self.above.layouts()

    def admit(
        self, carry: Entries, cursor: int, spec: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        start, stop = entry(carry, self._name, (cursor, cursor), adopt)
        start = self.above.admit(carry, start, adopt)
        fits = begun <= stop - start <= spec.size and stop <= (self.above.length or stop)
        if fits and not (begun and self._weighs and not self._weighs.honours_pins(carry)):
            return True
        if adopt:
            carry[self._name] = start, start
            return False
        if not fits:
            raise damaged(f"its window, from {start} to {stop}, is none of this pipeline's")
        raise StateMismatch(
            "The state's open window draws on a part that the mix no longer has. Keep the part, "
            "with a weight of 0, or begin that window again with pipeline.adopt(state)."
        )

    def restart(self, carry: Entries) -> None:
        carry[self._name] = 0, 0

    def open(self, context: PlanContext, epoch: int, spec: WindowSpec, begun: bool) -> Range | None:
        carry, length = context.carry, self.above.length
        start, stop = carry[self._name]
        if not begun:
            if length is not None and start >= length:
                return None
            # A window also ends where a schedule moves on, so that it has one set of weights.
            lasting = self._weighs.pin(carry) if self._weighs else None
            stop = start + min(spec.size - start % spec.size, lasting or spec.size)
            carry[self._name] = start, (stop := min(stop, length or stop))
        place = tuple(map(carry.__getitem__, self.above.entries))
        return self._range(context.seed, epoch, start, stop, place, spec)

    def _plan_range(
        self,
        seed: int,
        epoch: int,
        start: int,
        stop: int,
        place: tuple[tuple[int, ...], ...],
        spec: WindowSpec,
    ) -> Range:
        context = PlanContext(seed, dict(zip(self.above.entries, place, strict=True)), Results())
        spans = at_once(self.above.take(context, epoch, start, stop - start))
        needs = self.above.needs(seed, spans, spec.rows(start, stop - start), context.results)
        after = {**context.carry, self._name: (stop, stop)}
        return WindowInput((seed, epoch, start, stop, digest(place)), spans, needs, after)

    def close(self, carry: Entries, window: Range, summary: Summary) -> None:
        carry.update(window.after)

    def following(
        self, context: PlanContext, window: Range, spec: WindowSpec, count: int
    ) -> list[Range]:
        found: list[Range] = []
        ahead = replace(context, carry=dict(window.after))
        first = epoch = window.args[0].epoch
        while len(found) < count:
            if later := self.open(ahead, epoch, spec, begun=False):
                found.append(later)
                ahead.carry.update(later.after)
            elif epoch - first < min(context.results.further_epochs, count):
                self.restart(ahead.carry)
                epoch += 1
            else:
                break
        return found

    def load(
        self, args: list[Span], spec: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        rows = spec.rows(args[0].start, total(args))
        return self.above.load(args, rows, load) if rows else iter(()), ()
