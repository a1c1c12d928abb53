"""What `pack` and `bucket` share: a window's samples are measured, then arranged by length."""

from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any

import numpy as np

from functional_loader.errors import LoaderError
from functional_loader.order.packing import Piece, Rows
from functional_loader.pipeline.core.load import FAILURES, LoadContext, Sample
from functional_loader.pipeline.windows.outputs import Outputs, Samples, WindowStep


class Grouping(WindowStep):
    splits = False
    """Whether a document may lie in several outputs."""
    makes_batches = False

    def measure(self, document: Sample) -> int:
        """The document's length. May put its sample into the form that `assemble` wants."""
        raise NotImplementedError

    def usable(self, length: int) -> int:
        """How much of a document of this length is used. Raises `Unfit` if it is refused."""
        raise NotImplementedError

    def arrange(self, lengths: Sequence[int]) -> tuple[Rows, list[tuple[int, int]]]:
        """The pieces of each output and, for a bucket, how the outputs form batches."""
        raise NotImplementedError

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        raise NotImplementedError

    def store(self, documents: list[Sample]) -> Any:
        return Samples(documents)

    def lay_out(
        self, measured: Iterable[tuple[Sample, int]], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        """Outputs without their documents, and the numbers of the documents that they count.

        A failed document has no place in the layout, so its failure comes first in the window.
        """
        failures: list[LoaderError] = []
        numbers, lengths = [], []
        for number, (document, length) in enumerate(measured):
            try:
                if document.error is None:
                    lengths.append(self.usable(length))
                    numbers.append(number)
                    continue
            except FAILURES as cause:
                document.error = load.failure(self.site, document, cause)
            failures.append(document.error)
        rows, groups = self.arrange(lengths)
        if lead := len(failures):
            rows = Rows(rows.pieces, np.concatenate([np.zeros(lead, np.int64), rows.edges]))
            alone = [(offset + 1, 0) for offset in range(lead)] if self.makes_batches else []
            groups = alone + [(end + lead, bucket) for end, bucket in groups]
        return Outputs(None, dict(enumerate(failures)), rows, groups), numbers

    def measured(self, document: Sample, load: LoadContext) -> int:
        if document.error is None:
            try:
                return self.measure(document)
            except FAILURES as cause:
                document.error = load.failure(self.site, document, cause)
        return 0

    def collect(self, visits: Iterable[Sample], load: LoadContext) -> Outputs:
        measured, own = [], 0.0
        for document in visits:  # Measuring copies it, before a map can reuse its memory.
            started = perf_counter()
            measured.append((document, self.measured(document, load)))
            own += perf_counter() - started
        load.host.mark(None)
        started = perf_counter() - own
        outputs, numbers = self.lay_out(measured, load)
        outputs.samples = self.store([measured[number][0] for number in numbers])
        if load.timed:
            own = load.clock(self.site, started, None, len(measured))
            outputs.seconds = (own + sum(d.seconds for d, _ in measured)) / max(outputs.size, 1)
        return outputs

    def apply(self, visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
        outputs = self.collect(visits, load)
        return (load.in_hand(self.output(outputs, n, load)) for n in range(outputs.size))

    def output(self, outputs: Outputs, offset: int, load: LoadContext) -> Sample:
        pieces = pieces_of(outputs, offset)
        return self.joined([outputs.samples[p[0]] for p in pieces], outputs, offset, load)

    def joined(
        self, documents: list[Sample], outputs: Outputs, offset: int, load: LoadContext
    ) -> Sample:
        """One output, given a document for each of its pieces."""
        errors = (document.error for document in documents if document.error)
        if error := next(errors, outputs.failures.get(offset)):
            return Sample(None, addresses(documents), 0, 0, error=error)
        started = perf_counter()
        try:
            visit = self.assemble(documents, pieces_of(outputs, offset), offset, load)
        except FAILURES as cause:
            visit = Sample(None, addresses(documents), documents[0].epoch, documents[0].position)
            visit.error = load.failure(self.site, visit, cause)
        if load.timed:
            above = outputs.seconds or sum(document.seconds for document in documents)
            output = None if self.makes_batches else visit.sample  # Collation counts those bytes.
            visit.seconds = above + load.clock(self.site, started, output, calls=0)
        return visit

    def records(self, outputs: Outputs, offset: int) -> Sample:
        documents = [outputs.samples[piece[0]] for piece in pieces_of(outputs, offset)]
        return Sample(None, addresses(documents), 0, 0)


def pieces_of(outputs: Outputs, offset: int) -> list[Piece]:
    assert outputs.rows is not None
    return outputs.rows.row(offset)


def addresses(documents: Sequence[Sample]) -> tuple[tuple[int, int], ...]:
    return tuple(address for document in documents for address in document.records)
