"""Globs that mean the same on a disk and in a bucket."""

import fnmatch
import re
from collections.abc import Iterator

from functional_loader.errors import SourceError

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_NUMBERED = 10**6


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def numbered(text: str, copies: int = 1) -> Iterator[str]:
    """Spells out each range: "a-{08..10}" gives "a-08", "a-09" and "a-10"."""
    found = _RANGE.search(text)
    if found is None:
        yield text
        return
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < copies * len(numbers) <= _MOST_NUMBERED:
        raise SourceError(f"The range {found[0]} must name from 1 to {_MOST_NUMBERED:,} files.")
    width = len(found[1]) if found[1].startswith("0") else 0
    rests = list(numbered(text[found.end() :], copies * len(numbers)))
    for number in numbers:
        yield from (f"{text[: found.start()]}{number:0{width}}{rest}" for rest in rests)


class Glob:
    """A pattern for relative paths. `**` stands for any number of folders."""

    def __init__(self, pattern: str) -> None:
        self._parts = [part for part in pattern.split("/") if part]

    def __bool__(self) -> bool:
        return bool(self._parts)

    def selects(self, name: str) -> bool:
        """Whether the pattern matches this file, or a folder above it."""
        return not self._parts or _matches(self._parts, name.split("/"), partly=False)

    def enters(self, folder: str) -> bool:
        """Whether anything in this folder could be selected."""
        return _matches(self._parts, folder.split("/"), partly=True)


def _matches(pattern: list[str], name: list[str], partly: bool) -> bool:
    if not pattern:
        return True
    if not name:
        return partly
    if pattern[0] == "**":
        return _matches(pattern[1:], name, partly) or _matches(pattern, name[1:], partly)
    return fnmatch.fnmatchcase(name[0], pattern[0]) and _matches(pattern[1:], name[1:], partly)
