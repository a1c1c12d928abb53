"""Which files of a Hugging Face data set make up each configuration and split.

The data set's card may say. Otherwise the names of its files do, by the hub's conventions.
"""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from functional_loader._util.extras import require
from functional_loader.errors import PipelineError, SourceError
from functional_loader.storage.block_reads import blaming
from functional_loader.storage.globs import Glob

_FORMATS = {
    "Parquet": r"\.(parquet|parq|pq)$",
    "Arrow": r"\.arrow$",
    "JsonLines": r"\.(jsonl?|ndjson)(\.\w{2,4})?$",
    "Csv": r"\.[ct]sv(\.\w{2,4})?$",
}
PLAIN_JSON = re.compile(r"\.(jsonl?|ndjson)$", re.I)
# Settings, the results of `datasets`' own maps, and the captions of a folder of images.
_NOT_DATA = re.compile(
    r"(^|/)((config|state|dataset_(infos?|dict))\.json|(cache-|tmp)\w+\.arrow|metadata\.\w+)$"
)
_SHARDED = re.compile(r"(?:^|/)([^/]+)-\d{5}-of-(\d{5})[^/]*$")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}


def read_card(data: bytes, where: str) -> dict[str, Any]:
    """The YAML at the top of a README."""
    yaml = require("yaml", "huggingface", "sources.HuggingFace")
    with blaming(lambda: f"Cannot read the settings at the top of {where}"):
        found = re.match(r"\s*---\s*\n(.*?)\n---", data.decode("utf-8-sig"), re.DOTALL)
        return dict(yaml.safe_load(found[1]) or {}) if found else {}


def choose_config(card: dict[str, Any], wanted: str | None, where: str) -> dict[str, Any]:
    """A configuration's entry in the card."""
    configs = {str(entry["config_name"]): entry for entry in card.get("configs") or ()}
    configs = configs or {"default": {"config_name": "default"}}
    if wanted is None:
        marked = [name for name, entry in configs.items() if entry.get("default")]
        wanted = (marked or (list(configs) if len(configs) == 1 else ["default"]))[0]
    if wanted not in configs:
        raise PipelineError(f"{where} has the configurations {list(configs)}. Pass one as config=.")
    return dict(configs[wanted])


def splits_of(config: dict[str, Any], names: Sequence[str], where: str) -> dict[str, list[str]]:
    """The files of each split, out of the data set's `names`."""
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    saved = "dataset_dict.json" in names
    data = (name for name in names if format_of(name) and not _NOT_DATA.search(name))
    names = [name.removeprefix(folder) for name in data if name.startswith(folder)]
    if saved:  # `save_to_disk` makes a folder for each split.
        splits = {key: list(own) for key, own in groupby(names, lambda name: name.split("/")[0])}
    elif (stated := config.get("data_files")) is None:
        splits = _by_name(names)
    else:
        splits = {split: _matching(paths, names) for split, paths in _patterns(stated).items()}
    if not any(splits.values()):
        raise SourceError(
            f"{where} has no Parquet, Arrow, JSON Lines or CSV files. For images, archives and "
            "other files, download it and use ImageFolder, Tar or Files."
        )
    return {split: [folder + name for name in found] for split, found in splits.items()}


def format_of(name: str) -> str | None:
    """The name of the reader for a file."""
    return next((kind for kind, ending in _FORMATS.items() if re.search(ending, name, re.I)), None)


def one_format(names: list[str]) -> tuple[str, list[str]]:
    """The commonest format and its files, as `datasets` chooses. Others hold notes or copies."""
    kind = max(_FORMATS, key=Counter(map(format_of, names)).__getitem__)
    return kind, [name for name in names if format_of(name) == kind]


def _patterns(stated: Any) -> dict[str, list[str]]:
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry["split"]): entry["path"] for entry in stated}
    splits = stated if isinstance(stated, dict) else {"train": stated}
    return {split: [paths] if isinstance(paths, str) else paths for split, paths in splits.items()}


def _matching(patterns: list[str], names: Sequence[str]) -> list[str]:
    globs = [Glob(pattern.removeprefix("./")) for pattern in patterns]
    return list(dict.fromkeys(name for glob in globs for name in names if glob.selects(name)))


def _by_name(names: Sequence[str]) -> dict[str, list[str]]:
    """By numbered shards in `data/`, else by a word in a folder's name, else in a file's name."""
    splits = defaultdict(list)
    for name in names:
        if name.startswith("data/") and name.count("/") == 1 and (found := _SHARDED.search(name)):
            splits[found[1]].append(name)
    for after in (r"([-._ \d][^/]*)?/", r"[-._ \d][^/]*$"):
        if not splits:
            for split, words in _SPLIT_WORDS.items():
                in_name = re.compile(rf"(^|[-._ \d/])({words}){after}").search
                splits.update({split: own} if (own := list(filter(in_name, names))) else {})
    return dict(splits) or {"train": list(names)}


def warn_of_missing_shards(names: Sequence[str], where: str) -> None:
    """For a download that was stopped, or that took only some files."""
    numbered = filter(None, map(_SHARDED.search, names))
    sets = Counter((found.string[: found.end(1)], int(found[2])) for found in numbered)
    for (prefix, total), count in sets.items():
        if count < total:
            warnings.warn(
                f"{where} has only {count} of the {total} files {prefix}-*, so the split is "
                "incomplete. Download the others, or read these with their format's reader.",
                stacklevel=4,
            )


def class_names(features: Any) -> dict[str, list[str]]:
    """The names for each column of class labels, from features as JSON or as a card's YAML."""
    columns = {f["name"]: f for f in features} if isinstance(features, list) else features or {}
    return {column: names for column, kind in columns.items() if (names := _labels(kind))}


def _labels(feature: Any) -> list[str]:
    """Looks through the wrappers of lists, as around the tags of a sentence's words."""
    if isinstance(feature, list) and len(feature) == 1 and "name" not in feature[0]:
        return _labels(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") == "ClassLabel" or "class_label" in feature:
        names = feature.get("class_label", feature).get("names") or []
        in_order = [names[n] for n in sorted(names, key=int)] if isinstance(names, dict) else names
        return list(map(str, in_order))
    wrappers = [key for key in ("dtype", "feature", "sequence", "list") if key in feature]
    return _labels(feature[wrappers[0]]) if wrappers else []
