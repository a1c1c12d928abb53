"""Loads one epoch on workers and finds every bad record: a failure is noted, and never raised."""

from dataclasses import dataclass, field
from typing import Any, Literal

from functional_loader._util.arguments import checked_seed
from functional_loader._util.text import progress_bar
from functional_loader.errors import EmptyEpoch, LoaderError, MissingExtra
from functional_loader.pipeline import (
    Checker,
    Fault,
    Pipeline,
    Program,
    Sample,
    Work,
    pipeline_of,
    program_of,
)
from functional_loader.runtime.jobs import Accident, block_size
from functional_loader.runtime.loader import Loader

_MIXED_STEPS = 4
"""How many steps of an endless mix to load, after its parts have been checked one by one."""


@dataclass
class Findings:
    records: int = 0
    faults: list[Fault] = field(default_factory=list)
    stopped: str | None = None
    """Why the rest of the epoch could not be loaded."""


def _fault_of(accident: Accident, program: Program) -> Fault:
    """The finding for a record or a batch that killed or hung its workers."""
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
    """Loads every record of one epoch, for all hosts, and lists those that fail.

    An endless mix has no epoch, so each of its parts is checked, and then a few steps of the whole.
    """
    program = program_of(pipeline, "check")
    program.batches.check_not_empty()
    checkers = Checker.of_parts(program)
    lengths = [checker.batches.steps_per_epoch for checker in checkers]
    work: list[tuple[Checker, int | None]] = [(checker, None) for checker in checkers]
    if program.batches.samples.endless:  # The parts' samples must also fit each other.
        work.append((Checker.of_whole(program), _MIXED_STEPS))

    findings, faults = Findings(), dict[Any, Fault]()
    known = None if None in lengths else sum(filter(None, lengths))
    with progress_bar("Checking", known, "step") as bar:
        for checker, steps in work:
            own = pipeline_of(checker)
            with Loader(own, workers, timeout=timeout) as loader:
                try:
                    epochs = None if steps or checker.batches.samples.uneven else 1
                    for _, state in loader.iterate(
                        checker.start(checked_seed(seed)), epochs, steps
                    ):
                        bar.update(0 if steps else 1)
                        if state.epoch:
                            break
                except MissingExtra:
                    raise
                except (LoaderError, KeyboardInterrupt) as error:  # What was found is still told.
                    # A filter downstream of a mix may well keep nothing of one part.
                    if not (checker.branch and isinstance(error, EmptyEpoch)):
                        findings.stopped = str(error) or "The check was interrupted."
            lost = [_fault_of(each, checker) for each in loader._tally().take(Accident)]
            for fault in lost + loader._tally().take(Fault):
                faults.setdefault(fault.records or fault, fault)
            findings.records += 0 if steps else sum(loader._tally().take(int))
            if findings.stopped:
                break
    findings.faults = sorted(faults.values(), key=lambda fault: [r[:2] for r in fault.records])
    return findings
