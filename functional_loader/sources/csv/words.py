"""Looks for signs that a CSV file's first row is a header, where the file holds only words.

`apple,red` over `banana,yellow` has none, so that file is refused and loses no row. A sign only
spares the user an argument: it never changes how a file is read.
"""

import re
from collections.abc import Sequence

# What columns are often called, in the singular. Values seldom are.
_USUAL_NAMES = re.compile(
    r"(id|uid|key|value|index|idx|name|firstname|lastname|surname|username|user|label|class|tag"
    r"|categor(y|ie)|type|kind|group|split|title|text|content|body|message|comment|note|review"
    r"|description|summary|abstract|caption|transcript|sentence|phrase|word|term|token|lemma"
    r"|question|answer|query|prompt|response|completion|instruction|input|output|source|src"
    r"|target|tgt|premise|hypothesis|context|chosen|rejected|sentiment|topic|subject|object"
    r"|language|lang|english|author|speaker|code|file|filename|path|url|image|audio|video|email"
    r"|city|country|state|region|address|date|item|product|status|col|column|field|feature)(e?s)?",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_MOST_WORDS = 3


def is_column_name(first: str, cells: Sequence[str]) -> bool:
    """Whether anything sets a column's first cell apart from the `cells` after it."""
    words = _WORD.findall(first)
    if len(first) <= 2 or (len(words) <= _MOST_WORDS and any(map(_USUAL_NAMES.fullmatch, words))):
        return True
    if 2 * len(set(cells)) <= len(cells):  # The values recur, and the caller saw that it does not.
        return True
    much_longer = sum(len(cell) > 2 * len(first) for cell in cells)
    return much_longer >= 0.9 * len(cells) or _spelling(first) not in map(_spelling, cells)


def _spelling(cell: str) -> tuple[bool, ...]:
    return cell[:1].isupper(), cell.isupper(), "_" in cell, any(map(str.isdigit, cell))
