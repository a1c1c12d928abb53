"""`pack` and `bucket` with `lengths=`: a window's task lays it out and reads nothing.

Each batch then loads only the documents in this host's rows. A document that is cut across two
batches is a task of its own, so that it is still loaded once.
"""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from functional_loader.pipeline.core.load import LoadContext, Sample, Unfit
from functional_loader.pipeline.core.node import Rows, SampleNode
from functional_loader.pipeline.core.plan import Results, Span, Task, total
from functional_loader.pipeline.windows.feed import WindowInput
from functional_loader.pipeline.windows.grouping import Grouping, addresses, pieces_of
from functional_loader.pipeline.windows.node import WindowNode
from functional_loader.pipeline.windows.outputs import Outputs, Summary, WindowStep


class ByLengthsNode(WindowNode):
    _last: Grouping

    def __init__(self, windows: WindowNode, above: SampleNode) -> None:
        vars(self).update(vars(windows))
        self._above = above

    def through(self, step: WindowStep) -> WindowNode:
        raise step.site.refuse(
            f"would need every row of {self._last.site.label} on every host, which is what "
            "lengths= avoids. Leave out one of the two."
        )

    def _task(self, seed: int, cut: WindowInput) -> Task:
        return Task((self.id, *cut.id), self.id, seed, (cut.args, None))

    def _rows(self, spans: list[Span]) -> range:
        return self.shape.rows(spans[0].start, total(spans))

    def compute(self, task: Task, load: LoadContext) -> tuple[Any, Any]:
        spans, row = task.args
        if row is not None:
            return self._documents(spans, [row], load)[row], None
        rows = self._rows(spans)
        stated = list(self._above.survey(spans, rows, load)) if rows else []
        outputs, numbers = self._last.lay_out([(visit, visit.sample) for visit in stated], load)
        assert outputs.rows is not None
        pieces, edges = outputs.rows
        pieces[:, 0] = np.array(rows, np.int64)[numbers][pieces[:, 0]]  # Now rows of the spans.
        continued = None
        if self._last.splits and len(pieces):
            firsts = pieces[edges[:-1]]
            continued = np.append(np.where(firsts[:, 1] > 0, firsts[:, 0], -1), -1)
        return outputs, outputs.summary()._replace(continued=continued)

    def _shared(self, task: Task, summary: Summary, start: int, stop: int) -> Any:
        if summary.continued is None:
            return ()
        continued = summary.continued[start : stop + 1]
        shared = []
        for row in {int(continued[0]), int(continued[-1])} - {-1}:
            within = np.flatnonzero(continued == row)
            shared.append((row, int(within[0]) - 1, int(within[-1])))
        return shared

    def _needs(self, seed: int, span: Span, rows: Rows, results: Results) -> tuple[Task, ...]:
        task, _, _, shared = span.detail
        spans = task.args[0]
        blocks: tuple[Task, ...] = ()
        if self._above.has_needs and self._rows(spans):
            blocks = self._above.needs(seed, spans, self._rows(spans), Results())
        documents = [
            Task((*task.key, row), f"{self.id}:cut", seed, (spans, row), blocks)
            for row, first, last in shared
            if any(first <= own <= last for own in rows)
        ]
        return task, *blocks, *documents

    def _documents(
        self, spans: list[Span], rows: list[int], load: LoadContext
    ) -> dict[int, Sample]:
        """Loads these rows of a window's input, and holds each to the length that was stated."""
        if not rows:
            return {}
        visits = self._above.load(spans, rows, load)
        for step in self.steps[:-1]:
            visits = step.apply(visits, load)
        documents = {}
        for row, visit, stated in zip(
            rows, visits, self._above.survey(spans, rows, load), strict=True
        ):
            started = perf_counter()
            length = self._last.measured(visit, load)
            if load.timed:
                visit.seconds += load.clock(self._last.site, started, None)
            if visit.error is None and length != stated.sample:
                wrong = Unfit(f"its length is {length}, but lengths= says {stated.sample}.")
                visit.error = load.failure(self._last.site, visit, wrong)
            documents[row] = visit
        return documents

    def _layout(self, span: Span, rows: Rows, load: LoadContext) -> tuple[Outputs, list[list[int]]]:
        task, offset = span.detail[:2]
        outputs = load.inputs[task.key]
        return outputs, [[piece[0] for piece in pieces_of(outputs, offset + row)] for row in rows]

    def _outputs(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        task, offset = span.detail[:2]
        outputs, wanted = self._layout(span, rows, load)
        documents = {n: load.inputs.get((*task.key, n)) for numbers in wanted for n in numbers}
        missing = [number for number, document in documents.items() if document is None]
        found = documents | self._documents(task.args[0], missing, load)
        for row, numbers in zip(rows, wanted, strict=True):
            own: list[Any] = [found[number] for number in numbers]
            yield load.in_hand(self._last.joined(own, outputs, offset + row, load))

    def _survey(self, span: Span, rows: Rows, load: LoadContext) -> Iterator[Sample]:
        spans = span.detail[0].args[0]
        for numbers in self._layout(span, rows, load)[1]:
            documents = list(self._above.survey(spans, numbers, load)) if numbers else []
            yield Sample(None, addresses(documents), 0, 0)
