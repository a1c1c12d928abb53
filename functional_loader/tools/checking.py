"""Loads one epoch on workers and finds every bad record: a failure is noted, and never raised."""

import traceback
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from functional_loader._util import trees
from functional_loader._util.text import progress_bar
from functional_loader.errors import LoaderError, MissingExtra
from functional_loader.pipeline.api import Pipeline, pipeline_of, program_of
from functional_loader.pipeline.batches.batch_node import BatchNode
from functional_loader.pipeline.batches.collate import Padded
from functional_loader.pipeline.failures import Fatal, Unfit
from functional_loader.pipeline.load import LoadContext, Workspace, run
from functional_loader.pipeline.observer import Observer
from functional_loader.pipeline.plan import Span, Work, total
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.sample import Record, Sample, kept
from functional_loader.pipeline.site import StageInfo, branch_below
from functional_loader.pipeline.stages.base import Stages
from functional_loader.pipeline.stages.batch import Batch, ShardRows, without_outer_batches
from functional_loader.pipeline.stages.maps import Profile
from functional_loader.pipeline.stages.mix import Mix
from functional_loader.pipeline.stages.on_error import Replace, Skip
from functional_loader.pipeline.stages.ordering import Partition, Pick, Slice, Split, WeightedSample
from functional_loader.pipeline.stages.shuffle import in_one_lane
from functional_loader.runtime.jobs import Accident, block_size
from functional_loader.runtime.loader import Loader

# JOINED: Rewrites a pipeline as the finite ones that together load one epoch of it, for every
# host.


_BY_POSITION = Pick, Slice, Split, WeightedSample


def exposed(stages: Stages) -> Stages:
    """Without the stages that keep records, or their failures, from this host."""
    kept = []
    for number, stage in enumerate(stages):
        # Weights or indices below a partition were made for this host's records alone.
        is_needed = any(isinstance(below, _BY_POSITION) for below in stages[number:])
        hides = isinstance(stage, Partition) and not is_needed
        if not hides and not isinstance(stage, Skip | Replace | Profile):
            kept.append(stage.with_parts(exposed))
    return tuple(kept)


def passes(stages: Stages, branch: str = "") -> Iterator[tuple[Stages, str]]:
    """Each with the branch that it stands for. An endless mix gives one for each part it draws."""
    mix, *below = stages
    if not isinstance(mix, Mix) or mix.length is not None:
        yield stages, branch
        return
    for number, (name, part) in enumerate(mix.pipelines.items()):
        if any(shares[number] for _, shares in mix.schedule):
            own = (_for_part(stage, name) for stage in below)
            yield from passes((*part, *own), branch_below(branch, name))


def _for_part(stage: Any, name: str) -> Any:
    lengths = getattr(stage, "lengths", None)
    return replace(stage, lengths=lengths[name]) if isinstance(lengths, Mapping) else stage


_MIXED_STEPS = 4


class Fault(NamedTuple):
    records: tuple[Record, ...]
    """One, or all those in a zipped sample or a packed row, or none where a batch failed whole."""
    stage: str
    """Empty where a worker was lost, since only the record is known then."""
    error: str


@dataclass
class Findings:
    records: int = 0
    faults: list[Fault] = field(default_factory=list)
    stopped: str | None = None
    """Why the rest of the epoch could not be loaded."""


class _Faults(Observer):
    """Notes each `Fault`, and as an integer the records that each unit has read."""

    _records = 0

    def worked(self, info: StageInfo, seconds: float, calls: int, output: Sample | None) -> None:
        self._records += calls if info.number == 0 else 0

    def finished(self, items: int | None) -> None:
        self.tally.findings.append(self._records)

    def failed(self, info: StageInfo, sample: Sample, cause: BaseException) -> None:
        if isinstance(cause, MissingExtra):
            raise cause  # No record is to blame, and every one would be listed.
        if isinstance(cause, Fatal):
            return  # The trainer has noted it as an `Accident`.
        why = str(cause)
        if not isinstance(cause, Unfit | LoaderError):
            why = traceback.format_exception_only(cause)[0]
        why = why.strip().partition("\n")[0]
        if not sample.records:
            why = f"{why} (in {sample.describe(self.catalogue)})"
        records = tuple(map(self.catalogue, sample.records))
        self.tally.findings.append(Fault(records, info.label, why))


