"""Memory maps of local files. Each keeps a file descriptor open, so their number is limited."""

import mmap
import os
import threading
import weakref
from typing import IO

from functional_loader.sources.storage import local
from functional_loader.sources.storage.locations import Stat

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


def check_mapped(path: str, listed: Stat) -> None:
    """Call before each read: touching a map past its file's new end kills the process."""
    try:
        found = os.stat(path)
    except OSError as error:
        raise local.unreadable(path, error) from error
    local.check_unchanged(path, listed, found)
