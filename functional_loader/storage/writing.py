"""A folder to write to, on this machine or in a bucket. A file appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import buckets, io_threads, local
from functional_loader.storage.listing import PathLike, find_below, location_of
from functional_loader.storage.locations import is_http, is_url, shown

T = TypeVar("T")

PARTIAL = ".partial"
"""Ends the name of a local file that is being written, or whose writer was killed."""


def open_folder(path: PathLike) -> "Folder":
    root = location_of(path).rstrip("/") + "/"
    if is_http(root):
        raise PipelineError(f"Cannot write to {shown(root)}. Name a local folder or a bucket.")
    return _Bucket(root) if is_url(root) else Folder(root)


class Folder:
    """A local folder, made when it is first written to. Names are relative, with `/` in them."""

    def __init__(self, root: str) -> None:
        self.root = root

    def shown(self, name: str = "") -> str:
        return shown(self.root + name)

    def names(self) -> set[str]:
        if not os.path.lexists(self.root.rstrip("/")):
            return set()
        return self._listing()

    def _listing(self) -> set[str]:
        return {location[len(self.root) :] for location in find_below(self.root).locations}

    def each(self, read: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`read` of each item: side by side, if it waits on a network."""
        return io_threads.concurrently(read, items) if is_url(self.root) else list(map(read, items))

    def exists(self, name: str) -> bool:
        return os.path.exists(self.root + name)

    def read(self, name: str) -> bytes:
        return local.read_whole(self.root + name)

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """A file that takes this name, in place of any other, if the block ends with no error."""
        partial = f"{name}.{os.urandom(8).hex()}{PARTIAL}"
        try:
            with self._blaming(name):
                with open(self._made_room_for(partial), "wb", 2**20) as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())  # Or a power cut could leave the name on an empty file.
                self._rename(partial, name)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self.root + partial)

    def _rename(self, partial: str, name: str) -> None:
        try:
            os.replace(self.root + partial, self.root + name)
        except FileNotFoundError:
            if not self.exists(name):  # If it does, another writer has finished, and tidied up.
                raise

    def create(self, name: str) -> bool:
        """Makes an empty file. Of several who try at once, one is told that it did."""
        with self._blaming(name), contextlib.suppress(FileExistsError):
            Path(self._made_room_for(name)).touch(exist_ok=False)
            return True
        return False

    def delete(self, names: Iterable[str]) -> None:
        """A name that is gone already is no error."""
        for name in names:
            with self._blaming(name):
                Path(self.root + name).unlink(missing_ok=True)

    def _made_room_for(self, name: str) -> str:
        os.makedirs(os.path.dirname(self.root + name), exist_ok=True)
        return self.root + name

    @contextlib.contextmanager
    def _blaming(self, name: str, by_way_of: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceError(
                f"Cannot write {self.shown(name)}{by_way_of}: {error.strerror or error}. What is "
                "stored so far is kept: mend this, and try again."
            ) from error


class _Bucket(Folder):
    def names(self) -> set[str]:
        return self._listing()

    def exists(self, name: str) -> bool:
        def head(store: buckets.Store, key: str) -> bool:
            with contextlib.suppress(FileNotFoundError):
                return bool(store.head(key))
            return False

        return buckets.call(self.root + name, head)

    def read(self, name: str) -> bytes:
        return buckets.call(self.root + name, lambda store, key: bytes(store.get(key).bytes()))

    def write(self, name: str, data: bytes) -> None:
        self._change(name, lambda store, key: store.put(key, data))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        spool = f" by way of {tempfile.gettempdir()}"
        with self._blaming(name, spool), tempfile.TemporaryFile(buffering=2**20) as file:
            yield file

            def put(store: buckets.Store, key: str) -> None:
                file.seek(0)  # Here, because a failed upload is tried again.
                store.put(key, file, max_concurrency=4)

            self._change(name, put)

    def create(self, name: str) -> bool:
        def put(store: buckets.Store, key: str) -> bool:
            from obstore.exceptions import AlreadyExistsError

            with contextlib.suppress(AlreadyExistsError):
                return bool(store.put(key, b"", mode="create"))
            return False

        # Some servers that speak S3 ignore the condition. Asking first leaves them a small race.
        return not self.exists(name) and self._change(name, put)

    def delete(self, names: Iterable[str]) -> None:
        def delete(store: buckets.Store, key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                store.delete(key)

        for name in names:
            self._change(name, delete)

    def _change(self, name: str, action: Callable[[buckets.Store, str], T]) -> T:
        try:
            return buckets.call(self.root + name, action, paged=True)
        except SourceError as error:
            raise SourceError(
                str(error).replace("Cannot read", "Cannot write", 1)
            ) from error.__cause__
