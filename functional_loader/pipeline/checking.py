"""Programs that load every record of one epoch, and note each failure instead of raising it.

`functional-loader check` runs them. They cover all hosts' records, and pass over nothing: the
stages that would hide a record or its failure are taken out, and an endless mix is checked part
by part.
"""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader.errors import LoaderError, MissingExtra
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.batches.microbatches import in_microbatches
from functional_loader.pipeline.choosing import choose_without_reading
from functional_loader.pipeline.failures import Fatal, Unfit
from functional_loader.pipeline.load import LoadContext, Workspace, run
from functional_loader.pipeline.observer import Observer
from functional_loader.pipeline.plan import Span, total
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.sample import Record, Sample, kept
from functional_loader.pipeline.site import StageInfo, branch_below
from functional_loader.pipeline.stages.base import Stage, Stages
from functional_loader.pipeline.stages.batch import (
    Batch,
    ShardRows,
    never_short,
    without_outer_batches,
)
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.group import Bucket, GroupBy
from functional_loader.pipeline.stages.maps import Profile
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import Partition, Pick, Slice, Split, WeightedSample
from functional_loader.pipeline.stages.shuffle import in_one_lane
from functional_loader.state import State

_BY_POSITION = Pick, Slice, Split, WeightedSample


class Fault(NamedTuple):
    """One failure that a check has found."""

    records: tuple[Record, ...]
    """One, or all those in a zipped sample or a packed row, or none where a batch failed whole."""
    stage: str
    """Empty where a worker was lost, since only the record is known then."""
    error: str


