"""Globs and braces that mean the same on a disk and in a bucket.

The order in which braces expand is part of a source's identity. Unlike in a shell, choices vary
more slowly than ranges, and a repeated choice counts once, so a shell's library cannot be used.
"""

import fnmatch
import re
from collections.abc import Iterator

from functional_loader.errors import SourceError

_RANGE = re.compile(r"\{(\d{1,18})\.\.(\d{1,18})\}")
_MOST_NUMBERED, _MOST_CHOICES = 10**6, 10**4
# The innermost braces that hold a comma. They may hold ranges too.
_CHOICE = re.compile(r"\{((?:[^{},]|\{\d+\.\.\d+\})*,(?:[^{}]|\{\d+\.\.\d+\})*)\}")


def is_glob(text: str) -> bool:
    """Whether the text has a wildcard."""
    return any(character in text for character in "*?[")


def expand_braces(text: str, before: str = "", after: str = "") -> list[str]:
    """Every text that the braces stand for. Choices in `before` and `after` are left as text."""
    texts = [before + choice + after for choice in _expand_choices(text)]
    return [expanded for each in texts for expanded in _expand_ranges(each, len(texts))]


def _expand_choices(text: str) -> list[str]:
    """Expands each choice, in order: "{a,b}.tar" gives "a.tar" and "b.tar"."""
    texts = [text]
    while any(map(_CHOICE.search, texts)):
        expanded: dict[str, None] = {}  # Not a list: nested braces would repeat the outer choices.
        for each in texts:
            expanded.update(dict.fromkeys(_expand_first_choice(each)))
            if len(expanded) > _MOST_CHOICES:
                raise SourceError(f"Braces may spell out at most {_MOST_CHOICES:,} choices.")
        texts = list(expanded)
    return texts


def _expand_first_choice(text: str) -> list[str]:
    choice = _CHOICE.search(text)
    if choice is None:
        return [text]
    return [text[: choice.start()] + part + text[choice.end() :] for part in choice[1].split(",")]


def _expand_ranges(text: str, copies: int = 1) -> Iterator[str]:
    """Expands each range: "a-{08..10}" gives "a-08", "a-09" and "a-10".

    `copies` is how many times the result will be repeated, which counts against the limit.
    """
    found = _RANGE.search(text)
    if found is None:
        yield text
        return
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < copies * len(numbers) <= _MOST_NUMBERED:
        raise SourceError(f"The range {found[0]} must name from 1 to {_MOST_NUMBERED:,} files.")
    width = len(found[1]) if found[1].startswith("0") else 0
    rests = list(_expand_ranges(text[found.end() :], copies * len(numbers)))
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
        """Whether the pattern matches this file, or a folder that holds it."""
        return not self._parts or _matches(self._parts, name.split("/"), partly=False)

    def matches(self, name: str) -> bool:
        """Whether the pattern matches this file itself."""
        return _matches_whole(self._parts, name.split("/"))

    def enters(self, folder: str) -> bool:
        """Whether anything in this folder could be selected."""
        return _matches(self._parts, folder.split("/"), partly=True)


def _matches_whole(pattern: list[str], name: list[str]) -> bool:
    if not pattern or not name:
        return not pattern and not name
    if pattern[0] == "**":
        is_last = len(pattern) == 1
        return is_last or _matches_whole(pattern[1:], name) or _matches_whole(pattern, name[1:])
    return fnmatch.fnmatchcase(name[0], pattern[0]) and _matches_whole(pattern[1:], name[1:])


def _matches(pattern: list[str], name: list[str], partly: bool) -> bool:
    """Whether the pattern matches the start of the name, or if `partly`, the name its start."""
    if not pattern:
        return True
    if not name:
        return partly
    if pattern[0] == "**":
        return _matches(pattern[1:], name, partly) or _matches(pattern, name[1:], partly)
    return fnmatch.fnmatchcase(name[0], pattern[0]) and _matches(pattern[1:], name[1:], partly)
