"""Which files of a Hugging Face data set make up each split, by the rules of `datasets`.

The card's patterns decide, or else the files' names do. A split that is incomplete, or whose data
may lie in other files than its tables, is refused.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from functional_loader.errors import SourceError
from functional_loader.storage.doubts import Doubt, example
from functional_loader.storage.globs import Glob, is_glob
from functional_loader.storage.selection import DESCRIPTION, incomplete_shards

# In the order that breaks a tie between equally common formats.
_FORMATS = {
    "Parquet": re.compile(r"\.(parquet|parq|pq|geoparquet|gpq)$", re.I),
    "Arrow": re.compile(r"\.arrow$", re.I),
    "JsonLines": re.compile(r"\.(jsonl?|ndjson)(\.\w{2,4})?$", re.I),
    "Csv": re.compile(r"\.[ct]sv(\.\w{2,4})?$", re.I),
}
# What `datasets` reads as data too, and no reader of tables can.
_OTHER_DATA = re.compile(
    r"\.(txt|conllu?|xml|tar|zip|h5|hdf5|lance|vortex|pdf|nii|fa|fasta|fastq|fq|pdb|cif|glb|ply|stl"
    r"|jpe?g|jfif|jp2|png|webp|gif|bmp|tiff?|p[bgpn]m|tga|wav|mp3|flac|ogg|opus|aiff|m4a"
    r"|mp4|mkv|avi|mov|webm|mpe?g)(\.(gz|bz2|xz|zst|lz4))?$",
    re.I,
)
# A wildcard never matches these: settings, and the results of `datasets`' own maps.
_NEVER_DATA = re.compile(r"(config|dataset_(infos?|dict))\.json|(cache-|tmp)\w+\.arrow")
_CAPTIONS = re.compile(r"(^|/)metadata\.\w+$")
_SHARDED = re.compile(r"data/([^/]+)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_IN_FOLDER_NAME, _IN_FILE_NAME = r"([-._ \d][^/]*)?/", r"[-._ \d][^/]*$"


class Split(NamedTuple):
    """The files of a split, of any format.

    Attributes:
        patterns: The globs that chose them, or None if their names did.
    """

    names: list[str]
    patterns: list[str] | None = None


def find_splits(
    names: Collection[str], folder: str, patterns: dict[str, list[str]] | None, only_tables: bool
) -> dict[str, Split]:
    """The files of each split, out of the data set's sorted `names`.

    Args:
        folder: The folder that holds the configuration's files, with a final slash, or "".
        patterns: The globs of each split, relative to `folder`, if any are stated.
        only_tables: Whether to ignore images, archives and the like, and their captions.
    """
    data = [name for name in names if _reader_of(name) or _OTHER_DATA.search(name)]
    if only_tables:
        data = [name for name in data if _reader_of(name) and not _CAPTIONS.search(name)]
    if patterns is not None:
        full = {
            split: [posixpath.normpath(folder + pattern) for pattern in own]
            for split, own in patterns.items()
        }
        return {split: Split(_matching(own, data), own) for split, own in full.items()}
    within = [name.removeprefix(folder) for name in data if name.startswith(folder)]
    within = [name for name in within if _is_visible(name, "*")]
    if f"{folder}dataset_info.json" in names or f"{folder}dataset_dict.json" in names:
        within = [name for name in within if posixpath.basename(name) != "state.json"]
    by_split = _by_folder(within) if f"{folder}dataset_dict.json" in names else _by_name(within)
    return {split: Split([folder + name for name in own]) for split, own in by_split.items()}


def _reader_of(name: str) -> str | None:
    return next((reader for reader, ending in _FORMATS.items() if ending.search(name)), None)


def _matching(patterns: list[str], names: Sequence[str]) -> list[str]:
    """Each pattern's files in turn, and each file once."""
    found = []
    for pattern in patterns:
        matches = filter(Glob(pattern).matches, names)
        found += [name for name in matches if _is_visible(name, pattern)]
    return list(dict.fromkeys(found))


