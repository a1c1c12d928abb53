"""The threads on which a process waits for the network.

They are daemon threads, unlike `ThreadPoolExecutor`'s, so a stalled request delays neither Ctrl-C
nor the exit. Once one of a caller's requests has failed, its later ones do not start. Once the
caller has stopped waiting, none is retried.
"""

import contextvars
import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 64
_thread = threading.local()  # On a thread of the pool, `abandoned` is set once the caller has left.
_NOBODY_WAITS = threading.Event()
_NOBODY_WAITS.set()


def concurrently(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`function` of each item, on threads that the process's sources share."""
    # Nested calls run one by one: if all the pool's threads waited on the pool, it would deadlock.
    if len(items) < 2 or hasattr(_thread, "abandoned"):
        return [function(item) for item in items]
    return _pool(os.getpid()).run([functools.partial(function, item) for item in items])


def interruptibly(action: Callable[[], R]) -> R:
    """Runs compiled code on another thread, so that Ctrl-C can still stop the main thread."""
    if threading.current_thread() is not threading.main_thread():
        return action()
    return _pool(os.getpid()).run([action])[0]


def start(action: Callable[[], R]) -> Future[R]:
    """Runs `action` in the background, unless it is cancelled first. It is never retried."""
    return _pool(os.getpid()).start(action)


def pause(seconds: float) -> None:
    """Sleeps before another try, or raises if nobody waits for the result any more."""
    if not hasattr(_thread, "abandoned"):
        time.sleep(seconds)
    elif _thread.abandoned.wait(seconds):
        raise CancelledError


class _Job(Generic[R]):
    """One caller's actions. It gets all their results, or the first error in their order."""

    def __init__(self, count: int) -> None:
        self.abandoned = threading.Event()
        self._results: dict[int, R] = {}
        self._error: BaseException | None = None
        self._failed = count  # The first action that has failed. Later ones are not needed.
        self._pending = 0  # The first action that has not succeeded.
        self._lock, self._decided = threading.Lock(), threading.Event()

    def perform(self, row: int, action: Callable[[], R]) -> None:
        _thread.abandoned = self.abandoned
        if row > self._failed or self.abandoned.is_set():
            return
        try:
            self._results[row] = action()
        except BaseException as error:
            with self._lock:
                if row < self._failed:
                    self._failed, self._error = row, error
        with self._lock:
            while self._pending in self._results:
                self._pending += 1
            if self._pending == self._failed:
                self._decided.set()

    def results(self) -> list[R]:
        """Waits for the outcome. The caller is woken once, which costs less than for each."""
        self._decided.wait()
        if self._error is not None:
            raise self._error
        return [self._results[row] for row in range(self._pending)]


def _perform_once(future: Future[R], action: Callable[[], R]) -> None:
    _thread.abandoned = _NOBODY_WAITS
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)


class _Pool:
    """Up to `CONCURRENCY` daemon threads, started as they are needed."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._threads, self._unfinished, self._lock = 0, 0, threading.Lock()

    def run(self, actions: Sequence[Callable[[], R]]) -> list[R]:
        job: _Job[R] = _Job(len(actions))
        try:
            self._grow(len(actions))
            for row, action in enumerate(actions):
                context = contextvars.copy_context()  # It holds the manifest that is in use.
                self._tasks.put(functools.partial(context.run, job.perform, row, action))
            return job.results()
        finally:
            job.abandoned.set()

    def start(self, action: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        self._grow(1)
        self._tasks.put(functools.partial(_perform_once, future, action))
        return future

    def _grow(self, added: int) -> None:
        """Counts the tasks that are about to be queued, and starts threads for them."""
        with self._lock:
            self._unfinished += added
            while self._threads < min(self._unfinished, CONCURRENCY):
                name = "functional_loader.read"
                threading.Thread(target=self._serve, name=name, daemon=True).start()
                self._threads += 1

    def _serve(self) -> None:
        while True:
            self._tasks.get()()
            with self._lock:
                self._unfinished -= 1


@functools.cache
def _pool(process: int) -> _Pool:
    """A forked child has none of its parent's threads, so it gets a pool of its own."""
    return _Pool()
