"""What `pack`, `bucket` and `group` share: a window's samples are measured, then arranged."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.order.packing import Arrangement, Piece
from functional_loader.pipeline.failures import FAILURES, Unfit, final, verdict
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, addresses
from functional_loader.pipeline.windows.outputs import (
    Outputs,
    PickledSamples,
    Store,
    WindowStep,
    digest_of,
    estimated_bytes,
    shuffled_outputs,
)

SKIPPED = object()


class Grouping(WindowStep):
    """Its input samples are called documents, and each output is made of pieces of them."""

    lengths: Any = None
    """The samples' lengths, where the user stated them so that the plan alone can decide."""
    splits = False
    """Whether a document may lie in several outputs."""
    makes_batches = False
    remainder = ""
    """Where it makes batches: what becomes of the short ones."""
    salts: tuple[int, ...] = ()
    """One for each `shuffle` directly below it."""

    def shuffled(self, salt: int) -> Self:
        other = copy.copy(self)
        other.salts += (salt,)
        return other

    def measure(self, document: Sample) -> Any:
        """The document's length or key. Copies its value, in the form that `assemble` wants."""
        raise NotImplementedError

    def usable(self, measure: Any) -> Any:
        """What `arrange` is to make of this measure, or `SKIPPED`. Raises `Unfit` to refuse."""
        raise NotImplementedError

    def arrange(self, measures: Sequence[Any]) -> tuple[Arrangement, list[Group]]:
        """The pieces of each output and, for a bucket, how the outputs form batches."""
        raise NotImplementedError

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        raise NotImplementedError

    def store(self, documents: list[Sample], pieces: Array) -> Store:
        """May move each piece's start and stop, to count within the values that it gives back."""
        return PickledSamples(documents)

    def measured(
        self, documents: Iterator[Sample], load: LoadContext
    ) -> tuple[list[Sample], list[Any]]:
        """Each is measured, and so copied, before a map above can reuse its memory."""
        lengths = []

        def measure(document: Sample) -> Sample:
            lengths.append(0)
            try:
                if not document.error:
                    lengths[-1] = load.call_user(self.info, document.place, self.measure, document)
            except FAILURES as cause:
                document.error = load.failure(self.info, document, cause)
                if verdict(cause).final:
                    final(document.error)
            return document

        return list(load.watched(self.info, map(measure, documents), gives=False)), lengths

    def lay_out(
        self, documents: list[Sample], lengths: list[Any], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        """Outputs without their documents, and the numbers of the documents that they count.

        A failed document has no place in the layout, so its failure comes first in the window.
        """
        numbers, used = [], []
        for number, (document, length) in enumerate(zip(documents, lengths, strict=True)):
            try:
                if document.error is None and (measure := self.usable(length)) is not SKIPPED:
                    used.append(measure)
                    numbers.append(number)
                elif document.error is None:
                    load.workspace.tally.counts["skipped"] += 1
            except Unfit as cause:
                document.error = load.failure(self.info, document, cause)
        failures = [document.error for document in documents if document.error]
        (pieces, edges), groups = load.call(self.info, partial(self.arrange, used))
        lead = len(failures)
        rows = Arrangement(pieces, np.concatenate([np.zeros(lead, np.int64), edges]))
        if self.makes_batches:
            alone = [Group(offset + 1, 1) for offset in range(lead)]
            groups = alone + [group._replace(stop=group.stop + lead) for group in groups]
        outputs = Outputs(rows.size, (), dict(enumerate(failures)), rows, groups)
        order = np.arange(rows.size - lead)
        for salt in self.salts if len(order) else ():
            first = documents[numbers[pieces[edges[order[0]], 0]]]
            order = order[shuffled_outputs(load.seed, first, salt, len(order))]
            outputs.order = np.append(np.arange(lead), order + lead)
        outputs.digest = digest_of([documents[number] for number in numbers], pieces, order)
        if self.row_length:
            before = np.append(0, np.cumsum(pieces[:, 2] - pieces[:, 1]))[rows.edges]
            each = np.diff(before)[slice(None) if outputs.order is None else outputs.order]
            outputs.tokens = np.append(0, each.cumsum())
        return outputs, numbers

    def collect(self, samples: Iterator[Sample], load: LoadContext) -> Outputs:
        documents, lengths = self.measured(samples, load)
        load.workspace.mark(None)
        outputs, numbers = self.lay_out(documents, lengths, load)
        outputs.bytes = estimated_bytes(documents)
        assert outputs.arrangement is not None
        store = partial(self.store, [documents[n] for n in numbers], outputs.arrangement.pieces)
        outputs.store = load.call(self.info, store)
        return outputs

    def apply(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        stored = self.collect(samples, load)
        yield from self.outputs(stored, range(stored.size), load)

    def outputs(
        self, stored: Outputs, offsets: Iterable[int], load: LoadContext
    ) -> Iterator[Sample]:
        made = (load.marked(self._output(stored, offset, load)) for offset in offsets)
        # A bucket's bytes are counted when they are collated.
        return load.watched(self.info, made, calls=0, gives=not self.makes_batches)

    def _output(self, stored: Outputs, offset: int, load: LoadContext) -> Sample:
        pieces = stored.pieces(offset)
        documents = [stored.store[piece[0]] for piece in pieces]
        errors = (document.error for document in documents if document.error)
        if error := next(errors, stored.failures.get(offset)):
            return Sample(None, addresses(documents), 0, 0, error=error)
        try:
            return self.assemble(documents, pieces, stored.row(offset), load)
        except FAILURES as cause:
            sample = Sample(None, addresses(documents), documents[0].epoch, documents[0].position)
            sample.error = load.failure(self.info, sample, cause)
            return sample
