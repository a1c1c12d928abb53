"""Cuts a step's rows into pieces, which several workers can load at once.

A piece is a task that gives samples. The step then collates them as it would have its own, so the
batch is the same however it is cut.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from functional_loader.pipeline.batching.collator import is_built_in
from functional_loader.pipeline.batching.node import BatchNode
from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.node import Rows
from functional_loader.pipeline.core.plan import Span, Task, Work
from functional_loader.pipeline.core.sample import Sample, kept

PIECES = "pieces"
"""Their track."""


class Piece(NamedTuple):
    spans: list[Span]
    rows: Rows
    share: float
    """Of the step's rows."""


def can_cut(batches: BatchNode) -> bool:
    """Not where a batch is one gather, and not for a collator, which could tell the copies."""
    samples = batches.samples
    is_plain = type(batches) is BatchNode and is_built_in(batches.collate)
    return is_plain and not samples.has_columns and not samples.has_tasks


def cut(batches: BatchNode, work: Work, sizes: Sequence[int]) -> list[Task[Piece]]:
    """Pieces in about the proportions of `sizes`, or none if the step is better left whole."""
    rows, valid = batches.own_rows(work.spans)
    edges = sorted({len(rows) * edge // sum(sizes) for edge in accumulate(sizes, initial=0)})
    if len(edges) < 3 or (valid is not None and not valid.all()):
        return []
    place = PIECES, work.spans[0].epoch, work.spans[0].start
    return [
        Task((*place, a), PIECES, work.seed, Piece(work.spans, rows[a:b], (b - a) / len(rows)))
        for a, b in pairwise(edges)
    ]


def load_piece(batches: BatchNode, piece: Piece, load: LoadContext) -> list[Sample]:
    samples = []
    for sample in batches.samples.load(piece.spans, piece.rows, load):
        if sample.error:
            raise sample.error
        samples.append(kept(sample))
    return samples
