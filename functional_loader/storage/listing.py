"""Turns a reader's `paths` into files, in an order that is the same on every machine.

A folder or a glob gives the files that `selection` chooses, in code-point order of their relative
paths, or is refused if those may give the wrong records. A list keeps its order. A file's name is
its path relative to the deepest folder that holds every entry.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import lakehouse, local, remote, selection
from functional_loader.storage.doubts import refuse
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.globs import Glob, expand_braces, is_glob
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import (
    Stat,
    is_hidden,
    is_http,
    is_url,
    normalise,
    plain,
    shown,
)
from functional_loader.storage.range_cache import DEFAULT_LIMIT, RangeCache

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]


class Found(NamedTuple):
    """Some files, and the folder that holds them all.

    Attributes:
        stats: The sizes and versions that came with the listing, as an object store's do.
    """

    root: str
    locations: list[str]
    stats: dict[str, Stat]


class Entry(NamedTuple):
    """One file, folder or glob of `paths`.

    Attributes:
        given: The path that the user wrote, which may have braces or be marked by `allow`.
        is_one_of_many: Whether a list or braces gave it.
    """

    location: str
    given: PathLike
    is_one_of_many: bool


def list_files(
    paths: Paths,
    suffixes: Sequence[str] = (),
    *,
    cache: PathLike | None = None,
    cache_limit: int = DEFAULT_LIMIT,
) -> FileSet:
    """The files that `paths` names, with their sizes. There is at least one.

    A folder that holds files with one of the `suffixes` gives only those.
    """
    range_cache = RangeCache.optional(cache, cache_limit)
    found = find(paths, suffixes)
    urls = [url for url in found.locations if is_url(url) and url not in found.stats]
    stats = found.stats | dict(zip(urls, concurrently(remote.stat, urls), strict=True))
    every = [stats.get(location) or local.stat(location) for location in found.locations]
    return FileSet(found.root, found.locations, every, range_cache)


def one_file(location: str) -> FileSet:
    """The file at exactly this location, which is never taken for a folder or a glob."""
    stat = remote.stat(location) if is_url(location) else local.stat(location)
    return FileSet("", [location], [stat], None)


def find(paths: Paths, suffixes: Sequence[str] = ()) -> Found:
    """The locations of the files that `paths` names, and the folder that holds them all."""
    roots, locations, stats = set(), [], {}
    for entry in entries_of(paths):
        found = _find_entry(entry, suffixes)
        roots.add(plain(found.root))
        locations += found.locations
        stats.update(found.stats)
    if not locations:
        raise SourceError("paths is an empty list. Name at least one file.")
    return Found(_common_folder(roots), locations, stats)


def _common_folder(roots: set[str]) -> str:
    """The longest start that all `roots` share, up to a slash.

    `os.path.commonpath` would mangle a URL, and Python 3.15 deprecates `commonprefix`.
    """
    first, last = min(roots), max(roots)  # What these two share, all between them share.
    while not last.startswith(first):
        first = first[:-1]
    return first[: first.rfind("/") + 1]


def entries_of(paths: Paths) -> Iterator[Entry]:
    """Each file, folder or glob in `paths`, with braces expanded."""
    is_single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    if isinstance(paths, set | frozenset):
        raise PipelineError("paths is a set, whose order differs between runs. Pass sorted(paths).")
    every: Any = [paths] if is_single else paths
    for path in every:
        location = location_of(path)
        for expanded in _expanded(location):
            yield Entry(expanded, path, not is_single or expanded != location)


def location_of(path: object) -> str:
    """The absolute path or the URL that a user's argument stands for."""
    if not isinstance(path, str | os.PathLike):
        raise PipelineError(f"A path must be a str or a Path, not {type(path).__name__}.")
    return normalise(path)


def _expanded(location: str) -> list[str]:
    """What the braces in a location stand for. Those in a real name, or in a query, are text."""
    if "{" not in location or os.path.lexists(location):
        return [location]
    if is_url(location):
        path, query = _split_query(location)
        return expand_braces(path, after=query)
    folder = next(str(parent) for parent in Path(location).parents if os.path.isdir(parent))
    return expand_braces(location[len(folder) :], before=folder)


