"""The columns that Hive, Spark and pyarrow keep in folder names, as in `year=2020/part-0`."""

import re
from typing import Any
from urllib.parse import unquote

from functional_loader.sources.storage.choosing import warn
from functional_loader.sources.storage.file_set import FileSet

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_types(files: FileSet) -> dict[str, type]:
    """The keys that every file's folders have, each with its type."""
    values: dict[str, set[str]] = {key: set() for key in _texts(files.name(0))}
    for file in range(len(files) if values else 0):
        texts = _texts(files.name(file))
        values = {key: seen for key, seen in values.items() if key in texts}
        for key, seen in values.items():
            seen.add(texts[key])
    return {key: _type_of(key, sorted(seen - {_NULL}), files.root) for key, seen in values.items()}


def _type_of(key: str, texts: list[str], root: str) -> type:
    """Integers, unless that would merge two partitions, such as `007` and `7`."""
    if not all(re.fullmatch(r"-?[0-9]{1,18}", text) for text in texts):
        return str
    if len(set(map(int, texts))) < len(texts):
        return str
    # Two digits are a month, a day or an hour. More are likely to be a code.
    padded = [f"{key}={text}" for text in texts if text.startswith("0") and len(text) > 2]
    warn(root, padded, "read as an integer. If its zeros matter, restore them with str(x).zfill.")
    return int


def partition_values(name: str, types: dict[str, type]) -> dict[str, Any]:
    """The values that all rows of the file of this relative name have."""
    texts = _texts(name)
    return {key: None if texts[key] == _NULL else kind(texts[key]) for key, kind in types.items()}


def _texts(name: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): unquote(text) for key, equals, text in folders if key and equals}
