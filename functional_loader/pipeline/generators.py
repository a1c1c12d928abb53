"""Finds the random generators that user code can draw from, and saves, seeds and restores them.

There are the global generators of `random`, NumPy and torch, and those that a function or a data
set holds. Held generators are found by pickling their holder into nothing. That visits them in the
same order in the trainer and in a worker, so a generator's number is the same in both.
"""

import base64
import ctypes
import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.extras import keeping_interrupts
from functional_loader._util.pickling import PickledItems, SharedList, is_installed, namespace
from functional_loader._util.tensors import is_tensor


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


class Holdings(NamedTuple):
    """What a search has found in an object."""

    generators: list[Generator]
    """The generators that it holds, without the global ones."""
    has_outside_code: bool
    """Whether it holds any function or object from outside this package, other than plain data."""


_LONG, _SAMPLED = 2000, 64
"""Of a list or dict with more items than the first, only the second are searched at first."""


def search(holder: Any, long: int = _LONG) -> Holdings:
    """Looks through all that `holder` refers to, as far as sending it to a worker would.

    A data set may hold millions of records, and every worker searches it as it starts. So long
    containers are searched in full only if a sample of their items holds a generator.
    """
    searcher = _Searcher(holder, _SAMPLED, long)
    if searcher.found and searcher.long_containers:
        outside_of_them = _Searcher(holder, 0, long).found
        if len(outside_of_them) < len(searcher.found):
            searcher = _Searcher(holder, None, long)
    return Holdings(list(searcher.found.values()), searcher.has_outside_code)


def held_generators(holder: Any) -> list[Generator]:
    """For callers that search in every epoch, and so sample shorter containers too."""
    return search(holder, 2 * _SAMPLED).generators


class _Nowhere:
    def write(self, data: Any) -> None:
        pass


class _Searcher(pickle.Pickler):
    """Pickles each object as a placeholder whose state is the list of what it refers to.

    So nothing fails to pickle. `sampled` is how many items of a long container it looks at, or
    None for all.
    """

    def __init__(self, holder: Any, sampled: int | None, long: int) -> None:
        super().__init__(_Nowhere(), protocol=5, buffer_callback=lambda _: False)
        self._sampled, self._long = sampled, long
        self.found: dict[int, Generator] = {}
        self.long_containers: dict[int, Any] = {}
        self._dicts: dict[int, Any] = {}
        self.has_outside_code = False
        try:
            self.dump(holder)
        except RecursionError:  # Such a holder can still run inline.
            self.has_outside_code = True

    def persistent_id(self, value: Any) -> list[Any] | None:
        """Puts a sample of a long container's items in its place, and a copy of a dict's."""
        is_long = type(value) in (list, tuple, dict) and len(value) > self._long
        if self._sampled is None or not is_long:
            return self._copied(value) if type(value) is dict else None
        if not self._sampled or id(value) in self.long_containers:
            return []
        self.long_containers[id(value)] = value
        items = value.values() if type(value) is dict else value
        return list(islice(items, 0, None, len(value) // self._sampled))

    def _copied(self, mapping: dict[Any, Any]) -> list[Any]:
        """A dict's values, taken at once: a worker thread may add to it while they are searched."""
        if id(mapping) in self._dicts:
            return []
        self._dicts[id(mapping)] = mapping
        return list(mapping.values())

    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        references: list[Any] = []
        with suppress(Exception):  # An open file or a lock refuses to be pickled.
            references.extend(self._references(value))
        return tuple, (), references

    def _references(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if issubclass(kind, _PLAIN_DATA) or is_tensor(value):
            return
        if kind is PickledItems or (kind is SharedList and value.is_plain):
            return  # Its items are records, which are handed on and never called.
        is_definition = issubclass(kind, type | FunctionType)
        module = str(value.__module__ if is_definition else kind.__module__)
        is_ours = module.partition(".")[0] == "functional_loader"
        # A bound method is judged by its object, which the search comes to next.
        is_code = callable(value) and kind is not MethodType
        if not is_ours and (is_code or module not in _CONTAINER_MODULES):
            self.has_outside_code = True
        is_users = not is_ours and _is_users_module(module)
        if generator := as_generator(value):
            if not reduce_global(generator.wrapped):
                self.found.setdefault(id(generator.wrapped), generator)
        elif kind is FunctionType:
            yield from _function_references(value)
        elif issubclass(kind, type):
            yield from _class_references(value, is_users)
        elif issubclass(kind, staticmethod | classmethod):
            yield value.__func__
        elif issubclass(kind, property):
            yield value.fget
        elif not issubclass(kind, ModuleType):
            yield from _object_references(value, is_users)


_PLAIN_DATA = np.ndarray, np.generic, np.dtype, PurePath
_CONTAINER_MODULES = "builtins", "collections"


def _is_users_module(name: str) -> bool:
    """Whether a module is the user's own, and not an installed library or this package."""
    if name.partition(".")[0] in ("functional_loader", *sys.builtin_module_names):
        return False
    file = namespace(sys.modules.get(name)).get("__file__")
    return name == "__main__" or not isinstance(file, str) or not is_installed(file)


def _object_references(value: Any, is_users: bool) -> Iterator[Any]:
    """An object's class and state. No `__reduce__` or `__getstate__` of the user's is called."""
    kind = type(value)
    if kind.__module__ != "builtins":
        yield kind
    if is_users:
        yield object.__getstate__(value)
        for container in (dict, list, tuple):
            if issubclass(kind, container):
                yield list(dict.values(value) if container is dict else container.__iter__(value))
        return
    reduced = value.__reduce_ex__(5)
    if not isinstance(reduced, str):
        for part in reduced[1:5]:
            yield list(part) if isinstance(part, Iterator) else part


def _class_references(kind: type, is_users: bool) -> Iterator[Any]:
    """All the members of a user's class. Of a library's, only those that are generators."""
    for member in list(vars(kind).values()):
        if (is_users and not _is_descriptor_of_c(member)) or as_generator(member):
            yield member
    yield from (base for base in kind.__bases__ if base.__module__ not in _BASE_MODULES)


_BASE_MODULES = "builtins", "abc", "typing", "collections.abc"


def _is_descriptor_of_c(member: Any) -> bool:
    return hasattr(type(member), "__objclass__")


def _function_references(function: FunctionType) -> Iterator[Any]:
    """A function's defaults, its closure, and the globals that it names.

    A worker imports a module-level function by name, and with it a copy of each of its globals.
    So they count as held, although an ordinary pickle would leave them out.
    """
    yield function.__defaults__
    yield function.__kwdefaults__
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    is_users = _is_users_module(str(function.__globals__.get("__name__")))
    names = list(dict.fromkeys(_names_in(function.__code__)))
    namespaces = [function.__globals__]
    for variables in namespaces:
        for value in (variables[name] for name in names if name in variables):
            if not issubclass(type(value), ModuleType):
                if is_users or as_generator(value):
                    yield value
            elif is_users and _is_users_module(namespace(value).get("__name__", "")):
                # As in `augmentations.train(image)`, where the attribute is among the names too.
                is_new = not any(namespace(value) is known for known in namespaces)
                namespaces += [namespace(value)] if is_new else []


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
