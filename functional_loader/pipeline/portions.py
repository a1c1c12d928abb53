"""Divides a step's rows into portions, which several idle workers can load at once.

A portion is a task that gives samples. The step then collates those samples as it would have its
own, so the batch is the same however it is divided. The scheduler does this only after a start or a
jump, when a slow first batch would otherwise keep the caller waiting on a single worker.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collator import is_built_in
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.node import Rows
from functional_loader.pipeline.plan import PORTIONS, Span, Task, Work
from functional_loader.pipeline.sample import Sample, kept


class Portion(NamedTuple):
    """The arguments of a portion's task."""

    spans: list[Span]
    rows: Rows
    share: float
    """The fraction of the step's rows that it holds."""


def can_divide(batches: BatchNode) -> bool:
    """Whether steps are loaded sample by sample, straight from the sources, and then stacked."""
    if not is_built_in(batches.collate):
        return False  # A custom collator would see unpickled copies of the samples.
    samples = batches.samples
    is_row_by_row = not (samples.has_columns or samples.has_tasks or samples.gives_batches)
    return batches.is_plain and is_row_by_row


def divide(batches: BatchNode, work: Work, sizes: Sequence[int]) -> list[Task[Portion]]:
    """Portions in about the proportions of `sizes`, or none if the step is better left whole."""
    rows, valid = batches.own_rows(work.spans)
    edges = sorted({len(rows) * edge // sum(sizes) for edge in accumulate(sizes, initial=0)})
    has_filler = valid is not None and not valid.all()
    if len(edges) < 3 or has_filler:
        return []
    tasks = []
    for start, stop in pairwise(edges):
        key = PORTIONS, work.spans[0].epoch, work.spans[0].start, start
        portion = Portion(work.spans, rows[start:stop], (stop - start) / len(rows))
        tasks.append(Task(key, PORTIONS, work.seed, portion))
    return tasks


def load_portion(batches: BatchNode, portion: Portion, load: LoadContext) -> list[Sample]:
    samples = []
    for sample in batches.samples.load(portion.spans, portion.rows, load):
        if sample.error:
            raise sample.error
        samples.append(kept(sample))
    return samples
