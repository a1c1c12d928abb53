"""Sends a pipeline to the workers: one pickle, with the large arrays beside it.

The arrays stay out of the pickle so that all workers can share one copy, and a memory-mapped array
travels as its path. A pipeline that a loader switches to travels as an `Update`, which names the
stages that the workers have already. Only what the trainer has just pickled is ever unpickled here.
"""

import io
import mmap
import os
import pickle
import socket
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from functional_loader._util.callers import warn
from functional_loader._util.generators import reduce_global
from functional_loader._util.pickling import SharedList, is_swapped_array, reduce_swapped
from functional_loader._util.tensors import Array, is_plain_tensor, to_numpy, to_tensor
from functional_loader.errors import PipelineError, SourceError
from functional_loader.pipeline import Handover, Lineage, Program, Stage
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
_LARGEST_UPDATE = 16 << 20


class Shipment(NamedTuple):
    """A pickled pipeline."""

    parts: list[Array]
    """The pickle, and then the memory of its large arrays."""
    definitions: list[Any]
    """The classes and functions that travel by value. Results refer to them by number."""
    libraries: list[str]
    """The installed modules that it needs."""


class Update(NamedTuple):
    """The pipeline that a loader has switched to, for workers that have its `Shipment`."""

    number: int
    """Counts the switches since the shipment."""
    data: bytes
    """A pickle of the program, and of the classes that have been added to the definitions."""
    since: dict[Any, int]
    """For each member with tasks: the number of the first update in which it was as it is now."""


class Shipper:
    """Pickles the pipeline and reads its code once, so that replacement workers get the same."""

    def __init__(self, program: Program, worker_init: Any) -> None:
        self._program, self._worker_init = program, worker_init
        self._lineage = Lineage(program)
        self.update: Update | None = None
        self._shipped_definitions = 0
        self._known: list[Any] = []
        self._numbers: dict[Any, int] = {}
        """The place in `_known` of the shipment's classes and stages, and of their signatures."""
        self._snapshot: Snapshot | None = None
        self._shipment: Shipment | None = None

    @property
    def snapshot(self) -> Snapshot:
        self._snapshot = self._snapshot or Snapshot()
        return self._snapshot

    @property
    def shipment(self) -> Shipment:
        if self._shipment is None:
            self._shipment = pack(self._program, self._worker_init)
            self._shipped_definitions = len(self._shipment.definitions)
            self._known = _known(self._program, self._shipment.definitions)
            self._numbers = {}
            for number, value in enumerate(self._known):
                # A function is sent again, since the variables that it uses may have changed.
                if not isinstance(value, FunctionType):
                    self._numbers[id(value)] = number
                if isinstance(value, Stage) and (signature := self._lineage.signature(value)):
                    self._numbers[signature] = number
        return self._shipment

    def switch(self, program: Program) -> tuple[Handover, bool]:
        """Moves on to `program`. Returns what stays valid, and whether the workers can go on.

        They cannot if it brings much new data, which only a shipment lets them share.
        """
        handover = self._lineage.move_to(program)
        try:
            goes_on = self._shipment is None or self._make_update(program, handover)
        except BaseException:
            self._lineage.move_to(self._program)
            raise
        self._program = program
        if not goes_on:
            self.forget_pipeline()
        return handover, goes_on

    def _make_update(self, program: Program, handover: Handover) -> bool:
        file, definitions = io.BytesIO(), self.shipment.definitions
        pickler = _UpdatePickler(file, self._number_of)
        _dump_each(pickler, file, _named_stages(program))
        has_functions = any(isinstance(each, FunctionType) for each in pickler.definitions)
        # New functions would not see the variables that worker_init has set in their script.
        if file.tell() > _LARGEST_UPDATE or (has_functions and self._worker_init):
            return False
        # Results name classes by number, and may outlive an update, so the list only grows.
        definitions += [
            c for c in pickler.definitions if isinstance(c, type) and c not in definitions
        ]
        pickler.dump((program, definitions[self._shipped_definitions :]))
        number, _, before = self.update or (0, b"", {})
        since = {id: number + 1 for id, member in program.members.items() if member.has_tasks}
        since |= {id: before.get(id, 0) for id in handover.kept}
        self.update = Update(number + 1, file.getvalue(), since)
        return True

    def _number_of(self, value: Any) -> int | None:
        """Where the workers have this object or its equal, if they do."""
        number = self._numbers.get(id(value))
        if number is None and isinstance(value, Stage):
            return self._numbers.get(self._lineage.signature(value))
        return number

    def forget_pipeline(self) -> None:
        """Makes the next workers get the pipeline's objects as they are then."""
        self._shipment = self.update = None
        self._known, self._numbers = [], {}

    def clear(self) -> None:
        self._snapshot = None
        self.forget_pipeline()


def _known(program: Program, definitions: list[Any]) -> list[Any]:
    """What an update may name by number. The trainer and the workers list it alike."""
    return [*program.stages_by_id.values(), *definitions]


def _named_stages(program: Program) -> list[tuple[str, Any]]:
    return [(f"stage {s.name or s.label!r}", s) for s in program.stages_by_id.values()]


def pack(program: Program, worker_init: Any) -> Shipment:
    """Pickles a program. An error names the stage that cannot be pickled."""
    file, buffers = io.BytesIO(), list[Array]()
    pickler = _Pickler(file, 5, set_aside(buffers, _LEAST_SHARED))
    # Nothing refers to hdf5plugin, which adds its filters to HDF5 when it is imported.
    pickler.dump(sys.modules.get("hdf5plugin"))
    _dump_each(pickler, file, [*_named_stages(program), ("worker_init", worker_init)])
    definitions = list(pickler.definitions)
    pickler.dump((program, worker_init, definitions))
    parts = [np.frombuffer(file.getvalue(), np.uint8), *buffers]
    return Shipment(parts, definitions, needed(pickler.named.values(), definitions))


def _dump_each(pickler: "_Pickler", file: io.BytesIO, named: list[tuple[str, Any]]) -> None:
    """Pickles one by one, so that an error can name the stage. The memo sends nothing twice."""
    for name, part in named:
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
            warn(
                f"{name} pickles to {size / 1e6:,.0f} MB, of which each worker holds a copy. Keep "
                "its data in NumPy arrays, or give a list to fl.source: workers share those."
            )


def unpack(pickled: Any, buffers: Iterable[Any]) -> tuple[Program, Any, list[Any]]:
    """The program, `worker_init` and the definitions."""
    return _last_in(pickled, [], buffers)  # type: ignore[no-any-return]


def unpack_update(
    update: Update, shipped: Program, definitions: list[Any]
) -> tuple[Program, list[Any]]:
    """The update's program and all the definitions, given those of the shipment."""
    program, classes = _last_in(update.data, _known(shipped, definitions), ())
    return program, definitions + classes


def _last_in(pickled: Any, known: list[Any], buffers: Iterable[Any]) -> Any:
    """The last of several pickles, which may name the `known` objects by number."""
    file = io.BytesIO(pickled)
    unpickler = _Unpickler(file, buffers=buffers)
    unpickler.known = known
    environment.unpacking = True
    try:
        while file.tell() < len(pickled):
            last = unpickler.load()
    finally:
        environment.unpacking = False
    return last


class _Unpickler(pickle.Unpickler):
    known: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.known[number]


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


class _UpdatePickler(_Pickler):
    """Names by number what the workers have already."""

    def __init__(self, file: io.BytesIO, number_of: Callable[[Any], int | None]) -> None:
        self._number_of = number_of
        super().__init__(file, 5)

    def persistent_id(self, value: Any) -> int | None:
        return self._number_of(value)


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
