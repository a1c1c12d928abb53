"""A pipeline on its way to the workers: one pickle, with the large arrays beside it.

Only what the trainer has just pickled is ever unpickled here.
"""

import io
import pickle
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from functional_loader.errors import PipelineError
from functional_loader.pickled import is_swapped_array, reduce_swapped
from functional_loader.pipeline.run.program import Program
from functional_loader.runtime.system import environment
from functional_loader.runtime.system.snapshot import Snapshot
from functional_loader.runtime.work import arrays, libraries
from functional_loader.runtime.work.results import set_aside
from functional_loader.sources.adapters.hdf5 import reduce_hdf5
from functional_loader.tensors import Array, is_plain_tensor, to_numpy, to_tensor

_LEAST_SHARED = 4096
_HUGE = 64 << 20


class Shipment(NamedTuple):
    parts: list[Array]
    """The pickle, and then the memory of its large arrays."""
    definitions: list[Any]
    """The classes and functions that travel by value. Results refer to them by number."""
    libraries: list[str]
    """The installed modules that it needs."""


class Shipper:
    """Takes the pipeline and its code once, so that workers started later get the very same."""

    def __init__(self, program: Program, worker_init: Any) -> None:
        self._program, self._worker_init = program, worker_init
        self._snapshot: Snapshot | None = None
        self._shipment: Shipment | None = None

    @property
    def snapshot(self) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot()
        return self._snapshot

    @property
    def shipment(self) -> Shipment:
        self._shipment = self._shipment or pack(self._program, self._worker_init)
        return self._shipment

    def clear(self) -> None:
        self._snapshot = self._shipment = None


def pack(program: Program, worker_init: Any) -> Shipment:
    file, buffers = io.BytesIO(), list[Array]()
    # Stage by stage, so that an error can name the stage. Pickle's memo sends nothing twice.
    pickler = _Pickler(file, 5, set_aside(buffers, _LEAST_SHARED))
    named = [(f"stage {s.name or s.label!r}", s) for s in program.stages_by_id.values()]
    for name, part in [*named, ("worker_init", worker_init)]:
        before = file.tell()
        try:
            pickler.dump(part)
        except Exception as error:
            raise PipelineError(
                f"{name} cannot be sent to the workers: {type(error).__name__}: {error}. Open "
                "files, locks and connections in a functools.cached_property, so that each worker "
                'opens its own. Or leave them out in __getstate__, or use executor="thread".'
            ) from error
        if (size := file.tell() - before) > _HUGE:
            warnings.warn(
                f"{name} pickles to {size / 1e6:,.0f} MB, of which each worker holds a copy. Keep "
                "its data in NumPy arrays, or give a list to fl.source: workers share those.",
                stacklevel=_callers_level(),
            )
    definitions = list(pickler.definitions)
    pickler.dump((program, worker_init, definitions))
    parts = [np.frombuffer(file.getvalue(), np.uint8), *buffers]
    return Shipment(parts, definitions, libraries.needed(pickler.named.values(), definitions))


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("functional_loader."):
        frame, level = frame.f_back, level + 1
    return level


def unpack(pickled: Any, buffers: Iterable[Any]) -> tuple[Program, Any, list[Any]]:
    """The program, `worker_init` and the definitions."""
    file = io.BytesIO(pickled)
    unpickler = pickle.Unpickler(file, buffers=buffers)
    environment.unpacking = True
    try:
        while file.tell() < len(pickled):
            last = unpickler.load()
    finally:
        environment.unpacking = False
    return last  # type: ignore[no-any-return]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.definitions: dict[Any, None] = {}
        self._deleted = cache(arrays.deleted_maps)
        self._cached: Callable[[type], set[str]] = cache(_cached_properties)
        self.named: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if (kind := type(value)) in (np.ndarray, np.memmap):
            if value.nbytes >= _LEAST_SHARED and not value.dtype.hasobject:
                return arrays.reduce(value, self._deleted)
            if is_swapped_array(plain := np.asarray(value)):
                return reduce_swapped(plain)
        elif is_plain_tensor(value):
            self.named[id(kind)] = kind
            return to_tensor, (to_numpy(value),)
        elif kind is cached_property:  # On Python 3.11 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        elif (names := self._cached(kind)) and (reduced := _unopened(value, names)):
            return reduced
        elif reopened := reduce_hdf5(value):
            return reopened
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type | FunctionType):
            self.definitions[value] = None
        elif isinstance(value, type | FunctionType | ModuleType):
            self.named[id(value)] = value
        return reduced


def _cached_properties(kind: type) -> set[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return {name for name, member in members if type(member) is cached_property}


def _unopened(value: Any, cached: set[str]) -> tuple[Any, ...] | None:
    """How to pickle `value` without the cached properties that cannot travel, if it has any."""
    own = getattr(value, "__dict__", {})
    if left := {name for name in cached if name in own and not _can_travel(own[name])}:
        match value.__reduce_ex__(5):
            case make, arguments, dict(state), *rest:
                return make, arguments, {k: v for k, v in state.items() if k not in left}, *rest
    return None


def _can_travel(value: Any) -> bool:
    with suppress(Exception):
        # cloudpickle would send a text file as a copy of all that is in it.
        return not isinstance(value, io.IOBase) and bool(cloudpickle.dumps(value, 5, lambda _: 0))
    return False
