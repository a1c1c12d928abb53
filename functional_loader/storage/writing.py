"""A folder to write to, on this machine or in a bucket. A file appears whole or not at all."""

import contextlib
import errno
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import buckets, io_threads, local, retry
from functional_loader.storage.listing import PathLike, find_below, location_of
from functional_loader.storage.locations import is_http, is_url, shown

T = TypeVar("T")


def open_folder(path: PathLike, *, private: bool = True) -> "Folder":
    """The folder at a path or a bucket's URL.

    Args:
        private: Whether only their owner may read the local files that are written. Pass False
            only if everyone may read the data that they come from.
    """
    root = location_of(path).rstrip("/") + "/"
    if is_http(root):
        raise PipelineError(f"Cannot write to {shown(root)}. Name a local folder or a bucket.")
    return _Bucket(root, private) if is_url(root) else Folder(root, private)


class Folder:
    """A local folder, made when it is first written to. Names are relative, with `/` in them."""

    def __init__(self, root: str, private: bool) -> None:
        self.root, self._private = root, private

    def shown(self, name: str = "") -> str:
        return shown(self.root + name)

    def names(self) -> set[str]:
        """The names of all the files, at any depth."""
        if not os.path.lexists(self.root.rstrip("/")):
            return set()
        return self._listing()

    def _listing(self) -> set[str]:
        return {location[len(self.root) :] for location in find_below(self.root).locations}

    def each(self, read: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`read` of each item. In a bucket, the calls run concurrently."""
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
        """A new file that replaces any of this name, if the block ends with no error."""
        with self._naming_errors(name):
            self._make_folders(name)
            with local.writing(self.root + name, private=self._private, durable=True) as file:
                yield file

    def create(self, name: str) -> bool:
        """Makes an empty file, unless it exists. Of several callers at once, one gets True."""
        with self._naming_errors(name), contextlib.suppress(FileExistsError):
            self._make_folders(name)
            Path(self.root + name).touch(exist_ok=False)
            return True
        return False

    def write_once(self, name: str, data: bytes) -> None:
        """Writes a file, unless it exists. Of several callers at once, one's data stays."""
        own = f"{name}.{uuid.uuid4().hex}{local.PARTIAL}"
        self.write(own, data)
        # A finished build deletes leftover files, `own` among them, and has `name` already.
        with self._naming_errors(name), contextlib.suppress(FileExistsError, FileNotFoundError):
            os.link(self.root + own, self.root + name)
        self.delete([own])

    def delete(self, names: Iterable[str]) -> None:
        """Deletes these files, and ignores those that do not exist."""
        for name in names:
            with self._naming_errors(name):
                Path(self.root + name).unlink(missing_ok=True)

    def _make_folders(self, name: str) -> None:
        os.makedirs(self.root, 0o700 if self._private else 0o777, exist_ok=True)
        os.makedirs(os.path.dirname(self.root + name), exist_ok=True)

    @contextlib.contextmanager
    def _naming_errors(self, name: str, through: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SourceError(
                f"Cannot write {self.shown(name)}{through}: {error.strerror or error}. What is "
                "stored so far is kept: fix this, and try again."
            ) from error


class _Bucket(Folder):
    """A prefix in a bucket. The bucket's own policy decides who may read it."""

    def names(self) -> set[str]:
        return self._listing()

    def exists(self, name: str) -> bool:
        try:
            buckets.call(self.root + name, lambda store, key: store.head(key))
        except SourceError as error:
            # S3 answers 403 for a missing key, unless the caller may list the whole bucket.
            if not isinstance(error.__cause__, FileNotFoundError | PermissionError):
                raise
            return False
        return True

    def read(self, name: str) -> bytes:
        return buckets.call(self.root + name, lambda store, key: bytes(store.get(key).bytes()))

    def write(self, name: str, data: bytes) -> None:
        self._change(name, lambda store, key: store.put(key, data))

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        spool = f" through {tempfile.gettempdir()}"
        with self._naming_errors(name, spool), tempfile.TemporaryFile(buffering=2**20) as file:
            yield file

            def put(store: buckets.Store, key: str) -> None:
                file.seek(0)  # Here, because a failed upload is tried again.
                store.put(key, file, max_concurrency=4)

            self._change(name, put)

    def write_once(self, name: str, data: bytes) -> None:
        self.create(name, data)

    def create(self, name: str, data: bytes = b"") -> bool:
        def put(store: buckets.Store, key: str) -> bool:
            from obstore.exceptions import AlreadyExistsError

            with contextlib.suppress(AlreadyExistsError):
                return bool(store.put(key, data, mode="create"))
            return False

        def put_once() -> bool:
            url = self.root + name
            try:
                return buckets.attempt(url, put)
            except retry.Failure as failure:
                if failure.code != errno.EIO or failure.status not in (400, 501):
                    raise
            buckets.attempt(url, lambda store, key: store.put(key, data))
            return True

        # Some servers that speak S3 ignore the condition, and some refuse it. On those, two callers
        # can both get True, but only if both look before either writes.
        return not self.exists(name) and self._retrying(name, put_once)

    def delete(self, names: Iterable[str]) -> None:
        def delete(store: buckets.Store, key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                store.delete(key)

        for name in names:
            self._change(name, delete)

    def _change(self, name: str, action: Callable[[buckets.Store, str], object]) -> None:
        self._retrying(name, lambda: buckets.attempt(self.root + name, action, paged=True))

    def _retrying(self, name: str, attempt: Callable[[], T]) -> T:
        url = self.root + name
        return retry.outlast(url, attempt, what=lambda: f"Cannot write {shown(url)}")
