"""The files of a data set by their relative names: on the hub, on disk or in an object store.

The hub's files all come from one commit. Its own client makes every request and keeps every file,
so its token, endpoint, cache and offline mode apply. Files are fetched whole, because the hub
limits the number of requests.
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
from functional_loader.storage.listing import PathLike, file_if_present, find_below, location_of
from functional_loader.storage.locations import Stat, is_hidden, is_http, is_url, shown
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

    If the URL has no revision, the first of `preferred` that exists is read, and otherwise main.

    Attributes:
        commit: The commit that the revision named on opening. Later downloads keep to it.
        tag: The one of `preferred` that is read, or None.
        names: The relative paths of the files under the URL, sorted.
        folder: The local folder in which `download` puts them, under those paths.
    """

    def __init__(self, url: str | os.PathLike[str], preferred: Sequence[str] = ()) -> None:
        self._url = os.fsdecode(url)
        parts = _URL.fullmatch(self._url.rstrip("/"))
        if not parts:
            raise SourceError(
                f"{self._url} is not a data set's URL. Write hf://datasets/<owner>/<name>, "
                "and add @<branch, tag or commit> for another revision than main."
            )
        self._repo = parts["repo"]
        self.tag: str | None = None
        self._prefix = f"{parts['folder']}/" if parts["folder"] else ""
        client = _client()
        with self._explained():
            if parts["revision"]:
                top = self._open(unquote(parts["revision"]))
            else:
                top = self._open_first(preferred)
            self.commit: str = os.path.basename(top)
            tree = client.get_cached_repo_tree(
                self._repo, repo_type="dataset", revision=self.commit
            )
        within = (file.path for file in tree if file.path.startswith(self._prefix))
        self.names: list[str] = sorted(path.removeprefix(self._prefix) for path in within)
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

    def _open(self, revision: str | None, local_files_only: bool = False) -> str:
        """The revision's local folder. Its listing is cached too, so it later opens offline."""
        folder: str = _client().snapshot_download(
            self._repo,
            repo_type="dataset",
            revision=revision,
            allow_patterns=["README.md", ".gitattributes"],
            local_files_only=local_files_only,
        )
        return folder

    def _open_first(self, revisions: Sequence[str]) -> str:
        errors = require("huggingface_hub.errors", "huggingface", "Reading hf:// URLs")
        is_unreachable = False
        for revision in revisions:
            try:
                folder = self._open(revision, local_files_only=is_unreachable)
                self.tag = revision
                return folder
            except errors.RevisionNotFoundError:
                continue
            except errors.LocalEntryNotFoundError:
                # The hub did not answer, so this revision may exist. Download no other instead.
                is_unreachable = True
        return self._open(None, local_files_only=is_unreachable)

    @contextlib.contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            what = f"{name} of {self._url}" if name else self._url
            raise SourceError(f"Cannot fetch {what}: {error}") from error


def _client() -> Any:
    return require("huggingface_hub", "huggingface", "Reading hf:// URLs")


class DatasetFolder:
    """One listing of a folder. The hub's files are downloaded when they are asked for.

    `preferred` are the hub's revisions to try before main, if the URL names none.

    Attributes:
        shown: What messages call the folder.
        names: The relative names of all its files: a set that iterates in sorted order.
        commit: The hub's commit that is read, or None for any other folder.
        tag: The one of `preferred` that is read, or None.
        remote: Whether reading its files waits on a network.
    """

    def __init__(
        self, root: PathLike, cache: RangeCache | None = None, preferred: Sequence[str] = ()
    ) -> None:
        self._cache = cache
        self._stats: dict[str, Stat] = {}
        self._snapshot = Snapshot(root, preferred) if is_hub_url(root) else None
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
        self.tag = self._snapshot.tag if self._snapshot else None
        self.remote = is_url(self._root)

    def locations(self, names: Sequence[str]) -> list[str]:
        """Where these files can be read."""
        if self._snapshot:
            return self._snapshot.download(names)
        return [self._root + name for name in names]

    def text(self, name: str) -> str:
        """A file's text, or "" if there is no such file."""
        file = None
        if name in self.names:
            file = self.files([name])
        elif is_hidden(name) and not self._snapshot:  # Only the hub lists hidden files.
            file = file_if_present(self._root + name)
        return file.content(0).decode("utf-8-sig", "replace") if file else ""

    def files(self, names: Sequence[str]) -> FileSet:
        """These files, downloaded if they are on the hub."""
        locations = self.locations(names)
        stats = [self._stats.get(location) or local.stat(location) for location in locations]
        return FileSet(self._root, locations, stats, self._cache)
