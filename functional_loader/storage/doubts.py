"""Refuses a set of files that may give the wrong records, unless the user has allowed it.

A reader collects a `Doubt` for each thing that looks wrong, such as two splits in one folder, and
passes them to `refuse`. The error says how to choose the files properly, and gives the `allow` call
that reads them as they are. Allowing a doubt never changes a source's identity.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, overload

from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage.locations import shown

KINDS = (
    *("splits", "extensions", "descriptions", "underscores", "copies", "missing files"),
    *("old rows", "old index", "raw names", "settings", "timestamps"),
)


class Doubt(NamedTuple):
    """One reason to refuse some files.

    Attributes:
        kind: One of `KINDS`, which `allow` takes.
        message: What is wrong, and how to choose the files properly.
    """

    kind: str
    message: str


@dataclass(frozen=True, repr=False)
class AllowedPath(os.PathLike[str]):
    """A path, with the kinds of doubt that the user has allowed for it."""

    path: str
    kinds: frozenset[str]

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return _call(self.path, self.kinds)


@overload
def allow(paths: str | os.PathLike[str], *kinds: str) -> os.PathLike[str]: ...  # type: ignore[overload-overlap]
@overload
def allow(paths: Iterable[str | os.PathLike[str]], *kinds: str) -> list[os.PathLike[str]]: ...
def allow(paths: Any, *kinds: str) -> Any:
    """Marks paths so that a reader takes their files as they are, where it would refuse them.

    Pass the result to any reader, or to `fl.stream`, in place of the paths:
    `Parquet(allow("data", "splits"))` joins the training and test files in `data`.

    Args:
        paths: A file, a folder, a glob or a list of them.
        kinds: What to allow. The reader's error names the kinds that it needs.
    """
    if not kinds or not all(kind in KINDS for kind in kinds):
        raise PipelineError(f"allow takes a path and some of {list(KINDS)}, not {list(kinds)}.")
    if isinstance(paths, str | os.PathLike):
        return AllowedPath(os.fsdecode(paths), allowed_for(paths).union(kinds))
    if isinstance(paths, set | frozenset | bytes) or not isinstance(paths, Iterable):
        raise PipelineError(f"allow takes a path or a list of paths, not {type(paths).__name__}.")
    return [allow(path, *kinds) for path in paths]


def allowed_for(paths: object) -> frozenset[str]:
    """The kinds of doubt that `allow` has marked on a path, or on any path in a list."""
    if isinstance(paths, list | tuple):
        return frozenset().union(*map(allowed_for, paths))
    return paths.kinds if isinstance(paths, AllowedPath) else frozenset()


def refuse(doubts: Iterable[Doubt], paths: object) -> None:
    """Raises one error for all the doubts that `paths`, as the user gave them, does not allow."""
    allowed = allowed_for(paths)
    remaining = [doubt for doubt in doubts if doubt.kind not in allowed]
    if not remaining:
        return
    kinds = allowed.union(doubt.kind for doubt in remaining)
    call = _call(os.fsdecode(paths) if isinstance(paths, str | os.PathLike) else None, kinds)
    messages = " ".join(doubt.message for doubt in remaining)
    raise SourceError(
        f"{messages} To read the files as they are, or to resume a run that did, pass {call} in "
        "place of the path."
    )


def example(names: Sequence[str]) -> str:
    """The first name and the number of others, for a message."""
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return f"{names[0]!r}{more}"


def _call(path: str | None, kinds: Iterable[str]) -> str:
    first = "paths" if path is None else repr(shown(path))
    return f"sources.allow({first}, {', '.join(map(repr, sorted(kinds)))})"
