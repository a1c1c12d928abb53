"""Lists the objects in a bucket's folder as if they were files: without folders' markers."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from functional_loader.errors import SourceError
from functional_loader.sources.storage import aws, clients, recording
from functional_loader.sources.storage.bucket_errors import ODD_KEY
from functional_loader.sources.storage.fetching import stat_of
from functional_loader.sources.storage.globs import Glob
from functional_loader.sources.storage.locations import Stat, has_odd_key, is_http, shown
from functional_loader.sources.storage.pool import concurrently

if TYPE_CHECKING:
    from obstore import ObjectMeta

# Up to this many objects take ten requests, which is a small price for a listing that is fresh.
_ALWAYS_LISTED = 10_000


def walk(root: str, glob: Glob) -> Iterable[tuple[str, Stat]]:
    """The objects below `root`, with their relative names, from folders that `glob` enters."""
    if is_http(root):
        raise SourceError(
            f"Cannot list {shown(root)}: a web server has no listings. Pass a list of URLs, "
            "or a range such as part-{000..099}.tar."
        )
    question = json.dumps([root, glob.pattern])
    if (manifest := recording.being_read()) and (stored := recording.recall("listing", question)):
        logging.getLogger("functional_loader").warning(
            "%s is read as the manifest %s listed it at %s. Files added since then are left out.",
            *(shown(root), manifest.where, manifest.written),
        )
        return [(name, Stat(*stat)) for name, stat in json.loads(stored)]
    found = list(_listed(root, glob))
    if len(found) > _ALWAYS_LISTED and recording.being_written():
        recording.record("listing", question, json.dumps(found).encode())
    return found


def _listed(root: str, glob: Glob) -> Iterator[tuple[str, Stat]]:
    if has_odd_key(root):
        return aws.walk(root)

    def listing(store: clients.Store, key: str) -> dict[str, Stat]:
        return {meta["path"][len(key) :]: stat_of(meta) for meta in _objects(store, key, glob)}

    try:
        stats = clients.call(root, listing, paged=True)
        markers = _markers(root, stats)
    except SourceError as error:
        if root.startswith("s3:") and getattr(error.__cause__, "errno", None) == ODD_KEY:
            return aws.walk(root)
        raise
    return ((name, found) for name, found in stats.items() if name not in markers)


def _markers(root: str, stats: dict[str, Stat]) -> set[str]:
    """The empty objects that stand for folders. obstore lists "a/" as "a", like an empty file."""
    empty = {name for name, found in stats.items() if not found.size}
    if not empty:
        return empty
    folders = {name[: slash.start()] for name in stats for slash in re.finditer("/", name)} | {""}
    # Only a listing of its parent tells a folder with nothing in it from an empty file.
    parents = {name[: name.rfind("/") + 1] for name in empty - folders}
    for found in concurrently(functools.partial(_subfolders, root), sorted(parents)):
        folders.update(found)
    return empty & folders


def _subfolders(root: str, parent: str) -> list[str]:
    def listing(store: clients.Store, key: str) -> list[str]:
        found = store.list_with_delimiter(key or None)["common_prefixes"]
        return [parent + folder[len(key) :] for folder in found]

    return clients.call(root + parent, listing, paged=True)


def _objects(store: clients.Store, key: str, glob: Glob) -> Iterator["ObjectMeta"]:
    folders = [key]
    if glob:  # Spares the listing of folders that the pattern rules out.
        top = store.list_with_delimiter(key or None)
        yield from top["objects"]
        folders = [folder for folder in top["common_prefixes"] if glob.enters(folder[len(key) :])]
        if len(folders) == len(top["common_prefixes"]) > 1:
            folders = [key]
    for folder in folders:
        for page in store.list(folder or None, chunk_size=1000):
            yield from page
