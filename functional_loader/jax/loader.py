"""`fl.Loader`, with its batches on JAX's devices.

The transfers of the next batches start as soon as the workers have them. Every state that the
loader returns is the same in all processes, as Orbax and `jit` assume, even where each process runs
only its own lanes.
"""

from functools import partial
from typing import Any

import jax

from functional_loader._util import trees
from functional_loader._util.hashing import digest
from functional_loader.jax.placing import divided, placed, uneven_shapes
from functional_loader.jax.processes import same_everywhere
from functional_loader.jax.pytree import Unmerged
from functional_loader.jax.shardings import DEFAULT, checked, given_in
from functional_loader.pipeline import Exchange, Horizon, Pipeline, Program, Step
from functional_loader.runtime.loader import Loader as HostLoader
from functional_loader.runtime.read_ahead import ReadAhead
from functional_loader.state import State, deferred

_SHAPES_COMPARED = 8
"""How many batches have their shapes compared across processes. A comparison waits for the devices,
and padding that depends on the rows shows within the first few batches."""


class Merging:
    """Each process holds part of the state. This fetches the rest on first access.

    A loop that only hands each state back to the loader never pays for a merge.
    """

    def __init__(self, program: Program) -> None:
        # JAX has no public way to reach the key-value store of its coordination service.
        from jax._src.distributed import global_state

        client = global_state.client

        def get(keys: list[str]) -> list[Any]:
            folder = keys[0].rpartition("/")[0]
            found = dict(client.key_value_dir_get(f"{folder}/"))
            return [found[key] for key in keys if key in found]

        self._exchange = Exchange(program, partial(client.key_value_set, allow_overwrite=True), get)
        self._last: tuple[State, State] | None = None
        """The last state that was returned, and this process's part of it."""

    def whole(self, own: State) -> State:
        """Publishes this process's state, and returns one that will have every lane when read."""
        merge = self._exchange.post(own)
        state = deferred(Unmerged(merge), Unmerged.merged)
        vars(state).update({name: value for name, value in vars(own).items() if name != "carry"})
        self._last = state, own
        return state

    def own(self, state: State) -> State:
        """If `state` is the last one returned, this process's part, which the workers expect."""
        if self._last is None or not isinstance(state, State):
            return state
        whole, own = self._last
        if state is whole:
            return own
        if state.cursor != own.cursor:
            self._exchange.restart()
            return state
        # A state that has passed through `jit` is equal, but another object.
        return own if state == whole else state


def merging_for(program: Program) -> Merging | None:
    """`None` if all processes hold the same state, or the other shards belong to other jobs."""
    shard, runs = program.batches.shard, len(program.batches.own_shards)
    if not program.has_own_state or not shard or not runs < shard.count:
        return None
    return Merging(program) if jax.process_count() * runs >= shard.count else None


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

    - A field with fewer axes than the spec takes the spec's first entries. For a `Padded` batch,
      describe `data` alone, and `valid` follows the rows.
    - Unless `jax_enable_x64` is on, 64-bit fields become 32-bit, and a value that does not fit is a
      `SampleError`.
    - It holds two batches on the devices beyond its `prefetch`. You may keep or donate an array.
    - On several processes, every field needs one row for each sample, and the same shape in each
      process. The first eight batches are compared. After `.shard(0, 1)` every process loads every
      row, so any collator and any field will do.
    - A `SampleError` is raised only in the processes that load the bad record.
    - With lanes, a state fetches the other processes' lanes when it is first saved, compared or
      passed to `jit`. That must be within 256 steps, and one process may do it alone.

    Examples:
        >>> import functional_loader as fl
        >>> pipeline = fl.source(range(8)).batch(4)
        >>> with Loader(pipeline, workers=0) as loader:
        ...     loader.step(pipeline.init(seed=0))
        (Array([0, 1, 2, 3], dtype=int32), State(seed=0, epoch=0, cursor=4))
    """

    def __init__(self, pipeline: Pipeline, sharding: Any = DEFAULT, **options: Any) -> None:
        self._sharding = checked(sharding)
        pipeline, self._share = divided(pipeline, given_in(self._sharding))
        super().__init__(pipeline, **options)
        self._ahead: ReadAhead[Any] = ReadAhead()
        self._fit_program()

    def _switch(self, given: Pipeline, own: Pipeline, state: State | None) -> State | None:
        own, share = divided(given, given_in(self._sharding))
        with self._lock:
            self._ahead.clear()
            adopted = super()._switch(given, own, state)
            self._share = share
            self._fit_program()
        return adopted

    def _fit_program(self) -> None:
        """Sets all that depends on the pipeline."""
        shardings = given_in(self._sharding)
        self._merging = merging_for(self._program)

        # Without workers no batch is ever ready. But if no user code runs, a step is a cheap
        # gather with no side effects, so it can be taken early all the same.
        inline = not self._settings.workers and self._settings.prefetch != 0
        runs_user_code = any(stage.runs_user_code for stage in self._program.stages_by_id.values())
        self._loads_ahead_inline = inline and not runs_user_code

        batch_stages = self._program.stages[self._program.batches.info.number :]
        may_differ = self._share.count > 1 and any(stage.runs_user_code for stage in batch_stages)
        processes = {device.process_index for s in shardings for device in s.device_set}
        comparable = may_differ and len(processes) == jax.process_count()
        self._batches_to_compare = _SHAPES_COMPARED if comparable else 0

    def close(self) -> None:
        """Ends the workers. Batches that the caller holds stay as they are."""
        super().close()
        with self._lock:
            self._ahead.clear()

    def _step(self, state: State, horizon: Horizon | None = None) -> tuple[Any, Step]:
        if self._merging is None:
            return self._placed_step(state, horizon)
        batch, step = self._placed_step(self._merging.own(state), horizon)
        return batch, step._replace(after=self._merging.whole(step.after))

    def _placed_step(self, state: State, horizon: Horizon | None) -> tuple[Any, Step]:
        with self._lock:
            batch, step = self._ahead.take(state, horizon, self._send, self._can_send)
            if self._batches_to_compare:
                self._compare_shapes(batch)
            return batch, step

    def _send(self, state: State, horizon: Horizon | None) -> tuple[Any, Step]:
        """Loads a batch and starts its transfer to the devices."""
        batch, step = super()._step(state, horizon)
        return placed(batch, self._sharding, self._share, step.rows), step

    def _can_send(self, state: State) -> bool:
        return self._loads_ahead_inline or self._ready(state)

    def _compare_shapes(self, batch: Any) -> None:
        """A collective, which raises unless all processes have arrays of the same shapes."""
        shapes = {
            path: f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in trees.leaves(batch)
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable
        }
        if not same_everywhere(digest(sorted(shapes.items()))):
            raise uneven_shapes(
                "A collator or a map downstream of batch gives shapes that depend on the rows "
                f"(here {shapes.get('', shapes)})"
            )
        self._batches_to_compare -= 1
