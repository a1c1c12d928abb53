"""Turns a reader's `paths` into files, in an order that is the same on every machine.

A folder or a glob gives the files that `choosing` accepts, in code-point order of their relative
paths. A list keeps its order. A file's name is its path below the deepest folder that holds every
entry.
"""

import errno
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage import local, remote, selection
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.globs import Glob, choices, is_glob, numbered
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
from functional_loader.storage.selection import choose, warn

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]


class Found(NamedTuple):
    """What one entry of `paths` stands for. `stats` holds those that a listing gave for free."""

    root: str
    locations: list[str]
    stats: dict[str, Stat]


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
    kept = RangeCache.optional(cache, cache_limit)
    found = find(paths, suffixes)
    urls = [url for url in found.locations if is_url(url) and url not in found.stats]
    stats = found.stats | dict(zip(urls, concurrently(remote.stat, urls), strict=True))
    every = [stats.get(location) or local.stat(location) for location in found.locations]
    return FileSet(found.root, found.locations, every, kept)


def one_file(location: str) -> FileSet:
    """The file at exactly this location, which is never taken for a folder or a glob."""
    stat = remote.stat(location) if is_url(location) else local.stat(location)
    return FileSet("", [location], [stat], None)


def expand(paths: Paths, suffixes: Sequence[str] = ()) -> list[tuple[str, str]]:
    """Each file's full path or URL, and its relative name, which holds no secret."""
    found = find(paths, suffixes)
    files = FileSet(found.root, found.locations, None, None)
    return [(location, files.name(file)) for file, location in enumerate(found.locations)]


def find(paths: Paths, suffixes: Sequence[str] = ()) -> Found:
    """The locations of the files that `paths` names, and the folder that holds them all."""
    roots, locations, stats = set(), [], {}
    for entry, listed in entries_of(paths):
        found = _find_entry(entry, suffixes, listed)
        roots.add(plain(found.root))
        locations += found.locations
        stats.update(found.stats)
    if not locations:
        raise SourceError("paths is an empty list. Name at least one file.")
    # Not os.path.commonpath, which would mangle a URL.
    pairs = zip(min(roots), max(roots), strict=False)
    common = "".join(a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    return Found(common[: common.rfind("/") + 1], locations, stats)


def entries_of(paths: Paths) -> Iterator[tuple[str, bool]]:
    """Each file, folder or glob in `paths`, and whether a list or braces gave it."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    if isinstance(paths, set | frozenset):
        raise PipelineError("paths is a set, whose order differs between runs. Pass sorted(paths).")
    for path in [paths] if single else paths:  # type: ignore[union-attr]
        location = location_of(path)
        yield from ((entry, not single or entry != location) for entry in _spelled_out(location))


def location_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise PipelineError(f"A path must be a str or a Path, not {type(path).__name__}.")
    return normalise(path)


def _spelled_out(location: str) -> list[str]:
    """What the braces in a location stand for. Those in a real name, or in a query, are text."""
    if "{" not in location or os.path.lexists(location):
        return [location]
    if is_url(location):
        path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
        texts = [some + mark + query for some in choices(path)]
    else:
        folder = next(str(above) for above in Path(location).parents if os.path.isdir(above))
        texts = [folder + some for some in choices(location[len(folder) :])]
    return [entry for text in texts for entry in numbered(text, len(texts))]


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
    path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
    return re.sub(f"(?:{old})$", new, path, count=1) + mark + query


def find_beside(location: str, old: str, new: str) -> FileSet | None:
    """The file whose name ends with `new` in place of `old`, if there is one that may be read."""
    other = with_ending(location, re.escape(old), new)
    if other == location or not (remote.is_file if is_url(other) else os.path.isfile)(other):
        return None
    return one_file(other)


def _find_entry(entry: str, suffixes: Sequence[str], listed: bool) -> Found:
    parent = shown(entry).rpartition("/")[0] + "/"
    is_pattern = is_glob(entry) and not _is_literal(entry)
    if is_pattern:
        found = find_below(*_split_glob(entry))
    elif _is_folder(entry, suffixes if listed else None):
        found = find_below(entry)
    else:
        return Found(parent, [entry], {})
    names = [location[len(found.root) :] for location in found.locations]
    chosen = [found.root + name for name in choose(names, shown(entry), suffixes, is_pattern)]
    found = found._replace(locations=_without_deleted(chosen))
    if not found.locations:
        what = "No file matches" if is_pattern else "There is no file at or in"
        raise SourceError(
            f"{what} {shown(entry)}. Check the path; hidden files and markers do not count."
        ) from FileNotFoundError(errno.ENOENT, "no such file")
    return found


def _without_deleted(locations: list[str]) -> list[str]:
    """Leaves out the files that a Delta table has deleted, or never committed."""
    tables = selection.possible_tables(locations)
    deleted: set[str] = set()
    for table, log in zip(tables, concurrently(_delta_log, list(tables)), strict=True):
        if log is not None:
            current = selection.current_files(log)
            gone = [name for path in tables[table] if (name := path[len(table) :]) not in current]
            warn(shown(table), gone, "passed over, since the Delta table's log has it no more.")
            deleted.update(table + name for name in gone)
    return [location for location in locations if location not in deleted]


def _delta_log(table: str) -> FileSet | None:
    try:
        found = find_below(table + selection.LOG)
    except SourceError as error:
        if not isinstance(error.__cause__, FileNotFoundError | PermissionError):
            raise
        return None
    stats = [found.stats[location] for location in found.locations] if found.stats else None
    return FileSet(found.root, found.locations, stats, None) if found.locations else None


def _is_literal(entry: str) -> bool:
    """Whether what looks like a glob is just a name."""
    if is_url(entry):
        return is_http(entry) or ("*" not in entry and remote.is_file(entry))
    return os.path.lexists(entry)


def _is_folder(entry: str, file_suffixes: Sequence[str] | None) -> bool:
    if not is_url(entry):
        if not os.path.isdir(entry):
            local.stat(entry)
        return os.path.isdir(entry)
    if is_http(entry):
        return shown(entry).endswith("/") or "*" in shown(entry)
    if entry.endswith("/") or entry.count("/") == 2:
        return True
    if file_suffixes is not None and "." in entry.rpartition("/")[2]:
        return False  # Asking about each file of a long list in turn would take minutes.
    return not remote.is_file(entry)


def _split_glob(entry: str) -> tuple[str, str]:
    """The folder to list and the pattern below it. A real folder may have `[` in its name."""
    root = entry.rpartition("/")[0]
    while is_glob(root) and not os.path.isdir(root):
        root = root.rpartition("/")[0]
    return root, entry[len(root) + 1 :]
