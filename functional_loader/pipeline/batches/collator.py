"""Turns a batch's samples into its value, and names the records in whatever goes wrong."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeGuard

from functional_loader._util import trees
from functional_loader.errors import SampleError
from functional_loader.pipeline.batches.collate import Mismatch, collate_column, column_for
from functional_loader.pipeline.batches.padding import PadToLongest
from functional_loader.pipeline.failures import FAILURES
from functional_loader.pipeline.load import LoadContext
from functional_loader.pipeline.sample import Address, Sample
from functional_loader.pipeline.site import StageInfo

Collate: TypeAlias = Callable[[list[Any]], Any]


def is_built_in(collate: Collate | None) -> TypeGuard[PadToLongest | None]:
    """Whether the package does the collating, so that no function of the user's sees the rows."""
    return collate is None or type(collate) is PadToLongest


def collate_into(
    batch: Sample,
    samples: Iterable[Sample],
    size: int,
    collate: Collate | None,
    info: StageInfo,
    load: LoadContext,
) -> None:
    """Sets `batch.value` from `size` samples, and raises the first failure among them.

    Without `collate`, each sample is written into its row before the next is loaded, so that no
    second copy of the batch is held.
    """
    column = None
    values: list[Any] = []
    seen: list[tuple[Address, ...]] = []
    for row, sample in enumerate(samples):
        if sample.error:
            raise sample.error
        seen.append(sample.records)
        try:
            if collate is None:
                column = column or column_for(sample.value, "", size, load.workspace.empty)
                column.add(row, sample.value)
            else:
                values.append(trees.fresh(sample.value))
        except FAILURES as cause:
            error = _failure(cause, sample, seen, info, load)
            raise error from error.__cause__
    load.workspace.mark(None)
    try:
        if collate is not None:
            batch.value = collate(values)
        elif column is not None:
            batch.value = column.finish()
    except FAILURES as cause:
        error = _failure(cause, batch, seen, info, load)
        raise error from error.__cause__


def collate_columns(columns: Any, pad: PadToLongest | None) -> Any:
    """The batch of samples that were read as columns, or None if their rows must be collated."""
    lists = (column for _, column in trees.leaves(columns) if isinstance(column, list))
    if any(trees.children(column[0]) is not None for column in lists):
        return None
    try:
        return pad._on_columns(columns) if pad else trees.map_leaves(collate_column, columns)
    except FAILURES:
        return None  # Only the rows know their records, which the error must name.


def _failure(
    cause: BaseException,
    sample: Sample,
    seen: list[tuple[Address, ...]],
    info: StageInfo,
    load: LoadContext,
) -> Exception:
    """The error for `cause`. If two rows do not fit together, it names the records of both."""
    if not isinstance(cause, Mismatch):
        return load.failure(info, sample, cause)
    rows = [Sample(None, records, sample.epoch, sample.position) for records in seen]
    sides = cause.between(lambda row: load.describe(rows[row]))
    error = SampleError(f"stage {info.label!r} cannot collate: {sides}")
    error.stage, error.record = info.label, load.index(rows[cause.last_row])
    return error
