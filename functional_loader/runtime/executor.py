"""The base of all executors: it deals jobs out to workers, and replaces workers that are lost.

An executor takes a job and later finishes each of the job's receivers exactly once, whatever
becomes of the workers. A job whose worker dies or hangs is retried record by record, so that the
error can name the record. An executor has no thread: it acts only when the scheduler calls it.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from functional_loader.errors import FatalRecord, LoaderError, WorkerError
from functional_loader.pipeline import Address, Program, log
from functional_loader.runtime.jobs import (
    STEPS,
    Accident,
    Job,
    Outcome,
    Progress,
    Report,
    block_size,
    record_at,
)
from functional_loader.runtime.settings import Settings
from functional_loader.runtime.shipping import Shipper, Update
from functional_loader.runtime.stats import Meter

T = TypeVar("T")

JOBS_EACH = 2
"""A worker holds its next job already, so that it never waits for the trainer."""

PATIENCE = 0.1
"""The longest sleep while a batch is awaited."""

_SLOW_START = 30.0
_DEATHS_ON_A_RECORD, _DEATHS_ON_A_JOB, _DEATHS_AT_START = 3, 10, 5


class MustRunInline(LoaderError):
    """A pipeline on threads has drawn from a random generator that the threads share."""


class Worker:
    """The trainer's handle on one worker, from its start until it is lost."""

    def __init__(self, number: int) -> None:
        self.number, self.born = number, monotonic()
        self.jobs: deque[Job] = deque()
        self.dealt = 0.0
        """When it was last given a job."""
        self.ready = False
        self.stale = False
        """Whether its jobs were planned before the caller jumped to another state."""
        self.update: Update | None = None
        """The loader's pipeline since its last switch, as of the worker's latest job."""
        self._updates = 0
        self.failed_starts = 0
        self.ticks, self.stalled = -1, 0.0
        """Its progress count when last watched, and for how many seconds that has not changed."""
        self.fate = ""
        """How it was lost, as in "was killed by SIGSEGV"."""

    def send(self, job: Job) -> None:
        """Never waits. A worker does its jobs in the order sent."""
        raise NotImplementedError

    def unsent_update(self) -> Update | None:
        """What must go with the next job: the update, unless an earlier job has taken it."""
        if self.update is None or self.update.number == self._updates:
            return None
        self._updates = self.update.number
        return self.update

    def progress(self) -> Progress:
        raise NotImplementedError

    def stack(self) -> str:
        """Where the worker stands, as a traceback."""
        raise NotImplementedError

    def stop(self) -> None:
        """Ends the worker promptly, or at least disowns it."""
        raise NotImplementedError


def _when_free(worker: Worker) -> tuple[int, float]:
    """Sorts workers by how soon they will be free: fewest jobs, then earliest dealt."""
    return len(worker.jobs), worker.dealt if worker.jobs else 0.0