def _split_query(location: str) -> tuple[str, str]:
    """A location's path, and the query of a web address with its question mark."""
    path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
    return path, mark + query


def find_below(root: str, pattern: str = "") -> Found:
    """The visible files in a folder, or those of them that a glob selects, sorted."""
    root, glob = root.rstrip("/") + "/", Glob(pattern)
    stats = {}
    if is_url(root):
        for name, stat in remote.walk(root, glob):
            if glob.selects(name) and not any(map(is_hidden, name.split("/"))):
                stats[root + name] = stat
        return Found(root, sorted(stats), stats)
    names = sorted(filter(glob.selects, local.walk(root, glob.enters)))
    return Found(root, [root + name for name in names], stats)


def with_ending(location: str, old: str, new: str) -> str:
    """The location with the end of its path, which the pattern `old` matches, replaced."""
    path, query = _split_query(location)
    return re.sub(f"(?:{old})$", new, path, count=1) + query


def find_beside(location: str, old: str, new: str) -> FileSet | None:
    """The file whose name ends with `new` in place of `old`, if there is one that may be read."""
    other = with_ending(location, re.escape(old), new)
    return file_if_present(other) if other != location else None


def file_if_present(location: str) -> FileSet | None:
    """The file at this location, or None if it is missing or may not be read."""
    is_file = remote.is_file if is_url(location) else os.path.isfile
    return one_file(location) if is_file(location) else None


def folder_if_present(folder: str) -> FileSet | None:
    """The files in a folder, or None if it is empty, is missing or may not be listed."""
    try:
        found = find_below(folder)
    except SourceError as error:
        if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError | PermissionError):
            return None
        raise
    stats = [found.stats[location] for location in found.locations] if found.stats else None
    return FileSet(found.root, found.locations, stats, None) if found.locations else None


def _find_entry(entry: Entry, suffixes: Sequence[str]) -> Found:
    location, where = entry.location, shown(entry.location)
    if is_glob(location) and not _is_literal(location):
        root, pattern = _split_glob(location)
    elif _is_folder(entry):
        root, pattern = location, ""
    else:
        return Found(where.rpartition("/")[0] + "/", [location], {})
    found = find_below(root, pattern)
    names = [path[len(found.root) :] for path in found.locations]
    chosen = selection.choose(names, suffixes, is_glob=bool(pattern))
    current, doubts = lakehouse.current_files(
        found.root, found.locations, [found.root + name for name in chosen], folder_if_present
    )
    doubts += selection.doubts_about(names, chosen, where, suffixes, Glob(pattern))
    refuse(doubts, entry.given)
    if not current:
        what = "No file matches" if pattern else "There is no file at or in"
        raise SourceError(
            f"{what} {where}. Check the path; hidden files and markers do not count."
        ) from FileNotFoundError(errno.ENOENT, "no such file")
    return found._replace(locations=current)


def _is_literal(entry: str) -> bool:
    """Whether what looks like a glob is just a name."""
    if is_url(entry):
        return is_http(entry) or ("*" not in entry and remote.is_file(entry))
    return os.path.lexists(entry)


def _is_folder(entry: Entry) -> bool:
    location = entry.location
    if not is_url(location):
        if os.path.isdir(location):
            return True
        local.stat(location)  # Raises if nothing is there.
        return False
    if is_http(location):
        return shown(location).endswith("/") or "*" in shown(location)
    if location.endswith("/") or location.count("/") == 2:
        return True
    if entry.is_one_of_many and "." in location.rpartition("/")[2]:
        return False  # Asking about each file of a long list in turn would take minutes.
    return not remote.is_file(location)


def _split_glob(entry: str) -> tuple[str, str]:
    """The folder to list and the pattern within it. A real folder may have `[` in its name."""
    root = entry.rpartition("/")[0]
    while is_glob(root) and not os.path.isdir(root):
        root = root.rpartition("/")[0]
    return root, entry[len(root) + 1 :]
