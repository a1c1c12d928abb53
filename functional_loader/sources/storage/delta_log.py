"""Which files of a Delta table are current. It keeps its deleted files, and only its log tells.

A plain log is replayed. A table that needs more than that is refused, with the way to read it.
"""

import json
import re
from collections.abc import Iterable
from urllib.parse import unquote

from functional_loader.errors import SourceError
from functional_loader.sources.storage.file_set import FileSet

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
