"""The files of a data set by their relative names: on disk, in an object store or on the hub."""

import io
import json
from collections.abc import Sequence
from typing import Any

from functional_loader.errors import SourceError
from functional_loader.sources.storage import hub, local
from functional_loader.sources.storage.block_reads import blaming
from functional_loader.sources.storage.cache import RangeCache
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.listing import PathLike, find_below, location_of
from functional_loader.sources.storage.locations import Stat, is_http, is_url, shown


class Folder:
    """One listing of a folder. The hub's files are downloaded when they are asked for.

    Attributes:
        shown: What messages call the folder.
        names: The relative names of all its files.
    """

    def __init__(self, root: PathLike, cache: RangeCache | None) -> None:
        self._cache = cache
        self._stats: dict[str, Stat] = {}
        self._snapshot = hub.Snapshot(root) if hub.is_hub_url(root) else None
        if self._snapshot:
            self.shown, self._root = str(root), self._snapshot.folder
            self.names = set(self._snapshot.names)
            return
        location = location_of(root)
        if is_http(location):
            raise SourceError(
                f"Cannot list {shown(location)}: a web server has no listings. Download the data "
                "set or, if it is on the hub, write hf://datasets/<owner>/<name>."
            )
        self._root, locations, self._stats = find_below(location)
        self.shown, self.names = shown(location), {path[len(self._root) :] for path in locations}

    @property
    def remote(self) -> bool:
        return is_url(self._root)

    def files(self, names: Sequence[str]) -> FileSet:
        if missing := [name for name in names if name not in self.names]:
            raise SourceError(
                f"{self.shown} has no {missing[0]}. Name the folder of a whole LeRobot data set, "
                "which holds meta/ and data/."
            )
        if self._snapshot:
            self._snapshot.download(names)
        locations = [self._root + name for name in names]
        stats = [self._stats.get(location) or local.stat(location) for location in locations]
        return FileSet(self._root, locations, stats, self._cache)

    def parquet(self, name: str) -> Any:
        """A pyarrow `ParquetFile`."""
        import pyarrow.parquet as pq

        with blaming(lambda: f"{name} of {self.shown} is cut off or damaged"):
            return pq.ParquetFile(io.BytesIO(self.files([name]).content(0)), pre_buffer=False)


def json_of(file: FileSet) -> Any:
    with blaming(lambda: f"{file.shown(0)} is damaged"):
        return json.loads(file.content(0))
