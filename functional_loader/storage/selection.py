"""Decides which of the files in a folder, or under a glob, hold records.

Only names are looked at, so every host decides alike. A file that the user names never comes here.

`choose` selects the files. Its result is part of a source's identity, so its rules must not change.
`doubts_about` says why that selection may give the wrong records, and the reader then refuses it.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from functional_loader.storage.doubts import Doubt, example
from functional_loader.storage.globs import Glob

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zstd|lz4))?"
_SHARD_NUMBER = r"([-_]\d+(-of-\d+)?)?"
# Indexes, checksums and notes that tools write beside data.
_COMPANION = re.compile(
    r"\.(index|idx|metadata|loss|md5|sha\d*|sha\d+sum|lock|md|ya?ml|py|sh)$"
    r"|(^|/)(readme|licen[cs]e|notice|(md5|sha\d+)sums?)(\.txt)?$",
    re.I,
)
# Such a file usually describes the data. But among files that are all `.json`, it could be data.
DESCRIPTION = re.compile(
    r"(^|[-_./])(stats|meta|metadata|infos?|config|manifest|index|features|schema|summary|sizes"
    r"|state|tokenizer|vocab)\.json$",
    re.I,
)
_DATASET_INFO = re.compile(r"(^|/)dataset_infos?\.json$")
_TABLE = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|avro|orc)($|[-_.])", re.I)
_OTHER_DATA = re.compile(
    r"\.(tar|tgz|zip|7z|bin|ds|np[yz]|tfrecords?|gz|bz2|xz|zst|br|lz4|m2v|mxf|vob|3g2|f4v|asf|hevc)"
    r"($|[-_.])|\d$",
    re.I,
)
# These three begin with a plain character, which makes a search of a million names fast.
_LOG_FOLDER = re.compile(r"_(?<![^/]_)(delta_log|spark_metadata|change_data)/")
_WORK_FOLDER = re.compile(r"_(?<![^/]_)_*(?i:tmp|temp|temporary|staging|scratch)([-_.\d][^/]*)?/")
_MAP_CACHE = re.compile(r"c(?<![^/]c)ache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")

_UNDERSCORED = re.compile(r"(^|/)_[^/=]*(/|$)")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?![a-z])")
_HELD_OUT = re.compile(r"(test(ing)?|val(id|idation)?|dev|eval)(-\d+-of-\d+)?[./]", re.I)
_PARTITION = re.compile(r"[^/=]*=[^/]*/")
_NUMBERED_SHARD = re.compile(r"(?<!\d)(\d{1,6})[-_]of[-_](\d{1,6})(?!\d)(?=[^/]*$)")
_COMPRESSION = re.compile(r"\.(gz|bz2|xz|zst|zstd|lz4|(?P<tar>tgz|tbz2|txz))$", re.I)
# What browsers and file managers add to the name of a second copy.
_COPY_MARK = re.compile(r" (\(\d+\)|(- )?[Cc]opy( \d+)?)(?=\.[^/]*$)")


def suffixes_of(read: Callable[..., Any]) -> Sequence[str]:
    """The extensions that a stream's function declares, perhaps inside a `functools.partial`."""
    return getattr(getattr(read, "func", read), "suffixes", ())


def choose(names: list[str], suffixes: Sequence[str] = (), is_glob: bool = False) -> list[str]:
    """Those of the sorted, relative `names` that hold records.

    Args:
        suffixes: The format's extensions. Without any, a file of any kind is a record.
        is_glob: Whether a glob matched the names. Files with other extensions are then read too.
    """
    chosen = _without(names, _LOG_FOLDER.search)
    if suffixes:
        chosen = _of_format(chosen, suffixes, is_glob)
    chosen = _without(chosen, _WORK_FOLDER.search)
    saved = _saved_datasets(chosen)
    return _without(
        chosen, lambda name: _MAP_CACHE.search(name) and posixpath.dirname(name) not in saved
    )


def _without(names: list[str], unwanted: Callable[[str], object]) -> list[str]:
    """Drops the unwanted names, unless that leaves none: they must then be what the user meant."""
    return [name for name in names if not unwanted(name)] or names


def _format_ending(suffixes: Sequence[str]) -> re.Pattern[str]:
    extensions = "|".join(map(re.escape, suffixes))
    return re.compile(f"({extensions}){_SHARD_NUMBER}{_COMPRESSED}$", re.I)


def _of_format(names: list[str], suffixes: Sequence[str], is_glob: bool) -> list[str]:
    has_ending = _format_ending(suffixes).search
    names = _without(names, lambda name: not has_ending(name) and _COMPANION.search(name))
    own = list(filter(has_ending, names))
    if not own:
        return names if is_glob else _without(names, DESCRIPTION.search)
    if is_glob:
        return [name for name in names if has_ending(name) or not DESCRIPTION.search(name)]
    return own


