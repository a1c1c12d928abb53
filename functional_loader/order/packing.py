"""Lays a window's documents out in rows or in groups, from their lengths or keys alone."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functional_loader._util.tensors import Array

Piece: TypeAlias = Sequence[int]
"""A document's number in its window, and the start and the stop of a run of its tokens."""

_AMPLE = 4


class Arrangement(NamedTuple):
    """The pieces of all rows in order, and where each row's pieces begin."""

    pieces: Array
    edges: Array

    @staticmethod
    def of(rows: Sequence[Sequence[Piece]]) -> "Arrangement":
        pieces = np.array([piece for row in rows for piece in row], np.int64).reshape(-1, 3)
        return Arrangement(pieces, np.cumsum([0, *map(len, rows)]))

    @property
    def size(self) -> int:
        return len(self.edges) - 1

    def row(self, number: int) -> list[Piece]:
        pieces: list[Piece] = self.pieces[self.edges[number] : self.edges[number + 1]].tolist()
        return pieces


def cut_rows(lengths: Sequence[int], width: int) -> Arrangement:
    """Documents end to end, cut wherever a row is full."""
    edges = np.cumsum([0, *lengths])
    row_starts = np.arange(0, edges[-1], width)
    cuts = np.union1d(edges, row_starts)
    documents = edges.searchsorted(cuts[:-1], "right") - 1
    pieces = np.stack([documents, cuts[:-1] - edges[documents], cuts[1:] - edges[documents]], 1)
    return Arrangement(pieces, np.append(cuts.searchsorted(row_starts), len(pieces)))


def fitted_rows(lengths: Sequence[int], width: int) -> Arrangement:
    """Whole documents, longest first, in as few rows as could hold them and more where needed.

    A document goes to the emptiest row while that has ample room, and otherwise to the fullest
    that it fits. The latter alone would gather the short documents in a few rows, and so leave
    one host with twice the documents of another.

    Rows come in the order of the documents that opened them, so that a window does not run from
    long documents to short ones. Within a row, documents keep their order.
    """
    rows: list[list[int]] = [[] for _ in range(-(-sum(lengths) // width))]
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
        if free > length:
            insort(room, (free - length, row))
    return Arrangement.of([[(d, 0, lengths[d]) for d in sorted(row)] for row in sorted(rows)])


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
