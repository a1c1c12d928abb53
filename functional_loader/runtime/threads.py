"""The thread executor.

Nothing is pickled or copied, so it suits pipelines that cannot be pickled. Only code that releases
the GIL runs in parallel.
"""

import gc
import sys
import threading
import traceback
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from types import FunctionType, ModuleType

from functional_loader.errors import WorkerError
from functional_loader.runtime import jobs
from functional_loader.runtime.executor import Executor, Worker
from functional_loader.runtime.jobs import Job, Progress, Report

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
        self.news: deque[tuple[_Thread, Report | str | None]] = deque()
        self.bell = threading.Lock()
        """Unlocked when there is news. Unlike an Event, Ctrl-C cannot leave it half set."""

    def _start(self, number: int) -> Worker:
        return _Thread(number, self)

    def wait(self, seconds: float) -> None:
        if not self.news:
            self.bell.acquire(timeout=seconds)

    def _receive(self) -> None:
        while self.news:
            worker, news = self.news.popleft()
            if worker.stopped:
                continue
            if isinstance(news, str):
                raise self._cannot_start(worker, news)
            if news is None:
                worker.ready = True
            else:
                self._report(worker, news)

    def close(self) -> None:
        threads = [worker.thread for worker in self.workers if isinstance(worker, _Thread)]
        super().close()
        deadline = monotonic() + _GRACE
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(deadline - monotonic(), 0))


class _Thread(Worker):
    """One worker thread, with a queue of jobs."""

    def __init__(self, number: int, executor: Threads) -> None:
        super().__init__(number)
        self._executor, self._workspace, self.stopped = executor, jobs.WorkerWorkspace(), False
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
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
        self._inbox.put(job)

    def progress(self) -> Progress:
        return jobs.progress_of(self._workspace.words)

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def stop(self) -> None:
        """A thread cannot be killed. One that hangs is left behind, and ends if its call does."""
        self.stopped = True
        self._inbox.put(None)

    def _serve(self) -> None:
        settings = self._executor.settings
        try:
            if settings.worker_init:
                settings.worker_init(settings.info(self.number))
        except BaseException:
            self._tell(traceback.format_exc())
            return
        self._tell(None)
        while (job := self._inbox.get()) and not self.stopped:
            self._tell(self._do(job))
            del job

    def _do(self, job: Job) -> Report:
        self._workspace.careful, self._workspace.fatal = bool(job.accidents), job.fatal
        program = self._executor.program
        report = jobs.perform(program, job.items, job.inputs, self._workspace, lambda r: r)
        with suppress(Exception):  # The size only steers prefetching, and any object may be here.
            return report._replace(size=int(size_of(report.outcomes[0].result)) * len(job.items))
        return report

    def _tell(self, news: Report | str | None) -> None:
        """Posts a report, a traceback from `worker_init`, or `None` for being ready."""
        self._executor.news.append((self, news))
        with suppress(RuntimeError):  # It has been rung already.
            self._executor.bell.release()
