"""Where a `DataLoader`'s epochs begin and end.

By default they are the pipeline's own epochs. With `steps_per_epoch`, they are equal runs of steps.
Nothing here is mutable: `bookmark.py` holds the loader's place.
"""

from dataclasses import replace
from typing import NamedTuple

from functional_loader.errors import PipelineError
from functional_loader.pipeline import Pipeline, program_of
from functional_loader.state import State, choices_in


class Place(NamedTuple):
    """A position of the loader."""

    state: State
    steps: int = 0
    """Steps since `init`. Only `CountedEpochs` reads it."""


class Epochs:
    """Epochs that are the pipeline's own."""

    counted = False

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.program = pipeline, program_of(pipeline, "DataLoader")
        self._arithmetic = self.program.batches.arithmetic
        node = self.program.batches.samples
        self.samples, self.endless = node.length, node.endless

    def of(self, pipeline: Pipeline) -> "Epochs":
        """The same kind of epochs for another pipeline."""
        return epochs_of(pipeline, self.length(0) if self.counted else None)

    @property
    def regular(self) -> bool:
        """Whether every epoch has the same number of steps, as trainers assume."""
        return self._arithmetic is not None and self._arithmetic.regular

    def length(self, epoch: int) -> int | None:
        """The steps in `epoch`, or `None` if they cannot be known without reading the data."""
        if self._arithmetic is None:
            return None
        return self._arithmetic.steps_until(0, epoch + 1) - self._arithmetic.steps_until(0, epoch)

    def number(self, place: Place) -> int:
        """The epoch that `place` lies in."""
        return place.state.epoch

    def is_start(self, place: Place) -> bool:
        return not place.state.cursor

    def _first(self, state: State) -> State:
        """The first state of the run that `state` is of. `init` might choose otherwise by now."""
        return self.program.first_state(state.seed, choices_in(state.carry))

    def next_epoch(self, state: State) -> State:
        """The next epoch's first state. It plans whatever is left of this one."""
        with self.pipeline._inline() as inline:
            return inline.drive(self.program.next_epoch(state, inline.cache))

    def start(self, epoch: int, near: Place) -> Place:
        """The place where `epoch` begins, reached from `near` if that lies before it."""
        first = self._first(near.state)
        state = near.state if near.state.epoch < epoch else first
        if self._arithmetic is not None:
            steps = self._arithmetic.steps_until(state.cursor, epoch - state.epoch)
            state = self.pipeline.skip(state, steps)
            return Place(state if state.epoch >= epoch else self.next_epoch(state))
        if not self.program.has("mix"):
            return Place(replace(first, epoch=epoch))
        # The parts of a mix go on across epochs, and their cursors depend on the data.
        while state.epoch < epoch:
            state = self.next_epoch(state)
        return Place(state)


class CountedEpochs(Epochs):
    """Epochs of a fixed number of steps, wherever the pipeline's own epochs end."""

    counted = True

    def __init__(self, pipeline: Pipeline, steps: int) -> None:
        super().__init__(pipeline)
        self._steps, self.samples = steps, None

    @property
    def regular(self) -> bool:
        return True

    def length(self, epoch: int) -> int:
        return self._steps

    def number(self, place: Place) -> int:
        return place.steps // self._steps

    def is_start(self, place: Place) -> bool:
        return not place.steps % self._steps

    def start(self, epoch: int, near: Place) -> Place:
        steps = epoch * self._steps
        if near.steps > steps:
            near = Place(self._first(near.state))
        return Place(self.pipeline.skip(near.state, steps - near.steps), steps)


def epochs_of(pipeline: Pipeline, steps: int | None) -> Epochs:
    if steps is not None:
        return CountedEpochs(pipeline, steps)
    if program_of(pipeline, "DataLoader").batches.samples.uneven:
        raise PipelineError(
            "After this partition, ranks' epochs may differ in length, and those that finish "
            "first would leave the others waiting. Give the DataLoader steps_per_epoch=."
        )
    return Epochs(pipeline)
