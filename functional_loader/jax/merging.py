"""Where each process runs its own lanes, states that hold all lanes once anything reads them.

So a state is the same in every process, as Orbax and `jit` assume, and a loop that only hands it
back to the loader pays for no merge.
"""

from functools import partial
from typing import Any

import jax

from functional_loader.jax.pytree import Unmerged
from functional_loader.pipeline.run.exchange import Exchange
from functional_loader.pipeline.run.program import Program
from functional_loader.state import State, deferred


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
