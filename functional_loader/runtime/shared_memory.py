"""Memory that processes share: files with no name, which vanish with their last user.

Pages are reserved before they are touched, so that a shortage is an error and not a bus error.
"""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from functools import cache
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import WorkerError

_MAP_FIXED, _MFD_CLOEXEC, _PUNCH_HOLE_AND_KEEP_SIZE = 0x10, 1, 3

_LIMITS = {
    errno.EMFILE: "the limit on open files (ulimit -n). Raise it, or use fewer workers",
    errno.ENFILE: "the system's limit on open files (fs.file-max)",
    errno.EFBIG: "the limit on a file's size (ulimit -f). Raise it",
    errno.EAGAIN: "the limit on processes (ulimit -u, or pids.max). Raise it, or use fewer workers",
    errno.ENOMEM: "a limit on memory (ulimit -v, or vm.max_map_count). Lower memory_limit",
    errno.ENOSPC: "the limit of memory or, without memfd, of space in TMPDIR. Lower memory_limit",
}


def refusal(what: str, error: OSError) -> WorkerError:
    """The error for a resource that the system refused, with the limit to raise."""
    limit = _LIMITS.get(error.errno or 0)
    why = f"This process has met {limit}." if limit else f"{error}."
    return WorkerError(f"Cannot get {what}: {error.strerror}. {why}")


def occupy_standard_streams() -> None:
    """Opens /dev/null for any of stdin, stdout and stderr that is closed.

    Otherwise a buffer could get that descriptor, and printing would write into a batch.
    """
    while (file := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(file, True)
    os.close(file)


def nameless_file() -> int:
    """The descriptor of a new file in memory or, failing that, of an unlinked one on disk."""
    if hasattr(_libc(), "memfd_create"):  # Some builds of Python, such as conda's, lack it in `os`.
        file: int = _libc().memfd_create(b"functional_loader", _MFD_CLOEXEC)
        if file >= 0:
            return file
        if (error := _last_error()).errno in _LIMITS:  # Otherwise a sandbox forbids the call.
            raise error
    with tempfile.TemporaryFile() as unlinked:
        return os.dup(unlinked.fileno())


def reserve(file: int, offset: int, size: int) -> None:
    """Allocates these pages now, or raises `OSError`."""
    if hasattr(os, "posix_fallocate"):
        try:
            return os.posix_fallocate(file, offset, size)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
    zeros = bytes(min(size, 1 << 20))
    for start in range(0, size, len(zeros)):
        write(file, offset + start, zeros[: size - start])
    return None


def write(file: int, offset: int, data: Any) -> None:
    rest = memoryview(data)
    while rest:
        written = os.pwrite(file, rest[: 1 << 30], offset)
        rest, offset = rest[written:], offset + written


def release(file: int, offset: int, size: int) -> bool:
    """Gives these pages back to the system. False where that cannot be done."""
    if not hasattr(_libc(), "fallocate"):
        return False
    span = ctypes.c_int64(offset), ctypes.c_int64(size)
    return not _libc().fallocate(file, _PUNCH_HOLE_AND_KEEP_SIZE, *span)


def mapped(file: int, offset: int, size: int, writable: bool = True, shared: bool = True) -> Array:
    """Bytes that stay mapped while a view of them lives. Unlike `mmap`, it holds no descriptor."""
    if not size:
        return np.empty(0, np.uint8)
    flags = mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE
    address = _map(None, size, writable, flags, file, offset)
    pages = (ctypes.c_char * size).from_address(address)
    unmap = weakref.finalize(pages, _libc().munmap, ctypes.c_void_p(address), ctypes.c_size_t(size))
    unmap.atexit = False  # A batch may be used until the very end.
    array: Array = np.frombuffer(memoryview(pages), np.uint8)
    array.flags.writeable = writable
    return array


def make_private(pages: Array, content: Array) -> None:
    """Puts memory of this process's own, holding `content`, where the shared `pages` are."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    _map(pages.ctypes.data, len(pages), True, flags, -1, 0)
    pages[:] = content


def copy_on_write(pages: Array, file: int, offset: int) -> None:
    """Makes the shared `pages` private at no cost, for a file that nobody writes any longer."""
    _map(pages.ctypes.data, len(pages), True, mmap.MAP_PRIVATE | _MAP_FIXED, file, offset)


def _map(at: int | None, size: int, writable: bool, flags: int, file: int, offset: int) -> int:
    access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    address: int = _libc().mmap(at, size, access, flags, file, offset)
    if address == ctypes.c_void_p(-1).value:
        raise _last_error()
    return address


def _last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@cache
def _libc() -> Any:
    libc, number = ctypes.CDLL(None, use_errno=True), ctypes.c_int
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, number, number, number, ctypes.c_int64
    libc.mmap.restype = ctypes.c_void_p
    return libc
