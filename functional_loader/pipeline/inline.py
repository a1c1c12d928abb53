"""Runs plans in the calling thread, and the loop behind every `iterate`."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from functional_loader._util.arguments import optional_integer
from functional_loader.errors import PipelineError
from functional_loader.pipeline.failures import FAILURES
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.load import Workspace, are_collated
from functional_loader.pipeline.plan import Planning, Span, Work
from functional_loader.pipeline.program import Program, Step
from functional_loader.pipeline.task_results import Entry, ResultCache
from functional_loader.sources.adapters.description import Description
from functional_loader.state import State

T = TypeVar("T")


class Horizon(NamedTuple):
    """How far the caller will go, so that nothing beyond is computed ahead."""

    epoch: int | None = None
    steps: int | None = None


class Gathers:
    """A short cut for the steps that cost least: bare arrays, in the middle of an epoch.

    Such a step is one gather, and planning and loading it in full would take half as long again.
    It leaves all else to them: an epoch's end, a state that is not the last one made, a failure.
    """

    def __init__(self, program: Program, node: IndexedNode, arrays: Description) -> None:
        self._program, self._records, self._size = program, node.records, program.batches.size
        self._join, self._reads = arrays.join, [c.source.__getitems__ for c in arrays.leaves]
        self._rows = program.batches.own_rows([Span(0, 0, self._size, None)]).rows
        self._last_cursor = node.length - 2 * self._size

    @staticmethod
    def of(program: Program) -> "Gathers | None":
        batches, node = program.batches, program.batches.samples
        if program.observer or program.excluded or not batches.is_plain:
            return None
        if batches.collate or batches.ops or batches.remainder == "pad":
            return None
        if not isinstance(node, IndexedNode) or not node.arrays or node.lanes > 1:
            return None
        return Gathers(program, node, node.arrays)

    def step(self, state: State) -> tuple[Any, Step] | None:
        if state is not self._program.trusted or state.carry or state.cursor > self._last_cursor:
            return None
        span = Span(state.epoch, state.cursor, self._size, None)
        records = self._records(state.seed, span, self._rows)
        try:
            columns = [read(records) for read in self._reads]
        except FAILURES:
            return None
        if not are_collated(columns):
            self._last_cursor = -1  # Its records are text or objects, which need collating.
            return None
        after = self._program.state(state.seed, state.epoch, state.cursor + self._size, {})
        step = Step(state, after, state.epoch, len(self._rows), Work(state.seed, [span]), ())
        return self._join(iter(columns)), step


class Inline:
    """One caller's memo of windows and blocks. After an error it is empty, so a retry is real."""

    def __init__(self, program: Program) -> None:
        self._program, self.cache, self.workspace = program, ResultCache(), Workspace()
        self._gathers = Gathers.of(program)

    def drive(self, plan: Planning[T]) -> T:
        try:
            while True:
                self._complete(self.cache.entry(next(plan)[0]))
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        except BaseException:
            self.cache = ResultCache()
            raise

    def _complete(self, entry: Entry) -> Any:
        if not entry.done:
            entry.finish(
                *self._program.compute(entry.task, self._inputs(entry.inputs), self.workspace)
            )
        return entry.result

    def _inputs(self, entries: list[Entry]) -> dict[Any, Any]:
        return {entry.task.key: self._complete(entry) for entry in entries}

    def step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        if self._gathers and (taken := self._gathers.step(state)):
            return taken
        step = self.drive(self._program.plan(state, self.cache))
        try:
            inputs = self._inputs(self.cache.claim(step.needs)) if step.needs else {}
            return self._program.load(step.work, inputs, self.workspace), step
        except BaseException:
            self.cache = ResultCache()
            raise


def iterate(
    program: Program,
    step: Callable[[State, Horizon], tuple[Any, Step]],
    state: State,
    epochs: int | None,
    steps: int | None,
) -> Iterator[tuple[Any, State]]:
    """Checks the arguments now, and steps later."""
    epochs, steps = optional_integer("epochs", epochs, 0), optional_integer("steps", steps, 0)
    samples = program.batches.samples
    if epochs is not None and samples.uneven:
        raise PipelineError(
            "After this partition, hosts' epochs may differ in length, and those that finish "
            "first would leave the others waiting. Iterate by steps= instead."
        )
    if epochs is not None and steps is None and samples.endless:
        raise PipelineError(
            "A mix without length= has no epochs, nor have lanes above a data-dependent "
            "stage or a mix. Iterate by steps= instead."
        )
    program.check(state)
    return _steps(step, state, None if epochs is None else state.epoch + epochs, steps)


def _steps(
    step: Callable[[State, Horizon], tuple[Any, Step]],
    state: State,
    end: int | None,
    left: int | None,
) -> Iterator[tuple[Any, State]]:
    horizon, first = Horizon(end, left), state
    while left != 0 and (end is None or state.epoch < end):
        batch, taken = step(state, horizon)
        if end is not None and taken.epoch >= end:
            if state is first:
                warnings.warn(
                    f"Epoch {state.epoch} has no batch left after cursor {state.cursor}, so this "
                    "loop yields nothing and the state stays as it is. To go on into the next "
                    "epoch, count from the state: iterate(state, epochs=total - state.epoch).",
                    stacklevel=2,
                )
            return
        state = taken.after
        if left is not None:
            horizon = Horizon(end, left := left - 1)
        yield batch, state
        del batch  # Or its buffer would stay taken during the next step.
