"""Copies documents into the packed rows that `pack` has laid out, when their batch is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util import trees
from functional_loader._util.columns import Empty
from functional_loader._util.tensors import Array
from functional_loader.order.packing import Piece
from functional_loader.pipeline.batches.padding import pad_value
from functional_loader.pipeline.failures import Unfit, final
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.sample import Sample
from functional_loader.pipeline.sequences import PerSegment
from functional_loader.pipeline.stages.maps import no_field

Form: TypeAlias = dict[Any, tuple[Any, ...]]
"""What documents must have in common to share a row: each field's dtype and other axes."""

_Segment: TypeAlias = tuple[Sample, int, int]
"""A document, and the start and the stop of its tokens in a row."""


@dataclass
class RowWriter:
    """Makes rows of documents whose values are dicts, with an array for each field to pack."""

    length: int | dict[Any, int]
    pad: Any
    keep: tuple[Any, ...]
    parts: dict[int, int] | None
    """Where rows are to have `part_ids`: the number of each source's part, by the source's id."""
    may_be_shorter: bool
    """Whether a document may lack the last of the tokens that the layout has room for."""

    def __post_init__(self) -> None:
        self._pad_value = cache(partial(pad_value, self.pad))
        widths = self.length.values() if isinstance(self.length, dict) else [self.length]
        self._positions = np.arange(max(widths), dtype=np.int32)

    def form(self, value: Mapping[Any, Any]) -> Form:
        return {
            field: (array.dtype, array.shape[1:])
            for field, array in value.items()
            if field not in self.keep
        }

    def columns(
        self, documents: list[Sample], rows: list[list[Piece]], empty: Empty, load: LoadContext
    ) -> dict[Any, Any]:
        """These rows, with one array or list for each field. `documents` has one for each piece."""
        remaining = iter(documents)
        segments = [[(next(remaining), start, stop) for _, start, stop in row] for row in rows]
        if self.may_be_shorter:
            segments = list(map(_without_unused_room, segments))
            documents = [document for row in segments for document, _, _ in row] or documents[:1]
        if self.keep and load.excluded:
            # The row closes up, so that entry n of a kept field stays that of segment n + 1.
            segments = [[s for s in row if not load.excludes(s[0].records)] for row in segments]
        form = self._common_form(documents, load)
        columns: dict[Any, Any] = {}
        if isinstance(self.length, int):
            columns |= self._filled(form, "", self.length, segments, empty, load)
        else:
            for field, width in self.length.items():
                own = [[(d, 0, min(len(d.value[field]), width)) for d, _, _ in r] for r in segments]
                columns |= self._filled({field: form[field]}, f"{field}_", width, own, empty, load)
        for field in self.keep:
            columns[field] = [
                PerSegment(trees.fresh(document.value[field]) for document, _, _ in row)
                for row in segments
            ]
        return columns

    def _filled(
        self,
        form: Form,
        prefix: str,
        width: int,
        rows: list[list[_Segment]],
        empty: Empty,
        load: LoadContext,
    ) -> dict[Any, Array]:
        """The columns of fields that are packed in step, and those that are added beside them."""
        pads: dict[Any, Any] = {}
        columns = {}
        for field, (dtype, other_axes) in form.items():
            pads[field] = self._pad_value(field, dtype)
            columns[field] = empty((len(rows), width, *other_axes), pads[field].dtype)

        def added(name: str, pad: int) -> Array:
            pads[prefix + name] = pad
            columns[prefix + name] = empty((len(rows), width), np.int32)
            return columns[prefix + name]

        segment_ids, positions = added("segment_ids", 0), added("positions", 0)
        part_ids = None if self.parts is None else added("part_ids", -1)

        def pad(row: int, start: int, stop: int) -> None:
            for field, column in columns.items():
                column[row, start:stop] = pads[field]

        excludes = load.excludes if load.excluded else None
        counting = self._positions
        for row, segments in enumerate(rows):
            at = 0
            for segment, (document, start, stop) in enumerate(segments, 1):
                until = at + stop - start
                if excludes and excludes(document.records):
                    pad(row, at, until)
                else:
                    for field in form:
                        columns[field][row, at:until] = document.value[field][start:stop]
                    segment_ids[row, at:until] = segment
                    positions[row, at:until] = counting[: until - at]
                    if part_ids is not None:
                        part_ids[row, at:until] = self._part_of(document)
                at = until
            if at < width:
                pad(row, at, width)
        return columns

    def _part_of(self, document: Sample) -> int:
        assert self.parts is not None
        source, _ = document.records[0]
        if source not in self.parts:
            raise final(Unfit("part_ids= names parts of a mix, and this record is in none."))
        return self.parts[source]

    def _common_form(self, documents: list[Sample], load: LoadContext) -> Form:
        """The form of the documents. Raises `Unfit` if they differ, or lack a field of `pad`."""
        first = documents[0]
        form = self.form(first.value)
        if isinstance(self.pad, Mapping) and (extra := set(self.pad) - set(form)):
            raise no_field(extra.pop(), first.value)
        for other in documents:
            if other.value is not first.value and self.form(other.value) != form:
                raise Unfit(
                    f"{load.describe(first)} has {self._shown(first)}, but {load.describe(other)} "
                    f"has {self._shown(other)}. Make them alike in a map."
                )
        return form

    def _shown(self, document: Sample) -> dict[Any, str]:
        arrays = {field: document.value[field] for field in self.form(document.value)}
        return {field: f"{array.dtype}{list(array.shape)}" for field, array in arrays.items()}


def token_count(value: Mapping[Any, Any]) -> int:
    """The length of a measured document. The fields to pack come before those to keep."""
    return len(next(iter(value.values())))


def _without_unused_room(row: list[_Segment]) -> list[_Segment]:
    clipped = [(d, start, min(stop, token_count(d.value))) for d, start, stop in row]
    return [(document, start, stop) for document, start, stop in clipped if start < stop]
