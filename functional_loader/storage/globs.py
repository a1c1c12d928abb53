"""Globs that mean the same on a disk and in a bucket."""

import fnmatch
import re
from collections.abc import Iterator

from functional_loader.errors import SourceError

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_NUMBERED, _MOST_CHOICES = 10**6, 10**4
# The innermost braces that hold a comma. They may hold ranges too.
_CHOICE = re.compile(r"\{((?:[^{},]|\{\d+\.\.\d+\})*,(?:[^{}]|\{\d+\.\.\d+\})*)\}")


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def choices(text: str) -> list[str]:
    """Spells out each choice, in order: "{a,b}.tar" gives "a.tar" and "b.tar"."""
    texts = [text]
    while any(found := list(map(_CHOICE.search, texts))):
        spelled: dict[str, None] = {}  # Braces within braces would repeat the outer choices.
        for some, choice in zip(texts, found, strict=True):
            start, stop = choice.span() if choice else (0, 0)
            for option in choice[1].split(",") if choice else [""]:
                spelled[some[:start] + option + some[stop:]] = None
            if len(spelled) > _MOST_CHOICES:
                raise SourceError(f"Braces may spell out at most {_MOST_CHOICES:,} choices.")
        texts = list(spelled)
    return texts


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
        self.pattern = pattern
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
