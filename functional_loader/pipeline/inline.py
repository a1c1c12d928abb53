"""Runs steps in the calling thread, and holds the loop behind every `iterate`.

`Inline` computes each task as soon as a plan waits for it. It calls the same `Program` methods as
the workers do, so it gives the same bytes.
"""

from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, TypeVar

from functional_loader._util.arguments import optional_integer
from functional_loader.errors import PipelineError, StateError
from functional_loader.pipeline.failures import FAILURES
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import Workspace, are_collated
from functional_loader.pipeline.plan import Planning, Span, Work
from functional_loader.pipeline.program import Program, Step
from functional_loader.pipeline.task_results import Entry, ResultCache
from functional_loader.sources.adapters.description import Description
from functional_loader.state import State, is_note

T = TypeVar("T")

FETCH_ROOM = 2**30
"""What a pipeline that steps without a loader may hold of runs of remote records."""


class Horizon(NamedTuple):
    """How far the caller will go, so that nothing beyond is computed ahead."""

    epoch: int | None = None
    steps: int | None = None


class Gathers:
    """A short cut for the steps that cost least: bare arrays, in the middle of an epoch.

    Such a step is one indexing operation on each array, and the general path would make it 1.7
    times as slow. `step` returns `None` for anything unusual: an epoch's end, a state that this
    program did not just make, or a failure.
    """

    def __init__(self, program: Program, node: IndexedNode, arrays: Description) -> None:
        self._program = program
        self._size = program.batches.size
        self._records = node.records
        self._reads = [column.source.__getitems__ for column in arrays.leaves]
        self._join = arrays.join
        self._rows = program.batches.own_rows([Span(0, 0, self._size, None)]).rows
        self._last_cursor = node.length - 2 * self._size

    @staticmethod
    def of(program: Program) -> "Gathers | None":
        """The short cut for this program, or `None` if it does not apply."""
        batches, node = program.batches, program.batches.samples
        if program.observer or program.excluded or not batches.is_plain:
            return None
        if batches.collate or batches.ops or batches.remainder == "pad":
            return None
        if batches.microbatches or batches.balance:
            return None
        if not isinstance(node, IndexedNode) or not node.arrays or node.lanes > 1:
            return None
        return Gathers(program, node, node.arrays)

    def step(self, state: State) -> tuple[Any, Step] | None:
        if state is not self._program.trusted or state.cursor > self._last_cursor:
            return None
        if state.carry and not is_note(state.carry[0][0]):  # Notes sort after all other entries.
            return None
        span = Span(state.epoch, state.cursor, self._size, None)
        records = self._records(state.seed, span, self._rows)
        try:
            columns = [read(records) for read in self._reads]
        except FAILURES:
            return None
        if not are_collated(columns):
            self._last_cursor = -1  # Text or objects need collating, so never try again.
            return None
        cursor = state.cursor + self._size
        after = State(state.seed, state.epoch, cursor, state.carry, state.fingerprint)
        self._program.trusted = after
        step = Step(state, after, state.epoch, len(self._rows), Work(state.seed, [span]), ())
        return self._join(iter(columns)), step


class Inline:
    """Runs one caller's steps, and keeps the windows and blocks that they share.

    It is not thread-safe. An error empties its cache, so that a retry computes everything again.

    Args:
        room: The bytes for runs of remote records. A caller that takes few steps fetches none.
    """

    def __init__(self, program: Program, room: int = 0) -> None:
        self._program, self._room = program, room
        self.cache = ResultCache(room=room)
        self.workspace = Workspace()
        self._gathers = Gathers.of(program)

    def switch(self, program: Program, kept: Container[Any], repacked: Container[Any]) -> None:
        """Goes on with another program, and with the results of these members. See `Handover`."""
        self._program, self._gathers = program, Gathers.of(program)
        self.cache.jump(())
        self.cache.switch(kept, repacked)

    def pause_streams(self) -> None:
        """See `Program.pause_streams`. It is that of the program since the last switch."""
        self._program.pause_streams()

    def drive(self, plan: Planning[T]) -> T:
        """Runs a plan to its end, computing the tasks that it waits for."""
        try:
            while True:
                # All of them, since resuming the plan costs a visit to every lane that waits.
                for task in next(plan):
                    self._complete(self.cache.entry(task))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except BaseException:
            self.cache = ResultCache(room=self._room)
            raise

    def _complete(self, entry: Entry) -> Any:
        if not entry.done:
            inputs = self._inputs(entry.inputs)
            result, summary = self._program.compute(entry.task, inputs, self.workspace)
            entry.finish(result, summary)
        return entry.result

    def _inputs(self, entries: list[Entry]) -> dict[Any, Any]:
        return {entry.task.key: self._complete(entry) for entry in entries}

    def step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        """The batch and the step from `state`. Nothing is prefetched, so `horizon` is unused."""
        taken = self._gathers.step(state) if self._gathers else None
        if taken:
            return taken
        step = self.drive(self._program.plan(state, self.cache))
        try:
            inputs = self._inputs(self.cache.claim(step.needs)) if step.needs else {}
            return self._program.load(step.work, inputs, self.workspace), step
        except BaseException:
            self.cache = ResultCache(room=self._room)
            raise


def iterate(
    program: Program,
    step: Callable[[State, Horizon], tuple[Any, Step]],
    state: State,
    epochs: int | None,
    steps: int | None,
) -> Iterator[tuple[Any, State]]:
    """Yields batches and states from `step`. It checks its arguments at once, before any step."""
    epochs = optional_integer("epochs", epochs, 0)
    steps = optional_integer("steps", steps, 0)
    samples = program.batches.samples
    if epochs is not None and samples.uneven:
        raise PipelineError(
            "After this partition, hosts' epochs may differ in length, and those that finish "
            "first would leave the others waiting. Iterate by steps= instead."
        )
    if epochs is not None and steps is None and samples.endless:
        raise PipelineError(
            "A mix without length= has no epochs, nor have lanes upstream of a data-dependent "
            "stage or a mix. Iterate by steps= instead."
        )
    program.check(state)
    end_epoch = None if epochs is None else state.epoch + epochs
    return _steps(step, state, Horizon(end_epoch, steps))


def _steps(
    step: Callable[[State, Horizon], tuple[Any, Step]], state: State, horizon: Horizon
) -> Iterator[tuple[Any, State]]:
    first, end_epoch = state, horizon.epoch
    while horizon.steps != 0 and (end_epoch is None or state.epoch < end_epoch):
        batch, taken = step(state, horizon)
        if end_epoch is not None and taken.epoch >= end_epoch:
            if state is first:
                # The caller would get no new state, so a loop over epochs would never go on.
                raise StateError(
                    f"Epoch {state.epoch} has no batch left after cursor {state.cursor}, as can "
                    "happen when a run resumes with another batch size. To go on with the next "
                    "epoch, iterate with epochs=2. If this was the last one, the run is complete."
                )
            return
        state = taken.after
        if horizon.steps is not None:
            horizon = Horizon(end_epoch, horizon.steps - 1)
        yield batch, state
        del batch  # Otherwise its buffer would stay in use during the next step.
