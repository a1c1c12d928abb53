"""The random numbers that `random_map` and `map_with_context` give to user code.

A *draw* is 32 bytes hashed from the seed, the stage and the sample's place, and from nothing else.
So it is the same on every worker and after a resume. `seeding.py` uses draws for code that takes
its numbers from other generators.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from functional_loader.pipeline.site import Shard
from functional_loader.seeds import Seeds


class _DrawSequence:
    """A seed sequence that hands PCG64 a draw as it is. NumPy's is slower than many transforms."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._children: np.random.SeedSequence | None = None

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        if n_words == 4 and dtype is np.uint64:
            return np.frombuffer(self._data, np.uint64)
        return self._sequence().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        return self._sequence().spawn(n_children)

    def _sequence(self) -> "np.random.SeedSequence":
        if self._children is None:
            self._children = np.random.SeedSequence(int.from_bytes(self._data, "little"))
        return self._children


@cache
def _sequence_class() -> Any:
    # Registered on first use, because importing numpy.random is a good part of start-up.
    return np.random.bit_generator.ISpawnableSeedSequence.register(_DrawSequence)


def generator(data: bytes) -> "np.random.Generator":
    """The generator for a draw."""
    return np.random.Generator(np.random.PCG64(_sequence_class()(data)))


@dataclass(frozen=True)
class Context:
    """What `map_with_context` tells its function.

    Attributes:
        epoch: The epoch of the stream that the stage stands in. A mix's parts count their own.
        position: The sample's place in that epoch. After `batch`, that of the batch's first row.
        shard: `index` and `count` of this host, after `shard` or `partition`. Before them every
            host must compute the same, and it is `(0, 1)`.
    """

    epoch: int
    position: int
    shard: Shard
    _shared: bytes
    _own: bytes

    @cached_property
    def rng(self) -> "np.random.Generator":
        """A generator of this sample's own. After `shard` it differs between hosts."""
        return generator(self._own)

    @cached_property
    def seeds(self) -> Seeds:
        """Seeds of this sample or batch. `shared_seed` is equal on all shards, `seed` is not."""
        return Seeds(int.from_bytes(self._shared[24:], "little")).spawn(self.shard.index)

    def __repr__(self) -> str:
        return f"Context(epoch={self.epoch}, position={self.position}, shard={self.shard})"
