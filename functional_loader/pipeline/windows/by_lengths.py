"""Windows whose lengths or measures are stated: a window's task lays it out and reads nothing.

Each batch then loads only the documents in this host's rows. A document that is cut across two
batches is a task of its own, so that it is still loaded once.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Rows
from functional_loader.pipeline.plan import Results, Span, Summary, Task, WithoutPrefetch, total
from functional_loader.pipeline.record_sets import NOTHING
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.windows.feeds import RangeFeed, WindowInput
from functional_loader.pipeline.windows.grouping import Grouping
from functional_loader.pipeline.windows.outputs import EarlierRows, Outputs, Store
from functional_loader.pipeline.windows.window_node import Taken, WindowNode


class LengthsWork(NamedTuple):
    """The arguments of a task: a window to lay out, or one of its documents to load."""

    spans: list[Span]
    document: int | None = None
    earlier: EarlierRows = ()


@dataclass(eq=False, repr=False)
class ByLengthsNode(WindowNode):
    """A window node whose upstream node gives the stated measures as the values of a `survey`."""

    feed: RangeFeed

    def __post_init__(self) -> None:
        super().__post_init__()
        assert isinstance(self.last, Grouping)
        self.upstream, self.grouping = self.feed.upstream, self.last

    def _task(
        self, seed: int, window: WindowInput[list[Span]], earlier: EarlierRows = ()
    ) -> Task[LengthsWork]:
        key = self.id, *window.key, *earlier
        return Task(key, self.id, seed, LengthsWork(window.args, earlier=earlier))

    def _rows(self, spans: list[Span]) -> range:
        """Which of the window's documents belong to this partition."""
        return self.spec.rows(spans[0].start, total(spans))

    def compute(self, task: Task[LengthsWork], load: LoadContext) -> tuple[Any, Summary]:
        spans, document, earlier = task.args
        if document is not None:
            return self._documents(spans, [document], load)[document], Summary(1, {})
        rows = self._rows(spans)
        stated = list(self.upstream.survey(spans, rows, load)) if rows else []
        lengths = [each.value for each in stated]
        outputs, numbers = self.grouping.after_rows(earlier).lay_out(stated, lengths, load)
        assert outputs.arrangement is not None
        pieces = outputs.arrangement.pieces
        # There is no store, so the layout names each document by its row of the spans.
        pieces[:, 0] = np.array(rows, np.int64)[numbers][pieces[:, 0]]
        cut = _cut_documents(outputs) if self.grouping.splits and len(pieces) else None
        return outputs, outputs.summary()._replace(cut=cut)

    def samples_of(self, task: Task, stored: Outputs, load: LoadContext) -> Store:
        spans = task.args.spans
        return list(self.upstream.survey(spans, range(total(spans)), load))

    def _shared(self, span: Span[Taken], rows: Rows) -> set[int]:
        """The documents in these rows that another step may need too."""
        summary = span.detail.summary
        if summary is None or summary.cut is None:
            return set()
        cut = summary.cut[span.detail.offset :][: span.size]
        own = set(cut[np.asarray(rows, int)].ravel().tolist()) - {-1}
        if self.grouping.salts:
            return own
        # In unshuffled rows, only the documents at the step's two ends reach into other steps.
        return own & {cut[0, 0], cut[-1, 1]}

    def _needs(
        self, seed: int, span: Span[Taken], rows: Rows, results: Results
    ) -> tuple[Task, ...]:
        task = span.detail.task
        spans = task.args.spans
        blocks: tuple[Task, ...] = ()
        if self.upstream.has_tasks and self._rows(spans):
            own = WithoutPrefetch(results, min(results.share, len(rows) / span.size))
            blocks = self.upstream.needs(seed, spans, self._rows(spans), own)
        # Shuffled rows may need a document at any time in the window, so it is kept that long.
        kept_with = task.key if self.grouping.salts else None
        track = f"{self.id}:cut"
        documents = [
            Task((*task.key, n), track, seed, LengthsWork(spans, n), blocks, kept_with=kept_with)
            for n in self._shared(span, rows)
        ]
        return task, *blocks, *documents

    def _documents(
        self, spans: list[Span], rows: list[int], load: LoadContext
    ) -> dict[int, Sample]:
        """Loads these rows of a window's input, and checks each against its stated length."""
        if not rows:
            return {}
        load = replace(load, excluded=NOTHING)  # The rows must keep their layout.
        samples = self._before_last(self.upstream.load(spans, rows, load), load)
        documents, lengths = self.grouping.measured(samples, load)
        if len(documents) < len(rows):
            # A failure has ended the reading, and stands in for the rows that were not read.
            return dict.fromkeys(rows, documents[-1]) | dict(zip(rows, documents, strict=False))
        if self.grouping.measures_lengths:
            stated = (each.value for each in self.upstream.survey(spans, rows, load))
            for document, length, expected in zip(documents, lengths, stated, strict=True):
                if document.error is None and length != expected:
                    self._check_length(document, length, expected, load)
        return dict(zip(rows, documents, strict=True))

    def _check_length(
        self, document: Sample, length: Any, expected: Any, load: LoadContext
    ) -> None:
        """Fails a document that is not as long as was stated, unless `spare` allows for that."""
        grouping = self.grouping
        why = f"its length is {length}, but lengths= says {expected}."
        if grouping.row_length and not grouping.separate_fields and length > expected:
            if length <= expected + grouping.spare:
                return
            why += " If a map adds tokens, give spare= the most that it adds."
        document.error = load.failure(grouping.info, document, Unfit(why))

    def _stored(self, task: Task, offsets: list[int], load: LoadContext) -> Outputs:
        stored = super()._stored(task, offsets, load)
        wanted = dict.fromkeys(piece[0] for offset in offsets for piece in stored.pieces(offset))
        # Documents that several steps share come from their own tasks. The rest are read now.
        found = {n: load.take((*task.key, n), 1) for n in wanted if (*task.key, n) in load.inputs}
        if load.excluded and self.grouping.leaves_out_excluded and wanted:
            # They are not read, since a record is often excluded for being unreadable.
            surveyed = self.upstream.survey(task.args.spans, list(wanted), load)
            pairs = zip(wanted, surveyed, strict=True)
            found |= {n: sample for n, sample in pairs if load.excludes(sample.records)}
        found |= self._documents(task.args.spans, [n for n in wanted if n not in found], load)
        return replace(stored, store=found)

    def _made_of(self, taken: Taken, row: int, load: LoadContext) -> list[Sample]:
        numbers = [piece[0] for piece in load.inputs[taken.task.key].pieces(taken.offset + row)]
        return list(self.upstream.survey(taken.task.args.spans, numbers, load)) if numbers else []


def _cut_documents(outputs: Outputs) -> Array:
    """For each output: the documents that are cut at its start and at its end, or -1 for none."""
    assert outputs.arrangement is not None
    pieces, edges = outputs.arrangement
    firsts = pieces[edges[:-1]]
    cut_at_start = np.where(firsts[:, 1] > 0, firsts[:, 0], -1)
    cut_at_end = np.append(cut_at_start[1:], -1)
    cut = np.stack([cut_at_start, cut_at_end], axis=1)
    return cut if outputs.order is None else cut[outputs.order]
