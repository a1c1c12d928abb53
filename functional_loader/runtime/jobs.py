"""What a worker is asked for, and what it answers. Every executor's workers call `perform`."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Protocol, TypeAlias

from functional_loader.errors import LoaderError, SampleError, WorkerError
from functional_loader.pipeline.core.load import Address, Tally, Workspace
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.run.program import Program, Work

Outcome: TypeAlias = tuple[Any, Any, BaseException | None]
"""An item's result, its summary for the planner, and its error."""


class ResultLost(WorkerError):
    """A job's input has gone with the machine that held it, and must be computed again."""


class Receiver(Protocol):
    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None: ...


@dataclass(slots=True, eq=False)
class Job:
    """A run of steps, or of one track's tasks, sent together since each alone is too cheap."""

    track: str
    items: list[Work | Task]
    receivers: Sequence[Receiver]
    inputs: Mapping[Any, Any]
    """The results that the items need, in the executor's own form."""
    pinned: bool = False
    accidents: tuple[Address | None, ...] = ()
    """The record in hand each time that this job cost a worker. It then runs carefully."""
    orphaned: int = 0
    """How often its worker died with no item in hand, which is seldom the job's doing."""

    def alone(self, number: int) -> "Job":
        own = slice(number, number + 1)
        items, receivers = self.items[own], self.receivers[own]
        return Job(self.track, items, receivers, self.inputs, self.pinned, self.accidents)


class Report(NamedTuple):
    outcomes: list[Outcome]
    seconds: float = 0.0
    size: int = 0
    """Bytes of results."""
    tally: Tally | None = None


class Progress(NamedTuple):
    """Where a worker stands, as seen from outside."""

    ticks: int
    """Changes whenever the worker gets on."""
    item: int | None
    address: Address | None


class WorkerWorkspace(Workspace):
    """A host that others can watch, so that a crash or a hang has a record to its name."""

    def __init__(self) -> None:
        super().__init__()
        self.words: Any = [0, 0, 0, 0]
        """Ticks, the item's number plus one, and the address. A process keeps them in a file."""

    def begin(self, item: int | None) -> None:
        self.words[1] = 0 if item is None else item + 1
        self.mark(None)

    def mark(self, address: Address | None) -> None:
        words = self.words
        words[0] += 1
        words[2], words[3] = address or (0, 0)


def progress_of(words: Sequence[int]) -> Progress:
    ticks, item, source, index = words
    return Progress(ticks, item - 1 if item else None, (source, index) if source else None)


def perform(
    program: Program,
    items: Sequence[Work | Task],
    inputs: Mapping[Any, Any],
    host: WorkerWorkspace,
    keep: Callable[[Any], Any],
) -> Report:
    """Runs each item. `keep` puts a result in the executor's form before the next item begins."""
    started = perf_counter()
    outcomes: list[Outcome] = []
    for number, item in enumerate(items):
        host.begin(number)
        try:
            if isinstance(item, Task):
                result, summary = program.compute(item, inputs, host)
            else:
                result, summary = program.load(item, inputs, host), None
            outcomes.append((keep(result), summary, None))
        except LoaderError as error:
            outcomes.append((None, None, error))
        except BaseException as cause:  # No signal raises in a worker: this is user code's doing.
            outcomes.append((None, None, _unexpected(program, cause, host)))
    host.begin(None)
    tally = None
    if host.tally:
        tally, host.tally = host.tally, Tally()
    return Report(outcomes, perf_counter() - started, 0, tally)


def record_at(program: Program, address: Address) -> str:
    """For a message about an accident, which a source that cannot name the record must not stop."""
    try:
        return str(program.record(address))
    except Exception:
        return f"record {address[1]}"


def _unexpected(program: Program, cause: BaseException, host: WorkerWorkspace) -> SampleError:
    address = progress_of(host.words).address
    where = f" on {record_at(program, address)}" if address else ""
    lines = "".join(traceback.format_exception(cause)).rstrip()
    error = SampleError(f"Loading failed{where}: {cause!r}\n\n{lines}")
    error.__cause__ = cause
    return error
