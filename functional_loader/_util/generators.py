"""Saves, seeds and restores the random generators of Python, NumPy and torch in one way.

The *global* generators go by their names. Those that an object holds go by the numbers that
`generator_search.py` gives them.
"""

import base64
import ctypes
import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from functional_loader._util.extras import keeping_interrupts
from functional_loader._util.hashing import entropy


class Generator:
    """One interface to a generator of any library. Its states can be compared with `==`."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def state(self) -> Any:
        raise NotImplementedError

    def restore(self, state: Any) -> None:
        raise NotImplementedError

    def seed(self, draw: bytes) -> None:
        """Seeds it from 32 bytes, of which each library takes the part that the format names."""
        raise NotImplementedError


class _Python(Generator):
    """A `random.Random`."""

    def state(self) -> Any:
        return self.wrapped.getstate()

    def restore(self, state: Any) -> None:
        self.wrapped.setstate(state)

    def seed(self, draw: bytes) -> None:
        self.wrapped.seed(int.from_bytes(draw[:8], "little"))


class _GlobalPython(_Python):
    """Python's global generator. Its state is read twice a step, and `getstate` is slow."""

    # In CPython, the words and the position in them follow the object's header.
    _START = object.__basicsize__
    _BYTES = random.Random.__mro__[1].__basicsize__ - _START
    _latest: tuple[bytes, Any] | None = None

    def state(self) -> Any:
        memory = ctypes.string_at(id(self.wrapped) + self._START, self._BYTES)
        latest = self._latest
        if latest is None or latest[0] != memory or latest[1][2] != self.wrapped.gauss_next:
            latest = self._latest = memory, super().state()
        return latest[1]


class _Torch(Generator):
    """A `torch.Generator`."""

    def state(self) -> Any:
        return bytearray(self.wrapped.get_state().numpy())

    def restore(self, state: Any) -> None:
        self.wrapped.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8)))

    def seed(self, draw: bytes) -> None:
        self.wrapped.manual_seed(int.from_bytes(draw[16:24], "little"))


class _Bits(Generator):
    """A NumPy bit generator, which is all the state that a `np.random.Generator` has."""

    def state(self) -> Any:
        return _NumpyState(self.wrapped.state)

    def restore(self, state: Any) -> None:
        self.wrapped.state = state.value

    def seed(self, draw: bytes) -> None:
        self.wrapped.state = type(self.wrapped)(np.frombuffer(draw[8:16], "<u4")).state


class _RandomState(Generator):
    """A `np.random.RandomState`, which holds a spare normal value beside its bit generator."""

    def state(self) -> Any:
        return _NumpyState(self.wrapped.get_state(legacy=False))

    def restore(self, state: Any) -> None:
        self.wrapped.set_state(state.value)

    def seed(self, draw: bytes) -> None:
        bits = self.wrapped._bit_generator
        if type(bits) is np.random.MT19937:
            self.wrapped.seed(np.frombuffer(draw[8:16], "<u4"))
        else:  # RandomState.seed accepts no other bit generator.
            _Bits(bits).seed(draw)
            self.wrapped.set_state({**bits.state, "has_gauss": 0, "gauss": 0.0})


class _GlobalRandomState(_RandomState):
    """NumPy's global generator. Its state is read twice a step, and `get_state` is slow."""

    _MT19937_BYTES = 625 * 4  # 624 words, and the position in them.
    _latest: tuple[bytes, "_NumpyState"] | None = None

    def state(self) -> Any:
        bits = self.wrapped._bit_generator
        if type(bits) is not np.random.MT19937:
            return super().state()
        memory = ctypes.string_at(bits.ctypes.state_address, self._MT19937_BYTES)
        latest = self._latest
        # Using up a spare normal value is the only draw that leaves this memory as it is.
        if latest is None or latest[0] != memory or latest[1].value["has_gauss"]:
            latest = self._latest = memory, super().state()
        return latest[1]

    def restore(self, state: Any) -> None:
        self._latest = None
        super().restore(state)


class _NumpyState:
    """A dict that holds arrays, made comparable."""

    def __init__(self, value: dict[str, Any]) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return self is other or _comparable(self.value) == _comparable(other.value)


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return [_comparable(item) for item in value.values()]
    return value.tobytes() if isinstance(value, np.ndarray) else value


