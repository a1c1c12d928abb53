"""A small least-recently-used cache. Threads may share it, and a pickled copy is empty."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Keeps the `limit` values that were used last. A value is only dropped, never closed."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._values: OrderedDict[Hashable, Value] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            self._trim(self._limit - 1)  # Free the oldest first, to keep peak memory down.
        value = make()
        with self._lock:
            self._values[key] = value
            self._trim(self._limit)
        return value

    def _trim(self, count: int) -> None:
        while len(self._values) > count:
            self._values.popitem(last=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._limit,)
