"""Lanes above a data-dependent stage or a mix: a mix of copies of the pipeline, with fixed turns.

Each lane has its own records, windows and entries in the carry, and gives an equal run of each
batch's rows. So a host builds and plans only the lanes that its rows come from.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, groupby
from typing import Self

from functional_loader.errors import StateError
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Rows, SampleNode
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    together,
)
from functional_loader.pipeline.routers.mix_node import MixPart
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import WHOLE, Shard

_LANE = re.compile(r"~?@(\d+)")


@dataclass(eq=False, repr=False)
class LanesNode(SampleNode):
    count: int
    build: Callable[[int], SampleNode]
    own: Sequence[int]

    endless = True

    @cached_property
    def parts(self) -> dict[int, MixPart]:
        return {
            n: MixPart(f"lane {n}", f"@{n}", self.build(n), int, in_lane=True) for n in self.own
        }

    def for_shard(self, runs: tuple[int, ...], count: int) -> Self:
        each = (
            range(run * self.count // count, -(-(run + 1) * self.count // count)) for run in runs
        )
        return replace(self, own=sorted(set(chain(*each))))

    def inputs(self) -> Sequence[SampleNode]:
        return [part.node for part in self.parts.values()]

    @property
    def partition(self) -> Shard:
        return WHOLE

    @property
    def window(self) -> int | None:
        return self.inputs()[0].window

    def layouts(self) -> list[int]:
        return self.inputs()[0].layouts()

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        missing = [n for n, part in self.parts.items() if part.key not in carry]
        if missing and cursor and not adopt:
            raise StateError(
                f"The state lacks lane {missing[0]} of {self.count}, since each host's holds only "
                "its own. Resume from fl.State.merge of all the hosts' states. If those are lost, "
                "pipeline.skip(pipeline.init(seed), steps) computes it again."
            )
        for name in list(carry):  # Another host's lanes would grow stale here.
            if (lane := _LANE.match(name)) and int(lane[1]) not in self.parts:
                del carry[name]
        for part in self.parts.values():
            part.admit(carry, adopt)
        return cursor

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[dict[int, list[Span]]]]]:
        context = replace(context, share=context.share / len(self.parts))
        plans = {n: part.take(context, count // self.count) for n, part in self.parts.items()}
        return [Span(epoch, cursor, count, (yield from together(plans)))]

    def _route(self, span: Span, rows: Rows) -> Iterator[tuple[SampleNode, list[Span], Rows]]:
        """Each lane that the rows come from, in order, with its spans and its rows among them."""
        each = span.size // self.count
        for lane, own in groupby(rows, lambda row: row // each):
            yield self.parts[lane].node, span.detail[lane], [row % each for row in own]

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        found = (
            node.needs(seed, spans, own, results) for node, spans, own in self._route(span, rows)
        )
        return tuple(chain(*found))

    def _load(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        for node, spans, own in self._route(span, rows):
            yield from node.load(spans, own, load)

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        for node, spans, own in self._route(span, rows):
            yield from node.survey(spans, own, load)
