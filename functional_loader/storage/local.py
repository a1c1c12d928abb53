"""Lists, reads and writes files on this machine.

No descriptor outlives a call, so any number of files can be in use. A read checks that its file is
still the one that was listed, and a written file appears whole or not at all.
"""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from stat import S_IROTH, S_IXOTH
from typing import IO

from functional_loader.errors import SourceError
from functional_loader.storage.locations import Stat, is_hidden, shown

PARTIAL = ".partial"
"""Ends the name of a file that is being written, or whose writer was killed."""


def cache_folder(kind: str) -> str:
    """Where the package keeps things of this kind between runs."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = os.environ.get("FUNCTIONAL_LOADER_CACHE") or os.path.join(home, "functional_loader")
    return os.path.join(os.path.expanduser(root), kind)


@contextlib.contextmanager
def writing(path: str, *, private: bool, durable: bool = False) -> Iterator[IO[bytes]]:
    """A new file that replaces `path` in one step, if the block ends with no error.

    Args:
        private: Whether only its owner may read it. Otherwise the umask decides.
        durable: Whether to sync it first, so that a power cut cannot leave `path` empty.
    """
    partial = f"{path}.{os.urandom(8).hex()}{PARTIAL}"
    mode = 0o600 if private else 0o666
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(partial, "xb", 2**20, opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        try:
            os.replace(partial, path)
        except FileNotFoundError:
            # Another writer of the same file may have finished, and deleted the partial files.
            if not os.path.exists(path):
                raise
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


def are_public(paths: Iterable[str]) -> bool:
    """Whether every user of this machine may read these files, and enter their folders."""

    @functools.cache
    def can_enter(folder: str) -> bool:
        real = Path(folder).resolve()
        return all(each.stat().st_mode & S_IXOTH for each in (real, *real.parents))

    def is_public(path: str) -> bool:
        real = os.path.realpath(path) if os.path.islink(path) else path
        return bool(os.stat(real).st_mode & S_IROTH) and can_enter(os.path.dirname(real))

    try:
        return all(map(is_public, paths))
    except OSError:
        return False


def unreadable(path: str, error: OSError) -> SourceError:
    """The error for a file that the system would not open or read."""
    if isinstance(error, FileNotFoundError):
        what = "is a link to nothing" if os.path.islink(path) else "does not exist"
        return SourceError(f"{path} {what}. Check the path, or restore the file.")
    return SourceError(f"Cannot read {path}: {error.strerror or error}.")


def changed(location: str, how: str) -> SourceError:
    """The error for a file that is no longer what was listed, which `on_error` must not skip."""
    error = SourceError(
        f"{shown(location)} has changed since the source was opened: {how}. "
        "To read it as it is now, open the source again. If it has a manifest, write that again."
    )
    error.__cause__ = OSError(errno.ESTALE, "the file has changed")
    return error


def check_size(location: str, listed: int, found: int) -> None:
    if found != listed:
        raise changed(location, f"it had {listed} bytes and now has {found}")


def check_unchanged(path: str, listed: Stat, found: os.stat_result) -> None:
    """Compares the size and the modification time. A chmod or a new link changes neither."""
    check_size(path, listed.size, found.st_size)
    if listed.version and not listed.version.startswith(f"{found.st_mtime_ns}:"):
        raise changed(path, "it has the same size, but a new modification time")


def stat(path: str) -> Stat:
    try:
        found = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from error
    # The change time notices a rewrite that kept the size and put the modification time back.
    return Stat(found.st_size, f"{found.st_mtime_ns}:{found.st_ctime_ns}")


def changed_at(found: Stat) -> float:
    """The change time in a local file's version, in seconds."""
    return int(found.version.partition(":")[2]) / 1e9


def walk(root: str, enter: Callable[[str], bool]) -> Iterator[str]:
    """The visible files' paths relative to `root`, in no order, from folders that `enter` accepts.

    Links are followed, except to a folder that holds the link. A broken link counts as a file,
    so that it is an error when read and not a record that is silently missing.
    """
    folder = root
    try:
        pending = [("", frozenset(map(_inode, Path(root).resolve().parents)))]
        while pending:
            prefix, ancestors = pending.pop()
            folder = os.path.join(root, prefix)
            node = _inode(folder)
            if prefix and node in ancestors:
                continue
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_hidden(entry.name):
                        continue
                    name, link = prefix + entry.name, entry.is_symlink()
                    if os.path.isdir(entry) if link else entry.is_dir():
                        if enter(name):
                            pending.append((name + "/", ancestors | {node}))
                    elif link or entry.is_file():
                        yield name
    except OSError as error:
        raise unreadable(folder, error) from error


def _inode(folder: str | Path) -> tuple[int, int]:
    found = os.stat(folder)
    return found.st_dev, found.st_ino


def read_whole(path: str, listed: Stat | None = None) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            data = file.readall()
            if listed:
                check_unchanged(path, listed, os.fstat(file.fileno()))
            return data
    except OSError as error:
        raise unreadable(path, error) from error


def read_ranges(path: str, listed: Stat, ranges: Iterable[tuple[int, int]]) -> list[bytes]:
    """The bytes of each (start, stop) in a file that must still be as it was listed."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            found = [_read(descriptor, path, start, stop) for start, stop in ranges]
            # Checked last, so that a write during these reads is noticed too.
            check_unchanged(path, listed, os.fstat(descriptor))
            return found
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(path, error) from error


def _read(descriptor: int, path: str, start: int, stop: int) -> bytes:
    data = _pread(descriptor, stop - start, start)
    while len(data) < stop - start:  # One call returns at most 2 GB.
        more = _pread(descriptor, stop - start - len(data), start + len(data))
        if not more:
            raise changed(path, f"it now ends before byte {stop}")
        data += more
    return data


def _seek_and_read(descriptor: int, size: int, start: int) -> bytes:
    os.lseek(descriptor, start, os.SEEK_SET)
    return os.read(descriptor, size)


_pread = getattr(os, "pread", _seek_and_read)  # Windows has no pread.
