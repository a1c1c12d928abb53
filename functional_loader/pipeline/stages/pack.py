"""`pack`: lays documents out in rows of one length, and adds `segment_ids` and `positions`.

`order/packing.py` decides the layout from the lengths alone. This module measures the documents,
and copies their tokens into a row when that row's batch is loaded.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, compress
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from functional_loader._util import trees
from functional_loader._util.columns import Empty
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.order.packing import Arrangement, Piece, cut_rows, fitted_rows
from functional_loader.pipeline.batches.labels import LOSS_FIELDS, learnt_tokens
from functional_loader.pipeline.batches.padding import pad_value
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, addresses
from functional_loader.pipeline.sequences import lengths_along, shape_of
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import no_field
from functional_loader.pipeline.windows.grouping import SKIPPED, Grouping
from functional_loader.pipeline.windows.outputs import EarlierRows, Outputs, PickledSamples, Store

_ADDED = ("segment_ids", "positions")

_Form: TypeAlias = dict[Any, tuple[Any, ...]]


class Pack(Stage):
    """The arguments of `Pipeline.pack`."""

    length: int
    fields: tuple[Any, ...] | None = None
    split: bool = False
    too_long: str = "error"
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    verb = "pack"

    def build(self, upstream: Node, info: StageInfo) -> Node:
        if self.fields is not None and (not self.fields or set(self.fields) & set(_ADDED)):
            raise info.refuse(f"needs fields= to name at least one field, and none of {_ADDED}.")
        named = isinstance(self.pad, Mapping) and self.fields is not None
        if named and (unknown := set(self.pad) - set(self.fields or ())):
            raise info.refuse(f"has a pad value for {unknown.pop()!r}, which is not in fields=.")
        if self.split and self.too_long != "error":
            raise info.refuse("cuts long documents with split=True, so too_long= has no use there.")
        return through(upstream, _Packing(self, info))

    def ordering(self) -> Any:
        return ["pack", self.length, self.split, self.too_long]


def _as_array(field: Any, value: Any, owned: bool) -> Array:
    """A field of a document as an array that nothing else refers to. Bytes count as tokens."""
    if type(value) is np.ndarray:
        array = value if owned else value.copy()
    elif isinstance(value, bytes | bytearray):
        array = np.frombuffer(bytes(value), np.uint8)
    elif isinstance(value, str):
        raise Unfit(f"field {field!r} is text. Tokenise it upstream, or leave it out with fields=.")
    else:
        array = np.array(to_numpy(value), np.int64 if type(value) is list and not value else None)
    if not array.ndim or array.dtype.kind in "OUST":
        raise Unfit(f"field {field!r} is no sequence of numbers. Name those that are, in fields=.")
    return array


def _form(sample: Mapping[Any, Array]) -> _Form:
    """What documents must have in common to share a row: each field's dtype and other axes."""
    return {field: (array.dtype, array.shape[1:]) for field, array in sample.items()}


class _Run(NamedTuple):
    """Consecutive tokens of one of a window's documents."""

    document: int
    start: int
    stop: int


