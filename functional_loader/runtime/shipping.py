"""Sends a pipeline to the workers: one pickle, with the large arrays beside it.

The arrays stay out of the pickle so that all workers can share one copy, and a memory-mapped array
travels as its path. Only what the trainer has just pickled is ever unpickled here.
"""

import io
import mmap
import os
import pickle
import socket
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from functional_loader._util.pickling import SharedList, is_swapped_array, reduce_swapped
from functional_loader._util.tensors import Array, is_plain_tensor, to_numpy, to_tensor
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline import Program, reduce_global
from functional_loader.runtime import environment, shared_memory
from functional_loader.runtime.code_snapshot import Snapshot, needed
from functional_loader.runtime.results import set_aside
from functional_loader.sources.adapters.hdf5 import reduce_hdf5


def reduce(array: Array, deleted: Callable[[], set[str]]) -> tuple[Any, ...]:
    """How to pickle a large array without copying it into the pickle.

    A view of a memory-mapped file becomes the file's path and an offset. Any other array becomes an
    out-of-band buffer over the memory that it spans.
    """
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    # With negative strides, the array's memory begins this many bytes before its first item.
    below = -sum(reach for reach in reaches if reach < 0)
    span = sum(map(abs, reaches)) + array.itemsize
    mapped = _memmap_beneath(array)
    path = getattr(mapped, "filename", None)
    if path and os.path.isfile(path) and os.path.realpath(path) not in deleted():
        offset = mapped.offset + array.ctypes.data - mapped.ctypes.data
        file = str(mapped.filename), socket.gethostname(), os.stat(mapped.filename).st_ino
        place = file, array.flags.writeable, offset - below + span, offset
        return _from_file, (*place, array.shape, array.dtype, array.strides)
    if span > array.nbytes:
        array, below, span = np.ascontiguousarray(array), 0, array.nbytes
    corner = [slice(-1, None) if stride < 0 else slice(1) for stride in array.strides]
    lowest = np.asarray(array)[*corner, ...].reshape(1).view(np.uint8)
    raw = pickle.PickleBuffer(np.lib.stride_tricks.as_strided(lowest, (span,), (1,)).data)
    return np.ndarray, (array.shape, array.dtype, raw, below, array.strides)


def _memmap_beneath(array: Any) -> Any:
    """The `np.memmap` that `array` is a view of, unless that is copy-on-write."""
    while array is not None and not isinstance(base := getattr(array, "base", None), mmap.mmap):
        array = base
    return array if isinstance(array, np.memmap) and array.mode != "c" else None


def deleted_maps() -> set[str]:
    """The paths that no longer lead to the file that this process mapped. Only Linux can tell."""
    with suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        ending = " (deleted)"
        return {n.split(None, 5)[5].removesuffix(ending) for n in lines if n.endswith(ending)}
    return set()


def _from_file(
    file: tuple[str, str, int], writable: bool, end: int, offset: int, *layout: Any
) -> Array:
    """In a worker: the view that `reduce` described."""
    shape, dtype, strides = layout
    if len(whole := _mapped(*file, writable)) < end:
        raise SourceError(f"{file[0]} is shorter than when the trainer mapped it.")
    return np.ndarray(shape, dtype, whole, offset, strides)


@cache
def _mapped(path: str, machine: str, inode: int, writable: bool) -> Array:
    try:
        with open(path, "r+b" if writable else "rb") as file:
            if os.fstat(file.fileno()).st_ino != inode and machine == socket.gethostname():
                raise SourceError(f"{path} has been replaced since the trainer mapped it.")
            size = os.fstat(file.fileno()).st_size
            return shared_memory.mapped(file.fileno(), 0, size, writable=writable)
    except OSError as error:
        raise SourceError(
            f"A worker cannot map {path}: {error.strerror}. Every worker must see it at that path."
        ) from None


_LEAST_SHARED = 4096
_HUGE = 64 << 20


