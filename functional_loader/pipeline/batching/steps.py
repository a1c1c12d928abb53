"""Cuts a stream into steps: integer arithmetic on the epoch and the cursor.

The last batch of an epoch leads to `(epoch + 1, 0)`. Where only the data can tell that a batch is
the last, planning looks one batch ahead.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from functional_loader.errors import LoaderError, PipelineError, WorkerError
from functional_loader.pipeline.core.node import Node, SampleNode
from functional_loader.pipeline.core.plan import PlanContext, Planning, Span, total


class Steps(Node):
    def __init__(self, stream: SampleNode, size: int, remainder: str) -> None:
        self.stream, self.size, self.remainder = stream, size, remainder
        self.partition, self.window = stream.partition, stream.window
        self._least = size if remainder == "drop" else 1

    def members(self) -> Iterator[Any]:
        return self.stream.members()

    def layouts(self) -> list[int]:
        return self.stream.layouts()

    @property
    def steps_per_epoch(self) -> int | None:
        length = self.stream.length
        return None if length is None else self._steps_in(length)

    def _steps_in(self, samples: int) -> int:
        return (samples + self.size - self._least) // self.size

    def check_not_empty(self) -> None:
        if self.steps_per_epoch == 0:
            raise self._empty(self.stream.length or 0)

    def _empty(self, samples: int) -> PipelineError:
        why = self.stream.why_empty()
        if samples:
            why = (
                f'its {samples} samples do not fill batch({self.size}, remainder="drop"). '
                "Use a smaller batch, or another remainder"
            )
        return PipelineError(f"The pipeline's epoch is empty: {why}.")

    def plan(
        self, walk: PlanContext, epoch: int, cursor: int
    ) -> Planning[tuple[list[Span], int, int]]:
        """The spans of the next batch, and the epoch and the cursor after it."""
        stream, length = self.stream, self.stream.length
        spans: list[Span] = []
        taken = 0
        while True:
            found = []
            if length is None or length - cursor >= self._least:
                found = yield from stream.take(walk, epoch, cursor, self.size - taken)
            if (count := total(found)) >= self._least:
                spans += found
                taken += count
                cursor += count
                if taken == self.size or self.remainder != "wrap":
                    break
            elif not cursor:
                raise self._empty(count or length or 0)
            stream.restart(walk.carry)
            epoch, cursor = epoch + 1, 0

        if length is None:
            over = not stream.endless and (yield from self._runs_out(walk, epoch, cursor))
        else:
            over = length - cursor < self._least
        if over:
            stream.restart(walk.carry)
            return spans, epoch + 1, 0
        return spans, epoch, cursor

    def _runs_out(self, walk: PlanContext, epoch: int, cursor: int) -> Planning[bool]:
        """Whether the epoch has no further batch. If so, the carry moves past what is dropped."""
        ahead = replace(walk, carry=dict(walk.carry))
        try:
            left = total((yield from self.stream.take(ahead, epoch, cursor, self._least)))
        except WorkerError:
            raise
        except LoaderError:
            return False  # Samples may hide behind a failure, which the next step raises.
        if left < self._least:
            walk.carry = ahead.carry
        return left < self._least

    @property
    def can_jump(self) -> bool:
        return self.stream.length is not None or self.stream.can_jump

    def jump(
        self, walk: PlanContext, epoch: int, cursor: int, steps: int
    ) -> Planning[tuple[int, int]]:
        """The epoch and the cursor after `steps` steps, by arithmetic."""
        length, size = self.stream.length, self.size
        if length is None:
            yield from self.stream.jump(walk, steps * size)
            return epoch, cursor + steps * size
        self.check_not_empty()
        passed = steps * size
        if self.remainder == "wrap":
            epochs, cursor = divmod(cursor + passed, length)
        elif steps < (left := self._steps_in(length - cursor)):
            epochs, cursor = 0, cursor + passed
        else:
            each = self._steps_in(length)
            epochs, rest = divmod(steps - left, each)
            passed = min(left * size, length - cursor) + epochs * min(each * size, length)
            epochs, cursor, passed = epochs + 1, rest * size, passed + rest * size
        yield from self.stream.jump(walk, passed)
        return epoch + epochs, cursor