class _Packing(Grouping):
    """A document's measure is its length, and each output is one row."""

    has_columns = joins = measures_lengths = True

    def __init__(self, stage: Pack, info: StageInfo) -> None:
        self._stage, self.info, self.splits = stage, info, stage.split
        self.window, self.stated = stage.window, stage.lengths
        self.measured_field = stage.fields[0] if stage.fields else None
        # A window's last row is half empty on average, so it should have a few hundred rows.
        self.default_window = min(max(4 * stage.length, 1024), 8192)
        if info.lane:
            # A single host holds a window for every lane, so these are smaller. They still give
            # 25 rows or more.
            self.default_window = min(max(stage.length // 4, 256), 2048)
        self._pad = cache(lambda field, dtype: pad_value(stage.pad, field, dtype))
        self.row_length = stage.length
        self._positions = np.arange(stage.length, dtype=np.int32)
        self._earlier: EarlierRows = ()

    def measure(self, document: Sample) -> int:
        sample, fields = document.value, self._stage.fields
        if type(sample) is np.ndarray and fields is None:  # The usual case needs few checks.
            document.value = {"tokens": _as_array("tokens", sample, document.owned)}
            return len(sample)
        if type(sample) is tuple and any(
            isinstance(n, tuple | bytes) or shape_of(n) for n in sample
        ):
            raise Unfit(
                f"it is a tuple of {len(sample)} sequences, which have no names in a packed row. "
                'Make it a dict in a map, as in {"tokens": pair[0], "labels": pair[1]}.'
            )
        is_bare = type(sample) is np.ndarray or type(sample) is tuple
        branches = None if is_bare else trees.children(sample)
        if branches is None:
            branches = {"tokens": sample}
        arrays = {}
        for field in branches if fields is None else fields:
            if field not in branches:
                raise no_field(field, sample)
            if field in _ADDED:
                raise Unfit(f"it has a field {field!r} already. Leave that out with fields=.")
            arrays[field] = _as_array(field, branches[field], document.owned)
        lengths = lengths_along({field: array.shape for field, array in arrays.items()}, 0)
        if len(set(lengths.values())) != 1:
            raise Unfit(f"fields are packed in step, but have the lengths {lengths}.")
        length = max(lengths.values())
        if len(arrays) < len(branches):
            _check_loss_is_kept(branches, arrays, length)
        document.value = arrays
        return length

    def usable(self, measure: int) -> Any:
        stage, length = self._stage, measure
        if length < 0:
            raise Unfit(f"lengths= says {length}.")
        if length <= stage.length or stage.split:
            return length
        if stage.too_long == "error":
            raise Unfit(
                f"its {length} tokens do not fit a row of {stage.length}. "
                'Use split=True, or too_long="truncate" or "skip".'
            )
        return stage.length if stage.too_long == "truncate" else SKIPPED

    def arrange(
        self, measures: Sequence[int], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        return (cut_rows if self.splits else fitted_rows)(measures, self._stage.length), []

    def measures_of(self, pieces: Array, measures: list[Any]) -> Array | list[Any]:
        return pieces[:, 2] - pieces[:, 1]

    def after_rows(self, earlier: EarlierRows) -> Self:
        other = copy.copy(self)
        other._earlier = earlier
        return other

    def lay_out(
        self, documents: list[Sample], lengths: list[Any], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        """Lays out the documents or, if the row length has changed, what is left of them."""
        if not self._earlier:
            return super().lay_out(documents, lengths, load)
        left = [_Run(number, 0, length) for number, length in enumerate(lengths)]
        for row_length, rows in self._earlier:
            earlier = copy.copy(self)
            earlier._stage = replace(self._stage, length=row_length)
            left = earlier._left_after(rows, documents, left, load)
        outputs, used = self._lay_out_runs(documents, left, load)
        return outputs, [left[number].document for number in used]

    def _lay_out_runs(
        self, documents: list[Sample], runs: list[_Run], load: LoadContext
    ) -> tuple[Outputs, list[int]]:
        """Lays out each run as a document. Starts and stops still count from the real one's."""
        owners = [documents[run.document] for run in runs]
        outputs, used = super().lay_out(owners, [run.stop - run.start for run in runs], load)
        assert outputs.arrangement is not None
        pieces = outputs.arrangement.pieces
        starts = np.array([runs[number].start for number in used], np.int64)
        pieces[:, 1:] += starts[pieces[:, :1]]
        return outputs, used

    def _left_after(
        self, rows: int, documents: list[Sample], runs: list[_Run], load: LoadContext
    ) -> list[_Run]:
        """What is left of `runs` once they have been packed and have given so many `rows`."""
        outputs, used = self._lay_out_runs(documents, runs, load)
        given: dict[int, list[tuple[int, int]]] = {}
        for offset in range(min(rows, outputs.size)):
            for number, start, stop in outputs.pieces(offset):
                given.setdefault(used[number], []).append((start, stop))
        left = []
        for number, run in enumerate(runs):
            if number not in given:
                left.append(run)
            elif self.splits:  # Otherwise it was given whole, or its tail was truncated.
                edges = [run.start, *chain(*sorted(given[number])), run.stop]
                gaps = zip(edges[::2], edges[1::2], strict=True)
                left += [_Run(run.document, start, stop) for start, stop in gaps if start < stop]
        return left

    def store(self, documents: list[Sample], pieces: Array) -> Store:
        lengths = [len(next(iter(d.value.values()))) for d in documents]
        filled = [d.value for d in compress(documents, lengths)]
        if self._stage.too_long == "truncate" and len(filled) > 1:
            self._check_labels_survive(filled)
        form = _form(filled[0]) if filled else None
        if form is None or any(_form(sample) != form for sample in filled):
            return PickledSamples(documents)  # A row in which they meet will raise the error.
        starts = np.cumsum([0, *lengths])
        pieces[:, 1:] += starts[pieces[:, :1]]
        arrays = {field: np.concatenate([sample[field] for sample in filled]) for field in form}
        return _Flat(documents, arrays)

    def _check_labels_survive(self, documents: list[dict[Any, Array]]) -> None:
        """Refuses a window in which truncation cuts off all that every document would teach."""
        width = self._stage.length
        for arrays in documents:
            length = len(next(iter(arrays.values())))
            learnt = learnt_tokens(arrays, (length,))
            if length <= width or learnt[1:width].any() or not learnt[width:].any():
                return
        raise self.info.refuse(
            f"would leave no token to learn: in all {len(documents):,} documents of a window, "
            f'too_long="truncate" cuts off every label. Use rows longer than {width}.'
        )

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        first = documents[0]
        columns = self._columns(documents, [pieces], np.empty, load)
        row = {field: column[0] for field, column in columns.items()}
        return Sample(row, addresses(documents), first.epoch, first.position, (offset,), owned=True)

    def gather(self, stored: Outputs, offsets: list[int], load: LoadContext) -> Iterator[Sample]:
        """Writes the rows straight into the batch's memory, unless one of them fails."""
        batch = load.watched(self.info, self._batch(stored, offsets, load), calls=0)
        whole = next(batch, None)
        return iter([whole]) if whole else self.outputs(stored, offsets, load)

    def _batch(self, stored: Outputs, offsets: list[int], load: LoadContext) -> Iterator[Sample]:
        """Yields one sample with the rows' columns, or nothing if a row has an error to raise."""
        rows = [stored.pieces(offset) for offset in offsets]
        documents = [stored.store[piece[0]] for pieces in rows for piece in pieces]
        if not stored.failures.keys().isdisjoint(offsets) or any(d.error for d in documents):
            return
        load.workspace.mark(None)
        try:
            columns = self._columns(documents, rows, load.workspace.empty, load)
        except Unfit:
            return
        first = documents[0]
        yield Sample(columns, (), first.epoch, first.position, owned=True, rows=len(rows))

    def _columns(
        self, documents: list[Sample], rows: list[list[Piece]], empty: Empty, load: LoadContext
    ) -> dict[Any, Array]:
        """These rows, with one array for each field. `documents` has one for each piece."""
        form, width = self._common_form(documents, load), self._stage.length
        pads = {field: self._pad(field, dtype) for field, (dtype, _) in form.items()}
        columns = {
            field: empty((len(rows), width, *rest), pads[field].dtype)
            for field, (_, rest) in form.items()
        }
        for field in _ADDED:
            columns[field] = empty((len(rows), width), np.int32)
        segment_ids, positions = columns["segment_ids"], columns["positions"]

        def pad(row: int, start: int, stop: int) -> None:
            for field, column in columns.items():
                column[row, start:stop] = pads.get(field, 0)

        remaining = iter(documents)
        for row, pieces in enumerate(rows):
            at = 0
            for segment, (_, start, stop) in enumerate(pieces, 1):
                document, until = next(remaining), at + stop - start
                if load.excluded and load.excludes(document.records):
                    pad(row, at, until)
                else:
                    for field, array in document.value.items():
                        columns[field][row, at:until] = array[start:stop]
                    segment_ids[row, at:until] = segment
                    positions[row, at:until] = self._positions[: until - at]
                at = until
            if at < width:
                pad(row, at, width)
        return columns

    def _common_form(self, documents: list[Sample], load: LoadContext) -> _Form:
        """The form of the documents. Raises `Unfit` if they differ, or lack a field of `pad`."""
        first = documents[0]
        form = _form(first.value)
        if isinstance(self._stage.pad, Mapping) and (extra := set(self._stage.pad) - set(form)):
            raise no_field(extra.pop(), first.value)
        for other in documents:
            if other.value is not first.value and _form(other.value) != form:
                raise Unfit(
                    f"{load.describe(first)} has {_shown(first)}, but {load.describe(other)} has "
                    f"{_shown(other)}. Make them alike in a map."
                )
        return form


def _check_loss_is_kept(sample: Mapping[Any, Any], packed: dict[Any, Array], length: int) -> None:
    """Refuses `fields=` that leave out labels or a mask, if more tokens would then be learnt.

    The error is beyond `on_error`, which would otherwise pass over every masked document.
    """
    for name in LOSS_FIELDS:
        if name in packed or shape_of(sample.get(name)) != (length,):
            continue
        masked = ~learnt_tokens({name: to_numpy(sample[name])}, (length,))
        extra = np.count_nonzero(masked & learnt_tokens(packed, (length,)))
        if extra:
            why = (
                f"fields= leaves out {name!r}, which keeps {extra:,} of its {length:,} tokens out "
                f"of the loss. Give fields={[*packed, name]}. To learn every token, remove "
                f"{name!r} in a map upstream."
            )
            raise final(Unfit(why))


def _shown(document: Sample) -> dict[Any, str]:
    return {field: f"{array.dtype}{list(array.shape)}" for field, array in document.value.items()}


class _Flat:
    """Documents end to end in one array per field, which workers share without unpickling.

    Every document's value is the whole of these arrays. `_Packing.store` has shifted the starts
    and stops in the layout to match.
    """

    def __init__(self, documents: list[Sample], arrays: dict[Any, Array]) -> None:
        self._arrays = arrays
        self._origins = [(d.records, d.epoch, d.position) for d in documents]

    def __getitem__(self, number: int) -> Sample:
        return Sample(self._arrays, *self._origins[number])
