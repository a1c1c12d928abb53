"""A split of a Hugging Face data set, read by the reader of its files' format.

It gives the rows that `datasets.load_dataset` gives, or an error that says why it cannot.
"""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.arrow.ipc import Arrow
from functional_loader.sources.arrow.table_files import TableFiles
from functional_loader.sources.csv.reader import Csv
from functional_loader.sources.huggingface import card, splits
from functional_loader.sources.huggingface.copies import decompressed_copies
from functional_loader.sources.huggingface.features import (
    Converted,
    Feature,
    csv_types,
    parse_features,
)
from functional_loader.sources.huggingface.hub import DatasetFolder
from functional_loader.sources.json_lines import JsonLines
from functional_loader.sources.parquet import Parquet
from functional_loader.storage.doubts import Doubt, allowed_for, refuse
from functional_loader.storage.listing import PathLike, list_files
from functional_loader.storage.range_cache import DEFAULT_LIMIT

_READERS: dict[str, Any] = {"Parquet": Parquet, "Arrow": Arrow, "JsonLines": JsonLines, "Csv": Csv}
_UNCOMPRESSED_JSON = re.compile(r"\.(jsonl?|ndjson)$", re.I)


class HuggingFace:
    """A split of a data set on the Hugging Face hub, or of a copy of one. A record is a dict.

    The split's files are downloaded on opening, all from one commit, into the hub client's cache.
    The card's features apply, and so do its settings: Parquet's `columns`, and CSV's `sep`,
    `header`, `names`, `skiprows`, `usecols`, `quoting`, `quotechar`, `escapechar`, `decimal`,
    `thousands` and `encoding`. Any other that changes the rows, such as `filters`, is an error.

    Args:
        path: `hf://datasets/<owner>/<name>`, with `@<branch, tag or commit>` for another revision
            than main; or a folder that holds a download, as a path or a URL.
        split: The split's name. It may be left out if there is only one.
        columns: The names of the columns to read. By default, all of them.
        config: The configuration's name, if there are several and none is the default.
        data_files: A glob or a list of globs, relative to `path`, in place of the split's files.
        stored_types: Whether single integers keep their column's type, such as int16.
        fill: For some columns, the value that replaces a null.
        cache: A local folder that keeps what is read from an object store.
        cache_limit: The most bytes that `cache` holds.
        options: Further arguments of the format's reader, such as `Csv`'s. They override the card.

    Attributes:
        commit: The commit that is read, or None for a folder.
        splits: The names of the configuration's splits.
        classes: For each column of class labels, the names in label order.

    It reads Parquet, Arrow, CSV and JSON Lines, and a folder from `save_to_disk`. JSON Lines takes
    no `columns`, `fill` or `stored_types`. If it is compressed, it is unpacked once into
    `unpacked/` in the package's cache folder, where it stays until you delete it. Workers on other
    machines must see that folder and the hub client's cache at the same paths.

    A split is refused if it lacks a file, has another size than its card states, or seems to be
    images or archives. The error names the `allow` that reads it all the same.
    `allow(path, "settings")` ignores the card's features, and all its settings but the separator
    and the columns' names.
    """

    def __init__(
        self,
        path: PathLike,
        split: str | None = None,
        columns: Iterable[str] | None = None,
        *,
        config: str | None = None,
        data_files: str | Sequence[str] | None = None,
        stored_types: bool = False,
        fill: Mapping[str, Any] | None = None,
        cache: PathLike | None = None,
        cache_limit: int = DEFAULT_LIMIT,
        **options: Any,
    ) -> None:
        folder, allowed = DatasetFolder(path), allowed_for(path)
        self._where = folder.shown
        self.commit: str | None = folder.commit
        stated = card.read_config(folder, config, has_data_files=data_files is not None)
        if data_files is not None:
            patterns = card.split_patterns({split or "train": data_files})
            stated = stated._replace(folder="", patterns=patterns, sizes={})
        found = splits.find_splits(
            folder.names, stated.folder, stated.patterns, only_tables="extensions" in allowed
        )
        self.splits: list[str] = list(found)
        self._split = self._checked_split(split)
        kind, names = splits.tables_of(found[self._split], self._where)
        doubts = list(splits.doubts_about(found[self._split], names, folder.names, self._where))

        if "settings" in allowed:
            features = {}
            from_card = card.basic_csv_options(stated.settings) if kind == "Csv" else {}
        else:
            features = stated.features
            from_card, unsupported = card.reader_options(stated.settings, kind)
            doubts += [self._setting_doubt(name, stated.settings) for name in unsupported]
        refuse(doubts, path)

        given = {"columns": columns, "fill": fill, "stored_types": stored_types or None, **options}
        options = from_card | self._checked_options(given, kind)
        if options.get("columns") is not None:
            wanted = options["columns"]
            options["columns"] = [wanted] if isinstance(wanted, str) else list(wanted)
            features = {name: features[name] for name in features if name in options["columns"]}
        paths = folder.locations(names)
        if kind == "JsonLines" and not all(map(_UNCOMPRESSED_JSON.search, names)):
            paths = decompressed_copies(list_files(paths))
        options |= {"cache": cache, "cache_limit": cache_limit}
        self._rows: Any
        if kind == "Csv" and features:
            self._rows = self._typed_csv(paths, features, options, path)
        else:
            self._rows = _READERS[kind](paths, **options)
        self._files = self._rows._files  # Checks for changed data look for a reader's files here.
        refuse(self._size_doubts(stated.sizes), path)
        has_settings = bool(from_card) and "settings" not in allowed
        self._resume_advice = self._advice(data_files is None, has_settings)

        self._conversions = self._needed_conversions(features, path)
        self._records = self._converted(self._rows)
        self._fetches_blocks = getattr(self._rows, "_fetches_blocks", False)
        if hasattr(self._rows, "read_block"):
            self.read_block = self._read_block
        if hasattr(self._rows, "_stored_ranges"):
            self._stored_ranges = self._rows._stored_ranges
            self._stored_bytes = self._rows._stored_bytes
        if hasattr(self._rows, "read_columns") and not self._conversions:
            self.read_columns = self._rows.read_columns
        labelled = stated.features or self._stored_features()
        self.classes: dict[str, list[str]] = {
            name: feature.class_names for name, feature in labelled.items() if feature.class_names
        }

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        return self._records[index]

    def __getitems__(self, indices: Sequence[int]) -> Any:
        return self._records.__getitems__(indices)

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

    def _earlier_checksum(self, files: int, records: int) -> Any:
        return self._rows._earlier_checksum(files, records)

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
        if name in self._conversions:
            return np.array([self._records.value(name, value) for value in values.tolist()])
        return values

    def _read_block(self, start: int, stop: int) -> Any:
        return self._converted(self._rows.read_block(start, stop))

    def _converted(self, rows: Any) -> Any:
        return Converted(rows, self._conversions, self._where) if self._conversions else rows

    def _advice(self, chose_files: bool, has_settings: bool) -> str:
        """The arguments that give the records of release 0.2, where those may have been others."""
        advice = []
        if chose_files:
            advice.append(
                f"Release 0.2 may have read other files of {self._where}: its * entered "
                "subfolders, and it took hidden and __old__ paths but no metadata.* tables. To "
                "resume its state, name those files with data_files=, as in 'data/**' for 'data/*'."
            )
        if has_settings:
            advice.append(
                f"Release 0.2 ignored most settings in the card of {self._where}. To resume its "
                "state, pass sources.allow(path, 'settings') in place of the path."
            )
        if hasattr(self._rows, "_resume_advice"):
            advice.append(self._rows._resume_advice)
        return " ".join(advice)

    def _checked_split(self, split: str | None) -> str:
        if split is None and len(self.splits) == 1:
            return self.splits[0]
        if split is None or split not in self.splits:
            raise PipelineError(f"{self._where} has the splits {self.splits}. Pass one as split=.")
        return split

    def _checked_options(self, given: dict[str, Any], kind: str) -> dict[str, Any]:
        """Those of the user's arguments that have a value, which the reader must all know."""
        options = {name: value for name, value in given.items() if value is not None}
        if kind == "Csv":  # Its files store no types.
            options.pop("stored_types", None)
        if unknown := set(options).difference(inspect.signature(_READERS[kind]).parameters):
            format_name = "JSON Lines" if kind == "JsonLines" else kind
            raise PipelineError(
                f"{self._where} is {format_name}, for which {min(unknown)}= has no meaning."
            )
        return options

    def _setting_doubt(self, name: str, settings: dict[str, Any]) -> Doubt:
        return Doubt(
            "settings",
            f"The card of {self._where} sets {name}: {settings.get(name)!r:.80}, which HuggingFace "
            "cannot apply. Use fl.source(datasets.load_dataset(...)).",
        )

    def _features_doubt(self, problem: str) -> Doubt:
        message = f"The features in the card of {self._where} do not fit its files: {problem}"
        return Doubt("settings", message)

    def _size_doubts(self, sizes: dict[str, int]) -> list[Doubt]:
        """A download that lacks files may show it only by its number of records."""
        stated = sizes.get(self._split, len(self._rows))
        if stated == len(self._rows):
            return []
        message = (
            f"The split {self._split!r} of {self._where} has {len(self._rows):,} records, but its "
            f"card states {stated:,}. Download the rest, or correct the card."
        )
        return [Doubt("missing files", message)]

    def _typed_csv(
        self, paths: list[str], features: dict[str, Feature], options: Any, path: PathLike
    ) -> Csv:
        """Reads the columns that the features name, with their types."""
        types = csv_types(features) | dict(options.get("types") or {})
        try:
            return Csv(paths, **{"columns": list(features), **options, "types": types})
        except (PipelineError, SourceError) as error:
            Csv(paths, **options)  # Raises the error itself if the features are not its cause.
            refuse([self._features_doubt(str(error))], path)
            raise

    def _needed_conversions(
        self, features: dict[str, Feature], path: PathLike
    ) -> dict[str, Feature]:
        """The features that the reader's records may not have yet. Most tables need none."""
        if isinstance(self._rows, JsonLines):
            return features
        if isinstance(self._rows, Csv):
            kinds = ("label", "bool", "time", "date")
            return {name: feature for name, feature in features.items() if feature.kind in kinds}
        schema = self._rows._schema(0)
        if absent := sorted(set(features).difference(schema.names)):
            refuse([self._features_doubt(f"they have no column {absent[0]!r}.")], path)
        return {name: own for name, own in features.items() if own.changes(schema.field(name).type)}

    def _stored_features(self) -> dict[str, Feature]:
        """The features that `datasets` wrote into the first file's schema."""
        metadata = self._rows._schema(0).metadata if isinstance(self._rows, TableFiles) else None
        stored = json.loads((metadata or {}).get(b"huggingface", "{}"))
        return parse_features(stored.get("info", {}).get("features"))
