"""Packs documents into rows of one length, with `segment_ids` and `positions`."""

from collections.abc import Mapping, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array, to_numpy
from functional_loader.order.packing import Arrangement, Piece, cut_rows, fitted_rows
from functional_loader.pipeline.batches.padding import pad_value
from functional_loader.pipeline.failures import Unfit
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.plan import Group
from functional_loader.pipeline.sample import Sample, addresses
from functional_loader.pipeline.site import StageInfo
from functional_loader.pipeline.stages.base import Stage
from functional_loader.pipeline.stages.compose import through
from functional_loader.pipeline.stages.maps import no_field
from functional_loader.pipeline.windows.grouping import SKIPPED, Grouping
from functional_loader.pipeline.windows.outputs import PickledSamples, Store

_ADDED = ("segment_ids", "positions")


class Pack(Stage):
    length: int
    fields: tuple[Any, ...] | None = None
    split: bool = False
    too_long: str = "error"
    pad: Any = 0
    lengths: Any = None
    window: int | None = None
    verb = "pack"

    def build(self, above: Node, info: StageInfo) -> Node:
        if self.fields is not None and (not self.fields or set(self.fields) & set(_ADDED)):
            raise info.refuse(f"needs fields= to name at least one field, and none of {_ADDED}.")
        named = isinstance(self.pad, Mapping) and self.fields is not None
        if named and (unknown := set(self.pad) - set(self.fields or ())):
            raise info.refuse(f"has a pad value for {unknown.pop()!r}, which is not in fields=.")
        if self.split and self.too_long != "error":
            raise info.refuse("cuts long documents with split=True, so too_long= has no use there.")
        return through(above, _Packing(self, info))

    def ordering(self) -> Any:
        return ["pack", self.length, self.split, self.too_long]


def as_sequence(field: Any, value: Any, owned: bool) -> Array:
    if type(value) is np.ndarray:
        array = value if owned else value.copy()
    elif isinstance(value, bytes | bytearray):
        array = np.frombuffer(bytes(value), np.uint8)
    elif isinstance(value, str):
        raise Unfit(f"field {field!r} is text. Tokenise it above, or leave it out with fields=.")
    else:
        array = np.array(to_numpy(value), np.int64 if type(value) is list and not value else None)
    if not array.ndim or array.dtype.kind in "OUST":
        raise Unfit(f"field {field!r} is no sequence of numbers. Name those that are, in fields=.")
    return array


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | bytes) or getattr(value, "ndim", 0) > 0


def _form(sample: Mapping[Any, Array]) -> dict[Any, tuple[Any, ...]]:
    return {field: (array.dtype, array.shape[1:]) for field, array in sample.items()}


class _Packing(Grouping):
    def __init__(self, stage: Pack, info: StageInfo) -> None:
        self._stage, self.info, self.splits = stage, info, stage.split
        self.window, self.lengths = stage.window, stage.lengths
        # A window's last row is half empty on average, so it should have a few hundred rows.
        self.default_window = min(max(4 * stage.length, 1024), 8192)
        if info.lane:
            # A lone host holds a window for every lane. These still give 25 rows or more.
            self.default_window = min(max(stage.length // 4, 256), 2048)
        self._pad = cache(lambda field, dtype: pad_value(stage.pad, field, dtype))
        self.row_length = stage.length
        self._ramp = np.arange(stage.length, dtype=np.int32)

    def measure(self, document: Sample) -> int:
        sample, fields = document.value, self._stage.fields
        bare = type(sample) is np.ndarray or type(sample) is tuple
        if type(sample) is tuple and any(map(_is_sequence, sample)):
            raise Unfit(
                f"it is a tuple of {len(sample)} sequences, which have no names in a packed row. "
                'Make it a dict in a map, as in {"tokens": pair[0], "labels": pair[1]}.'
            )
        branches = None if bare else trees.children(sample)
        if branches is None:
            branches = {"tokens": sample}
        arrays = {}
        for field in branches if fields is None else fields:
            if field not in branches:
                raise no_field(field, sample)
            if field in _ADDED:
                raise Unfit(f"it has a field {field!r} already. Leave that out with fields=.")
            arrays[field] = as_sequence(field, branches[field], document.owned)
        lengths = set(map(len, arrays.values()))
        if len(lengths) != 1:
            found = {field: len(array) for field, array in arrays.items()}
            raise Unfit(f"fields are packed in step, but have the lengths {found}.")
        document.value = arrays
        return lengths.pop()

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

    def arrange(self, measures: Sequence[int]) -> tuple[Arrangement, list[Group]]:
        return (cut_rows if self.splits else fitted_rows)(measures, self._stage.length), []

    def store(self, documents: list[Sample], pieces: Array) -> Store:
        lengths = [len(next(iter(d.value.values()))) for d in documents]
        filled = [d.value for d in compress(documents, lengths)]
        form = _form(filled[0]) if filled else None
        if form is None or any(_form(sample) != form for sample in filled):
            return PickledSamples(documents)  # The rows in which they meet report the difference.
        pieces[:, 1:] += np.cumsum([0, *lengths])[pieces[:, :1]]
        return _Flat(
            documents, {field: np.concatenate([s[field] for s in filled]) for field in form}
        )

    def assemble(
        self, documents: list[Sample], pieces: list[Piece], offset: int, load: LoadContext
    ) -> Sample:
        first, width = documents[0], self._stage.length
        form = _form(first.value)
        if isinstance(self._stage.pad, Mapping) and (extra := set(self._stage.pad) - set(form)):
            raise no_field(extra.pop(), first.value)
        for other in documents[1:]:
            if other.value is not first.value and _form(other.value) != form:
                raise Unfit(
                    f"{load.describe(first)} has {_shown(first)}, but {load.describe(other)} has "
                    f"{_shown(other)}. Make them alike in a map."
                )
        row = {field: np.empty((width, *rest), dtype) for field, (dtype, rest) in form.items()}
        segment_ids, positions = np.zeros(width, np.int32), np.zeros(width, np.int32)
        at = 0
        for segment, (_, start, stop) in enumerate(pieces):
            until = at + stop - start
            for field, array in documents[segment].value.items():
                row[field][at:until] = array[start:stop]
            segment_ids[at:until] = segment + 1
            positions[at:until] = self._ramp[: until - at]
            if load.excluded and load.excludes(documents[segment].records):
                segment_ids[at:until] = positions[at:until] = 0
                for field, array in row.items():
                    array[at:until] = self._pad(field, array.dtype)
            at = until
        for field, array in row.items():
            array[at:] = self._pad(field, array.dtype)
        row.update(segment_ids=segment_ids, positions=positions)
        return Sample(row, addresses(documents), first.epoch, first.position, (offset,), owned=True)


def _shown(document: Sample) -> dict[Any, str]:
    return {field: f"{array.dtype}{list(array.shape)}" for field, array in document.value.items()}


class _Flat:
    """Documents end to end in one array per field, which workers share without unpickling.

    Each document's value is all of the arrays, so its pieces count from their start.
    """

    def __init__(self, documents: list[Sample], arrays: dict[Any, Array]) -> None:
        self._arrays = arrays
        self._origins = [(d.records, d.epoch, d.position) for d in documents]

    def __getitem__(self, number: int) -> Sample:
        return Sample(self._arrays, *self._origins[number])
