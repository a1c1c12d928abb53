"""`fl.Loader`, with its batches on the devices. Transfers run ahead, and never make a step wait."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax

from functional_loader import trees
from functional_loader.errors import PipelineError
from functional_loader.hashing import digest
from functional_loader.jax.dividing import divided, uneven_shapes
from functional_loader.jax.placing import placed
from functional_loader.jax.processes import same_everywhere
from functional_loader.jax.shardings import DEFAULT, checked, given_in
from functional_loader.pipeline.inline import Horizon, iterate
from functional_loader.pipeline.pipeline import Pipeline
from functional_loader.pipeline.program import Step
from functional_loader.state import State

_AHEAD = 2
_SHAPES_COMPARED = 8
"""Comparing waits for the devices, and padding that depends on the batch shows at once."""


class _Sent(NamedTuple):
    state: State
    outcome: tuple[Any, Step] | Exception


class Loader:
    """A `fl.Loader` whose batches hold `jax.Array`s. A process loads only its devices' rows.

    Args:
        pipeline: Its batch size is the global one. It needs no `shard`.
        sharding: A `NamedSharding` or a device for every field, or a dict or tuple of them shaped
            like the batch, in which `None` keeps a field on the host. By default, JAX's default
            device. Strings and other objects always stay on the host.
        **options: Those of `fl.Loader`, such as `workers` and `prefetch`.

    Raises:
        PipelineError: The sharding cannot divide the batches, or several processes would load
            the same rows or rows of different shapes.

    >>> import functional_loader as fl
    >>> pipeline = fl.source(range(8)).batch(4)
    >>> with Loader(pipeline, workers=0) as loader:
    ...     loader.step(pipeline.init(seed=0))
    (Array([0, 1, 2, 3], dtype=int32), State(seed=0, epoch=0, cursor=4))
    """

    def __init__(self, pipeline: Pipeline, sharding: Any = DEFAULT, **options: Any) -> None:
        from functional_loader.runtime.loader import Loader as HostLoader

        if not isinstance(pipeline, Pipeline):
            raise PipelineError(f"Loader takes a pipeline, not a {type(pipeline).__name__}.")
        self._sharding = checked(sharding)
        shardings = given_in(self._sharding)
        pipeline, self._share = divided(pipeline, shardings)
        self._program = pipeline._program
        self._sent: deque[_Sent] = deque()

        below = pipeline._stages[self._program.batches.site.number :]
        processes = {device.process_index for s in shardings for device in s.device_set}
        may_differ = self._share.count > 1 and any(stage.runs_user_code for stage in below)
        comparable = len(processes) == jax.process_count()
        self._to_compare = _SHAPES_COMPARED if may_differ and comparable else 0
        self._host = HostLoader(pipeline, **options)

    def step(self, state: State) -> tuple[Any, State]:
        """The batch that `state` stands for, and the state after it."""
        batch, step = self._step(state, Horizon())
        return batch, step.after

    def iterate(
        self, state: State, epochs: int | None = None, steps: int | None = None
    ) -> Iterator[tuple[Any, State]]:
        """Yields each batch with the state after it, as `Pipeline.iterate` does."""
        return iterate(self._program, self._step, state, epochs, steps)

    def stats(self) -> Any:
        """As `fl.Loader.stats`. A batch counts as taken when its transfer starts."""
        return self._host.stats()

    def close(self) -> None:
        """Ends the workers. Batches that were handed out stay valid."""
        self._sent.clear()
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _step(self, state: State, horizon: Horizon) -> tuple[Any, Step]:
        if self._sent and self._sent[0].state == state:
            outcome = self._sent.popleft().outcome
            if isinstance(outcome, Exception):
                raise outcome
        else:
            self._sent.clear()
            outcome = self._send(state, horizon)
        if self._to_compare:
            self._compare_shapes(outcome[0])
        self._send_ahead(outcome[1].after, horizon)
        return outcome

    def _send(self, state: State, horizon: Horizon) -> tuple[Any, Step]:
        batch, step = self._host._step(state, horizon)
        return placed(batch, self._sharding, self._share, step.rows), step

    def _send_ahead(self, state: State, horizon: Horizon) -> None:
        for distance in range(1, _AHEAD + 1):
            if distance > len(self._sent):
                left = None if horizon.steps is None else horizon.steps - distance
                if left == 0 or (horizon.epoch is not None and state.epoch >= horizon.epoch):
                    return
                try:
                    if not self._host._ready(state):
                        return
                    self._sent.append(_Sent(state, self._send(state, Horizon(horizon.epoch, left))))
                except Exception as error:  # It belongs to a step that may never be asked for.
                    self._sent.append(_Sent(state, error))
            outcome = self._sent[distance - 1].outcome
            if isinstance(outcome, Exception) or horizon.steps == distance:
                return
            state = outcome[1].after

    def _compare_shapes(self, batch: Any) -> None:
        shapes = {
            path: f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in trees.leaves(batch)
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        }
        if not same_everywhere(digest(sorted(shapes.items()))):
            raise uneven_shapes(
                "A collator or a map below batch gives shapes that depend on the rows "
                f"(here {shapes.get('', shapes)})"
            )
        self._to_compare -= 1
