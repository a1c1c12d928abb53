"""One part of a mix: a stream that cycles through its own epochs."""

from functools import cached_property

from functional_loader.errors import PipelineError, StateMismatch
from functional_loader.pipeline.core.node import entry
from functional_loader.pipeline.core.plan import (
    Entries,
    PlanContext,
    Planning,
    Span,
    total,
)
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.indexed.node import IndexedNode
from functional_loader.pipeline.stages.base import Stages, build, difference, fingerprint

_STRIDE = 8192


class MixPart:
    """Its entry in the carry: a digest, the epoch, the cursor, and its share of an open window."""

    def __init__(self, name: str, branch: str, stages: Stages, site: StageInfo) -> None:
        self.name, self.key, self._stages = name, branch, stages
        try:
            self.stream = build(stages, branch).as_stream(site)
        except PipelineError as error:
            raise PipelineError(f"In the part {name!r}: {error}") from None
        if self.stream.lanes > 1:
            raise site.refuse(f"cannot take the part {name!r}: lanes do not survive a mix.")
        if self.stream.length == 0:
            raise self._empty()
        self._positions = self.stream.length if isinstance(self.stream, IndexedNode) else 0

    def _empty(self) -> PipelineError:
        return PipelineError(f"The mix's part {self.name!r} is empty: {self.stream.why_empty()}.")

    @cached_property
    def _digest(self) -> int:
        return fingerprint(self._stages, self.stream)

    def admit(self, carry: Entries, adopt: bool) -> None:
        new = self.key not in carry
        digest, epoch, cursor, share = entry(carry, self.key, (self._digest, 0, 0, 0), adopt or new)
        if digest != self._digest and not adopt:
            raise StateMismatch(
                f"In the mix's part {self.name!r}, the state comes from "
                f"{difference(digest, self._digest)}. Give the part a new name to start it afresh, "
                "or keep its place with pipeline.adopt(state)."
            )
        carry[self.key] = self._digest, epoch, self.stream.admit(carry, cursor, adopt or new), share

    def take_at_once(self, carry: Entries, count: int) -> list[Span] | None:
        """As `take`, if the spans are simply the next positions of this epoch."""
        digest, epoch, cursor, share = carry[self.key]
        if cursor + count >= self._positions:
            return None
        carry[self.key] = digest, epoch, cursor + count, share
        return [Span(epoch, cursor, count)]

    def take(self, walk: PlanContext, count: int) -> Planning[list[Span]]:
        digest, epoch, cursor, share = walk.carry[self.key]
        spans: list[Span] = []
        while count:
            found = yield from self.stream.take(walk, epoch, cursor, count)
            spans += found
            cursor, count = cursor + (taken := total(found)), count - taken
            if count or cursor == self.stream.length:
                if not cursor:
                    raise self._empty()
                self.stream.restart(walk.carry)
                epoch, cursor = epoch + 1, 0
        walk.carry[self.key] = digest, epoch, cursor, share
        return spans

    def jump(self, walk: PlanContext, count: int) -> Planning[None]:
        length = self.stream.length
        if length is None and not self.stream.can_jump:
            for start in range(0, count, _STRIDE):
                walk.results.forget()
                yield from self.take(walk, min(_STRIDE, count - start))
            return
        digest, epoch, cursor, share = walk.carry[self.key]
        epochs, cursor = divmod(cursor + count, length) if length else (0, cursor + count)
        walk.carry[self.key] = digest, epoch + epochs, cursor, share
        yield from self.stream.jump(walk, count)
