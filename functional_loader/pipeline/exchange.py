"""Merges the hosts' states, where each holds only its own lanes, without a collective.

After each step a host posts its state to the key-value store through which the hosts met. So any
one of them can merge by itself: a checkpoint that only the first host writes is whole, and no host
waits in a call that the others never make.
"""

import json
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from functional_loader.errors import StateError
from functional_loader.pipeline.program import Program
from functional_loader.state import State

KEPT = 256
"""How many steps a host may run ahead of one that merges. Older posts are overwritten."""
PATIENCE_SECONDS = 300.0

_made: Counter[tuple[int, tuple[int, ...]]] = Counter()


class Exchange:
    """One loader's posts.

    Args:
        program: Has a shard.
        put: Stores a text under a key.
        get: The texts under some keys of one folder, or fewer while any is missing.
    """

    def __init__(
        self,
        program: Program,
        put: Callable[[str, str], Any],
        get: Callable[[list[str]], list[Any]],
    ) -> None:
        batches = program.batches
        self._put, self._get, self._own, self._size = put, get, batches.runs, batches.size
        count = batches.shard.count if batches.shard else 1
        self._others = [run for run in range(count) if run not in self._own]
        # Pipelines that differ only in their functions have one fingerprint. Every host makes
        # their loaders in the same order, which tells them apart.
        _made[made := (program.fingerprint, self._own)] += 1
        self._folder = f"functional_loader/{program.fingerprint}/{count}/{_made[made]}"

    def _key(self, state: State, run: int) -> str:
        return f"{self._folder}/{state.cursor // self._size % KEPT}/{run}"

    def post(self, state: State) -> None:
        for run in self._own:
            self._put(self._key(state, run), json.dumps(state.to_dict()))

    def merged(self, state: State) -> State:
        """`state` with every host's lanes. It waits for hosts that have yet to take that step."""
        keys = [self._key(state, run) for run in self._others]
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.001
        while True:
            others = [State.from_dict(json.loads(text)) for text in self._get(keys)]
            if len(others) == len(keys) and all(_step(o) == _step(state) for o in others):
                return State.merge([state, *others])
            if time.monotonic() > deadline:
                raise StateError(
                    f"Cannot gather the other hosts' lanes at cursor {state.cursor}: for "
                    f"{PATIENCE_SECONDS:.0f} s, some were not there or over {KEPT} steps further. "
                    "Let all hosts make the same loaders and take the same steps, and save a "
                    "state soon after its step."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.5)


def _step(state: State) -> tuple[int, int, int]:
    return state.seed, state.epoch, state.cursor
