"""Cuts windows from a stream that the plan alone decides: an indexed one, or a mix of them.

The carry's entry is the open window's start and stop. A mix's own entries stay at that start.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from functional_loader.errors import StateMismatch
from functional_loader.hashing import digest
from functional_loader.pipeline.core.load import LoadContext, Sample
from functional_loader.pipeline.core.node import SampleNode, entry
from functional_loader.pipeline.core.plan import Entries, PlanContext, Results, at_once, total
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.windows.by_lengths import ByLengthsNode
from functional_loader.pipeline.windows.feed import Feed, WindowInput, WindowSpec
from functional_loader.pipeline.windows.node import WindowNode
from functional_loader.pipeline.windows.outputs import Summary, WindowStep
from functional_loader.state import damaged


class RangeFeed(Feed):
    def __init__(self, site: StageInfo, above: SampleNode) -> None:
        self._site, self._name, self._above = site, site.entry("window"), above
        self.endless, self.partition = above.endless, above.partition
        self._cut = lru_cache(256)(self._make_cut)

    def members(self) -> Iterator[Any]:
        return self._above.members()

    def layouts(self) -> list[int]:
        return self._above.layouts()

    def planned(self, windows: WindowNode, step: WindowStep) -> WindowNode:
        return ByLengthsNode(windows, self._above.measured(step.site, step.lengths))

    @cached_property
    def _names_above(self) -> list[str]:
        entries: Entries = {}
        self._above.admit(entries, 0, adopt=True)
        return list(entries)

    def admit(
        self, carry: Entries, cursor: int, shape: WindowSpec, begun: bool, adopt: bool
    ) -> bool:
        start, stop = entry(carry, self._name, (cursor, cursor), adopt)
        start = self._above.admit(carry, start, adopt)
        fits = begun <= stop - start <= shape.size and stop <= (self._above.length or stop)
        if fits and (not begun or self._above.honours_pins(carry)):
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

    def open(
        self, seed: int, carry: Entries, epoch: int, shape: WindowSpec, begun: bool
    ) -> WindowInput | None:
        start, stop = carry[self._name]
        if not begun:
            length = self._above.length
            if length is not None and start >= length:
                return None
            # A window also ends where a schedule moves on, so it has one set of weights.
            stop = start + min(
                shape.size - start % shape.size, self._above.pin(carry) or shape.size
            )
            carry[self._name] = start, (stop := min(stop, length or stop))
        place = tuple(map(carry.__getitem__, self._names_above))
        return self._cut(seed, epoch, start, stop, place, shape)

    def _make_cut(
        self,
        seed: int,
        epoch: int,
        start: int,
        stop: int,
        place: tuple[Any, ...],
        shape: WindowSpec,
    ) -> WindowInput:
        walk = PlanContext(seed, dict(zip(self._names_above, place, strict=True)), Results())
        spans = at_once(self._above.take(walk, epoch, start, stop - start))
        needs = self._above.needs(seed, spans, shape.rows(start, stop - start), walk.results)
        after = {**walk.carry, self._name: (stop, stop)}
        return WindowInput((seed, epoch, start, stop, digest(place)), spans, needs, after)

    def close(self, carry: Entries, cut: WindowInput, summary: Summary) -> None:
        carry.update(cut.after)

    def following(
        self, walk: PlanContext, cut: WindowInput, shape: WindowSpec, count: int
    ) -> list[WindowInput]:
        cuts = [cut]
        while len(cuts) <= count:
            carry, epoch = dict(cuts[-1].after), cuts[-1].id[1]
            later = self.open(walk.seed, carry, epoch, shape, begun=False)
            if later is None and epoch - cut.id[1] < walk.results.further_epochs:
                self.restart(carry)
                later = self.open(walk.seed, carry, epoch + 1, shape, begun=False)
            if later is None:
                break
            cuts.append(later)
        return cuts[1:]

    def load(
        self, args: Any, shape: WindowSpec, load: LoadContext
    ) -> tuple[Iterator[Sample], tuple[int, ...]]:
        rows = shape.rows(args[0].start, total(args))
        return self._above.load(args, rows, load) if rows else iter(()), ()