def state_to_json(state: Any) -> Any:
    """A generator's state, or a part of one, as JSON data."""
    if isinstance(state, _NumpyState):
        return {"numpy": state_to_json(state.value)}
    if isinstance(state, dict):
        return {"dict": {name: state_to_json(part) for name, part in state.items()}}
    if isinstance(state, np.ndarray):
        return {"array": [state.dtype.name, state.tolist()]}
    if isinstance(state, bytearray):
        return {"bytes": base64.b64encode(state).decode()}
    return [state_to_json(part) for part in state] if isinstance(state, tuple) else state


def state_from_json(data: Any) -> Any:
    """The reverse of `state_to_json`."""
    match data:
        case {"numpy": value}:
            return _NumpyState(state_from_json(value))
        case {"dict": parts}:
            return {name: state_from_json(part) for name, part in parts.items()}
        case {"array": [dtype, numbers]}:
            return np.array(numbers, dtype)
        case {"bytes": text}:
            return bytearray(base64.b64decode(text))
    return tuple(map(state_from_json, data)) if isinstance(data, list) else data


@cache
def _python_and_numpy() -> dict[str, Generator]:
    with keeping_interrupts():
        numpy_global = np.random.random_sample.__self__  # type: ignore[attr-defined,unused-ignore]
    python_global = random.seed.__self__  # type: ignore[attr-defined]
    python = _GlobalPython if sys.implementation.name == "cpython" else _Python
    return {"random": python(python_global), "np.random": _GlobalRandomState(numpy_global)}


def global_generators() -> dict[str, Generator]:
    """The global generators by name. torch's is among them once torch has been imported."""
    torch_global = getattr(sys.modules.get("torch"), "default_generator", None)
    if torch_global is None:
        return _python_and_numpy()
    return {**_python_and_numpy(), "torch": _Torch(torch_global)}


def reduce_global(value: Any) -> tuple[Any, ...] | None:
    """Pickles a global generator by name, so that a worker uses its own and not a copy.

    `from random import choice` makes a function hold the global generator in this way.
    """
    if as_generator(value) is not None:
        for name, generator in global_generators().items():
            if generator.wrapped is value:
                return _global_named, (name,)
    return None


def _global_named(name: str) -> Any:
    if name == "torch":
        __import__("torch")
    return global_generators()[name].wrapped


def as_generator(value: Any) -> Generator | None:
    """`value` as a `Generator`, if it is one whose state can be saved."""
    kind = type(value)  # Not isinstance, which would ask a lazy proxy for its __class__.
    if issubclass(kind, random.Random):
        return None if issubclass(kind, random.SystemRandom) else _Python(value)
    if "numpy.random" in sys.modules:
        if issubclass(kind, np.random.Generator):
            return _Bits(value.bit_generator)
        if issubclass(kind, np.random.BitGenerator):
            return _Bits(value)
        if issubclass(kind, np.random.RandomState):
            return _RandomState(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Generator", ())):
        return _Torch(value)
    return None


class Snapshot:
    """The states of some generators at one moment."""

    def __init__(self, generators: Iterable[Generator]) -> None:
        self._states = [(generator, generator.state()) for generator in generators]

    def moved(self) -> list[Generator]:
        return [generator for generator, state in self._states if generator.state() != state]

    def restore(self, only: list[Generator] | None = None) -> None:
        for generator, state in self._states:
            if only is None or generator in only:
                generator.restore(state)


@contextmanager
def seeded(generators: Mapping[Any, Generator], draw: bytes) -> Iterator[None]:
    """Seeds the generators for the block, as docs/formats.md defines, and then restores them."""
    saved = Snapshot(generators.values())
    try:
        seed_all(generators, draw)
        yield
    finally:
        saved.restore()


def seed_all(generators: Mapping[Any, Generator], draw: bytes) -> None:
    """Seeds global generators, which go by their names, and held ones, which go by number."""
    for name, generator in generators.items():
        generator.seed(draw if isinstance(name, str) else _held_draw(draw, name))


def _held_draw(draw: bytes, number: int) -> bytes:
    """A separate seed for each held generator, so that two of them do not give equal numbers."""
    words = (int.from_bytes(draw[start : start + 8], "little") for start in range(0, 32, 8))
    return entropy(*words, number)
