"""Cuts a node's samples into steps: integer arithmetic on the epoch and the cursor.

The last batch of an epoch leads to `(epoch + 1, 0)`. Where only the data can tell that a batch is
the last, planning looks one batch ahead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from functional_loader.errors import LoaderError, PipelineError
from functional_loader.order.epochs import EpochSteps
from functional_loader.pipeline.core.failures import verdict
from functional_loader.pipeline.core.node import Jumps, Node, SampleNode
from functional_loader.pipeline.core.plan import PlanContext, Planning, Span, total


@dataclass(eq=False, repr=False)
class Steps(Node):
    samples: SampleNode
    size: int
    remainder: str

    def __post_init__(self) -> None:
        self._least = self.size if self.remainder == "drop" else 1
        length = self.samples.length
        self.arithmetic = None if length is None else EpochSteps(length, self.size, self.remainder)

    def inputs(self) -> Sequence[Node]:
        return [self.samples]

    @property
    def window(self) -> int | None:
        return self.samples.window

    def layouts(self) -> list[int]:
        return self.samples.layouts()

    @property
    def steps_per_epoch(self) -> int | None:
        return self.arithmetic.steps_until(0, 1) if self.arithmetic else None

    def check_not_empty(self) -> None:
        if self.steps_per_epoch == 0:
            raise self._empty(self.samples.length or 0)

    def _empty(self, count: int) -> PipelineError:
        why = self.samples.why_empty()
        if count:
            why = (
                f'its {count} samples do not fill batch({self.size}, remainder="drop"). '
                "Use a smaller batch, or another remainder"
            )
        return PipelineError(f"The pipeline's epoch is empty: {why}.")

    def plan(
        self, context: PlanContext, epoch: int, cursor: int
    ) -> Planning[tuple[list[Span], int, int]]:
        """The spans of the next batch, and the epoch and the cursor after it."""
        samples, length = self.samples, self.samples.length
        spans: list[Span] = []
        taken = 0
        while True:
            found = []
            if length is None or length - cursor >= self._least:
                found = yield from samples.take(context, epoch, cursor, self.size - taken)
            if (count := total(found)) >= self._least:
                spans += found
                taken += count
                cursor += count
                if taken == self.size or self.remainder != "wrap":
                    break
            elif not cursor:
                raise self._empty(count or length or 0)
            samples.restart(context.carry)
            epoch, cursor = epoch + 1, 0

        if length is None:
            over = not samples.endless and (yield from self._runs_out(context, epoch, cursor))
        else:
            over = length - cursor < self._least
        if over:
            samples.restart(context.carry)
            return spans, epoch + 1, 0
        return spans, epoch, cursor

    def _runs_out(self, context: PlanContext, epoch: int, cursor: int) -> Planning[bool]:
        """Whether the epoch has no further batch. If so, the carry moves past what is dropped."""
        ahead = replace(context, carry=dict(context.carry))
        try:
            left = total((yield from self.samples.take(ahead, epoch, cursor, self._least)))
        except LoaderError as error:
            if verdict(error).may_pass:
                raise  # Another host may not meet it, and their states would then differ.
            return False  # Samples may hide behind a failure, which the next step raises.
        if left < self._least:
            context.carry.update(ahead.carry)
        return left < self._least

    def skip(
        self, context: PlanContext, epoch: int, cursor: int, steps: int
    ) -> Planning[tuple[int, int]]:
        """The epoch and the cursor after `steps` steps, by arithmetic where that is possible."""
        if not steps or not isinstance(self.samples, Jumps):
            for _ in range(steps):
                context.results.forget()
                _, epoch, cursor = yield from self.plan(context, epoch, cursor)
            return epoch, cursor
        self.check_not_empty()
        epochs, after, drawn = 0, cursor + steps * self.size, steps * self.size
        if self.arithmetic:
            epochs, after, drawn = self.arithmetic.after(cursor, steps)
        yield from self.samples.jump(context, drawn)
        return epoch + epochs, after
