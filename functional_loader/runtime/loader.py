"""`Loader`: a pipeline's steps, computed ahead of time.

This module owns the workers' lifetime. It starts them, restarts them after an interrupt or a fork,
and ends them when the loader is closed or dropped. Which steps they compute is up to `scheduler`.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any, Literal, NoReturn, Self, TypeVar, overload

from functional_loader._util.extras import keeping_interrupts
from functional_loader.errors import LoaderError, PipelineError, WorkerError
from functional_loader.pipeline import (
    Handover,
    Horizon,
    Inline,
    Pipeline,
    Program,
    Step,
    Tally,
    hand_over,
    iterate,
    log,
    program_of,
)
from functional_loader.runtime import capacity, environment
from functional_loader.runtime.executor import Executor, MustRunInline
from functional_loader.runtime.read_ahead import DEPTH
from functional_loader.runtime.scheduler import Scheduler
from functional_loader.runtime.settings import Settings, WorkerInfo
from functional_loader.runtime.shipping import Shipper, user_checksum
from functional_loader.runtime.stats import Meter
from functional_loader.state import State

T = TypeVar("T")

_EXECUTORS = {
    "process": ("process.pool", "Processes"),
    "thread": ("threads", "Threads"),
    "ray": ("ray.actors", "Actors"),
}
"""Each is imported on first use, since it needs what may be missing: POSIX, or Ray."""

_GOING_INLINE = (
    "The pipeline draws from a random generator that threads share, so it runs inline from now on, "
    'with the same batches. To keep the workers, use executor="process", or draw in a random_map.'
)


class Loader:
    """Gives the same bytes as `Pipeline.step`, from workers that run ahead of the caller.

    No argument changes a batch. The workers start at once and last until `close`, until the
    loader is dropped, or until the program ends.

    Args:
        pipeline: What to load.
        workers: How many, or 0 to load in the calling thread. `"auto"` takes this rank's part of
            the cores (on Ray, the cluster's), up to 32, and 0 for array sources with no user
            function.
        executor: `"process"`, `"thread"` or `"ray"`. By default processes, and threads on Windows.
        prefetch: The most batches to compute ahead. By default two for each worker, and more
            where they are cheap or one is slow.
        memory_limit: Bytes of shared buffers to stay within. By default a quarter of this rank's
            part of the memory.
        timeout: Seconds that a worker may spend on one record before the step fails.
        worker_init: Called with a `WorkerInfo` in each worker as it starts. Never called inline.
        worker_env: Environment variables for the workers. `None` unsets one.
        ray_options: Options for each Ray actor, such as `num_cpus` or `runtime_env`.

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(6)).map(lambda n: n * n).batch(3)
        >>> with fl.Loader(pipeline, workers=2) as loader:
        ...     [batch.tolist() for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
        [[0, 1, 4], [9, 16, 25]]
    """

    def __init__(
        self,
        pipeline: Pipeline,
        workers: int | Literal["auto"] = "auto",
        executor: Literal["process", "thread", "ray"] | None = None,
        *,
        prefetch: int | None = None,
        memory_limit: int | None = None,
        timeout: float | None = None,
        worker_init: Callable[[WorkerInfo], object] | None = None,
        worker_env: Mapping[str, str | None] | None = None,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._program = program_of(pipeline, "Loader")
        given = prefetch, memory_limit, timeout, worker_init, worker_env, ray_options
        self._arguments = workers, executor, *given
        self._settings = self._configure(self._program)
        self._places: deque[tuple[int, int, int]] = deque(maxlen=DEPTH + 1)
        """Where the latest steps have led. An adapter's caller may be a few steps behind."""
        self._meter, self._closed = Meter(self._program.profiles), False
        self._shipper = Shipper(self._program, worker_init)
        self._checksum: object = None
        self._source_lengths: list[int] = []
        self._begin_in_this_process()
        if self._settings.workers and not environment.unpacking:
            self._restart()

    def _configure(self, program: Program) -> Settings:
        return Settings(program, *self._arguments, _ray_room)

    def _begin_in_this_process(self) -> None:
        """Sets up what a forked child must not share with its parent."""
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._inline = Inline(self._program, self._settings.memory_limit // 4)
        self._inline.workspace.memory_limit = self._settings.memory_limit
        # Without worker processes, open streams belong to the pipeline and outlive the loader.
        self._pause_streams = weakref.finalize(self, self._inline.pause_streams)
        self._scheduler: Scheduler | None = None
        self._running: weakref.finalize[Any, Any] | None = None
        self._busy, self._caller = False, 0

    def _restart(self) -> Scheduler:
        """Ends any running workers, and starts new ones under a new scheduler."""
        if environment.unpacking:
            raise WorkerError(
                "A module steps a loader as it is imported, and each worker imports that module. "
                'Move the loop into a function, or under `if __name__ == "__main__":`.'
            )
        self._stop()
        module, name = _EXECUTORS[self._settings.executor]
        kind = getattr(import_module(f"{__package__}.{module}"), name)
        executor = kind(self._program, self._settings, self._meter, self._shipper)
        self._running = weakref.finalize(self, _abandon, executor, self._pid, weakref.ref(self))
        try:
            with keeping_interrupts():  # Pickling the pipeline may import libraries.
                executor.start()
        except BaseException:
            self._stop()
            raise
        self._scheduler = scheduler = Scheduler(self._program, executor)
        scheduler.closed = self._closed
        return scheduler

    def _stop(self) -> None:
        """Ends the workers, if there are any."""
        self._scheduler = None
        if self._running and (finalizer := self._running.peek()):
            _, _, (executor, *_), _ = finalizer
            executor.close()
            self._running.detach()
        if self._closed:
            self._shipper.clear()
            self._pause_streams()

    def step(self, state: State) -> tuple[Any, State]:
        """The batch that `state` stands for, and the state after it. Any state will do at any time.

        Raises:
            StateError: The state is corrupt or belongs to another pipeline.
            SampleError: A record of this batch failed. The state can be used again.
            WorkerError: A worker cannot start, hung, or died three times on one record.
        """
        batch, step = self._step(state)
        return batch, step.after

    def iterate(
        self, state: State, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[tuple[Any, State]]:
        """Yields each batch with the state after it, as `Pipeline.iterate` does."""
        return iterate(self._program, self._step, state, epochs, steps)

    @overload
    def switch(self, pipeline: Pipeline) -> None: ...

    @overload
    def switch(self, pipeline: Pipeline, state: State) -> State: ...

    def switch(self, pipeline: Pipeline, state: State | None = None) -> State | None:
        """Goes on with another pipeline, on the same workers. Call it on all hosts at one step.

        Open windows, blocks and streams are kept where the stages that make them are the same, and
        a window whose rows get another length is only laid out again. Prefetched batches are
        dropped. The workers are replaced only if the pipeline brings over 16 MB of new data, or new
        functions beside a `worker_init`. They do not see edits to objects that they have already.

        Args:
            pipeline: What the next steps load.
            state: The state to go on from. Give it where it may not fit, as with a new row length.

        Returns:
            `pipeline.adopt(state)`, if there is a state.

        Raises:
            StateMismatch: The state cannot go on exactly. The loader keeps its pipeline.
        """
        return self._switch(pipeline, pipeline, state)

    def _switch(self, given: Pipeline, own: Pipeline, state: State | None) -> State | None:
        """As `switch`, where this host loads `own`, which is its share of `given`."""
        adopting, program = program_of(given, "switch"), program_of(own, "switch")
        if self._pid != os.getpid():
            self._begin_in_this_process()
        with self._lock:
            self._check_usable("switch")
            previous = self._program
            handover = self._while_busy(self._move_to, program)
            if handover.is_whole:
                for variant in adopting.variants():
                    variant.vouched = tuple(self._places)
            try:
                return None if state is None else given.adopt(state)
            except LoaderError:
                self._while_busy(self._move_to, previous)
                raise

    def _move_to(self, program: Program) -> Handover:
        settings, stages = self._settings, self._program.stages_by_id.values()
        if not settings.workers and not any(stage.runs_user_code for stage in stages):
            settings = self._configure(program)  # With "auto", the new one may need workers.
        with keeping_interrupts():
            handover, workers_go_on = self._shipper.switch(program)
        hand_over(self._program, program, handover.kept)
        self._program, self._source_lengths = program, []
        self._meter.follow(program.profiles)
        self._inline.switch(program, handover.kept, handover.repacked)
        if self._checksum is not None and not handover.has_same_code:
            self._checksum = user_checksum(program)
        if settings.workers != self._settings.workers or not workers_go_on:
            self._settings = settings
            self._stop()
        elif self._scheduler and self._scheduler.consistent:
            self._scheduler.switch(program, handover)
        return handover

    def reweigh(self, state: State, weights: Mapping[str, float] | None) -> State:
        """As `Pipeline.reweigh`, for the pipeline that the loader has now."""
        return self._program.reweigh(state, weights)

    def _check_usable(self, verb: str) -> None:
        if self._closed:
            raise LoaderError("This loader is closed. Make a new one.")
        if self._busy:
            raise LoaderError(f"A signal handler cannot {verb} the loader that it interrupted.")

    def _step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        """As `step`, but gives the whole planned `Step`. Nothing past `horizon` is loaded."""
        started, meter = perf_counter(), self._meter
        if self._pid != os.getpid():  # A forked child starts workers of its own.
            self._begin_in_this_process()
        with self._lock:
            self._check_usable("step")
            self._caller = threading.get_ident()
            batch, step = self._while_busy(self._take, state, horizon)
            meter.began, meter.ended = meter.began or started, perf_counter()
            meter.waited += meter.ended - started
            self._places.append((step.after.seed, step.after.epoch, step.after.cursor))
            meter.steps += 1
            meter.samples += step.rows
        return batch, step

    def _take(self, state: State, horizon: Horizon | None) -> tuple[Any, Step]:
        """Takes the step from the scheduler or, without workers, computes it inline."""
        if not self._meter.steps and self._settings.ranks != capacity.ranks():
            # Lightning launches the other ranks within `fit`, after a script has made its loaders.
            before, self._settings = self._settings.workers, self._configure(self._program)
            if self._settings.workers != before:
                self._stop()
        if self._settings.workers:
            scheduler = self._scheduler
            if scheduler is None or not scheduler.consistent:
                scheduler = self._restart()
            try:
                return scheduler.executor.during_step(partial(scheduler.step, state, horizon))
            except MustRunInline:
                log.warning(_GOING_INLINE)
                self._settings.workers = 0
                self._stop()
        taken = self._inline.step(state)
        self._tally()
        return taken

    def _while_busy(self, action: Callable[..., T], *arguments: Any) -> T:
        """Runs `action`, and then stops the workers if the loader was closed meanwhile.

        A signal handler may call `close` in the middle of `action`, where stopping them is unsafe.
        """
        try:
            self._busy = True
            return action(*arguments)
        finally:
            self._busy = False
            if self._closed:
                self._stop()

    def _follow_edits(self) -> bool:
        """Replaces the workers if the user's objects in the pipeline changed since the last call.

        Workers hold copies of datasets and transforms, and have loaded batches ahead with them.
        torch programs edit such objects between epochs, so the torch loader calls this as each
        epoch begins. Returns whether anything had changed.
        """
        lengths = [len(source) for source in self._program.sources]
        self._source_lengths = self._source_lengths or lengths
        if lengths != self._source_lengths:
            raise PipelineError(
                "A dataset has changed its length since its loader was made. Make a new pipeline "
                "and loader, and go on from pipeline.adopt(loader.state)."
            )
        if not self._settings.workers:
            return False
        before, self._checksum = self._checksum, user_checksum(self._program)
        if before is None or before == self._checksum:
            return False
        with self._lock:
            self._while_busy(self._stop)
            self._shipper.forget_pipeline()
        return True

    def _tally(self) -> Tally:
        """All that loading has reported so far, in steps that failed too. For the tools."""
        if (workspace := self._inline.workspace).tally:
            self._meter.add(0.0, workspace.tally)
            workspace.tally = Tally()
        return self._meter.tally

    def _ready(self, state: State) -> bool:
        """Whether `_step(state)` would return without waiting. For adapters that run ahead."""
        if self._pid == os.getpid():
            with self._lock, suppress(LoaderError):  # The step that is asked for will raise it.
                if (scheduler := self._scheduler) and scheduler.consistent and not self._busy:
                    return self._while_busy(scheduler.ready, state)
        return False

    def stats(self) -> dict[str, float]:
        """Figures from the first step to the latest, as a flat dict that prints as a table.

        | key | meaning |
        |---|---|
        | `steps`, `samples`, `seconds`, `samples_per_second` | What this host was given |
        | `wait_share` | The part of that time that the caller spent in `step` |
        | `workers`, `worker_busy_share` | How many, and the part of their time spent loading |
        | `buffer_bytes` | Shared memory now taken for batches, windows and blocks |
        | `restarts` | Workers that were replaced |
        | `replaced`, `skipped` | Records that `on_error` passed over, in prefetched batches too |
        | `profile/<label>/...` | `measurements`, and their `mean_seconds`, `last_seconds` and `max_seconds` |
        """  # noqa: E501
        scheduler = self._scheduler
        taken = scheduler.executor.buffer_bytes if scheduler else 0
        return self._meter.stats(self._settings.workers, taken)

    def close(self) -> None:
        """Ends the workers, from any thread or handler. The caller's batches stay as they are."""
        self._closed = True
        if self._running is None or self._pid != os.getpid():
            self._pause_streams()
            return
        if scheduler := self._scheduler:
            scheduler.closed = True  # Wakes a step that is waiting.
        with self._lock:
            if not self._busy:
                self._while_busy(self._stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> NoReturn:
        raise TypeError("A loader has no place of its own: use loader.iterate(pipeline.init()).")

    def __reduce__(self) -> NoReturn:
        raise TypeError("A loader cannot be pickled. Save its state, or send its pipeline.")

    def __repr__(self) -> str:
        settings, closed = self._settings, ", closed" if self._closed else ""
        return f"Loader(workers={settings.workers}, executor={settings.executor!r}{closed})"


def _ray_room(options: Mapping[str, Any]) -> int | None:
    from functional_loader.runtime.ray.cluster import Cluster

    return Cluster(options, {}).room()


def _abandon(executor: Executor, pid: int, reference: "weakref.ref[Loader]") -> None:
    """Ends the workers of a loader that was dropped, or that is still open at exit."""
    if pid != os.getpid():
        return
    if loader := reference():
        # A daemon thread that still steps would print an error. Its workers end with this process.
        if loader._caller in sys._current_frames().keys() - {threading.get_ident()}:
            return
        # A generator may call `close` later still, when modules such as `os` are gone.
        loader._closed, loader._running = True, None
    executor.close()
