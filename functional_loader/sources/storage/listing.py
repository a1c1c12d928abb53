"""Turns a reader's `paths` into files, in an order that is the same on every machine.

A folder or a glob gives its visible files in code-point order of their relative paths. A list
keeps its order. A file's name is its path below the deepest folder that holds every entry.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.storage import local, remote
from functional_loader.sources.storage.cache import DEFAULT_LIMIT, RangeCache
from functional_loader.sources.storage.file_set import FileSet
from functional_loader.sources.storage.globs import Glob, is_glob, numbered
from functional_loader.sources.storage.locations import (
    Stat,
    is_hidden,
    is_http,
    is_url,
    normalise,
    plain,
    shown,
)

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_AFTER_SUFFIX = r"([-_]\d+(-of-\d+)?)?(\.(gz|bz2|xz|zst|zstd|lz4))?$"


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
    stats = found.stats | dict(zip(urls, remote.concurrently(remote.stat, urls), strict=True))
    every = [stats.get(location) or local.stat(location) for location in found.locations]
    return FileSet(found.root, found.locations, every, kept)


def expand(paths: Paths) -> list[tuple[str, str]]:
    """Each file's full path or URL, and its relative name, which holds no secret."""
    found = find(paths)
    files = FileSet(found.root, found.locations, None, None)
    return [(location, files.name(file)) for file, location in enumerate(found.locations)]


def find(paths: Paths, suffixes: Sequence[str] = ()) -> Found:
    """The locations of the files that `paths` names, and the folder that holds them all."""
    single = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    if isinstance(paths, set | frozenset):
        raise PipelineError("paths is a set, whose order differs between runs. Pass sorted(paths).")
    roots, locations, stats = set(), [], {}
    for path in [paths] if single else paths:  # type: ignore[union-attr]
        location = location_of(path)
        for entry in [location] if os.path.lexists(location) else numbered(location):
            found = _find_entry(entry, suffixes, listed=not single or entry != location)
            roots.add(plain(found.root))
            locations += found.locations
            stats.update(found.stats)
    if not locations:
        raise SourceError("paths is an empty list. Name at least one file.")
    common = os.path.commonprefix(list(roots))  # noqa: RUF071 (commonpath would mangle a URL)
    return Found(common[: common.rfind("/") + 1], locations, stats)


def location_of(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise PipelineError(f"A path must be a str or a Path, not {type(path).__name__}.")
    return normalise(path)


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


def _find_entry(entry: str, suffixes: Sequence[str], listed: bool) -> Found:
    parent = shown(entry).rpartition("/")[0] + "/"
    is_pattern = is_glob(entry) and not _is_literal(entry)
    if is_pattern:
        found = find_below(*_split_glob(entry))
    elif _is_folder(entry, suffixes if listed else None):
        found = find_below(entry)
        usual = list(filter(_has_suffix(suffixes), found.locations)) if suffixes else []
        found = found._replace(locations=usual or found.locations)
    else:
        return Found(parent, [entry], {})
    if not found.locations:
        what = "No file matches" if is_pattern else "There is no file at or in"
        raise SourceError(
            f"{what} {shown(entry)}. Check the path; hidden files and markers do not count."
        ) from FileNotFoundError(errno.ENOENT, "no such file")
    return found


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


def _has_suffix(suffixes: Sequence[str]) -> Callable[[str], object]:
    return re.compile(f"({'|'.join(map(re.escape, suffixes))}){_AFTER_SUFFIX}", re.I).search


def _split_glob(entry: str) -> tuple[str, str]:
    """The folder to list and the pattern below it. A real folder may have `[` in its name."""
    root = entry.rpartition("/")[0]
    while is_glob(root) and not os.path.isdir(root):
        root = root.rpartition("/")[0]
    return root, entry[len(root) + 1 :]
