"""Turns a batch's visits into its value, and names the records in whatever goes wrong."""

from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, TypeAlias

from functional_loader import trees
from functional_loader.errors import SampleError
from functional_loader.pipeline.batching.collate import Mismatch, column_for
from functional_loader.pipeline.core.load import FAILURES, Address, LoadContext, Sample
from functional_loader.pipeline.core.site import StageInfo

Collate: TypeAlias = Callable[[list[Any]], Any]


def collate_into(
    batch: Sample,
    visits: Iterable[Sample],
    size: int,
    collate: Collate | None,
    site: StageInfo,
    load: LoadContext,
) -> None:
    """Without `collate`, each sample is written into its row before the next is loaded."""
    column = None
    samples: list[Any] = []
    seen: list[tuple[Address, ...]] = []
    own = 0.0
    for row, visit in enumerate(visits):
        if visit.error:
            raise visit.error
        seen.append(visit.records)
        started = perf_counter() if load.timed else 0.0
        try:
            if collate is None:
                column = column or column_for(visit.sample, "", size, load.host.empty)
                column.add(row, visit.sample)
            else:
                samples.append(trees.fresh(visit.sample))
        except FAILURES as cause:
            error = _failure(cause, visit, seen, site, load)
            raise error from error.__cause__
        if load.timed:
            own += perf_counter() - started
            batch.seconds += visit.seconds
    load.host.mark(None)
    started = perf_counter() - own
    try:
        if collate is not None:
            batch.sample = collate(samples)
        elif column is not None:
            batch.sample = column.finish()
    except FAILURES as cause:
        error = _failure(cause, batch, seen, site, load)
        raise error from error.__cause__
    if load.timed:
        batch.seconds += load.clock(site, started, batch.sample)


def _failure(
    cause: BaseException,
    visit: Sample,
    seen: list[tuple[Address, ...]],
    site: StageInfo,
    load: LoadContext,
) -> Exception:
    if not isinstance(cause, Mismatch):
        return load.failure(site, visit, cause)
    rows = [Sample(None, records, visit.epoch, visit.position) for records in seen]
    sides = cause.between(lambda row: load.describe(rows[row]))
    error = SampleError(f"stage {site.label!r} cannot collate: {sides}")
    error.stage, error.record = site.label, load.index(rows[cause.last_row])
    return error