@dataclass(eq=False)
class Executor:
    """A set of workers.

    A subclass provides `_start`, `wait` and `_receive`. From `_receive` it calls `_report` for each
    finished job, and `_died` for each lost worker.
    """

    program: Program
    settings: Settings
    meter: Meter
    shipper: Shipper

    def __post_init__(self) -> None:
        self.workers: list[Worker] = []
        self._pins: dict[str, int] = {}
        self._again: deque[Job] = deque()
        self._finished: list[tuple[Job, Report]] = []
        self._watched = monotonic()
        self._warned = False

    def start(self) -> None:
        """Starts the workers side by side, and does not wait for them."""
        for number in range(self.settings.workers):
            self.workers.append(self._start(number))

    def close(self) -> None:
        while self.workers:
            self.workers.pop().stop()

    def during_step(self, step: Callable[[], T]) -> T:
        """`step()`, which is all the time that the trainer spends in one step."""
        return step()

    def open(self, result: Any) -> Any:
        """The batch that a step's result stands for."""
        return result

    @property
    def buffer_bytes(self) -> int:
        return 0

    def _start(self, number: int) -> Worker:
        raise NotImplementedError

    def wait(self, seconds: float) -> None:
        """Sleeps until a worker may have answered. It changes nothing, so Ctrl-C is safe here."""
        raise NotImplementedError

    def _receive(self) -> None:
        """Takes in the workers' messages without waiting."""
        raise NotImplementedError

    # Dealing

    def free(self) -> Worker | None:
        """The least busy worker, if it has room. One that is starting is a last resort."""
        ready = [worker for worker in self.workers if worker.ready]
        usable = [worker for worker in ready if not worker.stale] if ready else self.workers
        best = min(usable, key=_when_free, default=None)
        return best if best and len(best.jobs) < JOBS_EACH else None

    def submit(self, job: Job, worker: Worker | None) -> None:
        """Gives `job` to `worker`, which `free` chose. A pinned job needs none."""
        if job.pinned or worker is None:
            pin = self._pins.setdefault(job.track, len(self._pins) % len(self.workers))
            worker = self.workers[pin]
        worker.jobs.append(job)
        worker.dealt, worker.update = monotonic(), self.shipper.update
        worker.send(job)

    def turn_away(self) -> None:
        """After a jump to another state, keeps new jobs from queueing behind outdated ones."""
        for worker in self.workers:
            worker.stale = bool(worker.jobs)

    def collect(self, waited: bool) -> list[tuple[Job, Report]]:
        """The jobs finished since the last call. After a wait, it also checks for hangs."""
        self._receive()
        if waited and (now := monotonic()) - self._watched >= PATIENCE:
            # Cap the gap: the whole job may have been suspended, which is not a hang.
            seconds, self._watched = min(now - self._watched, 2 * PATIENCE), now
            for worker in list(self.workers):
                self._watch(worker, seconds)
        while self._again and (worker_with_room := self.free()):
            self.submit(self._again.popleft(), worker_with_room)
        finished, self._finished = self._finished, []
        return finished

    def _report(self, worker: Worker, report: Report) -> None:
        """Records that a worker has finished its oldest job."""
        self._finished.append((worker.jobs.popleft(), report))
        if not worker.jobs:
            worker.stale = False

    # Lost workers

    def _cannot_start(self, worker: Worker, why: str) -> WorkerError:
        return WorkerError(f"Worker {worker.number} cannot start:\n\n{why.rstrip()}")

    def _died(self, worker: Worker, how: str, last_words: str = "") -> None:
        """Replaces a worker that has ended. `how` completes "The worker ...".

        Its job is retried, unless that job or one record has already cost too many workers.
        """
        worker.fate = how
        failed_starts = 0 if worker.ready else worker.failed_starts + 1
        if failed_starts >= _DEATHS_AT_START:
            raise self._cannot_start(worker, f"It {how}, {failed_starts} times.\n\n{last_words}")
        _, item, address = worker.progress()
        where, error = "", None
        if item is None and worker.ready and worker.jobs:
            worker.jobs[0].orphaned += 1
            if (times := worker.jobs[0].orphaned) >= _DEATHS_ON_A_JOB:
                why = "Look at what worker_init, or a module that it imports, leaves running."
                what = f"A worker {how} between records, {times} times in a row. {why}"
                item, error = 0, WorkerError(f"{what}\n\n{last_words}".rstrip())
        elif item is not None and worker.jobs:
            block = block_size(worker.jobs[0].items[item])
            where, accidents = f" {self._on(address, block)}", (*worker.jobs[0].accidents, address)
            # A death in a bulk read has no address. It counts against the record found later.
            times = sum(earlier in (address, None) for earlier in accidents)
            if times >= _DEATHS_ON_A_RECORD or len(accidents) >= _DEATHS_ON_A_JOB:
                advice = "Look at that record, or leave it out with a subset."
                if block:
                    advice = "Look at that block's records, or leave them out with a subset."
                if "SIGKILL" in how or address is None:
                    advice = "If memory ran out, use fewer workers or smaller batches."
                what = f"A worker {how}{where}, which has now cost {len(accidents)} workers."
                error = _gave_up(f"{what} {advice}", address, how, last_words)
        log.warning("Worker %d %s%s. Starting another.", worker.number, how, where)
        self._replace(worker, item, address, error).failed_starts = failed_starts

    def _watch(self, worker: Worker, seconds: float) -> None:
        """Replaces the worker if it has made no progress for the loader's `timeout`."""
        if not worker.ready and not self._warned and monotonic() - worker.born > _SLOW_START:
            self._warned = True
            slow = "Worker %d is still starting after %.0f s. Its imports or worker_init are slow."
            log.warning(slow, worker.number, _SLOW_START)
        if (timeout := self.settings.timeout) is None or not worker.ready:
            return
        ticks, item, address = worker.progress()
        worker.stalled = worker.stalled + seconds if worker.jobs and ticks == worker.ticks else 0.0
        worker.ticks = ticks
        if worker.stalled < timeout:
            return
        worker.fate = f"made no progress for {timeout:g} s"
        block = block_size(worker.jobs[0].items[item or 0])
        what = f"Worker {worker.number} {worker.fate} {self._on(address, block)}."
        error = None
        if address or worker.jobs[0].accidents:  # Otherwise retry record by record, to name one.
            advice = "If that can take so long, raise timeout=. It stood at:"
            error = _gave_up(f"{what} {advice}", address, worker.fate, worker.stack())
        log.warning("%s Starting another.", what)
        self._replace(worker, item or 0, address, error)

    def _on(self, address: Address | None, block: int) -> str:
        """Says what a worker was loading, for a message."""
        if not address:
            return "on a whole batch or window"
        whole = f"the block of {block} records that begins with " if block else ""
        return f"on {whole}{record_at(self.program, address)}"

    def _replace(
        self, worker: Worker, item: int | None, address: Address | None, error: WorkerError | None
    ) -> Worker:
        """Starts a successor, and deals the worker's jobs out again.

        The job in hand is split into single items. The one that the worker was on fails with
        `error` if there is one, and is retried otherwise.
        """
        worker.stop()
        self.meter.restarts += 1
        self.workers[worker.number] = successor = self._start(worker.number)
        jobs = list(worker.jobs)
        if item is not None and jobs:
            jobs[:1] = map(jobs[0].alone, range(len(jobs[0].items)))
            jobs[item].accidents += (address,)
            if error and not self._pass_over(jobs[item], address, worker.fate):
                self._finished.append((jobs.pop(item), Report([Outcome(error=error)])))
        for job in jobs:
            if job.pinned:
                self.submit(job, None)
            else:
                self._again.append(job)
        return successor

    def _pass_over(self, job: Job, address: Address | None, how: str) -> bool:
        """Lets `check` list a deadly record and go on without it.

        Returns False if the job must fail, as it always must in an ordinary run.
        """
        if self.program.strict or address in job.fatal or not (address or job.track == STEPS):
            return False
        job.fatal, job.accidents = (*job.fatal, address), (address,)
        self.meter.tally.findings.append(Accident(job.items[0], address, how))
        return True


def _gave_up(message: str, address: Address | None, fate: str, evidence: str) -> WorkerError:
    """The error for work that is not retried, because it kills or hangs its workers."""
    text = f"{message}\n\n{evidence}".rstrip()
    if address is None:
        return WorkerError(text)
    error = FatalRecord(text)
    error.record, error.fate, error.evidence = address[1], fate, evidence
    return error