class Shipment(NamedTuple):
    """A pickled pipeline."""

    parts: list[Array]
    """The pickle, and then the memory of its large arrays."""
    definitions: list[Any]
    """The classes and functions that travel by value. Results refer to them by number."""
    libraries: list[str]
    """The installed modules that it needs."""


class Shipper:
    """Pickles the pipeline and reads its code once, so that replacement workers get the same."""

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

    def forget_pipeline(self) -> None:
        """Makes the next workers get the pipeline's objects as they are then."""
        self._shipment = None

    def clear(self) -> None:
        self._snapshot = self._shipment = None


def pack(program: Program, worker_init: Any) -> Shipment:
    """Pickles a program. An error names the stage that cannot be pickled."""
    file, buffers = io.BytesIO(), list[Array]()
    # Stage by stage, so that an error can name the stage. Pickle's memo sends nothing twice.
    pickler = _Pickler(file, 5, set_aside(buffers, _LEAST_SHARED))
    named = [(f"stage {s.name or s.label!r}", s) for s in program.stages_by_id.values()]
    # Nothing refers to hdf5plugin, which adds its filters to HDF5 when it is imported.
    pickler.dump(sys.modules.get("hdf5plugin"))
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
    return Shipment(parts, definitions, needed(pickler.named.values(), definitions))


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
    """cloudpickle, with arrays out of band. It notes the classes and modules that it meets."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.definitions: dict[Any, None] = {}
        self._deleted = cache(deleted_maps)
        self._cached: Callable[[type], set[str]] = cache(_cached_properties)
        self.named: dict[int, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if (kind := type(value)) in (np.ndarray, np.memmap):
            if value.nbytes >= _LEAST_SHARED and not value.dtype.hasobject:
                return reduce(value, self._deleted)
            if is_swapped_array(plain := np.asarray(value)):
                return reduce_swapped(plain)
        elif is_plain_tensor(value):
            self.named[id(kind)] = kind
            return to_tensor, (to_numpy(value),)
        elif kind is cached_property:  # On Python 3.11 it holds a lock.
            return cached_property, (value.func,), {"attrname": value.attrname}
        elif (names := self._cached(kind)) and (reduced := _unopened(value, names)):
            return reduced
        elif reopened := reduce_hdf5(value) or reduce_global(value):
            return reopened
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type | FunctionType):
            self.definitions[value] = None
        elif isinstance(value, type | FunctionType | ModuleType):
            self.named[id(value)] = value
        return reduced


_FULLY_CHECKED = 64 << 20
_READ_ONLY_MODULES = ("functional_loader.sources", "functional_loader.caching")


def user_checksum(program: Program) -> object:
    """A value that changes when the user's datasets, functions or transforms are edited.

    Of an array over 64 MB it reads about a million evenly spread bytes. If something cannot be
    pickled, which threads allow, it equals no other value.
    """
    file, buffers = io.BytesIO(), list[Array]()
    stages = [stage for stage in program.stages_by_id.values() if stage.runs_user_code]
    try:
        _UserPickler(file, 5, set_aside(buffers, _LEAST_SHARED)).dump(stages)
    except Exception:
        return object()
    sums = [zlib.crc32(file.getbuffer())]
    for buffer in buffers:
        stride = 1 if len(buffer) <= _FULLY_CHECKED else len(buffer) >> 20 | 1
        sums.append(zlib.crc32(np.ascontiguousarray(buffer[::stride]).data))
    return sums


class _UserPickler(_Pickler):
    """Leaves out lists of records and the package's own readers, which are large and fixed."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is SharedList or type(value).__module__.startswith(_READ_ONLY_MODULES):
            return int, ()
        return super().reducer_override(value)


def _cached_properties(kind: type) -> set[str]:
    members = (each for base in kind.__mro__ for each in vars(base).items())
    return {name for name, member in members if type(member) is cached_property}


def _unopened(value: Any, cached: set[str]) -> tuple[Any, ...] | None:
    """How to pickle `value` without its unpicklable cached properties, if it has any."""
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
