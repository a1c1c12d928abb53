"""Randomness for user code: a function of the seed, the stage and the sample's place alone."""

import random
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import blake2b
from importlib.machinery import ModuleSpec
from typing import Any, TypeVar

import numpy as np

from functional_loader.pipeline.site import Shard
from functional_loader.seeds import Seeds

T = TypeVar("T")

_BLANK = blake2b(digest_size=32)


def entropy(*numbers: int) -> bytes:
    """256 bits for one draw, from 64-bit numbers."""
    hasher = _BLANK.copy()
    hasher.update(_packer(len(numbers))(*numbers))
    return hasher.digest()


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}Q").pack


class _Words:
    """Hands PCG64 its state. NumPy's own `SeedSequence` takes longer than many transforms."""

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
def _words() -> Any:
    # Registered on first use, because importing numpy.random is a good part of start-up.
    return np.random.bit_generator.ISpawnableSeedSequence.register(_Words)


def generator(data: bytes) -> "np.random.Generator":
    return np.random.Generator(np.random.PCG64(_words()(data)))


@dataclass(frozen=True)
class Context:
    """What `map_with_context` tells its function.

    Attributes:
        epoch: The epoch of the stream that the stage stands in. A mix's parts count their own.
        position: The sample's place in that epoch. Below `batch`, that of the batch's first row.
        shard: `index` and `count` of this host, below `shard` or `partition`. Above them every
            host must compute the same, and it is `(0, 1)`.
    """

    epoch: int
    position: int
    shard: Shard
    _shared: bytes
    _own: bytes

    @cached_property
    def rng(self) -> "np.random.Generator":
        """A generator of this sample's own. Below `shard` it differs between hosts."""
        return generator(self._own)

    @cached_property
    def seeds(self) -> Seeds:
        """Seeds of this sample or batch. `shared_seed` is equal on all shards, `seed` is not."""
        return Seeds(int.from_bytes(self._shared[24:], "little")).spawn(self.shard.index)

    def __repr__(self) -> str:
        return f"Context(epoch={self.epoch}, position={self.position}, shard={self.shard})"


def with_seeded_globals(data: bytes, call: Callable[[], T]) -> T:
    """`call()`, with the global generators of `random`, NumPy and torch seeded and put back."""
    saved = _states()
    with _Torch(int.from_bytes(data[16:24], "little")):
        try:
            random.seed(int.from_bytes(data[:8], "little"))
            np.random.seed(np.frombuffer(data[8:16], "<u4"))
            return call()
        finally:
            _restore(saved)


def _states() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state()


def _restore(states: tuple[Any, Any]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])


class _Torch:
    """Seeds torch now or, since collators often import it as they run, when its import ends."""

    _is_finding = False
    """Other finders, such as a worker's own, also ask all the rest, and would ask this again."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._generator: Any = None

    def __enter__(self) -> None:
        self._begin()
        if self._generator is None:
            sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        if self._generator is not None:
            self._generator.set_state(self._saved)

    def _begin(self) -> None:
        self._generator = getattr(sys.modules.get("torch"), "default_generator", None)
        if self._generator is not None:
            self._saved = self._generator.get_state()
            self._generator.manual_seed(self._seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or _Torch._is_finding:
            return None
        _Torch._is_finding = True
        try:
            spec = next(filter(None, (each.find_spec(name, path) for each in sys.meta_path)), None)
        finally:
            _Torch._is_finding = False
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_seed(module: Any) -> None:
            del loader.exec_module
            states = _states()  # The import's own draws must not shift the call's.
            execute(module)
            _restore(states)
            if self in sys.meta_path:
                self._begin()

        loader.exec_module = execute_and_seed
        return spec
