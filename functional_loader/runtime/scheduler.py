"""Prefetches steps, on the guess that each state will be followed by the next.

The scheduler plans steps exactly as `Pipeline.step` would, queues them, and sends their work to an
executor. If the caller asks for a state that is not in the queue, the queue is dropped and planning
starts again from that state. The windows of the dropped steps are kept, since new weights or a
switch to another pipeline leave most of them valid.

It has no thread. Each worker already holds its next job, and the scheduler moves on only during a
call of `step`. So a trainer that holds the GIL cannot starve the workers.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from math import inf
from time import monotonic
from typing import Any

from functional_loader.errors import LoaderError, SampleError
from functional_loader.pipeline import (
    Entry,
    Handover,
    Horizon,
    Planning,
    Program,
    ResultCache,
    Step,
    Task,
    log,
    windows_among,
)
from functional_loader.runtime.executor import PATIENCE, Executor
from functional_loader.runtime.jobs import STEPS, Job, ResultLost
from functional_loader.runtime.pace import Pace
from functional_loader.runtime.read_ahead import DEPTH
from functional_loader.state import State


class Pending:
    """A step between its planning and its hand-over to the caller.

    Attributes:
        state: The state that it was planned from.
        step: The plan, or `None` if planning failed.
        task: What a worker is sent to load it.
        inputs: The tasks, such as windows and blocks, whose results it needs.
        windows: The windows among them, which it holds until the caller is past this step.
        started: Whether it has been sent to a worker.
        done: Whether it has its `result` or `error`, or is no longer wanted.
        opened: Whether `result` has been unpickled into a batch.
    """

    __slots__ = (
        *("done", "error", "inputs", "opened", "result", "started", "state", "step", "task"),
        "windows",
    )

    def __init__(self, state: State, step: Any, inputs: list[Entry]) -> None:
        self.state, self.step, self.task, self.inputs = state, step, step and step.work, inputs
        self.started = self.done = self.opened = False
        self.windows = windows_among(inputs) if inputs else inputs

    def share(self, portions: list[Task]) -> None:
        """Has these tasks load its samples, or none if the list is empty. It needs no others."""
        self.inputs = [Entry(portion, []) for portion in portions]
        self.task = self.task._replace(portions=tuple(portion.key for portion in portions))

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None:
        """Takes the worker's answer."""
        is_outside_stages = isinstance(error, SampleError) and error.stage is None
        if is_outside_stages and self.task and self.task.portions and not self.started:
            # A portion most likely could not pickle a sample. A whole step pickles none.
            self.share([])
            return
        self.result, self.error, self.inputs, self.done = result, error, [], True


_NO_HORIZON = Horizon()
_LOSSES_IN_A_STEP = 5
"""How often one step is planned again because a machine was lost with its inputs."""


