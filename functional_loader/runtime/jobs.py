"""The messages between the scheduler and the workers, and the work itself.

A job is a list of steps or tasks. Every executor's workers answer it by calling `perform`, which is
why all executors give the same bytes.
"""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from functional_loader.errors import LoaderError, SampleError, WorkerError
from functional_loader.pipeline import Address, Block, Fatal, Program, Tally, Task, Work, Workspace

STEPS = ""
"""The track of the jobs that load batches."""


class Outcome(NamedTuple):
    """What one step or task gave: a result or an error."""

    result: Any = None
    summary: Any = None
    """What the planner needs to know of a task's result."""
    error: BaseException | None = None


class ResultLost(WorkerError):
    """A job's input has gone with the machine that held it, and must be computed again."""


class Receiver(Protocol):
    """A step or task that waits for its outcome."""

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None: ...


@dataclass(slots=True, eq=False)
class Job:
    """A run of steps, or of one track's tasks, sent together to share the cost of a message."""

    track: str
    items: list[Work | Task]
    receivers: Sequence[Receiver]
    inputs: Mapping[Any, Any]
    """The results that the items need, in the executor's own form."""
    pinned: bool = False
    accidents: tuple[Address | None, ...] = ()
    """The record in hand each time that a worker was lost on this job. After that, the job reads
    its records one by one, so that the next accident points at one."""
    fatal: tuple[Address | None, ...] = ()
    """As in `Workspace`."""
    orphaned: int = 0
    """How often its worker died with no item in hand, which is seldom the job's doing."""

    def alone(self, number: int) -> "Job":
        """A job with only this one of the items."""
        own = slice(number, number + 1)
        return replace(self, items=self.items[own], receivers=self.receivers[own], orphaned=0)


class Report(NamedTuple):
    """A finished job: the outcome of each item, and what the job cost."""

    outcomes: list[Outcome]
    seconds: float = 0.0
    size: int = 0
    """Bytes of results."""
    tally: Tally | None = None


class Accident(NamedTuple):
    """A record that keeps killing or hanging workers, as `check` lists it."""

    item: Work | Task
    address: Address | None
    how: str


class Progress(NamedTuple):
    """Where a worker stands, as seen from outside."""

    ticks: int
    """Changes whenever the worker begins another record."""
    item: int | None
    address: Address | None


class WorkerWorkspace(Workspace):
    """A workspace that writes the current record where the trainer can read it after a crash."""

    def __init__(self) -> None:
        super().__init__()
        self.words: Any = [0, 0, 0, 0]
        """Ticks, the item's number plus one, and the address. A process keeps them in a file."""

    def begin(self, item: int | None) -> None:
        """Notes that the item of this number begins or, with `None`, that the job has ended."""
        self.words[1] = 0 if item is None else item + 1
        self.mark(None)

    def mark(self, address: Address | None) -> None:
        words = self.words
        words[0] += 1
        words[2], words[3] = address or (0, 0)
        if self.fatal and address and address in self.fatal:
            raise Fatal


def progress_of(words: Sequence[int]) -> Progress:
    """Decodes the words of a `WorkerWorkspace`."""
    ticks, item, source, index = words
    return Progress(ticks, item - 1 if item else None, (source, index) if source else None)


def perform(
    program: Program,
    items: Sequence[Work | Task],
    inputs: Mapping[Any, Any],
    workspace: WorkerWorkspace,
    keep: Callable[[Any], Any],
) -> Report:
    """Runs each item. `keep` puts a result in the executor's form before the next item begins."""
    started = perf_counter()
    outcomes = []
    for number, item in enumerate(items):
        workspace.begin(number)
        try:
            if isinstance(item, Task):
                result, summary = program.compute(item, inputs, workspace)
            else:
                result, summary = program.load(item, inputs, workspace), None
            outcomes.append(Outcome(keep(result), summary))
        except LoaderError as error:
            outcomes.append(Outcome(error=error))
        except BaseException as cause:  # Workers ignore signals, so user code raised this.
            outcomes.append(Outcome(error=_unexpected(program, cause, workspace)))
    workspace.begin(None)
    tally = None
    if workspace.tally:
        tally, workspace.tally = workspace.tally, Tally()
    return Report(outcomes, perf_counter() - started, 0, tally)


def block_size(item: Work | Task) -> int:
    """How many records the item decodes as one block, or 0 if it is not a block."""
    args = item.args if isinstance(item, Task) else None
    return args.stop - args.start if isinstance(args, Block) else 0


def record_at(program: Program, address: Address) -> str:
    """A record's name for a message, or its number if the source fails to name it."""
    try:
        return str(program.record(address))
    except Exception:
        return f"record {address[1]}"


def _unexpected(program: Program, cause: BaseException, workspace: WorkerWorkspace) -> SampleError:
    address = progress_of(workspace.words).address
    where = f" on {record_at(program, address)}" if address else ""
    lines = "".join(traceback.format_exception(cause)).rstrip()
    error = SampleError(f"Loading failed{where}: {cause!r}\n\n{lines}")
    error.__cause__ = cause
    return error
