"""The router for `mix(length="once")`, whose epoch is one pass over every part.

Items are drawn as in any mix. A part that has run out waits at its end, and the others divide its
tickets among them. Each part has an entry in the carry that says whether it has run out.
"""

from dataclasses import dataclass, replace

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.order import mixture
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Span,
    entry,
    together,
    total,
)
from functional_loader.pipeline.routers.mix_node import Drawn, MixNode, Shares
from functional_loader.pipeline.routers.router import CyclingPart


@dataclass(eq=False, repr=False)
class OnceNode(MixNode):
    """A mix whose parts all begin their next epoch together."""

    jump = None  # type: ignore[assignment]
    """Where a part runs out depends on every ticket before, so none can be passed over."""

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = [part.node.length for part in self.parts]
        self.length = None if None in lengths else sum(filter(None, lengths))
        self.endless = False
        self.uneven = any(part.node.uneven for part in self.parts)

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        for part in self.parts:
            entry(carry, _spent(part), (0,), adopt or part.key not in carry)
        super().admit(carry, 0, adopt)
        if self.length is None:
            return cursor
        for part in self.parts:  # One that has grown has more to give.
            if part.place(carry).cursor != part.node.length:
                carry[_spent(part)] = (0,)
        # This differs from the state's cursor once a part has been removed.
        return sum(part.place(carry).cursor for part in self.parts)

    def restart(self, carry: Entries) -> None:
        for part in self.parts:
            part.node.restart(carry)
            part.move(carry, epoch=part.place(carry).epoch + 1, cursor=0)
            carry[_spent(part)] = (0,)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[Drawn]]]:
        carry, spans = context.carry, []
        while count > 0 and not all(carry[_spent(part)][0] for part in self.parts):
            (drawn,), (weights, lasting) = carry[self._entry], self._phase(carry)
            shares = self._among_the_rest(carry, weights)
            owners = self._owners(context.seed, drawn, min(count, lasting or count), shares)
            trial = replace(context, carry=dict(carry))
            available = yield from self._take_from_parts(trial, owners)
            size = _first_unmet(owners, available)
            taken = yield from self._take_from_parts(context, owners[:size])
            if size < len(owners):
                carry[_spent(self.parts[owners[size]])] = (1,)
            if size:
                self._count(carry, size, weights)
                spans.append(Span(epoch, cursor, size, Drawn(drawn, shares, taken)))
            cursor += size
            count -= size
        return spans

    def _among_the_rest(self, carry: Entries, shares: Shares) -> Shares:
        """The shares of the parts that have not run out. If none of them has any, equal ones."""
        is_left = [1 - carry[_spent(part)][0] for part in self.parts]
        weights = [share * left for share, left in zip(shares, is_left, strict=True)]
        return mixture.shares(weights if any(weights) else is_left)

    def _take_from_parts(
        self, context: PlanContext, owners: Array
    ) -> Planning[dict[int, list[Span]]]:
        plans = {}
        for number, count in enumerate(np.bincount(owners).tolist()):
            if count:
                own = replace(context, share=context.share * count / len(owners))
                plans[number] = _take_in_epoch(self.parts[number], own, count)
        return (yield from together(plans))


def _spent(part: CyclingPart) -> str:
    """The name of the entry that is 1 once the part has run out."""
    return f"{part.key}:spent"


def _take_in_epoch(part: CyclingPart, context: PlanContext, count: int) -> Planning[list[Span]]:
    """The part's next `count` items, or fewer where its epoch ends."""
    place = part.place(context.carry)
    spans = yield from part.node.take(context, place.epoch, place.cursor, count)
    part.move(context.carry, cursor=place.cursor + part.node.passed(spans))
    return spans


def _first_unmet(owners: Array, taken: dict[int, list[Span]]) -> int:
    """The first row whose part has no item left for it, or else the number of rows."""
    unmet = [np.flatnonzero(owners == part)[total(spans) :] for part, spans in taken.items()]
    return min((int(rows[0]) for rows in unmet if len(rows)), default=len(owners))
