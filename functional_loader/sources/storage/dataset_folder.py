"""The files of a data set by their relative names: on disk, in an object store or on the hub."""

from collections.abc import Sequence

from functional_loader.errors import SourceError
from functional_loader.sources.storage import hub, local
from functional_loader.sources.storage.cache import RangeCache
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.listing import PathLike, find_below, location_of
from functional_loader.sources.storage.locations import Stat, is_http, is_url, shown


class DatasetFolder:
    """One listing of a folder. The hub's files are downloaded when they are asked for.

    Attributes:
        shown: What messages call the folder.
        names: The relative names of all its files: a set that iterates in sorted order.
        commit: The hub's commit that is read, or None for any other folder.
        remote: Whether reading its files waits on a network.
    """

    def __init__(self, root: PathLike, cache: RangeCache | None = None) -> None:
        self._cache = cache
        self._stats: dict[str, Stat] = {}
        self._snapshot = hub.Snapshot(root) if hub.is_hub_url(root) else None
        if self._snapshot:
            self.shown, self._root, names = str(root), self._snapshot.folder, self._snapshot.names
        elif is_http(location := location_of(root)):
            raise SourceError(
                f"Cannot list {shown(location)}: a web server has no listings. Download the data "
                "set or, if it is on the hub, write hf://datasets/<owner>/<name>."
            )
        else:
            self._root, locations, self._stats = find_below(location)
            self.shown, names = shown(location), [path[len(self._root) :] for path in locations]
        self.names = dict.fromkeys(names).keys()
        self.commit = self._snapshot.commit if self._snapshot else None
        self.remote = is_url(self._root)

    def locations(self, names: Sequence[str]) -> list[str]:
        """Where these files can be read."""
        if self._snapshot:
            return self._snapshot.download(names)
        return [self._root + name for name in names]

    def files(self, names: Sequence[str]) -> FileSet:
        locations = self.locations(names)
        stats = [self._stats.get(location) or local.stat(location) for location in locations]
        return FileSet(self._root, locations, stats, self._cache)
