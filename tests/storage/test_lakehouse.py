import json
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader import sources
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import touch_all, write

UUID = uuid.UUID(int=7)


def delta(folder, *commits):
    """A table of files that hold their own number. A commit is its actions, by file number."""

    def path(number):
        return f"day=a%20b/part-{number}-{uuid.UUID(int=number)}-c000.parquet"

    (folder / "day=a b").mkdir(parents=True)
    for number in range(4):
        pq.write_table(pa.table({"x": [number]}), folder / path(number).replace("%20", " "))
    for version, commit in enumerate(commits):
        lines = [json.dumps({kind: {"path": path(n), **more}}) for kind, n, more in commit]
        write(folder / f"_delta_log/{version:020}.json", "\n".join(lines).encode())
    return folder


@pytest.mark.parametrize("paths", ["table", "", "table/day=a b", "table/*/*.parquet"])
def test_a_delta_table_gives_only_its_current_files(tmp_path, paths):
    delta(tmp_path / "table", [("add", 0, {}), ("add", 1, {})], [("add", 2, {}), ("remove", 0, {})])
    write(tmp_path / "table/_delta_log/00000000000000000001.checkpoint.parquet", b"no rows")
    assert [row["x"] for row in sources.Parquet(tmp_path / paths)] == [1, 2]


def test_a_delta_table_in_a_bucket_gives_only_its_current_files(tmp_path, monkeypatch):
    delta(tmp_path / "bucket/table", [("add", 0, {}), ("add", 1, {})], [("remove", 0, {})])
    delta(tmp_path / "bucket/plain")
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        assert [row["x"] for row in sources.Parquet("s3://bucket/table/*/*.parquet")] == [1]
        assert len(sources.Parquet("s3://bucket/plain")) == 4


def test_files_named_as_deltas_are_need_no_log(tmp_path):
    assert len(sources.Parquet(delta(tmp_path))) == 4


@pytest.mark.parametrize(
    ("action", "first", "reason"),
    [
        (("add", 1, {"deletionVector": {"cardinality": 1}}), b"", "marked as deleted"),
        (("metaData", 1, {"delta.columnMapping.mode": "name"}), b"", "under other names"),
        (("add", 1, {}), b'{"add', "cannot be parsed"),
        (("add", 1, {}), None, "no longer has every commit"),
    ],
)
def test_a_delta_table_that_needs_its_own_library_is_refused(tmp_path, action, first, reason):
    commit = delta(tmp_path, [], [action]) / f"_delta_log/{0:020}.json"
    commit.unlink() if first is None else commit.write_bytes(first)
    with pytest.raises(fl.SourceError, match=f"Delta table.*{reason}.*deltalake"):
        sources.Parquet(tmp_path)


@pytest.mark.parametrize("paths", ["", "*/*.parquet", "3b"])
def test_a_delta_table_with_random_folders_is_refused_if_it_has_old_files(tmp_path, paths):
    old, new = f"3b/part-0-{UUID}-c000.parquet", f"be/part-0-{UUID}-c000.parquet"
    touch_all(tmp_path, [old, new])
    write(tmp_path / f"_delta_log/{0:020}.json", json.dumps({"add": {"path": new}}).encode())
    with pytest.raises(fl.SourceError, match=r"Delta table.*not current, as '3b/"):
        sources.Parquet(tmp_path / paths)


def test_a_delta_table_that_lacks_a_current_file_is_refused(tmp_path):
    with pytest.raises(fl.SourceError, match=r"Delta table .* lacks .*part-9"):
        sources.Parquet(delta(tmp_path, [("add", 0, {}), ("add", 9, {})]))


@pytest.mark.parametrize("paths", ["", "data", "data/*/*.parquet"])
@pytest.mark.parametrize(
    ("kind", "name", "others"),
    [
        ("Iceberg", f"00000-0-{UUID}-00001.parquet", ["metadata/v1.metadata.json"]),
        ("Hudi", "f-0_0-1-2_20230101120000.parquet", []),
    ],
)
def test_other_tables_that_keep_old_rows_are_refused(tmp_path, paths, kind, name, others):
    touch_all(tmp_path, others)
    pq.write_table(pa.table({"x": [1]}), write(tmp_path / "data/k=1" / name, b""))
    with pytest.raises(fl.SourceError, match=f"{kind} table.*'old rows'"):
        sources.Parquet(tmp_path / paths)
    assert len(sources.Parquet(sources.allow(tmp_path / paths, "old rows"))) == 1
