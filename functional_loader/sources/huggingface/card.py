"""Reads a data set's card, and turns its settings into the arguments of a reader.

Every setting that changes what `datasets` reads is either applied or refused. Those that `datasets`
does not know are ignored, as they are there.
"""

import csv
import json
import re
from typing import Any, NamedTuple

from functional_loader._util.extras import require
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources.huggingface.features import Feature, parse_features
from functional_loader.sources.huggingface.hub import DatasetFolder
from functional_loader.storage.block_reads import blaming

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
# Settings of `datasets` that no reader here has, each with the values that change nothing.
_UNSUPPORTED: dict[str, dict[str, tuple[Any, ...]]] = {
    "Parquet": {"filters": (), "fragment_scan_options": ()},
    "Arrow": {},
    "JsonLines": {"field": (), "encoding": ("utf-8", "utf8", "UTF-8", "utf-8-sig")},
    "Csv": {
        **dict.fromkeys(["prefix", "converters", "true_values", "false_values", "nrows"], ()),
        **dict.fromkeys(["na_values", "comment", "dialect", "date_format"], ()),
        "index_col": (False,),
        "skipinitialspace": (False,),
        "skip_blank_lines": (True,),
        "skipfooter": (0,),
        "doublequote": (True,),
        "lineterminator": ("\n", "\r\n"),
    },
}
# Settings that `Csv` takes with the same value, and its name for each.
_CSV_ARGUMENTS = {
    "quotechar": "quote",
    "escapechar": "escape",
    "decimal": "decimal",
    "thousands": "thousands",
    "encoding": "encoding",
}


class Config(NamedTuple):
    """What the card says of one configuration.

    Attributes:
        settings: Its entry under `configs`, such as the separator of its CSV files.
        folder: The folder that its patterns are relative to, with a final slash, or "".
        patterns: The globs of each split, or None if the files' names decide.
        features: The type of each column, if the card states them.
        sizes: The number of records that the card states for each split.
    """

    settings: dict[str, Any]
    folder: str
    patterns: dict[str, list[str]] | None
    features: dict[str, Feature]
    sizes: dict[str, int]


def read_config(folder: DatasetFolder, wanted: str | None, has_data_files: bool) -> Config:
    """The configuration of this name, or the default one.

    `has_data_files` says that the user has named the files, so the card need not.
    """
    with blaming(lambda: f"The card of {folder.shown} (README.md) is not valid"):
        card = _read_card(folder)
        configs = _configs(card.get("configs") or [], folder.shown, has_data_files)
        name = _choose(configs, wanted, folder.shown)
        settings, info = configs[name], _info(card, folder, name, is_only=len(configs) == 1)
        parts = str(settings.get("data_dir") or "").split("/")
        splits = info.get("splits") or []
        splits = splits.values() if isinstance(splits, dict) else splits
        return Config(
            settings,
            "".join(f"{part}/" for part in parts if part not in ("", ".")),
            split_patterns(settings["data_files"]) if settings.get("data_files") else None,
            parse_features(settings.get("features") or info.get("features")),
            {str(s["name"]): int(s["num_examples"]) for s in splits if s.get("num_examples")},
        )


def split_patterns(data_files: Any) -> dict[str, list[str]]:
    """The globs of each split, from any form that `data_files` has in `datasets`."""
    if isinstance(data_files, list) and any(isinstance(entry, dict) for entry in data_files):
        by_split = {entry["split"]: entry["path"] for entry in data_files}
        if len(by_split) < len(data_files):
            raise ValueError("data_files lists a split twice")
    else:
        by_split = data_files if isinstance(data_files, dict) else {"train": data_files}
    return {
        str(split): list(map(str, paths)) if isinstance(paths, list | tuple) else [str(paths)]
        for split, paths in by_split.items()
    }


