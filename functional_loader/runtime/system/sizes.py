"""About how much memory a result holds, where nothing is pickled that would tell."""

import gc
import sys
from collections import deque
from types import FunctionType, ModuleType

_PARTS_TRIED, _OBJECTS_TRIED = 32, 2000


def size_of(result: object) -> float:
    """Follows references. Of a long container it measures a few items, and scales them up."""
    size, seen, waiting = 0.0, set[int](), deque([(result, 1.0)])
    while waiting and len(seen) < _OBJECTS_TRIED:
        value, weight = waiting.popleft()
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType):
            continue
        seen.add(id(value))
        if (own := _buffer_bytes(value)) is None:
            own, parts = sys.getsizeof(value), gc.get_referents(value)
            tried = parts[:: len(parts) // _PARTS_TRIED or 1]
            waiting += ((part, weight * len(parts) / len(tried)) for part in tried)
        size += weight * own
    return size


def _buffer_bytes(value: object) -> int | None:
    """For arrays, tensors and Pillow images, whose memory `sys.getsizeof` may not see."""
    if hasattr(type(value), "nbytes"):
        return int(getattr(value, "nbytes", 0))
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
        return int(value.width * value.height * len(value.getbands()))
    return None
