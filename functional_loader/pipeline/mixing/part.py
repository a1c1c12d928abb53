"""One part of a mix: a node that cycles through its own epochs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.core.fingerprints import difference
from functional_loader.pipeline.core.node import Jumps, SampleNode
from functional_loader.pipeline.core.plan import Entries, PlanContext, Planning, Span, entry, total
from functional_loader.pipeline.indexed.node import IndexedNode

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
