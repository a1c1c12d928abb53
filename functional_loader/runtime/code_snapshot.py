"""The code that workers run: the user's modules as they were, and the libraries that they need.

Workers must run the code that was on disk when their loader started. The user's own modules travel
as text, so a later edit changes nothing. Installed libraries are too large for that, so a worker
refuses to import a file of theirs that has been written since.

This module imports only the standard library: its finder is installed before any other import.
"""

import errno
import linecache
import os
import random
import socket
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from functional_loader._util.pickling import is_installed, namespace


class Snapshot:
    """The user's source files, read in the trainer. A worker's imports go through it."""

    def __init__(self) -> None:
        self._taken, self._machine, folder = time.time(), socket.gethostname(), ""
        with suppress(OSError):
            folder = os.getcwd()
        entries = [entry for entry in sys.path if isinstance(entry, str | os.PathLike)]
        self.path = [os.path.join(folder, entry) if entry else folder for entry in entries]
        files = {name: namespace(each).get("__file__") for name, each in sys.modules.copy().items()}
        self._modules = {
            name: file
            for name, file in files.items()
            if isinstance(file, str) and file.endswith(".py") and not is_installed(file)
        }
        # Their neighbours too, since a transform may import one only when it is called.
        folders = {*self.path, *map(os.path.dirname, self._modules.values())}
        self._sources: dict[str, tuple[bytes, float]] = {}
        for own in (each for each in folders if not is_installed(each)):
            for file in Path(own).glob("*.py"):
                with suppress(OSError):
                    modified = file.stat().st_mtime  # First, or old text could get a new time.
                    self._sources[os.path.abspath(file)] = file.read_bytes(), modified

    def install(self) -> None:
        """In a worker: makes this the first finder of modules."""
        self._at_home = self._machine == socket.gethostname()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        others = [each for each in sys.meta_path if not isinstance(each, Snapshot)]
        finders = (each.find_spec for each in others if hasattr(each, "find_spec"))
        spec = next(filter(None, (find(name, path, target) for find in finders)), None)
        if self._at_home and name in self._modules and not (spec and spec.origin):
            spec = spec_from_file_location(name, self._modules[name])  # It has been deleted.
        if spec and spec.has_location and spec.origin:
            source = self._sources.get(os.path.abspath(spec.origin))
            if source and type(spec.loader) is SourceFileLoader:
                spec.loader = _AsItWas(name, spec.origin, *source)
            elif self._at_home and self._is_newer(name, spec.origin):
                raise OSError(  # Not an ImportError, which code often catches to go another way.
                    errno.ESTALE,
                    f"{spec.origin} has been written since the loader started, and a running "
                    "loader never changes its code. To go on with the new code, make a new loader",
                )
        return spec

    def _is_newer(self, name: str, file: str) -> bool:
        """Whether a file on the trainer's import path was written after the snapshot.

        Files elsewhere do not count, since libraries may generate modules as they run.
        """
        top = name.partition(".")[0]
        if not file.startswith(tuple(os.path.join(entry, top) for entry in self.path)):
            return False
        return os.path.isfile(file) and self._taken < os.path.getmtime(file) <= time.time()


class _AsItWas(SourceFileLoader):
    """Loads a module from its text in the snapshot.

    It reports the old modification time too, so cached bytecode is used only if it is of that text.
    """

    def __init__(self, name: str, path: str, text: bytes, modified: float) -> None:
        super().__init__(name, path)
        self._text, self._modified = text, modified

    def get_data(self, path: str) -> bytes:
        return self._text if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, float]:
        return {"mtime": self._modified, "size": len(self._text)}

    def exec_module(self, module: ModuleType) -> None:
        # Tracebacks read the source from here, and so do compilers such as TorchScript's.
        lines = decode_source(self._text).splitlines(keepends=True)
        linecache.cache[self.path] = len(self._text), None, lines, self.path
        super().exec_module(module)


def needed(named: Iterable[Any], definitions: Iterable[Any]) -> list[str]:
    """The installed modules that a pipeline needs, which the template imports for all workers.

    `named` are the objects that its pickle imports by name, and `definitions` those that it carries
    whole. The user's own modules are left out: whatever they create at import, such as an open
    file, must belong to one worker alone. A wrong answer here only slows the start.
    """
    named = list(named)
    direct = {*map(_home, named), *_imported_when_called([*named, *definitions])}
    generators: tuple[type, ...] = (random.Random,)
    if numpy_random := sys.modules.get("numpy.random"):
        generators += (numpy_random.Generator,)
    found, private, unseen = set[str](), set[str](), direct.copy()
    while unseen:
        found.add(name := unseen.pop())
        # Our own top level holds each adapter that the trainer has imported, with its framework.
        if name != "functional_loader" and (name in direct or not _is_library(name)):
            values = list(namespace(sys.modules.get(name)).values())
            unseen |= set(map(_home, values)) - found - {"__main__"}
            if any(issubclass(type(value), generators) for value in values):
                private.add(name.partition(".")[0])  # Its forks would all draw the same numbers.
    return sorted(n for n in found if _is_library(n) and n.partition(".")[0] not in private)


def _is_library(name: str) -> bool:
    file = namespace(sys.modules.get(name)).get("__file__")
    return isinstance(file, str) and is_installed(file) and name != "__main__"


def _home(value: Any) -> str:
    """The name of the module that defines `value`. `isinstance` would run a lazy proxy's code."""
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(namespace(value).get("__name__"))
    return str(getattr(value if issubclass(kind, type | FunctionType) else kind, "__module__", ""))


def _imported_when_called(values: list[Any]) -> Iterator[str]:
    """The modules that the user's functions and methods name, if the trainer has imported them."""
    for value in values:
        home = _home(value)
        if not _is_library(home) and not home.startswith("functional_loader."):
            for each in vars(value).values() if isinstance(value, type) else [value]:
                if type(each) is FunctionType:
                    yield from sys.modules.keys() & each.__code__.co_names
