"""The router for lanes upstream of a data-dependent stage, a stream or a mix.

Each lane is a copy of the pipeline with its own records, windows and entries in the carry. It
gives a fixed, equal share of each batch's rows. So a host builds and plans only the lanes that its
own rows come from.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from functional_loader.errors import StateError
from functional_loader.pipeline.node import Node, Rows
from functional_loader.pipeline.plan import Entries, PlanContext, Planning, Span, together
from functional_loader.pipeline.routers.router import CyclingPart, Route, Router
from functional_loader.pipeline.site import WHOLE, Shard

_LANE_ENTRY = re.compile(r"~?@(\d+)")


@dataclass(eq=False, repr=False)
class LanesNode(Router):
    """An endless node whose spans are whole batches' rows, lane after lane."""

    count: int
    build: Callable[[int], Node]
    """Builds the lane with this number."""
    own: Sequence[int]
    """The lanes that this host's rows come from."""

    endless = True
    renumbers = False
    gives_batches = False

    @cached_property
    def parts(self) -> dict[int, CyclingPart]:
        # The state's own fingerprint covers the lanes, so each has 0 for its own.
        return {
            lane: CyclingPart(f"lane {lane}", f"@{lane}", self.build(lane), lambda: 0, in_lane=True)
            for lane in self.own
        }

    def for_shard(self, own_shards: tuple[int, ...], count: int) -> Self:
        own: set[int] = set()
        for shard in own_shards:
            first = shard * self.count // count
            stop = -(-(shard + 1) * self.count // count)  # Two shards may share a lane.
            own.update(range(first, stop))
        return replace(self, own=sorted(own))

    def share_of_parts(self, share: float) -> float:
        return min(share * self.count / len(self.own), 1)

    def inputs(self) -> Sequence[Node]:
        return [part.node for part in self.parts.values()]

    def node_of(self, part: int) -> Node:
        return self.parts[part].node

    @property
    def partition(self) -> Shard:
        return WHOLE

    @property
    def window(self) -> int | None:
        return self.inputs()[0].window

    def layouts(self) -> list[int]:
        return self.inputs()[0].layouts()

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        missing = [lane for lane, part in self.parts.items() if part.key not in carry]
        if missing and cursor and not adopt:
            raise StateError(
                f"The state lacks lane {missing[0]} of {self.count}, since each host's state holds "
                "only its own lanes. Resume from fl.State.merge of all the hosts' states. If those "
                "are lost, pipeline.skip(pipeline.init(seed), steps) computes it again."
            )
        # This host never advances the other hosts' lanes, so their entries would grow stale.
        for name in list(carry):
            lane = _LANE_ENTRY.match(name)
            if lane and int(lane[1]) not in self.parts:
                del carry[name]
        for part in self.parts.values():
            part.admit(carry, adopt)
        return cursor

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[dict[int, list[Span]]]]]:
        context = replace(context, share=context.share / len(self.parts))
        each = count // self.count
        plans = {lane: part.take(context, each) for lane, part in self.parts.items()}
        spans_by_lane = yield from together(plans)
        return [Span(epoch, cursor, count, spans_by_lane)]

    def jump(self, context: PlanContext, count: int) -> Planning[None]:
        for part in self.parts.values():
            yield from part.jump(context, count // self.count)

    def route(self, seed: int, span: Span, rows: Rows) -> Route:
        each = span.size // self.count
        lanes = [row // each for row in rows]
        rows_by_lane: dict[int, list[int]] = {}
        for lane, row in zip(lanes, rows, strict=True):
            rows_by_lane.setdefault(lane, []).append(row % each)
        return Route(lanes, rows_by_lane)
