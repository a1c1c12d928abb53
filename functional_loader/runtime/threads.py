"""The thread executor.

Nothing is pickled or copied, so it suits pipelines that cannot be pickled. Only code that releases
the GIL runs in parallel.

Threads share their random generators with each other and with the trainer, so they never seed one.
A job's result counts only if no generator moved while it ran. Otherwise the job is done again once
the trainer waits for a batch. If a generator moves even then, the pipeline itself draws, and the
loader goes on inline, where draws can be seeded.
"""

import gc
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from types import FunctionType, ModuleType
from typing import TypeVar

from functional_loader.errors import WorkerError
from functional_loader.pipeline import Program
from functional_loader.runtime import jobs
from functional_loader.runtime.executor import Executor, MustRunInline, Worker
from functional_loader.runtime.jobs import Job, Progress, Report

T = TypeVar("T")

_PARTS_TRIED, _OBJECTS_TRIED = 32, 2000


def size_of(result: object) -> float:
    """Estimates the bytes that a result holds, for `memory_limit`.

    It follows references. Of a long container it measures a few items, and scales them up.
    """
    size, seen, waiting = 0.0, set[int](), deque([(result, 1.0)])
    while waiting and len(seen) < _OBJECTS_TRIED:
        value, weight = waiting.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if (own := _buffer_bytes(value)) is None:
            own, parts = sys.getsizeof(value), gc.get_referents(value)
            tried = parts[:: len(parts) // _PARTS_TRIED or 1]
            waiting += ((part, weight * len(parts) / len(tried)) for part in tried)
        size += weight * own
    return size


def _buffer_bytes(value: object) -> int | None:
    """For arrays, tensors and Pillow images, whose memory `sys.getsizeof` may not see."""
    if hasattr(type(value), "nbytes"):
        return int(getattr(value, "nbytes", 0))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return int(value.width * value.height * len(value.getbands()))
    return None


_GRACE = 0.5


class Threads(Executor):
    """Workers that are threads. They leave their answers in `news`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.news: deque[tuple[_Thread, Report | MustRunInline | str | None]] = deque()
        self.bell = threading.Lock()
        """Unlocked when there is news. Unlike an Event, Ctrl-C cannot leave it half set."""
        self.steps_left = 0
        """How often the trainer has left a step, and so had the chance to draw."""
        self.paused: deque[_Thread] = deque()
        """The workers that will do their job again when the trainer next waits."""

    def during_step(self, step: Callable[[], T]) -> T:
        before = self.program.draws.snapshot()
        try:
            return step()
        except MustRunInline:
            self._end_threads(self.settings.timeout)
            before.restore(before.moved())
            raise
        finally:
            self.steps_left += 1

    def _start(self, number: int) -> Worker:
        return _Thread(number, self)

    def wait(self, seconds: float) -> None:
        while self.paused:
            self.paused[0].resume.put(self.steps_left)
            self.paused.popleft()
        if not self.news:
            self.bell.acquire(timeout=seconds)

    def _receive(self) -> None:
        while self.news:
            worker, news = self.news.popleft()
            if worker.stopped:
                continue
            if isinstance(news, MustRunInline):
                raise news
            if isinstance(news, str):
                raise self._cannot_start(worker, news)
            if news is None:
                worker.ready = True
            else:
                self._report(worker, news)

    def close(self) -> None:
        self._end_threads(_GRACE)

    def _end_threads(self, seconds: float | None) -> None:
        """Stops the workers, and waits for the jobs in hand: without limit if `seconds` is None."""
        threads = [worker.thread for worker in self.workers if isinstance(worker, _Thread)]
        super().close()
        deadline = monotonic() + (seconds or 0)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(None if seconds is None else max(deadline - monotonic(), 0))


class _Thread(Worker):
    """One worker thread, with a queue of jobs."""

    def __init__(self, number: int, executor: Threads) -> None:
        super().__init__(number)
        self._executor, self._workspace, self.stopped = executor, jobs.WorkerWorkspace(), False
        self._inbox: SimpleQueue[tuple[Job, Program] | None] = SimpleQueue()
        self._workspace.shares_generators = True
        self._workspace.memory_limit = executor.settings.memory_limit
        self.resume: SimpleQueue[int | None] = SimpleQueue()
        """Ends a pause: with the executor's `steps_left`, or None if the worker is stopped."""
        name = f"functional_loader worker {number}"
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        try:
            self.thread.start()
        except RuntimeError as error:
            raise WorkerError(
                f"Cannot get a thread for worker {number}: {error}. Raise the limit on processes "
                "(ulimit -u, or pids.max), or use fewer workers."
            ) from None

    def send(self, job: Job) -> None:
        self._inbox.put((job, self._executor.program))

    def progress(self) -> Progress:
        return jobs.progress_of(self._workspace.words)

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def stop(self) -> None:
        """A thread cannot be killed. One that hangs is left behind, and ends if its call does."""
        self.stopped = True
        self._inbox.put(None)
        self.resume.put(None)

    def _serve(self) -> None:
        settings = self._executor.settings
        try:
            if settings.worker_init:
                settings.worker_init(settings.info(self.number))
        except BaseException:
            self._tell(traceback.format_exc())
            return
        self._tell(None)
        while (sent := self._inbox.get()) and not self.stopped:
            self._tell(self._do_without_draws(*sent))
            del sent

    def _do_without_draws(self, job: Job, program: Program) -> Report | MustRunInline:
        """Does the job until no generator moves meanwhile, or the job has clearly moved one."""
        executor, draws = self._executor, program.draws
        resumed_at = None
        while True:
            before, count = draws.snapshot(), draws.count_generators()
            report = self._do(job, program)
            if count != draws.count_generators():
                continue  # The snapshot lacks a generator that the job may have drawn from.
            if self.stopped or not before.moved():
                return report
            if resumed_at == executor.steps_left:
                return MustRunInline()
            del report
            executor.paused.append(self)
            self._ring()
            resumed_at = self.resume.get()
            if self.stopped:
                return Report([])

    def _do(self, job: Job, program: Program) -> Report:
        self._workspace.careful, self._workspace.fatal = bool(job.accidents), job.fatal
        report = jobs.perform(program, job.items, job.inputs, self._workspace, lambda r: r)
        with suppress(Exception):  # The size only steers prefetching, and any object may be here.
            return report._replace(size=int(size_of(report.outcomes[0].result)) * len(job.items))
        return report

    def _tell(self, news: Report | MustRunInline | str | None) -> None:
        """Posts a report, a traceback from `worker_init`, or `None` for being ready."""
        self._executor.news.append((self, news))
        self._ring()

    def _ring(self) -> None:
        with suppress(RuntimeError):  # It has been rung already.
            self._executor.bell.release()
