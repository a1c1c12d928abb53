"""Lays a window's documents out in rows or in groups, from their measures or keys alone."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util.tensors import Array

Piece: TypeAlias = Sequence[int]
"""A document's number in its window, and the start and the stop of a run of its tokens."""

_AMPLE = 4

_UNIT_BITS, _SHARE_BITS = 40, 20

_RUN = 2**14
"""`budgeted_rows` compares each document with every row, so it takes this many at a time."""


class Arrangement(NamedTuple):
    """The pieces of all rows in order, and where each row's pieces begin."""

    pieces: Array
    edges: Array

    @staticmethod
    def of(rows: Sequence[Sequence[Piece]]) -> "Arrangement":
        pieces = np.array([piece for row in rows for piece in row], np.int64).reshape(-1, 3)
        return Arrangement(pieces, np.cumsum([0, *map(len, rows)]))

    @staticmethod
    def of_whole(rows: Sequence[Sequence[int]]) -> "Arrangement":
        """For rows of documents that are never cut, whose pieces need no start and stop."""
        return Arrangement.of([[(document, 0, 0) for document in row] for row in rows])

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    def row(self, number: int) -> list[Piece]:
        pieces: list[Piece] = self.pieces[self.edges[number] : self.edges[number + 1]].tolist()
        return pieces

    def rows(self, numbers: Array) -> list[list[Piece]]:
        """`row` of each number."""
        starts, stops = self.edges[numbers].tolist(), self.edges[numbers + 1].tolist()
        return [self.pieces[start:stop].tolist() for start, stop in zip(starts, stops, strict=True)]


def cut_rows(lengths: Sequence[int], width: int, most: int | None = None) -> Arrangement:
    """Documents end to end, cut wherever a row is full or has `most` documents."""
    edges = np.cumsum([0, *lengths])
    row_starts = _row_starts(edges, width, most) if most else np.arange(0, edges[-1], width)
    cuts = np.sort(np.concatenate([edges, row_starts]))
    cuts = cuts[np.append(True, cuts[1:] > cuts[:-1])]  # Several times as fast as `np.unique`.
    documents = edges.searchsorted(cuts[:-1], "right") - 1
    pieces = np.stack([documents, cuts[:-1] - edges[documents], cuts[1:] - edges[documents]], 1)
    return Arrangement(pieces, np.append(cuts.searchsorted(row_starts), len(pieces)))


def _row_starts(edges: Array, width: int, most: int) -> Array:
    """The first token of each row, where documents begin and end at `edges`."""
    ends = np.unique(edges).tolist()
    starts, at = [], 0
    while at < ends[-1]:
        starts.append(at)
        last_document = min(bisect_right(ends, at) + most, len(ends)) - 1
        at = min(at + width, ends[last_document])
    return np.array(starts, np.int64)