class _Checker(Program):
    """Loads every host's rows, and the epoch's last ones. Collates them in the usual sizes."""

    strict = False

    def __init__(self, stages: Stages, branch: str = "") -> None:
        stages = without_outer_batches(stages)
        whole = [stage for stage in stages if not isinstance(stage, ShardRows)]
        for number, stage in enumerate(whole):
            if isinstance(stage, Batch) and stage.remainder in ("drop", "wrap"):
                whole[number] = replace(stage, remainder="keep")
        super().__init__(tuple(whole), _Faults, branch)
        self._given, self._fills = stages, any(stage not in stages for stage in whole)
        self._hosts = next((s.count for s in stages if isinstance(s, ShardRows)), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given, self.branch)

    def _batch(self, spans: list[Span], load: LoadContext) -> None:
        batches, spans = self.batches.resolve(spans)
        samples = batches.samples.load(spans, range(total(spans)), load)
        good = [kept(sample) for sample in samples if sample.error is None]
        load.workspace.mark(None)  # A crash from here on is no one record's doing.
        if not batches.collates or not good or None in load.workspace.fatal:
            return
        size = max((batches.size if self._fills else batches.count_rows(spans)) // self._hosts, 1)
        quiet = replace(load, observer=None, workspace=Workspace())

        def collated(rows: list[Sample], count: int) -> Sample:
            return _collated(batches, list(islice(cycle(rows), count)), len(rows), spans, quiet)

        def note(sample: Sample, error: LoaderError) -> None:
            load.failure(batches.info, sample, error.__cause__ or error)

        for start in range(0, len(good), size):
            rows = good[start : start + size]
            if (batch := collated(rows, size)).error:
                # The first row may be the odd one, so each is tried beside one of the commonest.
                forms = Counter(_form(sample) for sample in good)
                usual = sorted(good, key=lambda sample: -forms[_form(sample)])
                if model := next((s for s in usual if not collated([s], 2).error), None):
                    odd = [(sample, collated([model, sample], 2).error) for sample in rows]
                    rows = [sample for sample, error in odd if not error] or [model]
                    for sample, error in odd:
                        if error:
                            note(sample, error)
                    batch = collated(rows, size)
            if batch.error:
                note(batch, batch.error)
            else:
                run(batches.ops, batch, load)


def _collated(
    batches: BatchNode, rows: list[Sample], valid: int, spans: list[Span], load: LoadContext
) -> Sample:
    try:
        batch = batches.collated(rows, len(rows), spans, load)
    except LoaderError as error:
        return Sample(None, (), spans[0].epoch, spans[0].start, error=error)
    if batches.remainder == "pad":
        batch.value = Padded(batch.value, np.arange(len(rows)) < valid)
    return batch


def _form(sample: Sample) -> str:
    def form(leaf: Any) -> Any:
        shape = len(leaf) if isinstance(leaf, list) else getattr(leaf, "shape", None)
        return type(leaf), getattr(leaf, "dtype", None), shape

    return repr([(path, form(leaf)) for path, leaf in trees.leaves(sample.value)])


def _fault_of(accident: Accident, program: Program) -> Fault:
    item, address, how = accident
    if size := block_size(item):
        how += f" on the block of {size} records that begins here, so none of them was checked"
    if address:
        return Fault((program.record(address),), "", f"its worker {how}")
    assert isinstance(item, Work)
    batch = Sample(None, (), item.spans[0].epoch, item.spans[0].start)
    return Fault((), "", f"its worker {how} (in {batch.describe(program.record)})")


def check(
    pipeline: Pipeline, seed: int, workers: int | Literal["auto"], timeout: float | None = None
) -> Findings:
    pipeline.init(seed)
    program = program_of(pipeline, "check")
    stages = exposed(in_one_lane(program.stages) if program.has_own_state else program.stages)
    checkers = [_Checker(part, branch) for part, branch in passes(stages)]
    lengths = [checker.batches.steps_per_epoch for checker in checkers]
    work: list[tuple[_Checker, int | None]] = [(checker, None) for checker in checkers]
    if program.batches.samples.endless:  # The parts' samples must also fit each other.
        work.append((_Checker(stages), _MIXED_STEPS))

    findings, faults = Findings(), dict[Any, Fault]()
    known = None if None in lengths else sum(filter(None, lengths))
    with progress_bar("Checking", known, "step") as bar:
        for checker, steps in work:
            own = pipeline_of(checker)
            with Loader(own, workers, timeout=timeout) as loader:
                try:
                    epochs = None if steps or checker.batches.samples.uneven else 1
                    for _, state in loader.iterate(own.init(seed), epochs, steps):
                        bar.update(0 if steps else 1)
                        if state.epoch:
                            break
                except MissingExtra:
                    raise
                except (LoaderError, KeyboardInterrupt) as error:  # What was found is still told.
                    # A filter below a mix may well keep nothing of one part.
                    if not (checker.branch and "epoch is empty" in str(error)):
                        findings.stopped = str(error) or "The check was interrupted."
            lost = [_fault_of(each, checker) for each in loader._tally().take(Accident)]
            for fault in lost + loader._tally().take(Fault):
                faults.setdefault(fault.records or fault, fault)
            findings.records += 0 if steps else sum(loader._tally().take(int))
            if findings.stopped:
                break
    findings.faults = sorted(faults.values(), key=lambda fault: [r[:2] for r in fault.records])
    return findings
