"""Finds the random generators that a function or a data set holds, by pickling it into nothing.

That visits them in the same order in the trainer and in a worker, so a generator's number is the
same in both.
"""

import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.generators import Generator, as_generator, reduce_global
from functional_loader._util.pickling import PickledItems, SharedList, is_installed, namespace
from functional_loader._util.tensors import is_tensor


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
