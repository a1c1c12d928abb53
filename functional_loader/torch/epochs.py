"""Where a loader's epochs begin and end: the pipeline's own, or every so many steps."""

from dataclasses import replace
from typing import NamedTuple

from functional_loader.errors import PipelineError
from functional_loader.pipeline.api import Pipeline
from functional_loader.state import State


class Place(NamedTuple):
    state: State
    steps: int = 0
    """Steps since `init`. Only `CountedEpochs` reads it."""


class Epochs:
    """The pipeline's own."""

    counted = False

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self._batches = pipeline, pipeline._program.batches
        stream = self._batches.stream
        self.samples, self.endless = stream.length, stream.endless
        self._wraps = self._batches.remainder == "wrap"

    @property
    def regular(self) -> bool:
        """Whether every epoch has the same number of steps, as trainers assume."""
        return self.samples is not None and not (self._wraps and self.samples % self._batches.size)

    def length(self, epoch: int) -> int | None:
        if self.samples is None:
            return None
        return self._steps_until(State(0), epoch + 1) - self._steps_until(State(0), epoch)

    def number(self, place: Place) -> int:
        return place.state.epoch

    def is_start(self, place: Place) -> bool:
        return not place.state.cursor

    def start(self, epoch: int, near: Place) -> Place:
        """The place where `epoch` begins, reached from `near` if that lies before it."""
        first = self.pipeline.init(near.state.seed)
        state = near.state if near.state.epoch < epoch else first
        if self.samples is not None:
            state = self.pipeline.skip(state, self._steps_until(state, epoch))
            return Place(state if state.epoch >= epoch else self.turned(state))
        if not any(stage.verb == "mix" for stage in self.pipeline._program.sites.values()):
            return Place(replace(first, epoch=epoch))
        while state.epoch < epoch:  # Only the data can tell how far the parts have come by then.
            state = self.pipeline.skip(state, 1)
        return Place(state)

    def turned(self, state: State) -> State:
        """The next epoch's first state, for one that has no batch left in its own."""
        carry = dict(state.carry)
        self._batches.stream.restart(carry)
        return replace(state, epoch=state.epoch + 1, cursor=0, carry=tuple(sorted(carry.items())))

    def _steps_until(self, state: State, epoch: int) -> int:
        assert self.samples is not None
        if state.epoch == epoch:
            return 0
        size, later = self._batches.size, epoch - state.epoch - 1
        runs = [(self.samples - state.cursor, 1), (self.samples, later)]
        if self._wraps:
            runs = [(sum(samples * times for samples, times in runs), 1)]
        spare = 0 if self._batches.remainder == "drop" else size - 1
        return sum((samples + spare) // size * times for samples, times in runs)


class CountedEpochs(Epochs):
    """Equal runs of steps, which pay no heed to the pipeline's epochs."""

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
            near = Place(self.pipeline.init(near.state.seed))
        return Place(self.pipeline.skip(near.state, steps - near.steps), steps)


def epochs_of(pipeline: Pipeline, steps: int | None) -> Epochs:
    if steps is not None:
        return CountedEpochs(pipeline, steps)
    if pipeline._program.batches.stream.uneven:
        raise PipelineError(
            "After this partition, ranks' epochs may differ in length, and those that finish "
            "first would leave the others waiting. Give the DataLoader steps_per_epoch=."
        )
    return Epochs(pipeline)
