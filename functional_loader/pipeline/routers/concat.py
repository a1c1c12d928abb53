"""`concat` and `[:n]` for samples that have no index. Only the data can tell where a part ends."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from functional_loader.pipeline.load import LoadContext, run_each
from functional_loader.pipeline.node import Rows, SampleNode, placed
from functional_loader.pipeline.plan import (
    Entries,
    PlanContext,
    Planning,
    Results,
    Span,
    Task,
    entry,
    total,
)
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.site import StageInfo


class FromPart(NamedTuple):
    """The detail of a span."""

    part: int
    spans: list[Span]


@dataclass(eq=False, repr=False)
class SequenceNode(SampleNode):
    """Parts one after another, up to `limit` samples an epoch.

    With several parts, its entry in the carry is the open part's number and its cursor.
    """

    info: StageInfo
    parts: tuple[SampleNode, ...]
    limit: int | None = None

    what = "a concat or a slice of samples that have no index. Move it above."

    def __post_init__(self) -> None:
        self._name = self.info.entry("concat") if len(self.parts) > 1 else None
        self.uneven = self.partition.count > 1

    def inputs(self) -> Sequence[SampleNode]:
        return self.parts

    def layouts(self) -> list[int]:
        return [n for part in self.parts for n in (part.window or 0, *part.layouts())]

    def why_empty(self) -> str:
        return self.parts[0].why_empty() if self.limit != 0 else "its slice keeps nothing"

    def admit(self, carry: Entries, cursor: int, adopt: bool) -> int:
        open_one, own = entry(carry, self._name, (0, cursor), adopt) if self._name else (0, cursor)
        for number, part in enumerate(self.parts):
            part.admit(carry, own if number == open_one else 0, adopt)
        return cursor

    def restart(self, carry: Entries) -> None:
        carry.update({self._name: (0, 0)} if self._name else {})
        for part in self.parts:
            part.restart(carry)

    def take(
        self, context: PlanContext, epoch: int, cursor: int, count: int
    ) -> Planning[list[Span[FromPart]]]:
        stop = cursor + count if self.limit is None else min(cursor + count, self.limit)
        number, own = context.carry[self._name] if self._name else (0, cursor)
        spans = []
        while cursor < stop and number < len(self.parts):
            found = yield from self.parts[number].take(context, epoch, own, stop - cursor)
            if size := total(found):
                spans.append(Span(epoch, cursor, size, FromPart(number, found)))
            cursor += size
            number, own = (number + 1, 0) if cursor < stop else (number, own + size)
        context.carry.update({self._name: (number, own)} if self._name else {})
        return spans

    def _needs(
        self, seed: int, span: Span[FromPart], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        return self.parts[span.detail.part].needs(seed, span.detail.spans, rows, results)

    def _load(self, span: Span[FromPart], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        samples = self.parts[span.detail.part].load(span.detail.spans, rows, load)
        return run_each(self.ops, placed(samples, span, rows), load)

    def _survey(self, span: Span[FromPart], rows: Rows, load: LoadContext) -> Iterator[Sample]:
        return self.parts[span.detail.part].survey(span.detail.spans, rows, load)
