"""What the load half of a step works with: samples on their way, and the place where it runs.

A failure travels as a value in its sample's place. So `on_error` below it can deal with it, and
otherwise it is raised by the step that would have held the sample.
"""

import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from functional_loader import trees
from functional_loader.errors import LoaderError, MissingExtra, SampleError, SourceError
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.tensors import Array

E = TypeVar("E", bound=BaseException)

FAILURES = (Exception, SystemExit)
"""What user code may raise. Ctrl-C is the trainer's, and passes through."""

Address: TypeAlias = tuple[int, int]
"""The number of a source within its pipeline, and of a record within that source."""


class Record(NamedTuple):
    source: str
    index: int  # type: ignore[assignment]
    name: str | None

    def __str__(self) -> str:
        name = f" ({self.name})" if self.name else ""
        return f"record {self.index}{name}" + (f" of {self.source!r}" if self.source else "")


class Catalogue(Protocol):
    def record(self, index: int) -> Record: ...


@dataclass(slots=True)
class Sample:
    """A sample, or the failure that stands in its place, with where it came from."""

    sample: Any
    records: tuple[Address, ...]
    epoch: int
    position: int
    draw_path: tuple[int, ...] = ()
    """Tells apart the samples that one position gave rise to."""
    error: LoaderError | None = None
    owned: bool = False
    """Whether nothing else can refer to the sample, so that user code needs no copy of it."""
    seconds: float = 0.0


def kept(visit: Sample) -> Sample:
    """For a visit that is held: a map may reuse its result's memory for the next sample."""
    visit.sample = trees.fresh(visit.sample)
    return visit


@dataclass(slots=True)
class Tally:
    """What loading has to report, beside its results."""

    counts: Counter[str] = field(default_factory=Counter)
    stages: dict[str, list[float]] = field(default_factory=dict)
    """By site: calls, seconds and bytes out. Filled only where the pipeline is timed."""
    profiles: dict[str, list[float]] = field(default_factory=dict)
    """By the site of a `profile` stage: the seconds spent above it on each item."""

    def __bool__(self) -> bool:
        return bool(self.counts or self.stages or self.profiles)


class Workspace:
    """The process or thread that loads. A worker process overrides it."""

    careful = False
    """Whether to read records one by one, so that a crash points at one."""
    copies_batches = False
    """Whether each batch is copied out of this process before the next is loaded."""

    def __init__(self) -> None:
        self.tally = Tally()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory for an array of the batch."""
        return np.empty(shape, dtype)

    def mark(self, address: Address | None) -> None:
        """Notes which record is in hand, if any one is, in case the work on it never ends."""


@dataclass(slots=True)
class LoadContext:
    seed: int
    inputs: Mapping[Any, Any]
    host: Workspace
    catalogues: Mapping[int, Catalogue]
    timed: bool

    def in_hand(self, visit: Sample) -> Sample:
        """Marks the record of a visit that has been at rest."""
        self.host.mark(visit.records[0] if visit.records else None)
        return visit

    def describe(self, visit: Sample) -> str:
        if not visit.records:
            return f"the batch at position {visit.position} of epoch {visit.epoch}"
        named = [str(self.catalogues[source].record(i)) for source, i in visit.records[:3]]
        more = len(visit.records) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")

    def index(self, visit: Sample) -> int | None:
        found = (self.catalogues[source].record(index).index for source, index in visit.records)
        return next(found, None)

    def failure(self, site: StageInfo, visit: Sample, cause: BaseException) -> LoaderError:
        """The error for `cause`, which `site` raised on `visit`."""
        if isinstance(cause, SourceError | MissingExtra):
            return cause
        where = f"stage {site.label!r} failed on {self.describe(visit)}"
        if isinstance(cause, Unfit):
            error = SampleError(f"{where}: {cause}")
        else:
            lines = traceback.format_exception(cause)
            advice = ""
            if visit.records and is_about_the_record(cause):
                advice = '\n  To go on without it, add .on_error("skip") or "replace" below it.'
            headline = traceback.format_exception_only(cause)[0].strip()
            error = SampleError(f"{where}: {headline}{advice}\n\n{''.join(lines).rstrip()}")
            error.__cause__ = cause
        error.stage = site.label
        error.record = self.index(visit)
        return error

    def clock(self, site: StageInfo, started: float, output: Any, calls: int = 1) -> float:
        """Books the time since `started` to `site`, and returns it."""
        seconds = perf_counter() - started
        totals = self.host.tally.stages.setdefault(site.id, [0, 0.0, 0])
        totals[0] += calls
        totals[1] += seconds
        totals[2] += bytes_in(output)
        return seconds


class Unfit(ValueError):
    """One of the package's own stages cannot use a sample. No traceback would help."""


def is_about_the_record(error: BaseException | None) -> bool:
    """Whether `on_error` may act. If another try could succeed, acting would break purity."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        transient = MemoryError | TimeoutError | ConnectionError | ImportError | SystemExit
        if isinstance(error, transient) or (isinstance(error, OSError) and error.errno):
            return False
        if getattr(error, "_final", False):
            return False
        error = error.__cause__
    return True


def final(error: E) -> E:
    """Puts `error` beyond the reach of `on_error`."""
    vars(error)["_final"] = True
    return error


def bytes_in(sample: Any) -> int:
    size = 0
    for _, leaf in trees.leaves(sample):
        if isinstance(leaf, list) and leaf and not isinstance(leaf[0], int | float):
            size += sum(map(bytes_in, leaf))
        elif isinstance(leaf, bytes | str | list):
            size += len(leaf) * (8 if isinstance(leaf, list) else 1)
        else:
            size += getattr(leaf, "nbytes", 8)
    return size


class Op:
    """What a stage does to each sample. It edits the visit, never the sample that it holds."""

    site: StageInfo
    passive = False
    """Whether it only watches, so that it keeps no fast path from being taken."""
    substitutes = False
    """Whether it may put another record in a sample's place."""

    def apply(self, visit: Sample, load: LoadContext) -> None:
        """Acts on a sample."""

    def recover(self, visit: Sample, load: LoadContext) -> None:
        """Acts on a failure."""


def run(ops: Sequence[Op], visit: Sample, load: LoadContext) -> Sample:
    for op in ops:
        if visit.error is not None:
            op.recover(visit, load)
            continue
        started = perf_counter() if load.timed else 0.0
        try:
            op.apply(visit, load)
        except FAILURES as cause:
            visit.error = load.failure(op.site, visit, cause)
        if load.timed and not op.passive:
            visit.seconds += load.clock(op.site, started, visit.sample)
    return visit


def run_each(ops: Sequence[Op], visits: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
    return map(run, repeat(ops), visits, repeat(load)) if ops else iter(visits)
