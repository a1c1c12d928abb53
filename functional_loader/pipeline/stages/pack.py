"""`pack`: lays documents out in rows of one length, and adds `segment_ids` and `positions`.

`order/packing.py` decides the layout from the lengths alone. This module measures the documents
and holds them, and `pack_rows.py` copies their tokens into a row when that row's batch is loaded.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, pairwise
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.order.packing import Arrangement, Piece, budgeted_rows, cut_rows, fitted_rows
from functional_loader.pipeline.batches.labels import LOSS_FIELDS, learnt_tokens
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.sample import Sample, addresses
from functional_loader.pipeline.sequences import shape_of
from functional_loader.pipeline.site import StageInfo, branch_below
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import no_field
from functional_loader.pipeline.stages.pack_rows import RowWriter, token_count
from functional_loader.pipeline.streams import StreamFeed
from functional_loader.pipeline.windows.grouping import SKIPPED, Grouping
from functional_loader.pipeline.windows.outputs import EarlierRows, Outputs, Store


class Pack(Stage):
    """The arguments of `Pipeline.pack`."""

    length: int | dict[Any, int]
    fields: tuple[Any, ...] | None = None
    split: bool = False
    too_long: str = "error"
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    keep: tuple[Any, ...] = ()
    max_segments: int | None = None
    part_ids: tuple[str, ...] | None = None
    spare: int = 0
    verb = "pack"

    @property
    def packed(self) -> tuple[Any, ...] | None:
        """The fields to pack, or None for all that are not kept."""
        return tuple(self.length) if isinstance(self.length, dict) else self.fields

    @property
    def added(self) -> tuple[str, ...]:
        """The fields that it adds to a row."""
        names = "segment_ids", "positions", *(["part_ids"] if self.part_ids else [])
        if isinstance(self.length, dict):
            return tuple(f"{field}_{name}" for field in self.length for name in names)
        return names

    def build(self, upstream: Node, info: StageInfo) -> Node:
        self._check(info)
        parts = None if self.part_ids is None else _parts_by_source(self.part_ids, upstream, info)
        writer = RowWriter(self.length, self.pad, self.keep, parts, self.spare > 0)
        step = _PackingApart if isinstance(self.length, dict) else _PackingInStep
        return through(upstream, step(self, writer, info))

    def _check(self, info: StageInfo) -> None:
        fields, added = self.packed, self.added
        if isinstance(self.length, dict) and (self.fields or self.split or self.spare):
            raise info.refuse("with a length for each field takes no fields=, split= or spare=.")
        if fields is not None and (not fields or set(fields) & set(added)):
            raise info.refuse(f"needs fields= to name at least one field, and none of {added}.")
        for field in self.keep:
            if field in (*added, *(fields or ())):
                raise info.refuse(f"cannot keep {field!r}, since a row has that field already.")
        named = isinstance(self.pad, Mapping) and fields is not None
        if named and (unknown := set(self.pad) - set(fields or ())):
            raise info.refuse(f"has a pad value for {unknown.pop()!r}, which is not in fields=.")
        if self.split and self.too_long != "error":
            raise info.refuse("cuts long documents with split=True, so too_long= has no use there.")
        if self.spare and self.lengths is None:
            raise info.refuse(
                "measures the documents itself, so spare= has no use without lengths=."
            )

    def ordering(self) -> Any:
        length: Any = self.length
        if isinstance(length, dict):
            length = sorted([str(field), n] for field, n in length.items())
        ordering = ["pack", length, self.split, self.too_long]
        if self.max_segments or self.spare:
            ordering += [self.max_segments, self.spare]
        return ordering


def _parts_by_source(names: tuple[str, ...], upstream: Node, info: StageInfo) -> dict[int, int]:
    """For each source upstream, the place in `names` of the innermost part that holds it.

    A pack within a part learns of its mix only when that builds it again. So a source that is in no
    mix cannot be refused here.
    """
    numbers = {branch_below("", name): number for number, name in enumerate(names)}
    found = {}
    for member in upstream.members():
        if not isinstance(member, SourceReader | StreamFeed):
            continue
        parts = re.findall("/[^/#]*", member.info.branch)
        listed = [numbers[part] for part in parts if part in numbers]
        if listed:
            found[int(member.id)] = listed[-1]
        elif parts:
            name = unquote(parts[-1].removeprefix("/"))
            raise info.refuse(f"needs part_ids= to list every part, and it lacks {name!r}.")
    return found


def _as_array(field: Any, value: Any, owned: bool) -> Array:
    """A field of a document as an array that nothing else refers to. Bytes count as tokens."""
    if type(value) is np.ndarray:
        array = value if owned else value.copy()
    elif isinstance(value, bytes | bytearray):
        array = np.frombuffer(bytes(value), np.uint8)
    elif isinstance(value, str):
        raise Unfit(
            f"field {field!r} is text. Tokenise it upstream, leave it out with fields=, or name it "
            "in keep=."
        )
    else:
        array = np.array(to_numpy(value), np.int64 if type(value) is list and not value else None)
    if not array.ndim or array.dtype.kind in "OUST":
        raise Unfit(
            f"field {field!r} is no sequence of numbers. Name those that are, in fields=, or name "
            "this one in keep=."
        )
    return array


class _Run(NamedTuple):
    """Consecutive tokens of one of a window's documents."""

    document: int
    start: int
    stop: int