def _read_card(folder: DatasetFolder) -> dict[str, Any]:
    """The YAML at the top of the README, and that of `.huggingface.yaml`, which overrides it."""
    texts = []
    if readme := _FRONT_MATTER.match(folder.text("README.md")):
        texts.append(readme[1])
    if standalone := folder.text(".huggingface.yaml"):
        texts.append(standalone)
    card: dict[str, Any] = {}
    for text in texts:
        yaml = require("yaml", "huggingface", "sources.HuggingFace")
        card.update(yaml.safe_load(text) or {})
    return card


def _configs(entries: Any, where: str, has_data_files: bool) -> dict[str, dict[str, Any]]:
    entries = entries if isinstance(entries, list) else [entries]
    if entries and all(isinstance(entry, dict) for entry in entries):
        if not all("config_name" in entry for entry in entries):
            raise ValueError("an entry of configs has no config_name")
        return {str(entry["config_name"]): entry for entry in entries}
    # Old cards list only the names of their configurations, and a script chose the files.
    if len(entries) > 1 and not has_data_files:
        raise SourceError(
            f"The card of {where} names the configurations {entries!r:.200}, but not their "
            "files. Name the files of one with data_files=."
        )
    return {"default": {}}


def _choose(configs: dict[str, dict[str, Any]], wanted: str | None, where: str) -> str:
    defaults = [name for name, entry in configs.items() if entry.get("default")]
    defaults = defaults or [name for name in configs if name == "default" or len(configs) == 1]
    if wanted is None and len(defaults) == 1:
        return defaults[0]
    if str(wanted) not in configs:
        raise PipelineError(f"{where} has the configurations {list(configs)}. Pass one as config=.")
    return str(wanted)


def _info(card: dict[str, Any], folder: DatasetFolder, name: str, is_only: bool) -> dict[str, Any]:
    """The configuration's `dataset_info`. Old data sets keep it in a file of its own."""
    stated = card.get("dataset_info") or []
    unnamed = name if is_only else "default"
    for info in stated if isinstance(stated, list) else [stated]:
        if str(info.get("config_name", unnamed)) == name:
            return dict(info)
    legacy = json.loads(folder.text("dataset_infos.json") or "{}")
    if name == "default" and len(legacy) == 1:
        return dict(*legacy.values())
    return dict(legacy.get(name, {}))


def reader_options(settings: dict[str, Any], reader: str) -> tuple[dict[str, Any], list[str]]:
    """The reader's arguments for a configuration's settings, and the settings that have none."""
    unsupported = [
        name
        for name, harmless in _UNSUPPORTED[reader].items()
        if settings.get(name) is not None and settings[name] not in harmless
    ]
    if reader == "Csv":
        options, more = _csv_options(settings)
        return options, unsupported + more
    if reader == "Parquet" and settings.get("columns"):
        return {"columns": settings["columns"]}, unsupported
    return {}, unsupported


def basic_csv_options(settings: dict[str, Any]) -> dict[str, Any]:
    """The separator and the columns' names, which apply even if other settings are set aside."""
    separator = settings.get("delimiter") or settings.get("sep")
    return {
        "separator": "\t" if separator == r"\t" else separator,  # pandas takes it as a pattern.
        "names": settings.get("column_names") or settings.get("names"),
    }


def _csv_options(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    options, unsupported = basic_csv_options(settings), []
    for setting, argument in _CSV_ARGUMENTS.items():
        if settings.get(setting) is not None:
            options[argument] = settings[setting]
    if len(str(options["separator"] or "")) > 1:
        unsupported.append("sep")

    header = settings.get("header", "infer")
    if header in (0, None):
        options["header"] = header == 0
    elif header != "infer":
        unsupported.append("header")

    quoting = settings.get("quoting")
    if quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
        options["quoting"] = quoting != csv.QUOTE_NONE
    elif quoting is not None:
        unsupported.append("quoting")

    skipped = settings.get("skiprows") or 0
    if isinstance(skipped, int):
        options["skip_lines"] = skipped
    else:
        unsupported.append("skiprows")

    columns = settings.get("usecols")
    if isinstance(columns, list) and all(isinstance(name, str) for name in columns):
        options["columns"] = columns
    elif columns is not None:
        unsupported.append("usecols")
    return options, unsupported