def fitted_rows(lengths: Sequence[int], width: int, most: int | None = None) -> Arrangement:
    """Whole documents, longest first, in as few rows as could hold them and more where needed.

    A document goes to the emptiest row while that has ample room, and otherwise to the fullest
    that it fits. The latter alone would gather the short documents in a few rows, and so leave
    one host with twice the documents of another.

    Rows come in the order of the documents that opened them, so that a window does not run from
    long documents to short ones. Within a row, documents keep their order. A row that has
    `most` documents takes no more.
    """
    fewest = -(-sum(lengths) // width)
    if most:
        fewest = max(fewest, -(-sum(map(bool, lengths)) // most))
    rows: list[list[int]] = [[] for _ in range(fewest)]
    room = [(width, row) for row in range(len(rows))]  # Free tokens and row number, sorted.
    for document in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if not (length := lengths[document]):
            break
        if not room or room[-1][0] < length:
            free, row = width, len(rows)
            rows.append([])
        elif room[-1][0] >= _AMPLE * length:
            free, row = room.pop()
        else:
            free, row = room.pop(bisect_left(room, (length, 0)))
        rows[row].append(document)
        if free > length and len(rows[row]) != most:
            insort(room, (free - length, row))
    return Arrangement.of([[(d, 0, lengths[d]) for d in sorted(row)] for row in sorted(rows)])


def in_units(measures: Sequence[Sequence[float]], budget: Sequence[float]) -> tuple[Array, Array]:
    """The measures and the budget as integers, so that no sum of them is rounded.

    A unit is a power of two, so integers below 2**40 stay exact. Other measures are rounded up.
    """
    _, exponents = np.frexp(np.array(budget, float))
    shifts = _UNIT_BITS - exponents
    widths = np.floor(np.ldexp(np.array(budget, float), shifts))
    sizes = np.ceil(np.ldexp(np.array(measures, float).reshape(-1, len(budget)), shifts))
    return np.minimum(sizes, widths).astype(np.int64), widths.astype(np.int64)


def budgeted_rows(sizes: Array, widths: Array, most: int | None = None) -> list[list[int]]:
    """As `fitted_rows`, for documents that have a size in each of several dimensions.

    Args:
        sizes: A row of integers for each document, none of them over its width.
        widths: What a row holds of each dimension.
        most: The most documents in a row.
    """
    rows = []
    for first in range(0, len(sizes), _RUN):
        found = _budgeted_run(sizes[first : first + _RUN], widths, most or _RUN)
        rows += [[first + document for document in sorted(row)] for row in sorted(found)]
    return rows


def _budgeted_run(sizes: Array, widths: Array, most: int) -> list[list[int]]:
    # A document's bulk is the sum of its shares of the widths, and a row's that of its documents.
    bulks = ((sizes << _SHARE_BITS) // widths).sum(axis=1)
    fewest = max(int((-(-sizes.sum(axis=0) // widths)).max()), -(-len(sizes) // most))
    rows: list[list[int]] = [[] for _ in range(fewest)]
    free = np.repeat(widths[:, None], len(sizes), axis=1)
    filled = np.zeros(len(sizes), np.int64)
    for document in np.argsort(-bulks, kind="stable").tolist():
        size = sizes[document]
        (fitting,) = (free[:, : len(rows)] >= size[:, None]).all(axis=0).nonzero()
        if len(fitting):
            theirs = filled[fitting]
            row = fitting[theirs.argmin()]
            if (free[:, row] < _AMPLE * size).any():
                row = fitting[theirs.argmax()]
        else:
            row = len(rows)
            rows.append([])
        rows[row].append(document)
        free[:, row] -= size
        filled[row] += bulks[document]
        if len(rows[row]) == most:
            free[:, row] = -1
    return rows


def grouped(
    keys: Sequence[Any], sizes: Mapping[Any, int], first: Iterable[Any] = ()
) -> list[tuple[Any, list[int]]]:
    """Each batch's key and documents: full batches as they fill, and then the short ones.

    Those come in the order of `first`, and then as their keys first appeared.
    """
    waiting: dict[Any, list[int]] = {key: [] for key in first}
    batches = []
    for document, key in enumerate(keys):
        waiting.setdefault(key, []).append(document)
        if len(waiting[key]) == sizes[key]:
            batches.append((key, waiting[key]))
            waiting[key] = []
    return batches + [(key, rest) for key, rest in waiting.items() if rest]


class EpochBatches(NamedTuple):
    """Batches of one key. Keys are numbers from 0, and are called codes."""

    positions: Array
    """All positions, sorted by their code and then by themselves."""
    edges: Array
    """Where each code's positions begin, and then their total."""
    codes: Array
    """For each batch in order. It has `positions[start:stop]`."""
    starts: Array
    stops: Array

    def members(self, batch: int) -> Array:
        return self.positions[self.starts[batch] : self.stops[batch]].copy()

    def with_key(self, code: int) -> Array:
        return self.positions[self.edges[code] : self.edges[int(code) + 1]]


def batches_by_key(codes: Array, sizes: Array, drop: bool) -> EpochBatches:
    """What `grouped` gives, for an array of any length. `sizes` has a batch size for each code."""
    positions = np.argsort(codes, kind="stable")
    counts = np.bincount(codes, minlength=len(sizes))
    edges = np.append(0, np.cumsum(counts))
    batches = counts // sizes if drop else -(-counts // sizes)
    owners = np.repeat(np.arange(len(sizes)), batches)
    ordinals = np.arange(len(owners)) - np.repeat(np.cumsum(batches) - batches, batches)
    starts = edges[owners] + ordinals * sizes[owners]
    stops = np.minimum(starts + sizes[owners], edges[owners + 1])
    # A full batch comes with its last sample. Short ones follow, as their keys first appeared.
    is_full = stops - starts == sizes[owners]
    order = np.argsort(
        np.where(is_full, positions[stops - 1], len(codes) + positions[edges[owners]])
    )
    return EpochBatches(positions, edges, owners[order], starts[order], stops[order])
