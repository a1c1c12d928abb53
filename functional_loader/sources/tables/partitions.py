"""The columns that Hive, Spark and pyarrow keep in folder names, as in `year=2020/part-0`."""

import re
from typing import Any
from urllib.parse import unquote

from functional_loader.sources.storage.file_set import FileSet

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_types(files: FileSet) -> dict[str, type]:
    """The keys that every file's folders have. One is `int` if all its values are integers."""
    types: dict[str, type] = dict.fromkeys(_texts(files.name(0)), int)
    for file in range(len(files) if types else 0):
        texts = _texts(files.name(file))
        types = {
            key: kind if re.fullmatch(rf"-?[0-9]{{1,18}}|{_NULL}", texts[key]) else str
            for key, kind in types.items()
            if key in texts
        }
    return types


def partition_values(name: str, types: dict[str, type]) -> dict[str, Any]:
    """The values that all rows of the file of this relative name have."""
    texts = _texts(name)
    return {key: None if texts[key] == _NULL else kind(texts[key]) for key, kind in types.items()}


def _texts(name: str) -> dict[str, str]:
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return {unquote(key): unquote(text) for key, equals, text in folders if key and equals}
