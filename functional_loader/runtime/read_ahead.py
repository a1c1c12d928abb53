"""The queue with which the JAX and torch loaders start device transfers before a batch is needed.

A step never waits for a later step's workers. An error in a batch that was started early is raised
when that batch is asked for, and is dropped if the caller goes elsewhere.
"""

from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from functional_loader.pipeline import Horizon, Step
from functional_loader.state import State

T = TypeVar("T")

# Pinning or copying a large batch can take longer than the model's step. With two under way, each
# has the time of two steps.
DEPTH = 2


class _Started(NamedTuple, Generic[T]):
    state: State
    outcome: tuple[T, Step] | Exception


class ReadAhead(Generic[T]):
    """Holds up to `DEPTH` started transfers, for the steps that follow the last one taken."""

    def __init__(self) -> None:
        self._queue: deque[_Started[T]] = deque()

    def take(
        self,
        state: State,
        horizon: Horizon | None,
        start: Callable[[State, Horizon | None], tuple[T, Step]],
        is_ready: Callable[[State], bool],
    ) -> tuple[T, Step]:
        """Returns the transfer of the batch at `state` with its step, and starts the next ones.

        The functions are passed in each call. If the queue kept them, it would form a reference
        cycle with its loader, and a dropped loader would not end its workers at once.

        Args:
            state: The state to step from.
            horizon: How far the caller will go. Nothing beyond it is started.
            start: Loads a state's batch and starts its transfer.
            is_ready: Whether `start` would return without waiting for workers.
        """
        if self._queue and self._queue[0].state == state:
            taken = self._queue.popleft().outcome
        else:
            self.clear()
            taken = start(state, horizon)
        if isinstance(taken, Exception):
            raise taken

        end_epoch, steps = horizon or Horizon()
        while len(self._queue) < DEPTH:
            last = self._queue[-1].outcome if self._queue else taken
            if isinstance(last, Exception):
                break
            following = last[1].after
            steps_left = None if steps is None else steps - 1 - len(self._queue)
            if steps_left is not None and steps_left <= 0:
                break
            if end_epoch is not None and following.epoch >= end_epoch:
                break
            try:
                if not is_ready(following):
                    break
                started = start(following, Horizon(end_epoch, steps_left))
                self._queue.append(_Started(following, started))
            except Exception as error:
                self._queue.append(_Started(following, error))
        return taken

    def clear(self) -> None:
        self._queue.clear()