def _is_visible(name: str, pattern: str) -> bool:
    """Hidden paths, `__folders__` and settings count only if the pattern asks for them."""
    base_name = posixpath.basename(name)
    if _NEVER_DATA.fullmatch(base_name) and base_name != posixpath.basename(pattern):
        return False
    return _hidden_parts(name) == _hidden_parts(pattern)


def _hidden_parts(path: str) -> tuple[int, int]:
    """How many parts of a path begin with a dot, and how many folders with two underscores."""
    parts = path.split("/")
    dotted = sum(part.startswith(".") for part in parts)
    return dotted, sum(part.startswith("__") for part in parts[:-1])


def _by_folder(names: Sequence[str]) -> dict[str, list[str]]:
    """`save_to_disk` makes a folder for each split."""
    splits = defaultdict(list)
    for name in names:
        if "/" in name:
            splits[name.partition("/")[0]].append(name)
    return dict(splits)


def _by_name(names: Sequence[str]) -> dict[str, list[str]]:
    """By numbered shards in `data/`, else by a word in a folder's name, else in a file's name."""
    splits = defaultdict(list)
    for shard in filter(None, map(_SHARDED.fullmatch, names)):
        splits[shard[1]].append(shard[0])
    for rest_of_name in (_IN_FOLDER_NAME, _IN_FILE_NAME):
        if splits:
            break
        for split, words in _SPLIT_WORDS.items():
            has_word = re.compile(rf"(^|[-._ \d/])({words}){rest_of_name}").search
            if own := list(filter(has_word, names)):
                splits[split] = own
    return dict(splits) or {"train": list(names)}


def tables_of(split: Split, where: str) -> tuple[str, list[str]]:
    """The reader of the split's commonest format, and its files. Others hold notes or copies."""
    tables = list(filter(_reader_of, split.names))
    if not tables:
        patterns = f" that match {split.patterns}" if split.patterns else ""
        raise SourceError(
            f"{where} has no Parquet, Arrow, JSON Lines or CSV files{patterns}. If it has them "
            "elsewhere, name them with data_files=. For images, archives and other files, download "
            "it and use ImageFolder, Tar or Files."
        )
    counted = [name for name in tables if not _CAPTIONS.search(name)] or tables
    reader = max(_FORMATS, key=Counter(map(_reader_of, counted)).__getitem__)
    return reader, [name for name in tables if _reader_of(name) == reader]


def doubts_about(
    split: Split, tables: list[str], names: Collection[str], where: str
) -> Iterator[Doubt]:
    """Each reason why `tables` may not be the whole split, or may be more than that.

    `names` are all the files of the data set.
    """
    patterns = split.patterns or ["**"]
    missing = [pattern for pattern in patterns if not is_glob(pattern) and pattern not in names]
    if missing:
        yield Doubt("missing files", f"{where} has no file {example(missing)}. Download it.")
    globs = list(map(Glob, patterns))
    yield from incomplete_shards(tables, where, lambda name: any(g.matches(name) for g in globs))

    records = [name for name in tables if not _CAPTIONS.search(name)]
    others = [name for name in split.names if not _reader_of(name)]
    descriptions = [] if split.patterns else list(filter(DESCRIPTION.search, tables))
    archives = [name for name in others if name.lower().endswith(".zip")]
    extensions = Counter(posixpath.splitext(name)[1].lower() for name in others)
    if archives or max(extensions.values(), default=0) > len(records):
        yield Doubt(
            "extensions",
            f"{where} seems to have its data in {example(archives or others)}, and not only in "
            f"{example(tables)}. Download it and use ImageFolder, Zip, Tar or Files, or name the "
            "tables with data_files=.",
        )
    elif descriptions and len(descriptions) < len(split.names):
        yield Doubt(
            "descriptions",
            f"{where} has {example(descriptions)}, which may be records or a description of "
            "them. Name the files to read with data_files=.",
        )