def _saved_datasets(names: list[str]) -> set[str]:
    """The folders from `save_to_disk`. `Arrow` takes their files from the manifest there."""
    return {posixpath.dirname(name) for name in names if name.endswith("state.json")}


def doubts_about(
    names: list[str], chosen: list[str], where: str, suffixes: Sequence[str], glob: Glob
) -> Iterator[Doubt]:
    """Each reason why `chosen`, which `choose` took from `names`, may give the wrong records.

    Args:
        where: The folder or the glob, for messages.
        glob: The pattern that matched `names`. It is empty for a folder.
    """
    saved = _saved_datasets(chosen) if ".arrow" in suffixes else set()
    if not (saved and "dataset_dict.json" in chosen):  # `Arrow` has its own error for that.
        advice = "Name one split's folder, or use a glob that matches only its files."
        yield from joined_splits(chosen, where, advice, suffixes)
    if saved:
        chosen = [name for name in chosen if posixpath.dirname(name) not in saved]
    # Among files of any kind, a short number, as in `page-1-of-3.png`, is no shard's.
    yield from incomplete_shards(chosen, where, glob.selects, least_digits=1 if suffixes else 4)
    yield from _stale_shards(chosen, where, least_digits=1 if suffixes else 4)
    yield from _copies(chosen, where, has_format=bool(suffixes))
    if suffixes:
        yield from _other_extensions(names, chosen, where, suffixes, glob)
    if suffixes and _TABLE.search(suffixes[0]):
        yield from _underscored(chosen, where)


def joined_splits(
    names: list[str], where: str, advice: str, suffixes: Sequence[str] = ()
) -> Iterator[Doubt]:
    """A doubt if the names belong to more than one split, such as `train` and `test`."""
    if ".parquet" in suffixes:  # A folder such as `split=test` becomes a column of the records.
        names = [_PARTITION.sub("", name) for name in names]
    examples = _splits_by_word(names)
    if len(examples) < 2 and suffixes:
        examples = _held_out_beside_the_rest(names)
    if len(examples) > 1:
        yield Doubt(
            "splits",
            f"{where} holds several splits, such as {examples[0]!r} and {examples[1]!r}, which "
            f"would be read as one. {advice}",
        )


