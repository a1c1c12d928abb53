"""What `combine`, `pack`, `bucket` and `group` share.

A window's samples are first measured. The layout is then made from the measures alone, so stated
measures can stand in for the data. An output is assembled only when its batch is loaded.
"""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.order.packing import Arrangement, Piece, grouped
from functional_loader.pipeline.failures import FAILURES, Unfit, final, verdict
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.plan import Group, Measures
from functional_loader.pipeline.sample import Sample, addresses
from functional_loader.pipeline.windows.outputs import (
    Documents,
    Outputs,
    PickledSamples,
    Store,
    WindowStep,
    digest_of,
    estimated_bytes,
    shuffled_outputs,
)

SKIPPED = object()
"""What `Grouping.usable` returns for a document that is to be left out."""


class Grouping(WindowStep):
    """The base of the steps that lay a window's samples out in rows or batches.

    Here an input sample is called a document. An output is made of one or more `Piece`s, each a
    range of one document's tokens.
    """

    stated: Any = None
    """The records' measures, where the user stated them so that the plan alone can decide."""
    measures_lengths = False
    """Whether measures are lengths, which are stated by `lengths=` and checked against the data."""
    measured_fields: tuple[Any, ...] = ()
    """The fields whose greatest length counts, where the user has named them."""
    separate_fields: tuple[Any, ...] = ()
    """The fields, where each has a length of its own. A measure is then a dict."""
    spare = 0
    """By how much a document may be longer than was stated."""
    splits = False
    """Whether a document may lie in several outputs."""
    fills_rows = False
    """Whether every packed row but a window's last is full."""
    makes_batches = False
    remainder = ""
    """Where it makes batches: what becomes of the short ones."""
    salts: tuple[int, ...] = ()
    """One for each `shuffle` directly downstream of it."""

    @property
    def stated_as(self) -> str:
        """What errors call the stated measures."""
        return "lengths=" if self.measures_lengths else "an array"

    @property
    def stated_advice(self) -> str:
        """How to do without them."""
        return "Leave out lengths=." if self.measures_lengths else "Give a function in its place."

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

    def arrange(
        self, measures: Sequence[Any], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        """The pieces of each output and, for a bucket, how the outputs form batches.

        There is at least one measure, and `first` is the document that has the first.
        """
        raise NotImplementedError

    def measures_of(self, pieces: Array, measures: list[Any]) -> Array | list[Any]:
        """What the planner is told of each piece. `measures` has what `measure` gave."""
        return [measures[document] for document in pieces[:, 0].tolist()]

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        """The output that is row `offset` of the layout. `documents` has one for each piece."""
        raise NotImplementedError

    def store(self, documents: list[Sample], pieces: Array, load: LoadContext) -> Store:
        """Keeps the documents until their outputs are assembled.

        A store that joins the documents' arrays shifts the starts and stops in `pieces` to match.
        """
        return PickledSamples(documents, load.workspace.empty)

    def measured(
        self, documents: Iterator[Sample], load: LoadContext
    ) -> tuple[list[Sample], list[Any]]:
        """The documents and their measures.

        Each is measured, and so copied, as it arrives, since an upstream map may reuse its memory.
        """
        lengths = []

        def measure(document: Sample) -> Sample:
            lengths.append(0)
            try:
                if document.error:
                    return document
                if load.seeding.stages:
                    lengths[-1] = load.call_user(self.info, document.place, self.measure, document)
                else:  # The same, without working out the place.
                    lengths[-1] = self.measure(document)
            except FAILURES as cause:
                self._fail(document, cause, load)
            return document

        return list(load.watched(self.info, map(measure, documents), gives=False)), lengths

    def _fail(self, document: Sample, cause: BaseException, load: LoadContext) -> None:
        document.error = load.failure(self.info, document, cause)
        if verdict(cause).final:
            final(document.error)

    def lay_out(
        self, documents: list[Sample], lengths: list[Any], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        """The window's layout, with no store yet, and the numbers of the documents in it.

        The layout counts documents by their places in that list. A failed document has no place
        in it, so the failures are the window's first outputs.
        """
        numbers, measures = self._usable_documents(documents, lengths, load)
        used = [documents[number] for number in numbers]
        layout, groups = self._arranged(used, measures, load)
        failures = [document.error for document in documents if document.error]
        pieces, failed = layout.pieces, len(failures)
        rows = Arrangement(pieces, np.concatenate([np.zeros(failed, np.int64), layout.edges]))
        if self.makes_batches:
            alone = [Group(offset + 1, 1) for offset in range(failed)]
            groups = alone + [group._replace(stop=group.stop + failed) for group in groups]
        outputs = Outputs(rows.size, (), dict(enumerate(failures)), rows, groups)
        order = np.arange(layout.size)
        for salt in self.salts if layout.size else ():
            first = used[layout.row(order[0])[0][0]]
            order = order[shuffled_outputs(load.seed, first, salt, layout.size)]
            outputs.order = np.append(np.arange(failed), order + failed)
        outputs.digest = digest_of(used, pieces, order)
        if self.row_length:
            outputs.tokens = _tokens_before(rows, outputs.order)
        told = self.measures_of(pieces, [lengths[number] for number in numbers])
        outputs.measures = Measures(told, rows.edges, outputs.order)
        return outputs, numbers

    def _arranged(
        self, documents: list[Sample], measures: list[Any], load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        """Calls `arrange`. If that fails, the error takes the first document's place."""
        try:
            if documents:
                return load.call(self.info, partial(self.arrange, measures, documents[0], load))
        except FAILURES as cause:
            # No record is to blame, so `on_error` must not pass over the window.
            together = replace(documents[0], records=addresses(documents))
            documents[0].error = final(load.failure(self.info, together, final(cause)))
        return Arrangement.of([]), []

    def _usable_documents(
        self, documents: list[Sample], lengths: list[Any], load: LoadContext
    ) -> tuple[list[int], list[Any]]:
        """The numbers and measures of the documents to lay out. Marks the unfit ones as failed."""
        numbers, measures = [], []
        for number, (document, length) in enumerate(zip(documents, lengths, strict=True)):
            if document.error:
                continue
            try:
                measure = self.usable(length)
            except Unfit as cause:
                self._fail(document, cause, load)
                continue
            if measure is SKIPPED:
                load.workspace.tally.counts["skipped"] += 1
            else:
                numbers.append(number)
                measures.append(measure)
        return numbers, measures

    def collect(self, samples: Iterator[Sample], load: LoadContext) -> Outputs:
        return self._collected(*self.measured(samples, load), load)

    def collect_again(self, stored: Outputs, load: LoadContext) -> Outputs:
        assert stored.documents
        lengths, numbers, others = stored.documents
        found = {number: replace(document) for number, document in others.items()}
        found |= zip(numbers, self.documents_in(stored.store, len(numbers)), strict=True)
        outputs = self._collected([found[n] for n in range(len(lengths))], lengths, load)
        outputs.place = stored.place
        return outputs

    def documents_in(self, store: Store, count: int) -> Iterable[Sample]:
        """The reverse of `store`."""
        return (store[number] for number in range(count))

    def _collected(self, documents: list[Sample], lengths: list[Any], load: LoadContext) -> Outputs:
        load.workspace.mark(None)
        errors = [document.error for document in documents]  # The layout may add some.
        outputs, numbers = self.lay_out(documents, lengths, load)
        if self.row_length:
            others = {
                n: replace(
                    documents[n], value=None if errors[n] else documents[n].value, error=errors[n]
                )
                for n in set(range(len(documents))).difference(numbers)
            }
            outputs.documents = Documents(lengths, numbers, others)
        outputs.bytes = estimated_bytes(documents)
        assert outputs.arrangement is not None
        used = [documents[number] for number in numbers]
        store = partial(self.store, used, outputs.arrangement.pieces, load)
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
        error = next(errors, stored.failures.get(offset))
        if error:
            place = (documents[0].epoch, documents[0].position) if documents else (0, 0)
            return Sample(None, addresses(documents), *place, error=error)
        try:
            return self.assemble(documents, pieces, stored.row(offset), load)
        except FAILURES as cause:
            sample = Sample(None, addresses(documents), documents[0].epoch, documents[0].position)
            sample.error = load.failure(self.info, sample, cause)
            return sample


class Sorting(Grouping):
    """What `group` and `bucket` share. `usable` gives a key, and each output is one sample."""

    makes_batches = True
    size: int | Mapping[Any, int]
    leftovers: Iterable[Any] = ()
    """The keys whose short batches come first. The others come as they first appeared."""
    drop_rare = False
    _passes_over: tuple[Callable[[Sample, LoadContext], bool], ...] = ()

    @property
    def sizes(self) -> list[int]:
        return [self.size] if isinstance(self.size, int) else list(self.size.values())

    def size_of(self, key: Any) -> int:
        """The rows in a full batch with this key, or 0 if the key has no size."""
        return self.size if isinstance(self.size, int) else self.size.get(key, 0)

    def passing_over(self, judge: Callable[[Sample, LoadContext], bool]) -> Self:
        """This step, leaving out of its windows the failed samples for which `judge` is true."""
        other = copy.copy(self)
        other._passes_over += (judge,)
        return other

    def lay_out(
        self, documents: list[Sample], measures: list[Any], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        remaining = [
            number
            for number, document in enumerate(documents)
            if not document.error or not any(judge(document, load) for judge in self._passes_over)
        ]
        documents, measures = [documents[n] for n in remaining], [measures[n] for n in remaining]
        outputs, numbers = super().lay_out(documents, measures, load)
        if not outputs.failures and self.remainder == "drop":
            counts = Counter(self.usable(measures[number]) for number in numbers)
            outputs.refusal = self.why_a_key_is_lost(counts, "a window")
        return outputs, [remaining[number] for number in numbers]

    def why_a_key_is_lost(self, counts: Mapping[Any, int], within: str) -> str:
        """An error's text if a key is too rare to fill a batch and would be dropped, or else ""."""
        present = {key: count for key, count in counts.items() if count}
        lost = [key for key, count in present.items() if count < self.size_of(key)]
        if not lost or self.remainder != "drop" or self.drop_rare:
            return ""
        shown = "; ".join(
            f"{key!r:.60} has {counts[key]} samples for a batch of {self.size_of(key)}"
            for key in lost[:3]
        )
        advice = 'Use remainder="pad" or smaller batches'
        if within == "a window":
            advice = 'Use remainder="pad", smaller batches or, with more data, a larger window='
        return (
            f'{self.info.label} with remainder="drop" would keep no sample of {len(lost)} of its '
            f"{len(present)} keys, which fill no batch in {within} of {sum(counts.values()):,} "
            f"samples: {shown}. {advice}. To drop such keys, give drop_rare=True."
        )

    def arrange(
        self, measures: Sequence[Any], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        batches = grouped(measures, {key: self.size_of(key) for key in measures}, self.leftovers)
        rows: list[list[int]] = []
        groups = []
        for key, members in batches:
            size = self.size_of(key)
            if len(members) == size or self.remainder != "drop":
                rows += [[number] for number in members]
                groups.append(Group(len(rows), size, key))
        return Arrangement.of_whole(rows), groups

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        return replace(documents[0])


def _tokens_before(rows: Arrangement, order: Array | None) -> Array:
    """The tokens before each packed row, in the order in which they are given, and then in all."""
    before_pieces = np.append(0, np.cumsum(rows.pieces[:, 2] - rows.pieces[:, 1]))
    in_rows = np.diff(before_pieces[rows.edges])
    return np.append(0, np.cumsum(in_rows if order is None else in_rows[order]))
