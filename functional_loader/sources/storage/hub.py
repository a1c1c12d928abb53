"""The files of a data set on the Hugging Face hub, all from one commit.

The hub's own client makes every request and keeps every file, so its token, endpoint, cache and
offline mode apply. Files are fetched whole, because the hub limits the number of requests.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import unquote

from functional_loader.errors import SourceError
from functional_loader.extras import require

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