class Checker(Program):
    """Loads every host's rows, and the epoch's last ones, and collates them in the usual sizes.

    Its batches are `None`. The tally of the loader that runs it gets a `Fault` for each failure,
    and integers that add up to the number of records read.
    """

    strict = False

    def __init__(self, stages: Stages, branch: str = "") -> None:
        stages = without_outer_batches(stages)
        whole = [stage for stage in stages if not isinstance(stage, ShardRows)]
        self._fills = False  # Whether the pipeline as given never has a short batch.
        self._microbatches = None  # Those of such a batch, which its short form cannot have.
        for number, stage in enumerate(whole):
            if isinstance(stage, Batch) and stage.remainder in ("drop", "wrap"):
                whole[number] = replace(stage, remainder="keep", microbatches=None)
                self._fills, self._microbatches = True, stage.microbatches
            elif isinstance(stage, GroupBy | Bucket) and stage.remainder == "drop":
                whole[number] = replace(stage, remainder="keep")
                self._fills = True
        super().__init__(tuple(whole), _Faults, branch)
        self._given = stages
        self._hosts = next((stage.count for stage in stages if isinstance(stage, ShardRows)), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given, self.branch)

    def start(self, seed: int) -> State:
        """Its first state. Unlike `init`, this reads no record, since any may crash the process."""
        return self.first_state(seed, choose_without_reading(self))

    @staticmethod
    def of_parts(program: Program) -> list["Checker"]:
        """Finite programs that together load one epoch of `program`."""
        return [Checker(stages, branch) for stages, branch in _finite_parts(_exposed(program))]

    @staticmethod
    def of_whole(program: Program) -> "Checker":
        """A program that keeps the mix, to see whether its parts' samples collate together."""
        return Checker(_exposed(program))

    def _batch(self, spans: list[Span], load: LoadContext) -> None:
        batches, spans = self.batches.resolve(spans)
        samples = batches.samples.load(spans, range(total(spans)), load)
        good = [kept(sample) for sample in samples if sample.error is None]
        load.workspace.mark(None)  # A crash from here on is not the fault of any one record.
        if not batches.collates or not good or None in load.workspace.fatal:
            return
        rows = batches.full_size(spans) if self._fills else batches.count_rows(spans)
        size = max(rows // self._hosts, 1)
        trial = _Collating(batches, spans, load)
        for start in range(0, len(good), size):
            own = good[start : start + size]
            batch = trial.collated(own, size)
            if batch.error:
                batch = trial.collated(trial.without_misfits(own, good), size)
            if batch.error:
                trial.note(batch, batch.error)
                continue
            microbatches = batches.microbatches or self._microbatches
            if microbatches:
                batch.value = in_microbatches(batch.value, size, microbatches)
            run(batches.ops, batch, load)


class _Collating:
    """Tries collating one step's samples in different companies, to find those that do not fit."""

    def __init__(self, batches: BatchNode, spans: list[Span], load: LoadContext) -> None:
        self._batches, self._spans, self._load = batches, spans, load
        self._unobserved = replace(load, observer=None, workspace=Workspace())

    def collated(self, samples: list[Sample], size: int) -> Sample:
        """The batch of these samples, repeated to fill `size` rows, or else its failure."""
        batches, spans = self._batches, self._spans
        try:
            batch = batches.collated(islice(cycle(samples), size), size, spans, self._unobserved)
        except LoaderError as error:
            return Sample(None, (), spans[0].epoch, spans[0].start, error=error)
        if batches.remainder == "pad":
            batch.value = Padded(batch.value, np.arange(size) < len(samples))
        return batch

    def without_misfits(self, samples: list[Sample], among: list[Sample]) -> list[Sample]:
        """Notes the samples that do not collate with a typical one, and returns the others.

        The first sample may itself be the misfit, so the model has the commonest form in `among`.
        """
        forms = Counter(map(_form, among))
        commonest_first = sorted(among, key=lambda sample: -forms[_form(sample)])
        model = next((s for s in commonest_first if not self.collated([s], 2).error), None)
        if model is None:
            return samples
        fitting = []
        for sample in samples:
            error = self.collated([model, sample], 2).error
            if error:
                self.note(sample, error)
            else:
                fitting.append(sample)
        return fitting or [model]

    def note(self, sample: Sample, error: LoaderError) -> None:
        self._load.failure(self._batches.info, sample, error.__cause__ or error)


def _form(sample: Sample) -> str:
    """The structure, types and shapes of a sample's value."""
    leaves = []
    for path, leaf in trees.leaves(sample.value):
        shape = len(leaf) if isinstance(leaf, list) else getattr(leaf, "shape", None)
        leaves.append((path, type(leaf), getattr(leaf, "dtype", None), shape))
    return repr(leaves)


class _Faults(Observer):
    """Notes each `Fault`, and as an integer the records that each step or task has read."""

    _records = 0

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        if info.number == 0:
            self._records += calls

    def finished(self, items: int | None) -> None:
        self.tally.findings.append(self._records)

    def failed(self, info: StageInfo, sample: Sample, cause: BaseException) -> None:
        if isinstance(cause, MissingExtra):
            raise cause  # No record is to blame, and every one would be listed.
        if isinstance(cause, Fatal):
            return  # The loader has already noted the worker's loss.
        why = str(cause)
        if not isinstance(cause, Unfit | LoaderError):
            why = traceback.format_exception_only(cause)[0]
        why = why.strip().partition("\n")[0]
        if not sample.records:
            why = f"{why} (in {sample.describe(self.catalogue)})"
        records = tuple(map(self.catalogue, sample.records))
        self.tally.findings.append(Fault(records, info.label, why))


def _exposed(program: Program) -> Stages:
    stages = in_one_lane(program.stages) if program.has_own_state else program.stages
    return _without_hiding(stages)


def _without_hiding(stages: Stages) -> Stages:
    """The stages without those that keep records, or their failures, from this host."""
    left = []
    for number, stage in enumerate(stages):
        # Weights or indices downstream of a partition were made for this host's records alone.
        is_needed = any(isinstance(later, _BY_POSITION) for later in stages[number:])
        hides = isinstance(stage, Partition) and not is_needed
        if not hides and not isinstance(stage, Skip | Replace | Profile):
            left.append(stage.with_parts(_without_hiding))
    return tuple(left)


def _finite_parts(stages: Stages, branch: str = "") -> Iterator[tuple[Stages, str]]:
    """Replaces an endless mix by each part that it draws. Each comes with its branch."""
    mix, *downstream = stages
    if not isinstance(mix, Mix) or mix.length is not None:
        yield stages, branch
        return
    for number, (name, part) in enumerate(mix.pipelines.items()):
        if any(shares[number] for _, shares in mix.schedule):
            own = [_for_part(stage, mix, name) for stage in downstream]
            yield from _finite_parts((*part, *own), branch_below(branch, name))


def _for_part(stage: Stage, mix: Mix, name: str) -> Stage:
    """A stage that followed the endless `mix`, for use directly after its part `name`."""
    if isinstance(stage, Batch):
        return never_short(stage)
    if isinstance(stage, Exclude):
        return stage.within(branch_below("", name), mix.parts(""))
    # Stated lengths, measures and keys are dicts by part.
    by_part: dict[str, Any] = {}
    for argument in "lengths", "measure", "key":
        stated = getattr(stage, argument, None)
        if isinstance(stated, Mapping):
            by_part[argument] = stated[name]
    return replace(stage, **by_part)
