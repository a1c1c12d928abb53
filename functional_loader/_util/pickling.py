"""Sends a list of records to the workers as two arrays, which they then share.

A worker unpickles one item at a time, so the list's memory is not repeated in each worker. Only
what this package has just pickled itself is ever unpickled here. The module also tells the user's
own code, which must be sent along, from installed libraries.
"""

import io
import os
import pickle
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from functional_loader._util.tensors import Array, is_plain_tensor, is_tensor

_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")

_SHORT = 1 << 12
_LARGE = 1 << 16
"""Bytes from which an array, or an object that several items refer to, travels beside the items."""

Allocate: TypeAlias = Callable[[tuple[int, ...], Any], Array]


class SharedList:
    """Holds `items` as they are. Its pickled copy unpickles one item each time it is asked.

    `empty` allocates the memory for the items' pickles. If that is where they are sent from, long
    `bytes` are copied only once.
    """

    def __init__(self, items: Sequence[Any], empty: Allocate = np.empty) -> None:
        self._items, self._empty = items, empty

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    @property
    def items(self) -> Sequence[Any]:
        return self._items

    @property
    def is_plain(self) -> bool:
        """Whether indexing the items runs no user code."""
        return type(self._items).__getitem__ in (list.__getitem__, tuple.__getitem__)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.is_plain:
            return SharedList, (self._items,)  # Indexing it runs user code, which workers must do.
        data = Written()
        pickler = _ItemPickler(data)
        ends, met = array("q", [0]), pickler.met
        for item in self._items:
            pickler.dump(item)
            pickler.clear_memo()
            ends.append(data.size)
            if met:
                # If a later item holds one of these objects too, it is sent only once more.
                if ends[-1] - ends[-2] >= _LARGE:
                    pickler.in_large_items.update((id(value), value) for value in met)
                met.clear()
        memory = self._empty((data.size,), np.uint8)
        data.copy_to(memory)
        return PickledItems, (memory, np.frombuffer(ends, np.int64), pickler.definitions)


class Written:
    """A pickler's file that keeps what it is given, and copies it once the total size is known."""

    def __init__(self) -> None:
        self.size = 0
        self._short = bytearray()  # Short writes in a row share one part.
        self._parts: list[bytes | bytearray] = [self._short]

    def write(self, data: Any) -> None:
        if type(data) is not bytes:
            data = pickle.PickleBuffer(data).raw()
        self.size += len(data)
        if type(data) is bytes and len(data) >= _SHORT:
            self._short = bytearray()
            self._parts += data, self._short
        else:
            self._short += data

    def copy_to(self, memory: Array) -> None:
        """Fills an array of `size` bytes."""
        view, start = memory.data, 0
        for part in self._parts:
            view[start : start + len(part)] = part
            start += len(part)


class PickledItems:
    """A `SharedList` in a worker: the items' pickles end to end, and where each one ends."""

    def __init__(self, data: Array, ends: Array, definitions: list[Any]) -> None:
        self._data, self._ends, self._definitions = data, ends, definitions

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        return loads(self._data.data[self._ends[index] : self._ends[index + 1]], self._definitions)


def loads(data: Any, definitions: Sequence[Any], buffers: Iterable[Any] = ()) -> Any:
    """Unpickles `data`, in which `definition(n)` stands for `definitions[n]`."""
    if not definitions:
        return pickle.loads(data, buffers=buffers)
    return Unpickler(data, definitions.__getitem__, buffers).load()


def definition(number: int) -> Any:
    """Stands in a pickle for an object that travels beside it. `Unpickler` replaces it."""
    raise pickle.UnpicklingError(f"definition {number} was left behind")


class _ItemPickler(pickle.Pickler):
    """Pickles items one by one, and sets aside what they share or what cannot be found by name.

    Attributes:
        definitions: What has been set aside: classes, functions, large arrays and shared objects.
        met: The other objects of the item in hand.
        in_large_items: By id, the objects of earlier items that pickled large.
    """

    def __init__(self, file: Written) -> None:
        super().__init__(file, protocol=5)
        self.definitions: list[Any] = []
        self.met: list[Any] = []
        self.in_large_items: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._importable: dict[int, Any] = {id(definition): definition}

    def reducer_override(self, value: Any) -> Any:
        key = id(value)
        if key in self._importable:
            return NotImplemented
        if key not in self._numbers:
            if isinstance(value, type | FunctionType):
                if _is_importable(value):
                    self._importable[key] = value
                    return NotImplemented
            elif key not in self.in_large_items and not _is_large_array(value):
                self.met.append(value)
                if is_tensor(value) and value.untyped_storage().nbytes() > value.nbytes:
                    return value.clone().__reduce_ex__(5)  # A view would bring all its storage.
                if _is_ordinary_array(value):  # Without a dtype object, it loads faster.
                    return np.ndarray, (value.shape, value.dtype.char, bytearray(value.data))
                return reduce_swapped(value) if is_swapped_array(value) else NotImplemented
            self._numbers[key] = len(self.definitions)
            self.definitions.append(value)
        return definition, (self._numbers[key],)


def is_swapped_array(value: Any) -> bool:
    """Whether NumPy's own pickle might change this array's byte order."""
    return type(value) is np.ndarray and not value.dtype.isnative and not value.dtype.hasobject


def reduce_swapped(value: Array) -> tuple[Any, ...]:
    """Pickles an array so that it keeps its byte order."""
    return np.ndarray, (value.shape, value.dtype, bytearray(value.tobytes()))


def _is_ordinary_array(value: Any) -> bool:
    if type(value) is not np.ndarray:
        return False
    return value.dtype.isbuiltin == 1 and value.dtype.kind in "biufc" and value.flags.carray


def _is_large_array(value: Any) -> bool:
    is_array = type(value) in (np.ndarray, np.memmap) or is_plain_tensor(value)
    return is_array and value.nbytes >= _LARGE


def _is_importable(value: Any) -> bool:
    """Whether another process can find this class or function by its name."""
    from cloudpickle import list_registry_pickle_by_value

    name = str(value.__module__)
    if any(
        f"{name}.".startswith(f"{by}.") for by in ("__main__", *list_registry_pickle_by_value())
    ):
        return False
    found: Any = sys.modules.get(name)
    path = value.__qualname__.split(".")
    return reduce(lambda owner, part: getattr(owner, part, None), path, found) is value


class Unpickler(pickle.Unpickler):
    """Reads the name `definition` as `lookup`."""

    def __init__(
        self, data: Any, lookup: Callable[[int], Any], buffers: Iterable[Any] = ()
    ) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._lookup = lookup

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._lookup if found is definition else found


def namespace(module: object) -> dict[str, Any]:
    """A module's globals. `vars` would make a lazily loaded module run."""
    is_module = issubclass(type(module), ModuleType)  # cffi's libraries only claim to be.
    return object.__getattribute__(module, "__dict__") if is_module else {}


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to an installed library or to Python, not to the user."""
    marks = f"{os.sep}site-packages", f"{os.sep}dist-packages", _STANDARD_LIBRARY
    return any(mark in path + os.sep for mark in marks)
