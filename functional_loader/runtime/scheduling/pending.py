"""A step between its plan and its hand-over."""

from typing import Any

from functional_loader.errors import SampleError
from functional_loader.pipeline.core.plan import Task
from functional_loader.pipeline.run.results import Entry
from functional_loader.state import State


class Pending:
    """A step that has been planned, or that failed to be."""

    __slots__ = ("done", "error", "inputs", "opened", "result", "started", "state", "step", "task")

    def __init__(self, state: State, step: Any, inputs: list[Entry]) -> None:
        self.state, self.step, self.task, self.inputs = state, step, step and step.work, inputs
        self.started = self.done = self.opened = False

    def share(self, pieces: list[Task]) -> None:
        """Has these tasks load its samples. It must need no others."""
        self.inputs = [Entry(piece, []) for piece in pieces]
        self.task = self.task._replace(pieces=tuple(piece.key for piece in pieces))

    def finish(self, result: Any, summary: Any, error: BaseException | None = None) -> None:
        is_unsent = isinstance(error, SampleError) and error.stage is None
        if is_unsent and self.task and self.task.pieces and not self.started:
            # A sample cannot be pickled, which it need not be in a step that is loaded whole.
            self.share([])
            return
        self.result, self.error, self.inputs, self.done = result, error, [], True
