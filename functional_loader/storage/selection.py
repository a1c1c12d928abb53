"""Decides which of the files in a folder, or under a glob, hold records.

Only names are looked at, so every host decides alike. What is passed over and looks like data is
named in a warning, and so is what is read and probably should not be. A file that the user names
never comes here.
"""

import json
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from functional_loader.errors import SourceError
from functional_loader.storage.file_set import FileSet

_COMPRESSED = r"(\.(gz|bz2|xz|zst|zstd|lz4))?"
_SHARD_NUMBER = r"([-_]\d+(-of-\d+)?)?"
# What tools write beside data. No reader of a format takes these for records.
_COMPANION = re.compile(
    r"\.(index|idx|metadata|loss|md5|sha\d*|sha\d+sum|lock|md|ya?ml|py|sh)$"
    r"|(^|/)(readme|licen[cs]e|notice|(md5|sha\d+)sums?)(\.txt)?$",
    re.I,
)
# These usually describe the data. But among files that are all `.json`, one could be data.
_DESCRIPTION = re.compile(
    r"(^|[-_./])(stats|meta|metadata|infos?|config|manifest|index|features|schema|summary|sizes"
    r"|state|tokenizer|vocab)\.json$",
    re.I,
)
_DATA = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|parquet|arrow|tar|tgz|zip|bin|ds|np[yz]|tfrecords?|gz|bz2|xz|zst|br)"
    r"($|[-_.])|\d$",
    re.I,
)
# These three begin with a plain character, which makes a search of a million names fast.
_LOG_FOLDER = re.compile(r"_(?<![^/]_)(delta_log|spark_metadata|change_data)/")
_WORK_FOLDER = re.compile(r"_(?<![^/]_)_*(?i:tmp|temp|temporary|staging|scratch)([-_.\d][^/]*)?/")
_MAPPED_ROWS = re.compile(r"c(?<![^/]c)ache-[0-9a-f]+(_\d+_of_\d+)?\.arrow$")
_UNDERSCORED = re.compile(r"(^|/)_[^/=]*(/|$)")
_SPLIT = re.compile(r"(?<![a-z=])(train|test|val|dev|eval)(?:ing|id|idation)?(?![a-z])")
_KEEPS_OLD_ROWS = {
    "an Iceberg": re.compile(r"(^|/)metadata/[^/]+\.metadata\.json$"),
    "a Hudi": re.compile(r"_\d+-\d+-\d+_\d{14,17}\.parquet$"),
}


def suffixes_of(read: Callable[..., Any]) -> Sequence[str]:
    """The extensions that a stream's function declares, perhaps inside a `functools.partial`."""
    return getattr(getattr(read, "func", read), "suffixes", ())


def choose(names: list[str], where: str, suffixes: Sequence[str], is_glob: bool) -> list[str]:
    """Those of the relative `names` that hold records, in the same order.

    Args:
        where: The folder or the glob, for warnings.
        suffixes: The format's extensions. Without any, a file of any kind is a record.
    """
    chosen = _without(names, _LOG_FOLDER.search)
    if suffixes:
        chosen = _of_format(chosen, where, suffixes, is_glob)
        _check_tables(names, where, suffixes)
    chosen = _without_leftovers(chosen, where)
    _check_splits(chosen, where)
    if suffixes:
        _check_doubtful(chosen, where)
    return chosen


def warn(where: str, names: Sequence[str], problem: str) -> None:
    """Warns of these files, if there are any."""
    if names:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        warnings.warn(f"In {where}, {names[0]!r}{more}: {problem}", stacklevel=1)


def _without(names: list[str], unwanted: Callable[[str], object]) -> list[str]:
    """If no other file is there, the unwanted ones must be what the user meant."""
    return [name for name in names if not unwanted(name)] or names


def _others(names: list[str], chosen: list[str]) -> list[str]:
    return sorted(set(names).difference(chosen)) if len(chosen) < len(names) else []


def _of_format(names: list[str], where: str, suffixes: Sequence[str], is_glob: bool) -> list[str]:
    usual = re.compile(f"({'|'.join(map(re.escape, suffixes))}){_SHARD_NUMBER}{_COMPRESSED}$", re.I)
    names = _without(names, lambda name: not usual.search(name) and _COMPANION.search(name))
    chosen = list(filter(usual.search, names))
    if not chosen:
        return _of_unknown_format(names, where, is_glob)
    others = [name for name in _others(names, chosen) if not _DESCRIPTION.search(name)]
    if is_glob:
        problem = f"read, though the extension is not {suffixes[0]}. If that is no data, narrow"
        warn(where, _finished(others), f"{problem} the glob.")
        return sorted(chosen + others)
    # Such as the table of captions that img2dataset writes beside each tar.
    stems = {usual.sub("", name) for name in chosen} if others else set()
    lost = [n for n in others if _DATA.search(n) and posixpath.splitext(n)[0] not in stems]
    problem = f"passed over, since the extension is not {suffixes[0]}. Choose files with a glob"
    warn(where, _finished(lost), f"{problem} or a list.")
    return chosen


