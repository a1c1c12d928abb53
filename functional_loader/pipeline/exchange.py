"""Merges the hosts' states, where each host runs only its own lanes, without a collective.

After each step, a host posts its state to the key-value store that the hosts already share. So any
host can merge by itself: a checkpoint that only the first host writes is complete, and no host
waits in a call that the others never make.

Two pipelines that differ only in their functions have the same fingerprint, and their posts must
not be mixed. So a post's key also has its *turn*: the number of loaders in this process that took
the same step earlier. All hosts run the same program, so they agree on turns. A loader that one
host makes to look at a few batches shifts the turns of those few steps only.
"""

import json
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from functional_loader.errors import StateError
from functional_loader.pipeline.program import Program
from functional_loader.state import State

KEPT = 256
"""How many steps a host may run ahead of one that merges. Older posts are overwritten."""
PATIENCE_SECONDS = 300.0


@dataclass(eq=False)
class _Posts:
    """The steps that one loader has posted since it was made or last jumped."""

    last_stage: "weakref.ref[Any]"
    """The stage just upstream of the batch, which identifies the pipeline in this process."""
    first: int
    last: int
    turns: dict[int, int] = field(default_factory=dict)
    """The turn of each recent step, by its cursor."""

    def precedes(self, other: "_Posts", cursor: int) -> bool:
        """Whether these posts have taken a turn at `cursor` that `other` must not reuse."""
        # One batch of the very same pipeline was a look, and `other` will post the same state.
        is_look = self.first == self.last and self.last_stage() is other.last_stage()
        return self is not other and not is_look and self.first <= cursor <= self.last


_recent_posts: dict[tuple[str, tuple[int, ...]], deque[_Posts]] = defaultdict(
    lambda: deque(maxlen=KEPT)
)
"""This process's recent posts, by their folder in the store and their shards."""


class Exchange:
    """Posts one loader's states, and merges them with those of the other hosts.

    Args:
        program: Has a shard.
        put: Stores a text under a key.
        get: Returns the texts under some keys of one folder, or fewer while any is missing.
    """

    def __init__(
        self,
        program: Program,
        put: Callable[[str, str], Any],
        get: Callable[[list[str]], list[Any]],
    ) -> None:
        batches = program.batches
        self._put, self._get = put, get
        self._own_shards, self._batch_size = batches.own_shards, batches.size
        count = batches.shard.count if batches.shard else 1
        self._other_shards = [shard for shard in range(count) if shard not in self._own_shards]
        self._prefix = f"functional_loader/{program.fingerprint}/{count}/{batches.size}"
        self._last_stage = program.stages[batches.info.number - 1]
        self._posts: _Posts | None = None

    def restart(self) -> None:
        """Call it when the loader jumps, so that steps taken again get posts of their own."""
        self._posts = None

    def _turn(self, state: State) -> int:
        """This loader's turn at a step. The first call for a step takes that turn."""
        cursor = state.cursor
        recent = _recent_posts[f"{self._prefix}/{state.seed}", self._own_shards]
        if self._posts is None:
            self._posts = _Posts(weakref.ref(self._last_stage), cursor, cursor)
            recent.append(self._posts)
        posts = self._posts
        if cursor not in posts.turns:
            posts.turns[cursor] = sum(earlier.precedes(posts, cursor) for earlier in recent)
            posts.first, posts.last = min(posts.first, cursor), max(posts.last, cursor)
            if len(posts.turns) > KEPT:
                del posts.turns[next(iter(posts.turns))]
        return posts.turns[cursor]

    def post(self, state: State) -> Callable[[], State]:
        """Publishes this host's lanes after a step.

        Returns:
            A function that gives `state` with every host's lanes. It waits for hosts that have
                yet to take that step.
        """
        slot = state.cursor // self._batch_size % KEPT
        folder = f"{self._prefix}/{state.seed}/{self._turn(state)}/{slot}"
        for shard in self._own_shards:
            self._put(f"{folder}/{shard}", json.dumps(state.to_dict()))
        return lambda: self._merged(state, folder)

    def _merged(self, state: State, folder: str) -> State:
        keys = [f"{folder}/{shard}" for shard in self._other_shards]
        deadline, pause = time.monotonic() + PATIENCE_SECONDS, 0.001
        while True:
            others = [State.from_dict(json.loads(text)) for text in self._get(keys)]
            steps = {(other.epoch, other.cursor) for other in others}
            if len(others) == len(keys) and steps <= {(state.epoch, state.cursor)}:
                return State.merge([state, *others])
            if time.monotonic() > deadline:
                raise StateError(
                    f"Cannot gather the other hosts' lanes at cursor {state.cursor}: for "
                    f"{PATIENCE_SECONDS:.0f} s, some had not taken that step or were over {KEPT} "
                    "steps further. Let all hosts take the same steps, and save a state soon after "
                    "its step."
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.5)