class Scheduler:
    """Keeps a queue of planned steps, and keeps the executor's workers busy with them."""

    consistent = True
    """False while a step is updating the queues, so an interrupted scheduler is replaced."""
    closed = False

    def __init__(self, program: Program, executor: Executor) -> None:
        self._program, self.executor, self._pace = program, executor, Pace(executor.settings)
        self._cache = self._new_cache()
        # Whether a step has raised since the cache was made, which may then hold the failure.
        self._failed = False
        self._queue: deque[Pending] = deque()
        # The queued steps that no worker has been sent yet.
        self._unsent: list[Pending] = []
        # The state to plan next, its plan if that has begun, and the tasks that it waits for.
        self._next: State | None = None
        self._plan: Planning[Step] | None = None
        self._awaited: list[Entry] = []
        # An ordered set of the tasks that hold up some step or task.
        self._missing: dict[Entry, None] = {}
        # The caller's horizon: the first epoch that it does not want, and its remaining steps.
        self._end_epoch: int | None = None
        self._steps_left: int | None = None
        # The state that the caller was given last. See `_expect_steering`.
        self._handed: State | None = None
        self._since_steered = self._steered_every = 0
        self._divides_steps = program.can_divide_steps
        # For each of the next steps to plan, the sizes of its portions. See `Pace.opening`.
        self._opening: list[list[int]] = []
        # The adapters take steps before their caller does, and may have to take them again.
        self._recent: deque[list[Entry]] = deque(maxlen=DEPTH)

    def _new_cache(self) -> ResultCache:
        return ResultCache(self._pace.tasks_ahead, self.executor.settings.fetch_room)

    def step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        """The batch and the plan for `state`. It waits only if they are not prefetched."""
        if not isinstance(state, State):
            self._program.check(state)  # Raises, with advice.
        self.consistent = False
        queue = self._queue
        self._end_epoch, self._steps_left = horizon or _NO_HORIZON
        self._expect_steering(state)
        if not queue or queue[0].state is not state:
            self._seek(state)
        if not (queue and queue[0].done):
            self._await_first()
        if queue[0].error is not None:
            self._recompute_lost(state)
        first = queue.popleft()
        if self._steps_left:
            self._steps_left -= 1
        if len(queue) + self._pace.refill <= self._pace.depth or self._unsent:
            self._advance()
            # Unpickling the next few together is faster than one in each call.
            for pending in first, *islice(queue, self._pace.refill - 1):
                self._open(pending)
        self._open(first)
        if first.error is not None:
            self._failed = self.consistent = True
            raise first.error
        self._recent.append(first.windows)
        self._handed, self.consistent = first.step.after, True
        return first.result, first.step

    def switch(self, program: Program, handover: Handover) -> None:
        """Drops the prefetched steps, and goes on with another program."""
        self.consistent = False
        self._cache.jump(self._drop_steps_before(None))
        self._cache.switch(handover.kept, handover.repacked)
        self._program = self.executor.program = program
        self._divides_steps = program.can_divide_steps
        self._next, self._plan, self._awaited, self._handed = None, None, [], None
        self._unsent, self._missing, self._opening = [], {}, []
        self._recent.clear()
        if self._since_steered:  # As after new weights, we expect the same interval again.
            self._since_steered, self._steered_every = 0, self._since_steered
        self.consistent = True

    def _expect_steering(self, state: State) -> None:
        """Stops prefetching at the step where the caller is likely to `reweigh` again.

        A reweighed state has the cursor of the one that we returned, but differs from it. Steps
        that were prefetched past it are wasted, so we expect the same interval next time.
        """
        last = self._handed
        if last is not state and last and state.cursor == last.cursor and state != last:
            self._since_steered, self._steered_every = 0, self._since_steered
        left = self._steered_every - self._since_steered
        if left > 0:
            self._steps_left = min(self._steps_left or left, left)
        self._since_steered += 1

    def _open(self, pending: Pending) -> None:
        """Unpickles a finished step's batch, once."""
        if pending.done and not pending.opened and pending.error is None:
            pending.opened = True
            try:
                pending.result = self.executor.open(pending.result)
            except LoaderError as error:
                pending.error = error

    def ready(self, state: State) -> bool:
        """Whether `step(state)` would return without waiting."""
        queue = self._queue
        if not (queue and queue[0].done):
            self.consistent = False
            self._advance()
            self.consistent = True
        return bool(queue) and queue[0].done and queue[0].state == state

    def _seek(self, state: State) -> None:
        """Drops the queued steps before `state`. If it is not queued, plans from there."""
        dropped = self._drop_steps_before(state)
        if self._queue or (self._next is not None and self._next == state):
            return
        self._cache.jump(dropped)
        if self._failed:  # A retry may succeed, so it must not find the failure in the cache.
            self._cache, self._failed = self._new_cache(), False
            self._recent.clear()
        self._next, self._plan, self._awaited = state, None, []
        self.executor.turn_away()

    def _drop_steps_before(self, state: State | None) -> list[Entry]:
        """Returns the windows of the dropped steps, and of the last few that were handed over."""
        queue, windows = self._queue, list(chain(*self._recent))
        while queue and queue[0].state != state:
            dropped = queue.popleft()
            windows += dropped.windows
            dropped.done, dropped.windows = True, []
        return windows

    def _recompute_lost(self, state: State) -> None:
        """Starts afresh from `state`, as a resume would, if the first step lacks an input."""
        queue = self._queue
        for _ in range(_LOSSES_IN_A_STEP):
            if not isinstance(queue[0].error, ResultLost):
                return
            log.warning("A window or a block was lost with its node. Computing it again.")
            while queue:
                queue.popleft().done = True
            self._next, self._failed = None, True
            self._seek(state)
            self._await_first()

    def _await_first(self) -> None:
        """Waits for the first step in the queue, and keeps the workers busy meanwhile."""
        queue, pace, waited, started = self._queue, self._pace, False, monotonic()
        while True:
            self._advance(blocked=True, waited=waited)
            if queue and queue[0].done:
                return
            self._run_on(pace.deep if monotonic() - started < PATIENCE else pace.deepest)
            waited = True
            self.consistent = True  # An interrupt during the sleep leaves the queues intact.
            self.executor.wait(PATIENCE)
            if self.closed:
                raise LoaderError("The loader was closed while it waited for a batch.")
            self.consistent = False

    def _advance(self, blocked: bool = False, waited: bool = False) -> None:
        """Collects finished jobs, plans more steps, and sends what can start.

        `blocked` says that the caller is waiting for a batch, and `waited` that it has slept.
        """
        executor, pace, queue = self.executor, self._pace, self._queue
        for job, report in executor.collect(waited):
            for receiver, outcome in zip(job.receivers, report.outcomes, strict=True):
                receiver.finish(*outcome)
            pace.learn(job, report)
            executor.meter.add(report.seconds, report.tally)

        if blocked and not queue and self._divides_steps:
            self._opening = pace.opening()
        # Plan whole jobs of `run` steps. A step that the caller waits for is not a prefetched one.
        run = pace.runs[STEPS]
        room = pace.depth + int(blocked) - len(queue)
        self._plan_more(room - room % run if queue else room, needed=blocked and not queue)
        self._send()

    def _run_on(self, depth: int) -> None:
        """Plans up to `depth` steps ahead, so that one slow batch does not idle all workers."""
        while 0 < len(self._queue) < depth:
            worker = self.executor.free()
            count = min(self._pace.runs[STEPS], depth + 1 - len(self._queue))
            if worker is None or worker.jobs or self._unsent or not self._plan_more(count):
                break
            self._send()

    def _plan_more(self, count: int, needed: bool = False) -> bool:
        """Plans up to `count` steps, as far as the tasks done so far allow. True if it did any.

        With `needed`, the caller is waiting, so one step is planned even past the horizon.
        """
        queue, left, end_epoch = self._queue, self._steps_left, self._end_epoch
        before = len(queue)
        stop = before + count
        if left is not None:
            stop = max(min(stop, left), 1 if needed else 0)
        while len(queue) < stop and (state := self._next) is not None:
            if self._plan is None:
                is_past_end = end_epoch is not None and state.epoch >= end_epoch
                if is_past_end and (queue or not needed):
                    break
                further = inf if end_epoch is None else end_epoch - state.epoch - 1
                self._cache.further_epochs = further
                self._plan = self._program.plan(state, self._cache)
            elif not any(entry.done for entry in self._awaited):
                break
            try:
                self._awaited = [self._cache.entry(task) for task in next(self._plan)]
                continue
            except StopIteration as end:
                step = end.value
                pending = Pending(state, step, self._cache.claim(step.needs))
                if self._opening:
                    pending.share(self._program.portions(step.work, self._opening.pop(0)))
                self._unsent.append(pending)
                self._next = step.after
            except LoaderError as error:  # Raised only if the caller asks for this step.
                pending = Pending(state, None, [])
                pending.finish(None, None, error)
                self._next = None
            queue.append(pending)
            self._plan, self._awaited = None, []
        return len(queue) > before

    def _send(self) -> None:
        """Starts what can start: the nearest steps first, and tasks for later steps last."""
        if self._has_portions():
            self._send_to_idle_workers()
        if self._unsent and not self._has_portions():
            runnable: list[Pending] = []
            inputs, can_start = None, False
            for pending in self._unsent:  # Steps in a row mostly share their inputs.
                if pending.inputs is not inputs or pending.done:
                    can_start = self._can_start(pending)
                    inputs = None if pending.done else pending.inputs
                if can_start:
                    runnable.append(pending)
            self._submit(STEPS, runnable, self._pace.runs[STEPS], pinned=False)
            self._unsent = [p for p in self._unsent if not (p.started or p.done)]
            self._send_missing()
        if self._awaited:
            self._send_tasks(self._awaited)
        if self._cache.expected and self.executor.free():
            self._send_expected()

    def _has_portions(self) -> bool:
        """Whether an unsent step is in portions. Steps that can be divided have no other inputs."""
        return self._divides_steps and any(pending.inputs for pending in self._unsent)

    def _send_to_idle_workers(self) -> None:
        """While steps are in portions, no job may queue in a worker and hold up their batch."""
        for pending in self._unsent:
            for each in [pending] if self._can_start(pending) else list(pending.inputs):
                if each.started or pending.done:
                    continue
                if (worker := self.executor.free()) and not worker.jobs:
                    track = each.task.track if isinstance(each, Entry) else STEPS
                    self._submit(track, [each], 1, pinned=False)
        self._missing.clear()
        self._unsent = [p for p in self._unsent if not (p.started or p.done)]

    def _send_expected(self) -> None:
        """Starts the tasks that later steps will need, as far as memory allows."""
        # These come first, since a stream's reader must be asked for its windows in order.
        self._send_tasks(e for each in self._cache.expected.values() for e in each.awaited)
        lists = [each.entries for each in self._cache.expected.values() if each.entries]
        room = self._pace.affordable
        self._send_tasks(e for entries in lists for e in entries[: room[entries[0].task.track]])

    def _can_start(self, receiver: Pending | Entry) -> bool:
        """Whether all its inputs are computed. Those that are not go on the list to send."""
        if receiver.started or receiver.done:
            return False
        for entry in receiver.inputs:
            if not entry.done:
                self._missing.update(dict.fromkeys(receiver.inputs))
                return False
            if entry.error is not None:
                receiver.finish(None, None, entry.error)
                return False
        return True

    def _send_tasks(self, entries: Iterable[Entry]) -> None:
        """Starts these tasks, dividing each track's among the workers."""
        tracks: dict[tuple[str, bool], list[Entry]] = {}
        for entry in entries:
            if not entry.started and self._can_start(entry):
                tracks.setdefault((entry.task.track, entry.task.pinned), []).append(entry)
        for (track, pinned), own in tracks.items():
            share = len(own) // len(self.executor.workers) or 1
            self._submit(track, own, min(self._pace.runs.get(track, 1), share), pinned)
        self._send_missing()

    def _send_missing(self) -> None:
        """Starts the inputs that `_can_start` found missing."""
        if self._missing:
            missing, self._missing = self._missing, {}
            self._send_tasks(missing)

    def _submit(self, track: str, receivers: list[Any], run: int, pinned: bool) -> None:
        """Sends these steps or tasks in jobs of `run`, while a worker has room."""
        for start in range(0, len(receivers), run):
            if (worker := self.executor.free()) is None and not pinned:
                return
            group, inputs, latest = receivers[start : start + run], {}, None
            for receiver in group:
                receiver.started = True
                if receiver.inputs and receiver.inputs is not latest:
                    latest = receiver.inputs
                    inputs.update({entry.task.key: entry.result for entry in latest})
            self.executor.submit(Job(track, [r.task for r in group], group, inputs, pinned), worker)
