"""The files of a data set on the Hugging Face hub, all from one commit.

The hub's own client makes every request and keeps every file, so its token, endpoint, cache and
offline mode apply. Files are fetched whole, because the hub limits the number of requests.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from functional_loader._util.extras import require
from functional_loader.errors import SourceError
from functional_loader.storage import local
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.listing import PathLike, find_below, location_of
from functional_loader.storage.locations import Stat, is_http, is_url, shown
from functional_loader.storage.range_cache import RangeCache

_URL = re.compile(
    r"hf://?datasets/(?P<repo>[^/@]+(/[^/@]+)?)"
    r"(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<folder>.*))?"
)
_DOWNLOADS = 8


def is_hub_url(path: object) -> bool:
    """Also true for what `Path` makes of such a URL, which has one slash less."""
    return isinstance(path, str | os.PathLike) and os.fsdecode(path).startswith("hf:/")


class Snapshot:
    """What `hf://datasets/<owner>/<name>[@<revision>][/<folder>]` holds now.

    Attributes:
        commit: The commit that the revision named on opening. Later downloads keep to it.
        names: The relative paths of the files below the URL, sorted.
        folder: The local folder in which `download` puts them, under those paths.
    """

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self._url = os.fsdecode(url)
        if not (parts := _URL.fullmatch(self._url.rstrip("/"))):
            raise SourceError(
                f"{self._url} is not a data set's URL. Write hf://datasets/<owner>/<name>, "
                "and add @<branch, tag or commit> for another revision than main."
            )
        self._repo = parts["repo"]
        self._prefix = f"{parts['folder']}/" if parts["folder"] else ""
        client, revision = _client(), parts["revision"] and unquote(parts["revision"])
        with self._explained():
            # This also keeps the commit's listing, so the data set then opens offline too.
            top = client.snapshot_download(
                self._repo,
                repo_type="dataset",
                revision=revision,
                allow_patterns=["README.md", ".gitattributes"],
            )
            self.commit: str = os.path.basename(top)
            tree = client.get_cached_repo_tree(
                self._repo, repo_type="dataset", revision=self.commit
            )
        below = (file.path for file in tree if file.path.startswith(self._prefix))
        self.names: list[str] = sorted(path.removeprefix(self._prefix) for path in below)
        self.folder: str = os.path.join(top, self._prefix)
        if not self.names:
            raise SourceError(f"{self._url} is no folder with files, at commit {self.commit}.")

    def download(self, names: Iterable[str]) -> list[str]:
        """The local paths of these files. One that the cache holds costs no request."""

        def one(name: str) -> str:
            with self._explained(name):
                _client().hf_hub_download(
                    self._repo, self._prefix + name, repo_type="dataset", revision=self.commit
                )
            return self.folder + name

        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            return list(pool.map(one, names))

    @contextlib.contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = f"{name} of {self._url}" if name else self._url
            raise SourceError(f"Cannot fetch {what}: {error}") from error


def _client() -> Any:
    return require("huggingface_hub", "huggingface", "Reading hf:// URLs")


# JOINED: The files of a data set by their relative names: on disk, in an object store or on the
# hub.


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
        self._snapshot = Snapshot(root) if is_hub_url(root) else None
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
