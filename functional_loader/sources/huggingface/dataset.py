"""A split of a Hugging Face data set, read by the reader of its files' format."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow.ipc import Arrow
from functional_loader.sources.arrow.table_files import TableFiles
from functional_loader.sources.csv import Csv
from functional_loader.sources.huggingface import splits as hub_layout
from functional_loader.sources.huggingface.hub import DatasetFolder
from functional_loader.sources.huggingface.unpacking import unpacked
from functional_loader.sources.json_lines import JsonLines
from functional_loader.sources.parquet import Parquet
from functional_loader.storage.listing import PathLike, list_files
from functional_loader.storage.range_cache import DEFAULT_LIMIT

_READERS: dict[str, Any] = {reader.__name__: reader for reader in (Parquet, Arrow, JsonLines, Csv)}


class HuggingFace:
    """A split of a data set on the Hugging Face hub, or of a copy of one. A record is a dict.

    The split's files are downloaded on opening, all from one commit, into the hub client's cache.

    Args:
        path: `hf://datasets/<owner>/<name>`, with `@<branch, tag or commit>` for another revision
            than main; or a folder that holds a download, as a path or a URL.
        split: The split's name. It may be left out if there is only one.
        columns: The names of the columns to read. By default, all of them.
        config: The configuration's name, if there are several and none is the default.
        stored_types: Whether single numbers keep their column's type, such as float32.
        fill: For some columns, the value that replaces a null.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.

    Attributes:
        commit: The commit that is read, or None for a folder.
        splits: The names of the configuration's splits.
        classes: For each column of class labels, the names in label order.
    """

    def __init__(
        self,
        path: PathLike,
        split: str | None = None,
        columns: Iterable[str] | None = None,
        *,
        config: str | None = None,
        stored_types: bool = False,
        fill: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
    ) -> None:
        folder = DatasetFolder(path)
        self._where, card = folder.shown, _card(folder)
        chosen = hub_layout.choose_config(card, config, self._where)
        splits = hub_layout.splits_of(chosen, list(folder.names), self._where)
        self.commit: str | None = folder.commit
        self.splits: list[str] = list(splits)
        self._split = self._checked_split(split, splits)
        kind, names = hub_layout.one_format(splits[self._split])
        reader = _READERS[kind]
        options = {"columns": columns, "fill": fill, "stored_types": stored_types or None}
        options = _options(reader, options, chosen, self._where)
        paths = folder.locations(names)
        if reader is JsonLines and not all(map(hub_layout.PLAIN_JSON.search, names)):
            paths = unpacked(list_files(paths))
        self._rows = reader(paths, **options, cache=cache, cache_limit=cache_limit)
        self._files = self._rows._files  # `fl.cache` compares their sizes with those it stored.
        self.classes: dict[str, list[str]] = self._classes(card, chosen["config_name"])
        for method in ("read_block", "read_columns"):
            if hasattr(self._rows, method):
                setattr(self, method, getattr(self._rows, method))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._rows[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self._rows.__getitems__(indices)

    def __repr__(self) -> str:
        return f"HuggingFace({self._where!r}, {self._split!r}, records={len(self)})"

    @property
    def blocks(self) -> Any:
        """The blocks of the files' reader, such as Parquet's row groups."""
        return self._rows.blocks

    @property
    def identity(self) -> Any:
        """A digest of the files' names and record counts, which a download shares with the hub."""
        return self._rows.identity

    @property
    def remote(self) -> Any:
        """Whether reads wait on a network."""
        return self._rows.remote

    def record_name(self, index: int) -> Any:
        """The record's file, and its place there."""
        return self._rows.record_name(index)

    def column(self, name: str) -> Array:
        """A column's value in every record, as one array."""
        if isinstance(self._rows, JsonLines):
            raise PipelineError(f"{self._where} is JSON Lines, which has no columns. Use filter.")
        values: Array = self._rows.column(name)
        return values

    def _checked_split(self, split: str | None, splits: dict[str, list[str]]) -> str:
        split = self.splits[0] if split is None and len(splits) == 1 else split
        if split is None or split not in splits:
            raise PipelineError(f"{self._where} has the splits {self.splits}. Pass one as split=.")
        if not splits[split]:
            raise SourceError(f"{self._where} has no files of the split {split!r}. Download them.")
        hub_layout.warn_of_missing_shards(splits[split], self._where)
        return split

    def _classes(self, card: dict[str, Any], config: str) -> dict[str, list[str]]:
        """From the card, where people edit them, or else from the first file's schema."""
        stated = card.get("dataset_info") or []
        for info in stated if isinstance(stated, list) else [stated]:
            if str(info.get("config_name", config)) == str(config) and info.get("features"):
                return hub_layout.class_names(info["features"])
        metadata = self._rows._schema(0).metadata if isinstance(self._rows, TableFiles) else None
        stored = json.loads((metadata or {}).get(b"huggingface", "{}"))
        return hub_layout.class_names(stored.get("info", {}).get("features"))


def _card(folder: DatasetFolder) -> dict[str, Any]:
    if "README.md" not in folder.names:
        return {}
    readme = folder.files(["README.md"])
    return hub_layout.read_card(readme.content(0), readme.shown(0))


def _options(reader: Any, given: dict[str, Any], config: dict[str, Any], where: str) -> Any:
    options = {name: value for name, value in given.items() if value is not None}
    if reader is JsonLines and options:
        raise PipelineError(f"{where} is JSON Lines, for which {min(options)}= has no meaning.")
    if reader is Csv:
        options.pop("stored_types", None)
        options["separator"] = config.get("sep") or config.get("delimiter")
        options["names"] = config.get("column_names") or config.get("names")
    return options
