"""A list that travels between processes as two arrays, which they can then share.

Only what this package has just pickled itself is ever unpickled here.
"""

import io
import pickle
from array import array
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from functional_loader.tensors import Array, is_tensor


def is_importable(value: Any) -> bool:
    """Whether another process can find this class or function by its name."""
    return value.__module__ != "__main__" and "<" not in value.__qualname__


class SharedList:
    """Holds `items` as they are. Its pickled copy unpickles one item each time it is asked."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._items[index]

    def __reduce__(self) -> tuple[Any, ...]:
        data = io.BytesIO()
        pickler = _ItemPickler(data)
        ends = array("q", [0])
        for item in self._items:
            pickler.dump(item)
            pickler.clear_memo()
            ends.append(data.tell())
        arrays = np.frombuffer(data.getbuffer(), np.uint8), np.frombuffer(ends, np.int64)
        return _PickledItems, (*arrays, list(pickler.definitions))


class _PickledItems:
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
    return _Unpickler(data, definitions.__getitem__, buffers).load()


def definition(number: int) -> Any:
    """The name under which an item refers to a class or function that travels beside it."""
    raise pickle.UnpicklingError(f"definition {number} was left behind")


class _ItemPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.definitions: dict[Any, int] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and not is_importable(value):
            return definition, (self.definitions.setdefault(value, len(self.definitions)),)
        if is_tensor(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.clone().__reduce_ex__(5)  # A view would bring all of its storage.
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: Any, lookup: Callable[[int], Any], buffers: Iterable[Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._lookup = lookup

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._lookup if found is definition else found
