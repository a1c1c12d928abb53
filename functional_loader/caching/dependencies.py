"""Finds the code, the values and the files that a pipeline's samples depend on.

It starts at the stages' arguments. Of a user's function it takes the bytecode, the defaults, and
the variables that the code reads, and it follows these to other functions and objects. An installed
library's function counts by its name alone. Comments, docstrings, line numbers and the names of
local variables do not count.

Each function and variable has its own digest, so that an error can name the one that has changed.
"""

import copyreg
import dis
import hashlib
import importlib.util
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from functional_loader._util.pickling import SharedList, is_installed, namespace
from functional_loader._util.tensors import is_tensor, to_numpy
from functional_loader.pipeline import Stage
from functional_loader.sources.adapters.description import describe
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import one_file

READER_DATA = "the data of "
"""Begins the name of the digest of a reader's checksums."""

_PLAIN = {type(None), bool, int, float, complex, str, bytes, range}
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_READS_VARIABLE = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"
_READS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD"


class Dependencies:
    """What some stages depend on, at the moment when this is made.

    Attributes:
        digests: A digest of each function and variable, by a description of it.
        files: The files of the readers and memory maps that were met.
    """

    def __init__(self, stages: Iterable[Stage]) -> None:
        self.files: list[FileSet] = []
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        # Each object, kept so that no id is used again, and where it was first met.
        self._seen: dict[int, tuple[Any, str, int]] = {}
        self._counts = Counter[str]()
        for stage in stages:
            self._add_stage(stage)
        self.digests = {name: found.hexdigest()[:16] for name, found in self._hashes.items()}
        self._seen.clear()

    def _add_stage(self, stage: Stage) -> None:
        for argument in fields(stage):
            value = getattr(stage, argument.name)
            is_default = value is argument.default or argument.name == "name"
            if is_default or not argument.repr:
                continue
            if argument.name == "inputs":  # A stream's files count by their names and contents.
                value = [part for part in value if not isinstance(part, str | os.PathLike)]
            self._add(value, f"an argument of {stage.verb}")

    def _write(self, name: str, *values: object) -> None:
        self._hashes[name].update(ascii(values).encode())

    def _add(self, value: Any, name: str) -> None:
        """Adds `value` to the digest called `name`."""
        kind = type(value)
        if kind is bytes:
            self._write(name, len(value))
            self._hashes[name].update(value)
        elif kind in _PLAIN:
            self._write(name, value)
        elif kind is tuple:
            self._add_items(value, name)
        elif id(value) not in self._seen:
            self._counts[name] += 1
            self._seen[id(value)] = value, name, self._counts[name]
            self._add_object(value, name)
        elif kind is FunctionType or issubclass(kind, type):
            self._write(name, value.__name__)
        else:  # Its content is in a digest already, but which object it is must count here.
            self._write(name, *self._seen[id(value)][1:])

    def _add_items(self, items: Any, name: str) -> None:
        if set(map(type, items)) <= _PLAIN - {bytes}:
            self._write(name, *items)
            return
        self._write(name, len(items))
        for item in items:
            self._add(item, name)

    def _add_object(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind is list:
            self._add_items(value, name)
        elif kind is dict:
            self._add_items(value.keys(), name)
            self._add_items(value.values(), name)
        elif kind in (set, frozenset):  # Their order differs between processes.
            self._add_items(sorted(value, key=repr), name)
        elif kind is FunctionType:
            self._add_function(value, name)
        elif kind is MethodType:
            self._add_items([value.__func__, value.__self__], name)
        elif kind in (staticmethod, classmethod):
            self._add(value.__func__, name)
        elif kind in (property, cached_property):
            self._add(value.fget if kind is property else value.func, name)
        elif issubclass(kind, ModuleType):
            self._write(name, namespace(value).get("__name__"))
        elif issubclass(kind, type):
            self._add_class(value, name)
        elif issubclass(kind, np.ndarray) or is_tensor(value):
            self._add_array(value, name)
        elif issubclass(kind, FileSet):
            self.files.append(value)
        elif kind is SharedList:
            self._add(value._items, name)
        else:
            self._add(kind, name)
            # What cannot be pickled, such as a lock or an open file, counts by its class alone.
            with suppress(Exception):
                self._add_instance(value, name)

    def _add_array(self, value: Any, name: str) -> None:
        array = to_numpy(value) if is_tensor(value) else value
        self._write(name, array.dtype.str, array.shape)
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if isinstance(owner, np.memmap) and owner.filename and os.path.isfile(owner.filename):
            self.files.append(one_file(os.fspath(owner.filename)))
            start = owner.offset + array.ctypes.data - owner.ctypes.data
            self._write(name, start, array.strides)
        elif array.dtype.hasobject or np.ma.isMaskedArray(array):
            self._add(array.tolist(), name)
        else:
            self._hashes[name].update(np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def _add_instance(self, value: Any, name: str) -> None:
        if isinstance(value, Iterator):
            return
        attributes = getattr(value, "__dict__", {})
        if "__wrapped__" in attributes:  # As of `functools.cache`, which pickles as a name.
            self._add(attributes["__wrapped__"], name)
            return
        if _is_reader(value):
            reader = describe(value)  # Its other attributes say where the data lies.
            self.files += reader.file_sets()
            self._write(READER_DATA + type(value).__name__, *map(tuple, reader.checksums()))
            return
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            self._write(name, reduced)
            return
        for part in reduced:
            if type(part) is dict and not _is_from_library(type(value)):
                for attribute, item in part.items():
                    self._add(item, f"{type(value).__name__}.{attribute}")
            else:
                self._add(list(part) if isinstance(part, Iterator) else part, name)

    def _add_class(self, kind: type, name: str) -> None:
        self._write(name, kind.__name__)
        if _is_from_library(kind):
            return
        self._add(kind.__bases__, name)
        for attribute, value in sorted(vars(kind).items()):
            if not attribute.startswith("__") or type(value) is FunctionType:
                self._add(value, f"{kind.__name__}.{attribute}")

    def _add_function(self, function: FunctionType, name: str) -> None:
        code, own = function.__code__, function.__name__
        self._write(name, own)
        closure = {}
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                closure[variable] = cell.cell_contents
        if _is_library_file(code.co_filename):
            self._add(closure, name)  # A decorator holds the user's function there.
            return
        self._add((function.__defaults__, function.__kwdefaults__), f"a default of {own}")
        self._add_code(code, own, function.__globals__ | closure)

    def _add_code(self, code: CodeType, function: str, variables: dict[str, Any]) -> None:
        name = f"the code of {function}"
        instructions = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
        for at, each in enumerate(instructions):
            if isinstance(each.argval, CodeType):
                self._add_code(each.argval, function, variables)
            elif each.opcode in dis.hasconst:
                constant = code.co_consts[each.arg or 0]  # `argval` lacks the names of keywords.
                is_set = type(constant) is frozenset
                self._write(name, sorted(constant, key=repr) if is_set else constant)
            elif each.opcode in dis.hasname:
                self._write(name, each.opname, each.argval)
            else:
                self._write(name, each.opname, each.arg)
            if each.opname == "IMPORT_NAME":
                self._add_imported(each.argval)
            elif each.opname in _READS_VARIABLE and each.argval in variables:
                path, value = _follow(each.argval, variables[each.argval], instructions[at + 1 :])
                self._add(value, f"{path}, which {function} uses")

    def _add_imported(self, module: str) -> None:
        """A module that is imported only when a function runs counts by its text."""
        for dotted in module.partition(".")[0], module:
            try:
                spec = importlib.util.find_spec(dotted)
            except (ImportError, ValueError):
                return
            if spec is None or (spec.origin and not spec.has_location):
                return
            if spec.origin and _is_library_file(spec.origin):
                return
        if spec and spec.origin:
            self._add(Path(spec.origin).read_bytes(), f"the module {module}")


def _is_reader(value: Any) -> bool:
    """Whether it is one of the package's own sources of stored data, or derives from one."""
    is_ours = any(kind.__module__.startswith("functional_loader.") for kind in type(value).__mro__)
    return is_ours and (hasattr(value, "_files") or hasattr(value, "_checksums"))


def _follow(path: str, value: Any, instructions: list[dis.Instruction]) -> tuple[str, Any]:
    """What code such as `args.length` reads, so that the rest of `args` does not count."""
    for each in instructions:
        if each.opname not in _READS_ATTRIBUTE:
            break
        is_module = issubclass(type(value), ModuleType)
        attributes = namespace(value) if is_module else getattr(value, "__dict__", {})
        if each.argval not in attributes or (is_module and _is_library_module(value)):
            break
        path, value = f"{path}.{each.argval}", attributes[each.argval]
    return path, value


def _is_library_file(path: str) -> bool:
    return is_installed(path) or path.startswith((_PACKAGE, "<frozen "))


def _is_library_module(module: object) -> bool:
    attributes = namespace(module)
    if attributes.get("__name__") == "__main__":
        return False
    places = [attributes.get("__file__"), *attributes.get("__path__", ())]
    return all(_is_library_file(place) for place in places if isinstance(place, str))


def _is_from_library(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return module is not None and _is_library_module(module)
