"""Locks on files. The system releases them when their process is killed."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import IO

try:
    import fcntl
except ImportError:  # Windows.
    ACROSS_PROCESSES = False
else:
    ACROSS_PROCESSES = True


@contextlib.contextmanager
def locked(path: str) -> Iterator[IO[bytes]]:
    """Opens or creates a file, and keeps out other threads and, if possible, other processes."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as file:
        if not ACROSS_PROCESSES:
            with _thread_lock(path):
                yield file
            return
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:  # Closing would not be enough if the process has forked in the meantime.
            fcntl.flock(file, fcntl.LOCK_UN)


@functools.cache
def _thread_lock(path: str) -> threading.Lock:
    return threading.Lock()