def _splits_by_word(names: list[str]) -> list[str]:
    """One name from each split, if at least half of the names have a split's word in them."""
    sample = names[:: 1 + len(names) // 1000]
    with_word = sum(_SPLIT_WORD.search(name.lower()) is not None for name in sample)
    if 2 * with_word < len(sample):
        return []
    examples: dict[str, str] = {}
    for name in names:
        if word := _SPLIT_WORD.search(name.lower()):
            examples.setdefault(word[1], name)
    return list(examples.values())


def _held_out_beside_the_rest(names: list[str]) -> list[str]:
    """A name such as `test.jsonl` or `val/0.tar`, and one that is not, if both are there."""
    held_out = [name for name in names if _HELD_OUT.match(name)]
    if not held_out:
        return []
    rest = [name for name in names if not _SPLIT_WORD.search(name.lower())]
    return held_out[:1] + rest[:1]


def _shard_sets(names: list[str], least_digits: int) -> dict[tuple[str, int], list[re.Match[str]]]:
    """Names such as `part-00001-of-00003`, grouped by their prefix and their stated total."""
    sets = defaultdict(list)
    for name in names:
        shard = _NUMBERED_SHARD.search(name) if "of" in name else None
        if shard and len(shard[1]) >= least_digits:
            sets[name[: shard.start()], int(shard[2])].append(shard)
    return sets


def incomplete_shards(
    names: list[str], where: str, is_wanted: Callable[[str], bool], least_digits: int = 1
) -> Iterator[Doubt]:
    """A doubt if a set of numbered shards lacks a file that `is_wanted` would have selected.

    So a glob may pick some shards on purpose. Numbers may begin at 0 or at 1.
    """
    for (prefix, total), shards in _shard_sets(names, least_digits).items():
        present = {int(shard[1]) for shard in shards}
        if len(present) >= total:
            continue
        width, ending = len(shards[0][1]), shards[0].string[shards[0].end(1) :]
        absent = {n: f"{prefix}{n:0{width}}{ending}" for n in range(total + 1) if n not in present}
        absent = {number: name for number, name in absent.items() if is_wanted(name)}
        # A whole set has either 0 or the total, so one of them is missing only if both are.
        if not (0 in absent and total in absent):
            absent.pop(0, None)
        absent.pop(total, None)
        if absent:
            yield Doubt(
                "missing files",
                f"{where} has only {len(present)} of the {total} files {prefix}*: it lacks "
                f"{example(list(absent.values()))}. Download or copy the rest.",
            )
            return


def _stale_shards(names: list[str], where: str, least_digits: int) -> Iterator[Doubt]:
    """A second save with another number of shards does not overwrite the first."""
    first_with_prefix: dict[str, str] = {}
    for (prefix, _), shards in _shard_sets(names, least_digits).items():
        name = shards[0].string
        other = first_with_prefix.setdefault(prefix, name)
        if other != name:
            yield Doubt(
                "copies",
                f"{where} holds two sets of shards, with {other!r} and {name!r}, so one is "
                "probably left from an earlier save. Choose one set with a glob.",
            )
            return


def _copies(names: list[str], where: str, has_format: bool) -> Iterator[Doubt]:
    """A doubt if two names differ only by a compression, or by the mark of a second copy."""
    by_plain_name = dict(zip(names, names, strict=True))
    for name in filter(_COMPRESSION.search, names):
        other = by_plain_name.setdefault(_uncompressed(name), name)
        if other != name:
            yield _copy_doubt(where, other, name)
            return
    for name in filter(_COPY_MARK.search, names if has_format else ()):
        original = by_plain_name.get(_uncompressed(_COPY_MARK.sub("", name)))
        if original:
            yield _copy_doubt(where, original, name)
            return


def _uncompressed(name: str) -> str:
    return _COMPRESSION.sub(lambda ending: ".tar" if ending["tar"] else "", name)


def _copy_doubt(where: str, first: str, second: str) -> Doubt:
    return Doubt(
        "copies",
        f"{where} holds both {first!r} and {second!r}, so their records would be read twice. "
        "Choose one of them with a glob or a list.",
    )


def _other_extensions(
    names: list[str], chosen: list[str], where: str, suffixes: Sequence[str], glob: Glob
) -> Iterator[Doubt]:
    """Files without the format's extension that look like data, or are read as if they were."""
    ending = _format_ending(suffixes)
    others = [name for name in names if not ending.search(name) and not _is_clutter(name)]
    if not any(map(ending.search, names)):
        yield from _descriptions(others, where, bool(glob))
        return
    others = [name for name in others if not DESCRIPTION.search(name)]
    if glob and others and not re.search(r"\.[^/]*[A-Za-z][^/]*$", glob.pattern):
        yield Doubt(
            "extensions",
            f"{where} matches {example(others)}, whose extension is not {suffixes[0]}. End the "
            "glob with the extension of the files that hold records.",
        )
    if not glob and others:
        # `00.parquet` beside `00.tar` holds the archive's captions, or the same records.
        stems = {ending.sub("", name) for name in chosen}
        unpaired = [name for name in others if posixpath.splitext(name)[0] not in stems]
        left_out = [name for name in unpaired if _may_hold_records(name, suffixes[0])]
        if left_out:
            yield Doubt(
                "extensions",
                f"{where} holds {example(left_out)}, which would be left out since the extension "
                f"is not {suffixes[0]}. Name the files to read with a glob or a list.",
            )


def _is_clutter(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_COMPANION, _LOG_FOLDER, _WORK_FOLDER))


def _may_hold_records(name: str, extension: str) -> bool:
    """A table beside videos, archives or tokens holds their labels, and not more of them."""
    if _TABLE.search(name):
        return _TABLE.search(extension) is not None
    return _OTHER_DATA.search(name) is not None


def _descriptions(names: list[str], where: str, is_glob: bool) -> Iterator[Doubt]:
    """Where no file has the format's extension, only its name sets a description apart."""
    doubtful = list(filter(DESCRIPTION.search, names))
    if len(doubtful) == len(names):
        return
    if not is_glob:  # A folder leaves these out, which is certainly right.
        doubtful = [name for name in doubtful if not _DATASET_INFO.search(name)]
    if doubtful:
        yield Doubt(
            "descriptions",
            f"{where} holds {example(doubtful)}, which may be records or a description of them. "
            "Name the files to read with a narrower glob or a list.",
        )


def _underscored(names: list[str], where: str) -> Iterator[Doubt]:
    underscored = list(filter(_UNDERSCORED.search, names))
    if 0 < len(underscored) < len(names):
        yield Doubt(
            "underscores",
            f"{where} holds {example(underscored)}. Spark and pyarrow leave out names that begin "
            "with '_', so it may not be data. Name the files to read with a glob or a list.",
        )
