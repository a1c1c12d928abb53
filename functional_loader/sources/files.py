"""Readers whose records are whole files: `Files`, and the base of `ImageFolder` and `Zip`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.storage import checksums
from functional_loader.storage.file_set import FileSet, StoredRanges
from functional_loader.storage.file_source import checked_index, checked_indices, repr_of
from functional_loader.storage.listing import PathLike, Paths, list_files
from functional_loader.storage.range_cache import DEFAULT_LIMIT


class WholeFiles:
    """The base of a reader whose records are whole files."""

    def __init__(self, files: FileSet) -> None:
        self._files = files
        checksums.share(files, checksums.of_whole_files)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([checked_index(index, len(self))])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        files = checked_indices(indices, len(self)).tolist()
        return list(map(self._record, files, self._files.read_whole(files)))

    def _stored_ranges(self, indices: Array) -> Iterator[StoredRanges]:
        yield self._files.whole_ranges(indices)

    def _stored_bytes(self, start: int, stop: int) -> int:
        return self._files.bytes_in_runs(start, stop)

    def __repr__(self) -> str:
        return repr_of(self, self._files, len(self))

    @property
    def blocks(self) -> int:
        """Each file is a block of one record."""
        return 1

    @property
    def identity(self) -> str:
        """A digest of the files' relative names."""
        return self._files.identity(np.ones(len(self), np.int64))

    @property
    def remote(self) -> bool:
        """Whether reads wait on a network."""
        return self._files.remote

    def record_name(self, index: int) -> str:
        """The file's relative name."""
        return self._files.name(checked_index(index, len(self)))

    def _checksums(self) -> list[checksums.Checksum]:
        return [checksums.of_whole_files(self._files)]

    def _earlier_checksum(self, files: int, records: int) -> checksums.Checksum:
        return checksums.of_whole_files(self._files, min(files, len(self._files)))

    def _record(self, file: int, data: bytes) -> dict[str, Any]:
        return {"path": self._files.name(file), "data": data}


class Files(WholeFiles):
    """Any files. A record is `{"path": the file's relative name, "data": its bytes}`.

    Args:
        paths: A file, a folder, a glob or a list of them; paths or URLs.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
    """

    def __init__(
        self, paths: Paths, *, cache: PathLike | None = None, cache_limit: int = DEFAULT_LIMIT
    ) -> None:
        super().__init__(list_files(paths, cache=cache, cache_limit=cache_limit))
