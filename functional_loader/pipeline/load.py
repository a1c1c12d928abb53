"""What the loading half of a step works with.

A `Workspace` stands for the process or thread that loads, and a `LoadContext` for one step or task
in it. An `Op` is a stage's work on one sample. `run` never raises for user code: the failure takes
the sample's place, so that `on_error` downstream can deal with it.
"""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from functional_loader._util.arrays import stacks
from functional_loader._util.columns import from_parts, from_records
from functional_loader._util.hashing import entropy
from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError, MissingExtra, SampleError, SourceError
from functional_loader.pipeline.failures import FAILURES, Fatal, Unfit, final, is_about_the_record
from functional_loader.pipeline.observer import Observer, Tally
from functional_loader.pipeline.record_sets import NOTHING, Excluded
from functional_loader.pipeline.sample import Address, Catalogue, Sample
from functional_loader.pipeline.seeding import UNSEEDED, Seeding
from functional_loader.pipeline.site import StageInfo

T = TypeVar("T")

_MISTAKES = NameError, AttributeError, TypeError, LookupError, NotImplementedError
"""Errors that mostly mean a bug in the code. Skipping the record is bad advice for these."""

log = logging.getLogger("functional_loader")


class Workspace:
    """The process or thread that loads. This is the inline one, and workers subclass it."""

    careful = False
    """Whether to read records one by one, so that a crash points at one."""
    copies_batches = False
    """Whether each batch is copied out of this process before the next is loaded."""
    shares_generators = False
    """Whether this is a worker thread, which must not seed the trainer's random generators."""
    memory_limit = 2**62
    """The loader's, if there is a loader."""
    fatal: tuple[Address | None, ...] = ()
    """The records that have killed workers, which `check` passes over so that it can list them.

    `mark` raises `Fatal` for them. None stands for the work on the whole batch.
    """

    def __init__(self) -> None:
        self.tally = Tally()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Memory for an array of the batch."""
        return np.empty(shape, dtype)

    def mark(self, address: Address | None) -> None:
        """Notes the record in hand, or None, so that a crash or a hang can be traced to it."""


@dataclass(slots=True)
class LoadContext:
    """All that one step's load, or one task, can use."""

    seed: int
    inputs: Mapping[Any, Any]
    """The results of the tasks that it needs, by key."""
    workspace: Workspace
    catalogue: Catalogue
    can_skip: Callable[[BaseException], bool]
    """Whether any stage of the pipeline might pass over this failure."""
    observer: Observer | None = None
    excluded: Excluded = NOTHING
    """What `exclude` names. It is empty in a task, whose result must not depend on that."""
    skipped: Excluded = NOTHING
    """What `exclude(skip=True)` names. No step's rows hold these, and no substitute may."""
    loaded: Sequence[Sample] = ()
    """The samples of all a step's rows, if other workers have loaded them."""
    seeding: Seeding = field(default_factory=lambda: UNSEEDED)
    """Which calls of user code need their random generators seeded."""
    attempts: tuple[int, ...] = ()
    """While substitutes are loaded: which try each is, so that `attach` draws anew for it."""
    streams: int = 1
    """In a task: how many streams this host may be reading at once, which share its memory."""

    def call_user(
        self, info: StageInfo, place: tuple[int, ...], fn: Callable[..., T], *arguments: Any
    ) -> T:
        """`fn(*arguments)`. Every call of user code goes through here, so that its draws are exact.

        Args:
            info: The stage that `fn` belongs to.
            place: Tells this call from the stage's other calls, alike on every worker and after a
                resume. For work on one sample, it is `sample.place`.
        """
        stages = self.seeding.stages
        if not stages or info.id not in stages:
            return fn(*arguments)
        return self.seeding.call(info.id, entropy(self.seed, info.salt, *place), fn, *arguments)

    @property
    def one_by_one(self) -> bool:
        """Whether a crash or a tool needs each record handled on its own, and none in bulk."""
        return self.workspace.careful or bool(self.observer and self.observer.one_by_one)

    def excludes(self, records: tuple[Address, ...]) -> bool:
        return not (self.excluded.isdisjoint(records) and self.skipped.isdisjoint(records))

    def take(self, key: Any, count: int) -> Any:
        """A task's result, of which `count` items are about to be used."""
        if self.observer:
            self.observer.use(key, count)
        return self.inputs[key]

    def call(self, info: StageInfo, work: Callable[[], T], gives: bool = True) -> T:
        """`work()`, which an observer counts as this stage's."""
        return self.observer.run(info, work, gives=gives) if self.observer else work()

    def watched(
        self, info: StageInfo, samples: Iterator[Sample], calls: int = 1, gives: bool = True
    ) -> Iterator[Sample]:
        """`samples`. An observer counts the time to produce them as this stage's work."""
        return self.observer.watch(info, samples, calls, gives) if self.observer else samples

    def marked(self, sample: Sample) -> Sample:
        """Marks a sample's record as the one in hand, when it is taken out of a task's result."""
        try:
            self.workspace.mark(sample.records[0] if sample.records else None)
        except Fatal:
            sample.error = SampleError(f"{self.describe(sample)} has killed or hung a worker.")
        return sample

    def until_fatal(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Ends with the first failure that nothing can skip, since no step will get past that."""
        for sample in samples:
            if sample.error and not self.can_skip(sample.error):
                final(sample.error)
                yield sample
                return
            yield sample

    def describe(self, sample: Sample) -> str:
        return sample.describe(self.catalogue)

    def index(self, sample: Sample) -> int | None:
        """The index of the sample's first record in its source."""
        return self.catalogue(sample.records[0]).index if sample.records else None

    def failure(self, info: StageInfo, sample: Sample, cause: BaseException) -> LoaderError:
        """The error for `cause`, which a stage raised on `sample`."""
        if self.observer:
            self.observer.failed(info, sample, cause)
        if isinstance(cause, SourceError | MissingExtra):
            return cause
        where = f"stage {info.label!r} failed on {self.describe(sample)}"
        if isinstance(cause, Unfit):
            error = SampleError(f"{where}: {cause}")
        else:
            lines = traceback.format_exception(cause)
            advice = ""
            if sample.records and is_about_the_record(cause) and not isinstance(cause, _MISTAKES):
                advice = (
                    "\n  If only a few records fail like this, go on without them: add "
                    '.on_error("skip") or "replace" after this stage.'
                )
            headline = traceback.format_exception_only(cause)[0].strip()
            error = SampleError(f"{where}: {headline}{advice}\n\n{''.join(lines).rstrip()}")
            error.__cause__ = cause
        error.stage, error.record = info.label, self.index(sample)
        return error


class Op:
    """What a stage does to each sample. It sets the sample's value, and never edits the old one."""

    info: StageInfo
    passive = False
    """Whether it changes nothing, so that it can be given columns in place of single samples."""
    batched = False
    """Whether it takes several samples at a time, through `over`."""

    def apply(self, sample: Sample, load: LoadContext) -> None:
        """Acts on a sample."""

    def survey(self, sample: Sample, load: LoadContext) -> None:
        """Adds to `sample.records` those that `apply` would read, and reads nothing."""

    def recover(self, sample: Sample, load: LoadContext) -> None:
        """Acts on a sample that has failed upstream."""

    def over(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        """For a batched op: the samples after it, each as `apply` would have left it."""
        raise NotImplementedError

    def observed(self, samples: Iterator[Sample], load: LoadContext) -> Iterator[Sample]:
        """The samples after this op alone, for an observer, which must tell the ops apart."""
        for sample in samples:
            work = partial(run, (self,), sample, load)
            yield work() if sample.error else load.call(self.info, work)


def run(ops: Sequence[Op], sample: Sample, load: LoadContext) -> Sample:
    """Applies the ops to the sample in place, and turns their exceptions into its error."""
    for op in ops:
        if sample.error is not None:
            op.recover(sample, load)
            continue
        try:
            op.apply(sample, load)
        except FAILURES as cause:
            sample.error = load.failure(op.info, sample, cause)
    return sample


def run_each(ops: Sequence[Op], samples: Iterable[Sample], load: LoadContext) -> Iterator[Sample]:
    """`run` for each sample, lazily."""
    found = iter(samples)
    if load.observer:
        for op in ops:
            found = op.observed(found, load)
        return found
    single: list[Op] = []
    for op in ops:
        if op.batched:
            found, single = op.over(run_each(single, found, load), load), []
        else:
            single.append(op)
    return map(run, repeat(single), found, repeat(load)) if single else found


def survey_each(
    ops: Sequence[Op], samples: Iterable[Sample], load: LoadContext
) -> Iterator[Sample]:
    """`Op.survey` for each sample, lazily."""
    for sample in samples:
        for op in ops:
            op.survey(sample, load)
        yield sample


def join_parts(
    owners: Array,
    gather: Callable[[int, Array], Iterator[Sample]],
    epoch: int,
    position: int,
    load: LoadContext,
) -> Sample | None:
    """One sample of columns whose rows come from several parts, or None if they do not fit.

    Args:
        owners: The part of each row.
        gather: Given a part and the numbers of its rows, gives those rows or their columns.
    """

    def columns_of(part: int, rows: Array) -> Any:
        return columns_in(gather(part, rows))

    value = from_parts(owners, columns_of, load.workspace.empty)
    return None if value is None else Sample(value, (), epoch, position, rows=len(owners))


def columns_in(gathered: Iterator[Sample]) -> Any:
    """The columns of what a node gathered, even if it gave rows. None if one of those failed."""
    samples = list(gathered)
    if any(sample.error for sample in samples):
        return None
    if samples[0].rows:
        return samples[0].value
    return from_records([sample.value for sample in samples])


def are_collated(columns: list[Any]) -> bool:
    """Whether these are arrays that equal what collating their rows would give."""
    return all(type(column) is np.ndarray and stacks(column) for column in columns)