class _Packing(Grouping):
    """What both ways of packing share. A measure is a length, and each output is one row."""

    joins = measures_lengths = True

    def __init__(self, stage: Pack, writer: RowWriter, info: StageInfo) -> None:
        self._stage, self._writer, self.info = stage, writer, info
        self._packed, self._added = stage.packed, stage.added
        self.window, self.stated = stage.window, stage.lengths
        self.splits, self.spare = stage.split, stage.spare
        self.fills_rows = stage.split and not stage.max_segments
        self.has_columns = not stage.keep
        length = stage.length
        self.row_length = sum(length.values()) if isinstance(length, dict) else length
        # A window's last row is half empty on average, so it should have a few hundred rows.
        self.default_window = min(max(4 * self.row_length, 1024), 8192)
        if info.lane:
            # A single host holds a window for every lane, so these are smaller. They still give
            # 25 rows or more.
            self.default_window = min(max(self.row_length // 4, 256), 2048)

    def _take_fields(self, document: Sample) -> dict[Any, int]:
        """Leaves the document only its fields to pack and to keep. Gives the former's lengths."""
        sample, fields, keep = document.value, self._packed, self._stage.keep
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
        for field in (*(fields or ()), *keep):
            if field not in branches:
                raise no_field(field, sample)
        arrays = {}
        for field in fields or [field for field in branches if field not in keep]:
            if field in self._added:
                raise Unfit(f"it has a field {field!r} already. Leave that out with fields=.")
            arrays[field] = _as_array(field, branches[field], document.owned)
        if not arrays:
            raise Unfit("it has no field to pack, beside those that are kept.")
        lengths = {field: len(array) for field, array in arrays.items()}
        if len(arrays) < len(branches) and not self.separate_fields:
            _check_loss_is_kept(branches, arrays, max(lengths.values()))
        document.value = arrays | {field: trees.fresh(branches[field]) for field in keep}
        return lengths

    def _fitted(self, length: int, width: int, what: str) -> Any:
        """The tokens of a sequence that go into a row, or `SKIPPED`."""
        too_long = self._stage.too_long
        if length < 0:
            raise Unfit(f"lengths= says {length}.")
        if length <= width or self.splits:
            return length
        if too_long == "error":
            split = "" if self.separate_fields else "split=True, or "
            raise Unfit(
                f"its {length} tokens{what} do not fit a row of {width}. "
                f'Use {split}too_long="truncate" or "skip".'
            )
        return width if too_long == "truncate" else SKIPPED

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        first = documents[0]
        columns = self._writer.columns(documents, [pieces], np.empty, load)
        row = {field: column[0] for field, column in columns.items()}
        return Sample(row, addresses(documents), first.epoch, first.position, (offset,), owned=True)

    def gather(self, stored: Outputs, offsets: list[int], load: LoadContext) -> Iterator[Sample]:
        """Writes the rows straight into the batch's memory, unless one of them fails."""
        batch = load.watched(self.info, self._batch(stored, offsets, load), calls=0)
        whole = next(batch, None)
        return iter([whole]) if whole else self.outputs(stored, offsets, load)

    def _batch(self, stored: Outputs, offsets: list[int], load: LoadContext) -> Iterator[Sample]:
        """Yields one sample with the rows' columns, or nothing if a row has an error to raise."""
        assert stored.arrangement is not None
        numbers = np.array(offsets) if stored.order is None else stored.order[offsets]
        rows = stored.arrangement.rows(numbers)
        in_order = [piece[0] for pieces in rows for piece in pieces]
        if isinstance(stored.store, _Flat) and not load.excluded and self._writer.parts is None:
            # These documents differ only in their records, which nothing will ask for.
            documents = [stored.store[number] for number in in_order[:1]] * len(in_order)
        else:
            documents = [stored.store[number] for number in in_order]
        if not stored.failures.keys().isdisjoint(offsets) or any(d.error for d in documents):
            return
        load.workspace.mark(None)
        try:
            columns = self._writer.columns(documents, rows, load.workspace.empty, load)
        except Unfit:
            return
        first = documents[0]
        yield Sample(columns, (), first.epoch, first.position, owned=True, rows=len(rows))


class _PackingApart(_Packing):
    """Each field has a row length of its own. A measure is a dict of lengths by field.

    A piece stands for a whole document, and its stop counts the tokens of all its fields.
    """

    def __init__(self, stage: Pack, writer: RowWriter, info: StageInfo) -> None:
        super().__init__(stage, writer, info)
        assert isinstance(stage.length, dict)
        self._widths, self.separate_fields = stage.length, tuple(stage.length)

    def measure(self, document: Sample) -> dict[Any, int]:
        sample = trees.children(document.value) or {}
        lengths = self._take_fields(document)
        for name in LOSS_FIELDS:
            shape = () if name in lengths else shape_of(sample.get(name))
            if shape and not learnt_tokens({name: np.asarray(to_numpy(sample[name]))}, shape).all():
                why = f"{name!r} keeps tokens out of the loss. Give it a length too, or remove it."
                raise final(Unfit(why))
        return lengths

    def usable(self, measure: dict[Any, int]) -> Any:
        lengths = [self._fitted(measure[f], n, f" in {f!r}") for f, n in self._widths.items()]
        return SKIPPED if SKIPPED in lengths else lengths

    def arrange(
        self, measures: Sequence[list[int]], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        sizes, widths = np.array(measures), np.array(list(self._widths.values()))
        tokens = sizes.sum(axis=1)
        filled = np.flatnonzero(tokens)
        rows = budgeted_rows(sizes[filled], widths, self._stage.max_segments)
        return Arrangement.of([[(d, 0, tokens[d]) for d in filled[row]] for row in rows]), []

    def measures_of(self, pieces: Array, measures: list[Any]) -> Array | list[Any]:
        return [
            {field: min(measures[document][field], n) for field, n in self._widths.items()}
            for document in pieces[:, 0].tolist()
        ]


class _PackingInStep(_Packing):
    """A document's fields are equally long, and so share their segments."""

    _earlier: EarlierRows = ()

    def __init__(self, stage: Pack, writer: RowWriter, info: StageInfo) -> None:
        super().__init__(stage, writer, info)
        self.measured_fields = tuple(stage.fields or ())[:1]  # They are equally long.
        self._takes_bare_arrays = stage.fields is None and not stage.keep

    def measure(self, document: Sample) -> int:
        sample = document.value
        if type(sample) is np.ndarray and self._takes_bare_arrays:  # The usual case needs no more.
            document.value = {"tokens": _as_array("tokens", sample, document.owned)}
            return len(sample)
        lengths = self._take_fields(document)
        if len(set(lengths.values())) != 1:
            raise Unfit(
                f"fields are packed in step, but have the lengths {lengths}. Name those that are "
                "not tokens in keep=, or give a length for each field."
            )
        return max(lengths.values())

    def usable(self, measure: int) -> Any:
        return self._fitted(measure, self.row_length, "")

    def arrange(
        self, measures: Sequence[int], first: Sample, load: LoadContext
    ) -> tuple[Arrangement, list[Group]]:
        rows_of = cut_rows if self.splits else fitted_rows
        return rows_of(measures, self.row_length, self._stage.max_segments), []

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
        if self.spare:
            lengths = [length + self.spare for length in lengths]
        if not self._earlier:
            return super().lay_out(documents, lengths, load)
        left = [_Run(number, 0, length) for number, length in enumerate(lengths)]
        for row_length, rows in self._earlier:
            earlier = copy.copy(self)
            earlier.row_length = row_length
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

    def store(self, documents: list[Sample], pieces: Array, load: LoadContext) -> Store:
        values = [document.value for document in documents]
        lengths = list(map(token_count, values))
        filled = list(compress(values, lengths))
        if self._stage.too_long == "truncate" and len(filled) > 1:
            self._check_labels_survive(filled)
        by_field = None if self._stage.keep else _by_field(filled)
        if by_field is None:  # A row in which two forms meet will raise the error.
            return super().store(documents, pieces, load)
        starts = np.cumsum([0, *lengths])
        pieces[:, 1:] += starts[pieces[:, :1]]
        arrays = {}
        for field, parts in by_field.items():
            # A worker's result is then in shared memory already.
            shape = int(starts[-1]), *parts[0].shape[1:]
            joined = load.workspace.empty(shape, np.result_type(parts[0].dtype))
            arrays[field] = np.concatenate(parts, out=joined)
        return _Flat(documents, arrays, starts)

    def documents_in(self, store: Store, count: int) -> Iterable[Sample]:
        return store.documents() if isinstance(store, _Flat) else super().documents_in(store, count)

    def _check_labels_survive(self, documents: list[dict[Any, Array]]) -> None:
        """Refuses a window in which truncation cuts off all that every document would teach."""
        width = self.row_length
        for value in documents:
            length = token_count(value)
            arrays = {field: value[field] for field in self._writer.form(value)}
            learnt = learnt_tokens(arrays, (length,))
            if learnt[1:width].any() or not learnt[width:].any():
                return
        raise self.info.refuse(
            f"would leave no token to learn: in all {len(documents):,} documents of a window, "
            f'too_long="truncate" cuts off every label. Use rows longer than {width}.'
        )


def _by_field(documents: list[dict[Any, Array]]) -> dict[Any, list[Array]] | None:
    """Each field's arrays. None if there is no document, or if the documents' forms differ."""
    if not documents or any(document.keys() != documents[0].keys() for document in documents):
        return None
    by_field = {field: [document[field] for document in documents] for field in documents[0]}
    for arrays in by_field.values():
        if len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
            return None
    return by_field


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


class _Flat:
    """Documents end to end in one array per field, which workers share without unpickling.

    Every document's value is the whole of these arrays. `store` has shifted the starts and stops
    in the layout to match.
    """

    def __init__(self, documents: list[Sample], arrays: dict[Any, Array], starts: Array) -> None:
        self._arrays, self._starts = arrays, starts
        self._origins = [(d.records, d.epoch, d.position) for d in documents]

    def __getitem__(self, number: int) -> Sample:
        return Sample(self._arrays, *self._origins[number])

    def documents(self) -> Iterator[Sample]:
        """Each document with its own tokens alone."""
        for origin, edges in zip(self._origins, pairwise(self._starts.tolist()), strict=True):
            yield Sample({f: array[slice(*edges)] for f, array in self._arrays.items()}, *origin)
