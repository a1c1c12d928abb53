"""Memory maps of local files. Each keeps a file descriptor open, so their number is limited."""

import mmap
import threading
import weakref
from typing import IO

from functional_loader.sources.storage import local

_budget = threading.Semaphore(32)


def try_map(file: IO[bytes], size: int = 0) -> mmap.mmap | None:
    """A read-only map, or None if the limit is reached or the file system cannot map."""
    if not _budget.acquire(blocking=False):
        return None
    try:
        mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        _budget.release()
        return None
    weakref.finalize(mapped, _budget.release)
    return mapped


def try_map_path(path: str, size: int) -> mmap.mmap | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return try_map(file, size)
    except OSError as error:
        raise local.unreadable(path, error) from error


def check_mapped(path: str, size: int) -> None:
    """Call before each read: touching a map past its file's new end kills the process."""
    local.check_size(path, size, local.stat(path).size)
