"""`fl.Loader`, with its batches on the devices. A step never waits for a later step's workers."""

from collections import deque
from functools import partial
from typing import Any, NamedTuple

import jax

from functional_loader._util import trees
from functional_loader._util.hashing import digest
from functional_loader.jax.placing import divided, placed, uneven_shapes
from functional_loader.jax.processes import same_everywhere
from functional_loader.jax.pytree import Unmerged
from functional_loader.jax.shardings import DEFAULT, checked, given_in
from functional_loader.pipeline.api import Pipeline
from functional_loader.pipeline.exchange import Exchange
from functional_loader.pipeline.inline import Horizon
from functional_loader.pipeline.program import Program, Step
from functional_loader.runtime.loader import Loader as HostLoader
from functional_loader.state import State, deferred

# JOINED: Where each process runs its own lanes, states that hold all lanes once anything reads
# them.
#
# So a state is the same in every process, as Orbax and `jit` assume, and a loop that only hands it
# back to the loader pays for no merge.


class Merging:
    def __init__(self, program: Program) -> None:
        # JAX has no public way to the store through which its processes meet.
        from jax._src.distributed import global_state

        client = global_state.client

        def get(keys: list[str]) -> list[Any]:
            found = dict(client.key_value_dir_get(keys[0].rpartition("/")[0] + "/"))
            return [found[key] for key in keys if key in found]

        self._exchange = Exchange(program, partial(client.key_value_set, allow_overwrite=True), get)
        self._last: tuple[State, State] | None = None

    def whole(self, own: State) -> State:
        self._exchange.post(own)
        state = deferred(Unmerged(partial(self._exchange.merged, own)), Unmerged.merged)
        vars(state).update({name: value for name, value in vars(own).items() if name != "carry"})
        self._last = state, own
        return state

    def own(self, state: State) -> State:
        """The state that the loader has worked ahead from, if `state` stands for that."""
        if self._last is None or not isinstance(state, State):
            return state
        whole, own = self._last
        # One that has passed through `jit` is another object.
        return own if state is whole or (state.cursor == own.cursor and state == whole) else state


def merging_for(program: Program) -> Merging | None:
    """`None` where all processes hold one state, or the other shards are not of this job."""
    shard, runs = program.batches.shard, len(program.batches.runs)
    if not program.has_own_state or not shard or not runs < shard.count:
        return None
    return Merging(program) if jax.process_count() * runs >= shard.count else None


_AHEAD = 2
_SHAPES_COMPARED = 8
"""Comparing waits for the devices, and padding that depends on the batch shows at once."""


class _Sent(NamedTuple):
    state: State
    outcome: tuple[Any, Step] | Exception


class Loader(HostLoader):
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

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(8)).batch(4)
        >>> with Loader(pipeline, workers=0) as loader:
        ...     loader.step(pipeline.init(seed=0))
        (Array([0, 1, 2, 3], dtype=int32), State(seed=0, epoch=0, cursor=4))
    """

    def __init__(self, pipeline: Pipeline, sharding: Any = DEFAULT, **options: Any) -> None:
        self._sharding = checked(sharding)
        shardings = given_in(self._sharding)
        pipeline, self._share = divided(pipeline, shardings)
        super().__init__(pipeline, **options)
        self._sent: deque[_Sent] = deque()
        self._merging = merging_for(self._program)

        # Without workers nothing is ever ready, but a gather is cheap and nobody can observe it.
        inline = not self._settings.workers and self._settings.prefetch != 0
        self._gathers = inline and not any(
            s.runs_user_code for s in self._program.stages_by_id.values()
        )

        below = self._program.stages[self._program.batches.info.number :]
        may_differ = self._share.count > 1 and any(stage.runs_user_code for stage in below)
        processes = {device.process_index for s in shardings for device in s.device_set}
        comparable = may_differ and len(processes) == jax.process_count()
        self._to_compare = _SHAPES_COMPARED if comparable else 0

    def close(self) -> None:
        """Ends the workers. Batches that the caller holds stay as they are."""
        super().close()
        with self._lock:
            self._sent.clear()

    def _step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        if self._merging is None:
            return self._placed_step(state, horizon)
        batch, step = self._placed_step(self._merging.own(state), horizon)
        return batch, step._replace(after=self._merging.whole(step.after))

    def _placed_step(self, state: State, horizon: Horizon | None) -> tuple[Any, Step]:
        with self._lock:
            if self._sent and self._sent[0].state == state:
                outcome = self._sent.popleft().outcome
                if isinstance(outcome, Exception):
                    raise outcome
            else:
                self._sent.clear()
                outcome = self._send(state, horizon)
            if self._to_compare:
                self._compare_shapes(outcome[0])
            self._send_ahead(outcome, *horizon or Horizon())
            return outcome

    def _send(self, state: State, horizon: Horizon | None) -> tuple[Any, Step]:
        batch, step = super()._step(state, horizon)
        return placed(batch, self._sharding, self._share, step.rows), step

    def _send_ahead(self, taken: tuple[Any, Step], end: int | None, steps: int | None) -> None:
        while len(self._sent) < _AHEAD:
            last = self._sent[-1].outcome if self._sent else taken
            if isinstance(last, Exception):
                return
            state, left = last[1].after, None if steps is None else steps - 1 - len(self._sent)
            wanted = (left is None or left > 0) and (end is None or state.epoch < end)
            try:
                if not wanted or not (self._gathers or self._ready(state)):
                    return
                self._sent.append(_Sent(state, self._send(state, Horizon(end, left))))
            except Exception as error:  # It belongs to a step that may never be asked for.
                self._sent.append(_Sent(state, error))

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
