"""Workers for a `FromRequests` pipeline, whose caller says what each of them loads.

This takes the scheduler's place, since there is nothing to plan. The executor is the usual one:
answers arrive in shared buffers, and a worker that dies is replaced and asked again. Each worker
answers its requests in the order sent.
"""

import os
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from functional_loader.errors import LoaderError
from functional_loader.pipeline import FromRequests, Lent, Program
from functional_loader.runtime.executor import PATIENCE, Executor
from functional_loader.runtime.jobs import Job
from functional_loader.runtime.settings import Settings, WorkerInfo
from functional_loader.runtime.shipping import Shipper
from functional_loader.runtime.stats import Meter

_GPU_VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class Ticket:
    """Stands for the answer to one request."""

    done = False

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None:
        self.result, self.error, self.done = result, error, True


class Workers:
    """Processes that answer requests, until `close` or until this object is dropped.

    Args:
        answer: Called in a worker with each request.
        count: How many workers. Their first requests must be sent in the order of their numbers.
        worker_init: Called in each worker as it starts.
        forks: Whether they are forks of this process. Otherwise the functions are pickled.
    """

    def __init__(
        self,
        answer: Callable[[Any, Lent], Any],
        count: int,
        worker_init: Callable[[WorkerInfo], object],
        forks: bool,
    ) -> None:
        # These need POSIX, and the module must import everywhere.
        from functional_loader.runtime.process.forked import ForkedProcesses, Inheritance
        from functional_loader.runtime.process.pool import Processes

        program = Program((FromRequests(answer, name="DataLoader"),))
        gpus = {name: os.environ.get(name) for name in _GPU_VARIABLES}
        settings = Settings(
            program, count, "process", None, None, None, worker_init, gpus, None, lambda _: None
        )
        kind, shipper = (ForkedProcesses, Inheritance) if forks else (Processes, Shipper)
        self._executor = kind(program, settings, Meter({}), shipper(program, worker_init))
        self.close = weakref.finalize(self, _close, self._executor, os.getpid())
        self.is_usable = False
        """False after an error or an interrupt has left the bookkeeping half done."""
        try:
            self._executor.start()
        except BaseException:
            self.close()
            raise
        self.is_usable = True

    def send(self, worker: int, request: Any) -> Ticket:
        ticket = Ticket()
        job = Job(f"worker {worker}", [FromRequests.work(request)], [ticket], {}, pinned=True)
        was_usable, self.is_usable = self.is_usable, False
        self._executor.submit(job, None)
        self.is_usable = was_usable
        return ticket

    def collect(self, waited: bool = False) -> None:
        """Finishes the tickets whose answers have arrived."""
        if not self.is_usable:
            raise LoaderError("These workers were interrupted or have failed. Call iter again.")
        self.is_usable = False
        for job, report in self._executor.collect(waited):
            job.receivers[0].finish(*report.outcomes[0])
        self.is_usable = True

    def wait(self, ticket: Ticket, seconds: float | None) -> bool:
        """Waits for a ticket's answer, and tells whether it came in time."""
        started, waited = monotonic(), False
        while not ticket.done:
            if seconds is not None and monotonic() - started > seconds:
                return False
            if waited:
                self._executor.wait(PATIENCE)
            self.collect(waited)
            waited = True
        return True

    def open(self, ticket: Ticket) -> Any:
        """The answer for a ticket that is done."""
        if ticket.error is not None:
            raise ticket.error
        return self._executor.open(ticket.result)


def _close(executor: Executor, pid: int) -> None:
    if pid == os.getpid():
        executor.close()
