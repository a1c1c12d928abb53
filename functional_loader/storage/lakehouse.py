"""Keeps the deleted rows of Delta, Iceberg, Hudi and similar tables out of a Parquet source.

These tables keep old files beside the current ones, and only their metadata tells which is which.
A plain Delta log is replayed here. Every other table is refused, with the way to read it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import unquote

from functional_loader.storage.doubts import Doubt, example
from functional_loader.storage.file_set import FileSet
from functional_loader.storage.io_threads import concurrently
from functional_loader.storage.locations import shown

# Gives the files in a folder, or None if there is no such folder or it may not be listed.
ListFolder: TypeAlias = Callable[[str], FileSet | None]

_DELTA_LOG = "_delta_log/"
_COMMIT = re.compile(r"\d{20}\.json")
# Writers put a UUID in each file's name, so other files cost no search for a table's metadata.
# The first group is the folder that holds the file's partitions.
_TABLE_FILE = re.compile(
    r"(.*?/)([^/=]+=[^/]*/)*[^/]*[0-9a-f]{8}(-[0-9a-f]{4}){3}-[^/]*\.parquet",
)
# With mapped columns, among other settings, Delta puts its files in folders with random names.
_RANDOM_FOLDER = re.compile(r"(.*://.+/|/.*/)[0-9A-Za-z]{1,8}/")
_ICEBERG_METADATA = re.compile(r"\.metadata\.json(\.gz)?$")
_KNOWN_BY_NAME = {
    "an Iceberg": re.compile(r"/metadata/[^/]+\.metadata\.json(\.gz)?$"),
    "a Hudi": re.compile(r"_\d+-\d+-\d+_\d{14,17}\.parquet$"),
    "a Paimon": re.compile(r"/bucket-\d+/data-[0-9a-f-]{36}-\d+\.parquet$"),
    "a DuckLake": re.compile(r"/ducklake-[0-9a-f-]{36}(-delete)?\.parquet$"),
}


class _UnreadableLog(Exception):
    """Says why a Delta table's current rows are not simply those of some of its files."""


def current_files(
    root: str, listed: list[str], chosen: list[str], list_folder: ListFolder
) -> tuple[list[str], list[Doubt]]:
    """The `chosen` locations without a Delta table's deleted files, and the doubts that remain.

    Args:
        root: The folder that was listed.
        listed: The locations of all the files that the folder or the glob gave.
    """
    parquet = [location for location in chosen if location.endswith(".parquet")]
    if not parquet:
        return chosen, []
    by_folder = defaultdict(list)
    for location in parquet:
        if found := _TABLE_FILE.fullmatch(location):
            by_folder[found[1]].append(location)
    whole_tables = {path.partition(_DELTA_LOG)[0] for path in listed if f"/{_DELTA_LOG}" in path}
    parents = {found[1] for found in map(_RANDOM_FOLDER.fullmatch, by_folder) if found}
    tables = sorted({*by_folder, *whole_tables, *parents})
    logs = concurrently(list_folder, [table + _DELTA_LOG for table in tables])

    deleted: set[str] = set()
    doubts = []
    for table, log in zip(tables, logs, strict=True):
        if log is None:
            continue
        try:
            current = {table + name for name in _replay(log)}
        except _UnreadableLog as reason:
            doubts.append(_delta_doubt(table, str(reason)))
            continue
        deleted.update(set(by_folder.get(table, ())) - current)
        # Dropping these too would change the identity that stored states have.
        stale = {path for path in parquet if path.startswith(table)} - current - deleted
        stale = {path for path in stale if f"/{_DELTA_LOG}" not in path}
        if stale:
            name = min(stale).removeprefix(table)
            doubts.append(_delta_doubt(table, f"it holds files that are not current, as {name!r}"))
        if table in whole_tables and (absent := sorted(current.difference(listed))):
            message = f"The Delta table {shown(table)} lacks {example(list(map(shown, absent)))}."
            doubts.append(Doubt("missing files", f"{message} Copy the whole table."))

    if kind := _other_table(listed, list(by_folder), list_folder):
        message = (
            f"{shown(root)} holds files of {kind} table, which keeps deleted and replaced rows. "
            "Read it with its own library and pass the Arrow table to fl.source, or export it as "
            "Parquet."
        )
        doubts.append(Doubt("old rows", message))
    return [location for location in chosen if location not in deleted], doubts


def _other_table(listed: list[str], folders: list[str], list_folder: ListFolder) -> str | None:
    """The kind of table other than Delta that the files belong to, if any."""
    for kind, pattern in _KNOWN_BY_NAME.items():
        if any(map(pattern.search, listed)):
            return kind
    # The user may have named Iceberg's `data` folder, whose metadata lies beside it.
    tables = {folder.rpartition("/data/")[0] for folder in folders if "/data/" in folder}
    beside = [f"{table}/metadata/" for table in sorted(tables) if not table.endswith(":/")]
    for metadata in filter(None, concurrently(list_folder, beside)):
        if any(_ICEBERG_METADATA.search(metadata.name(file)) for file in range(len(metadata))):
            return "an Iceberg"
    return None


def _replay(log: FileSet) -> set[str]:
    """The paths, relative to the table, of the files that were added and not removed."""
    commits = [file for file in range(len(log)) if _COMMIT.fullmatch(log.name(file))]
    if not commits or int(log.name(commits[-1])[:20]) != len(commits) - 1:
        raise _UnreadableLog("its log no longer has every commit")
    has_deleted_rows: dict[str, bool] = {}
    for commit in log.read_whole(commits):
        if re.search(rb'"delta\.columnMapping\.mode"\s*:\s*"(name|id)"', commit):
            raise _UnreadableLog("its columns are stored under other names")
        try:
            actions = [json.loads(line) for line in commit.splitlines() if line.strip()]
            for removed in filter(None, (action.get("remove") for action in actions)):
                has_deleted_rows.pop(unquote(removed["path"]), None)
            for added in filter(None, (action.get("add") for action in actions)):
                has_deleted_rows[unquote(added["path"])] = bool(added.get("deletionVector"))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise _UnreadableLog(f"its log cannot be parsed ({error})") from error
    if any(has_deleted_rows.values()):
        raise _UnreadableLog("some rows in its files are marked as deleted")
    return set(has_deleted_rows)


def _delta_doubt(table: str, reason: str) -> Doubt:
    return Doubt(
        "old rows",
        f"{shown(table)} is a Delta table that cannot be read as plain files: {reason}. Use "
        "fl.source(pyarrow.table(deltalake.DeltaTable(path).scan())), or export it as Parquet.",
    )