def _of_unknown_format(names: list[str], where: str, is_glob: bool) -> list[str]:
    chosen = _without(names, _DESCRIPTION.search)
    fate = "read" if is_glob else "passed over"
    problem = f"{fate}, and named like a description of the data. Choose files with a"
    warn(where, _others(names, chosen), f"{problem} narrower glob or a list.")
    return names if is_glob else chosen


def _finished(names: list[str]) -> list[str]:
    return [name for name in names if not _WORK_FOLDER.search(name)]


def _without_leftovers(names: list[str], where: str) -> list[str]:
    finished = _finished(names) or names
    problem = "passed over as a job's unfinished output. To read it, add its folder to a list."
    warn(where, _others(names, finished), problem)
    # Where `save_to_disk` left a manifest, `Arrow` goes by that.
    saved = {posixpath.dirname(name) for name in finished if name.endswith("state.json")}
    chosen = _without(
        finished, lambda name: _MAPPED_ROWS.search(name) and posixpath.dirname(name) not in saved
    )
    problem = "passed over as what a Hugging Face `map` or `filter` cached. To read it, name it."
    warn(where, _others(finished, chosen), problem)
    return chosen


def _check_tables(names: list[str], where: str, suffixes: Sequence[str]) -> None:
    for kind, pattern in _KEEPS_OLD_ROWS.items() if ".parquet" in suffixes else ():
        problem = f"part of {kind} table, whose files may hold deleted rows. Pass a list of the"
        warn(where, list(filter(pattern.search, names))[:1], f"{problem} files that are current.")


def _check_splits(names: list[str], where: str) -> None:
    # A word such as "test" in a few names of many is chance.
    some = names[:: 1 + len(names) // 1000]
    if 2 * sum(not _SPLIT.search(name.lower()) for name in some) > len(some):
        return
    firsts: dict[str, tuple[str, str]] = {}
    for name in names:
        if split := _SPLIT.search(name.lower()):
            firsts.setdefault(split[1], (split[0], name))
    # `Arrow` refuses the splits that `save_to_disk` wrote, and says so itself.
    if len(firsts) > 1 and "dataset_dict.json" not in names:
        splits = sorted(dict(firsts.values()))
        _, first = firsts.get("train", min(firsts.values()))
        warnings.warn(
            f"{where} holds the splits {splits}, which are read as one. To choose "
            f"one, name its folder, or use a glob that matches only files such as {first!r}. To "
            "join them without this warning, pass a list of such folders or globs.",
            stacklevel=1,
        )


def _check_doubtful(names: list[str], where: str) -> None:
    underscored = list(filter(_UNDERSCORED.search, names))
    if len(underscored) < len(names):
        problem = "read, though Spark and pyarrow pass over names that start with '_'."
        warn(where, underscored, f"{problem} Choose files with a glob or a list.")
    plain = Counter(re.sub(f"{_COMPRESSED}$", "", name) for name in names)
    problem = "there in two compressions, or in one and none, and read twice."
    warn(where, [name for name in plain if plain[name] > 1], f"{problem} Choose one with a glob.")


# JOINED: Which files of a Delta table are current. It keeps its deleted files, and only its log
# tells.
#
# A plain log is replayed. A table that needs more than that is refused, with the way to read it.


LOG = "_delta_log/"
# Delta's writers put a UUID in each file's name, so other files cost no search for a log.
_DATA_FILE = re.compile(r"(.*?/)([^/=]+=[^/]*/)*[^/]*[0-9a-f]{8}(-[0-9a-f]{4}){3}-[^/]*\.parquet")
_COMMIT = re.compile(r"\d{20}\.json")


def possible_tables(locations: Iterable[str]) -> dict[str, list[str]]:
    """The files that may belong to a table, by the folder that would hold its log."""
    tables: dict[str, list[str]] = {}
    for location in locations:
        if location.endswith(".parquet") and (found := _DATA_FILE.fullmatch(location)):
            tables.setdefault(found[1], []).append(location)
    return tables


def current_files(log: FileSet) -> set[str]:
    """The paths, relative to the table, of the files that were added and not removed."""
    table = log.root.removesuffix(LOG)
    commits = [file for file in range(len(log)) if _COMMIT.fullmatch(log.name(file))]
    if not commits or int(log.name(commits[-1])[:20]) != len(commits) - 1:
        raise _refusal(table, "its log no longer has every commit")
    current: dict[str, bool] = {}
    for commit in log.read_whole(commits):
        if re.search(rb'"delta\.columnMapping\.mode"\s*:\s*"(name|id)"', commit):
            raise _refusal(table, "its columns are stored under other names")
        try:
            actions = [json.loads(line) for line in commit.splitlines() if line.strip()]
            for removed in filter(None, (action.get("remove") for action in actions)):
                current.pop(unquote(removed["path"]), None)
            for added in filter(None, (action.get("add") for action in actions)):
                current[unquote(added["path"])] = bool(added.get("deletionVector"))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise _refusal(table, f"its log cannot be parsed ({error})") from error
    if any(current.values()):
        raise _refusal(table, "some rows in its files are marked as deleted")
    return set(current)


def _refusal(table: str, reason: str) -> SourceError:
    return SourceError(
        f"{table} is a Delta table that cannot be read as plain files: {reason}. "
        "Use fl.source(deltalake.DeltaTable(path).to_pyarrow_table()), or export it as Parquet."
    )
