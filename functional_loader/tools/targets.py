"""Finds what the command line names: a pipeline in a file or a module, and a saved state."""

import importlib
import importlib.util
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from functional_loader.errors import LoaderError, PipelineError, StateError
from functional_loader.pipeline import Pipeline, program_of
from functional_loader.runtime import shipping
from functional_loader.state import State


class Mistake(LoaderError):
    """The command cannot be carried out as it was typed."""


def find_pipeline(target: str, for_workers: bool = False) -> Pipeline:
    where, _, name = target.rpartition(":")
    if not where or not all(word.isidentifier() for word in name.split(".")):
        raise Mistake(f"{target!r} names no pipeline. Write file.py:name or module:name.")
    is_file = where.endswith(".py") or "/" in where or os.sep in where
    if is_file and not os.path.isfile(where):
        raise Mistake(f"There is no file {where}.")
    sys.argv[:] = [where]  # The file may parse arguments of its own.
    # Behind the standard library, or a neighbour called types.py would keep workers from starting.
    at = next((n for n, folder in enumerate(sys.path) if folder.endswith("-packages")), 0)
    sys.path[at:at] = [str(Path(where).resolve().parent)] * is_file + [os.getcwd()]
    with _users_code(f"Importing {where}"):
        module = _run_file(Path(where).resolve()) if is_file else importlib.import_module(where)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if isinstance(value, Pipeline)]
        advice = f" Its pipelines: {', '.join(names)}." if names else ""
        raise Mistake(f"{where} has no {name!r}.{advice}") from None
    verb = "is"
    if callable(found):
        with _users_code(f"Calling {name}()"):
            found, verb = found(), "returns"
    if not isinstance(found, Pipeline):
        raise Mistake(
            f"{target} {verb} a value of the type {type(found).__name__}. Name a pipeline, or a "
            "function that takes no arguments and returns one."
        )
    if is_file and for_workers:
        _send_by_value(module, found)
    return found


@contextmanager
def _users_code(doing: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = (str(Path(__file__).parents[1]), "<", *importlib.__path__, *_libraries())
        own = [frame for frame in frames if not frame.filename.startswith(ours)]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise Mistake(f"{doing} failed{place}: {type(error).__name__}: {error}") from error


def _libraries() -> list[str]:
    return [os.path.dirname(os.__file__), *(p for p in sys.path if p.endswith("-packages"))]


def _run_file(path: Path) -> ModuleType:
    """Runs it under the name that `import` would give it, so that a main guard holds."""
    name, root = path.stem, path.parent
    while (root / "__init__.py").is_file() and root != root.parent:  # It may import relatively.
        name, root = f"{root.name}.{name}", root.parent
    if root != path.parent and path.suffix == ".py" and "." not in path.stem:
        sys.path.append(str(root))
        if name.partition(".")[0] not in sys.modules:
            return importlib.import_module(name)
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _send_by_value(module: ModuleType, pipeline: Pipeline) -> None:
    """Has the file's definitions travel as a script's do, so that no worker runs it again.

    If they cannot, as when they refer to a lock, the workers import the file.
    """
    definitions = list(_definitions(module, module.__name__, ""))
    for definition in definitions:
        definition.__module__ = "__main__"
    cloudpickle.register_pickle_by_value(module)
    try:
        with warnings.catch_warnings(action="ignore"):
            shipping.pack(program_of(pipeline, "check"), None)
    except PipelineError:
        cloudpickle.unregister_pickle_by_value(module)
        for definition in definitions:
            definition.__module__ = module.__name__


def _definitions(owner: Any, module: str, prefix: str) -> Iterator[Any]:
    for name, value in list(vars(owner).items()):
        is_own = isinstance(value, type | FunctionType) and value.__module__ == module
        if is_own and value.__qualname__ == prefix + name:
            yield value
            if isinstance(value, type):
                yield from _definitions(value, module, f"{prefix}{name}.")


def read_state(path: str) -> State:
    """The state in a JSON file, alone or once within other data. "-" is standard input."""
    try:
        data = json.loads(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
        states = list(_states_in(data))
    except OSError as error:
        raise Mistake(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise Mistake(
            f"{path} is not JSON ({error}). Save a state with json.dump(state.to_dict(), file)."
        ) from error
    if len(states) > 1:
        raise Mistake(f"{path} holds {len(states)} states. Put the one to use in a file alone.")
    try:
        return State.from_dict(states[0] if states else data)
    except StateError as error:
        raise Mistake(f"{path}: {error}") from error


def _states_in(data: Any) -> Iterator[dict[str, Any]]:
    if isinstance(data, dict) and {"cursor", "fingerprint"} <= data.keys():
        yield data
    elif isinstance(data, dict | list):
        for value in data.values() if isinstance(data, dict) else data:
            yield from _states_in(value)
