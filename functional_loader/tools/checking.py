"""Loads one epoch on workers and finds every bad record: a failure is noted, and never raised."""

import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import Any, Literal, NamedTuple

import numpy as np

from functional_loader import trees
from functional_loader.errors import LoaderError, MissingExtra
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.batching.collate import Padded
from functional_loader.pipeline.batching.collator import collate_into
from functional_loader.pipeline.batching.node import Batch, ShardRows, Singles
from functional_loader.pipeline.core.load import LoadContext, Record, Sample, Unfit, Workspace, run
from functional_loader.pipeline.core.plan import Span, total
from functional_loader.pipeline.core.site import StageInfo
from functional_loader.pipeline.run.program import Program, Work
from functional_loader.pipeline.stages.base import Stages
from functional_loader.progress import progress_bar
from functional_loader.runtime.loader import Loader
from functional_loader.tools.passes import exposed, passes
from functional_loader.tools.watching import Watched, report, reported, stage_site

_MIXED_STEPS = 4


class Fault(NamedTuple):
    records: tuple[Record, ...]
    """One, or all those in a zipped sample or a packed row, or none where a batch failed whole."""
    stage: str
    error: str


@dataclass
class Findings:
    records: int = 0
    faults: list[Fault] = field(default_factory=list)
    stopped: str | None = None
    """Why the rest of the epoch could not be loaded."""


class _Noting(LoadContext):
    def failure(self, site: StageInfo, visit: Sample, cause: BaseException) -> LoaderError:
        if isinstance(cause, MissingExtra):
            raise cause  # No record is to blame, and every one would be listed.
        self.note(site, visit, cause)
        return super().failure(site, visit, cause)

    def note(self, site: StageInfo, visit: Sample, cause: BaseException) -> None:
        why = str(cause)
        if not isinstance(cause, Unfit | LoaderError):
            why = traceback.format_exception_only(cause)[0]
        why = why.strip().partition("\n")[0]
        if not visit.records:
            why = f"{why} (in {self.describe(visit)})"
        records = tuple(self.catalogues[source].record(i) for source, i in visit.records)
        report(self.host, Fault(records, site.label, why))


class _Checker(Watched):
    """Loads every host's rows, and the epoch's last ones. Collates them in the usual sizes."""

    watcher = _Noting
    strict = False

    def __init__(self, stages: Stages, branch: str = "") -> None:
        whole = [stage for stage in stages if not isinstance(stage, ShardRows)]
        for number, stage in enumerate(whole):
            if isinstance(stage, Batch) and stage.remainder in ("drop", "wrap"):
                whole[number] = replace(stage, remainder="keep")
        super().__init__(tuple(whole), branch)
        self._given, self._fills = stages, any(stage not in stages for stage in whole)
        self._hosts = next((s.count for s in stages if isinstance(s, ShardRows)), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given, self._branch)

    def load(self, work: Work, inputs: Mapping[Any, Any], host: Workspace) -> None:
        (seed, spans), batches = work, self.batches
        load = self.context(seed, inputs, host)
        assert isinstance(load, _Noting)
        visits = batches.stream.load(spans, range(total(spans)), load)
        good = [replace(v, sample=trees.fresh(v.sample)) for v in visits if v.error is None]
        if isinstance(batches, Singles) or not good:
            return
        size = max((batches.size if self._fills else batches.own_rows(spans)) // self._hosts, 1)
        quiet = Program.context(self, seed, inputs, Workspace())

        def collated(rows: list[Sample], count: int) -> Sample:
            return self._collated(list(islice(cycle(rows), count)), len(rows), spans, quiet)

        for start in range(0, len(good), size):
            rows = good[start : start + size]
            if (batch := collated(rows, size)).error:
                # The first row may be the odd one, so each is tried beside one of the commonest.
                forms = Counter(_form(visit) for visit in good)
                usual = sorted(good, key=lambda visit: -forms[_form(visit)])
                if model := next((v for v in usual if not collated([v], 2).error), None):
                    odd = [(visit, collated([model, visit], 2).error) for visit in rows]
                    rows = [visit for visit, error in odd if not error] or [model]
                    for visit, error in odd:
                        if error:
                            load.note(batches.site, visit, error.__cause__ or error)
                    batch = collated(rows, size)
            if batch.error:
                load.note(batches.site, batch, batch.error.__cause__ or batch.error)
            else:
                run(batches.ops, batch, load)

    def _collated(
        self, rows: list[Sample], valid: int, spans: list[Span], load: LoadContext
    ) -> Sample:
        batch, batches = Sample(None, (), spans[0].epoch, spans[0].start), self.batches
        collate = batches._collator(spans, load.seed)
        try:
            collate_into(batch, rows, len(rows), collate, batches.site, load)
        except LoaderError as error:
            batch.error = error
        if batches.remainder == "pad":
            batch.sample = Padded(batch.sample, np.arange(len(rows)) < valid)
        return batch


def _form(visit: Sample) -> str:
    def form(leaf: Any) -> Any:
        shape = len(leaf) if isinstance(leaf, list) else getattr(leaf, "shape", None)
        return type(leaf), getattr(leaf, "dtype", None), shape

    return repr([(path, form(leaf)) for path, leaf in trees.leaves(visit.sample)])


def check(pipeline: Pipeline, seed: int, workers: int | Literal["auto"]) -> Findings:
    pipeline.init(seed)
    stages = exposed(pipeline._stages)
    checkers = [_Checker(part, branch) for part, branch in passes(stages)]
    lengths = [checker.batches.steps_per_epoch for checker in checkers]
    work: list[tuple[_Checker, int | None]] = [(checker, None) for checker in checkers]
    if pipeline._program.batches.stream.endless:  # The parts' samples must also fit each other.
        work.append((_Checker(stages), _MIXED_STEPS))

    findings, faults = Findings(), dict[Any, Fault]()
    known = None if None in lengths else sum(filter(None, lengths))
    with progress_bar("Checking", known, "step") as bar:
        for checker, steps in work:
            own = checker.as_pipeline()
            with Loader(own, workers) as loader:
                try:
                    epochs = None if steps or checker.batches.stream.uneven else 1
                    for _, state in loader.iterate(own.init(seed), epochs, steps):
                        bar.update(0 if steps else 1)
                        if state.epoch:
                            break
                except MissingExtra:
                    raise
                except (LoaderError, KeyboardInterrupt) as error:  # What was found is still told.
                    # A filter below a mix may well keep nothing of one part.
                    if not (checker._branch and "epoch is empty" in str(error)):
                        findings.stopped = str(error) or "The check was interrupted."
            loader._meter.add(0.0, loader._inline.host.tally)  # What a failed step has left.
            for fault in reported(loader, Fault):
                faults.setdefault(fault.records or fault, fault)
            booked = {} if steps else loader._meter.stages
            reads = {stage_site(checker, s): n for s, (n, *_) in booked.items() if s.endswith(":0")}
            findings.records += int(sum(reads.values()))
            if findings.stopped:
                break
    findings.faults = sorted(faults.values(), key=lambda fault: [r[:2] for r in fault.records])
    return findings
