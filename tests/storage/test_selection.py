import contextlib
import functools
import gzip
import json
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.storage.listing import expand
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import tar_bytes, touch_all, write

JSONL, PARQUET, ARROW = (r._SUFFIXES for r in (sources.JsonLines, sources.Parquet, sources.Arrow))
CACHED = "cache-1219019d74fbfab5_00000_of_00002.arrow"


def names(paths, suffixes=()):
    return [name for _, name in expand(paths, suffixes)]


@pytest.mark.parametrize(
    ("suffixes", "glob", "kept", "left", "warning"),
    [
        (JSONL, "", ["a.jsonl.gz"], ["stats.json", "README.md", "logs/0.log", "a.jsonl.md5"], None),
        (JSONL, "*", ["a.jsonl"], ["dataset_info.json", "LICENSE", "a.jsonl.idx"], None),
        (JSONL, "", ["a.json.gz"], ["README.md"], None),
        (JSONL, "", ["a.json"], ["dataset_info.json"], "'dataset_info.json': passed over"),
        (JSONL, "*.json", ["a.json", "vocab.json"], [], "'vocab.json': read"),
        (JSONL, "*.md", ["a.md"], ["b.jsonl"], None),
        (JSONL, "", ["a.jsonl"], ["b.json.gz", "c.jsonl.1"], "'b.json.gz' and 1 more: passed over"),
        (JSONL, "*", ["a.jsonl", "b.txt"], [], "'b.txt': read"),
        (JSONL, "", ["a.jsonl", "a.jsonl.gz"], [], "read twice"),
        ((".tar",), "", ["00.tar"], ["00.parquet", "00_stats.json"], None),
        (PARQUET, "", ["a.parquet"], ["part-00001"], "'part-00001': passed over"),
        (PARQUET, "", ["a.parquet"], ["_tmp/a.parquet"], "unfinished"),
        (PARQUET, "**/*.parquet", ["a.parquet"], ["d/_staging-7/a.parquet"], "unfinished"),
        (PARQUET, "", ["a.parquet"], ["_spark_metadata/0"], None),
        (PARQUET, "", ["_old/a.parquet", "a.parquet"], [], "Spark and pyarrow pass over"),
        (PARQUET, "", ["_k=1/a.parquet", "_k=2/a.parquet"], [], None),
        (PARQUET, "", ["data/a.parquet"], ["metadata/v1.metadata.json"], "Iceberg"),
        (PARQUET, "", ["f-0_0-1-2_20230101120000.parquet"], [], "Hudi"),
        (ARROW, "", ["a.arrow"], [CACHED], CACHED),
        (ARROW, "cache-*", [CACHED], ["a.arrow"], None),
        ((), "", ["README.md", "_temple/a", "a.index"], ["_tmp/a"], "unfinished"),
        ((), "_tmp", ["a"], [], None),
    ],
)
def test_a_folder_gives_its_data_and_says_what_is_doubtful(
    tmp_path, suffixes, glob, kept, left, warning
):
    touch_all(tmp_path / glob if glob == "_tmp" else tmp_path, kept + left)
    with pytest.warns(UserWarning, match=warning) if warning else contextlib.nullcontext():
        assert names(tmp_path / glob, suffixes) == kept
    every = [tmp_path / ("_tmp" if glob == "_tmp" else "") / name for name in kept + left]
    assert len(names(every, suffixes)) == len(every)


@pytest.mark.parametrize(
    "files",
    [
        ["data/test-00000-of-00001", "data/train-00000-of-00001"],
        ["Test/a", "Train/a", "Train/test_tube"],
        ["web_train_01", "web_val_00"],
        ["train2017/a", "validation2017/a"],
    ],
)
def test_splits_are_joined_with_a_warning_unless_listed(tmp_path, files):
    touch_all(tmp_path, files)
    for paths in (tmp_path, tmp_path / "*"):
        with pytest.warns(UserWarning, match=r"the splits \[.*'train'.*\].*To choose one"):
            assert names(paths) == files
    assert len(names([tmp_path / name for name in files])) == len(files)


@pytest.mark.parametrize(
    "files",
    [
        ["latest", "training_a", "train_b"],
        ["cat", "dog", "owl", "test_tube", "train"],
        ["split=test/a", "split=train/a"],
    ],
)
def test_what_is_no_set_of_splits_does_not_warn(tmp_path, files):
    touch_all(tmp_path, files)
    assert names(tmp_path) == sorted(files)


@pytest.mark.parametrize("wrap", [lambda read: read, functools.partial])
@pytest.mark.parametrize(
    ("read", "name", "data", "sample"),
    [
        (sources.read_json_lines, "a.jsonl.gz", b'{"a": 1}', {"a": 1}),
        (sources.read_tar, "a.tar.gz", tar_bytes([("k.x", b"")]), {"__key__": "k", "x": b""}),
    ],
    ids=["lines", "tar"],
)
def test_a_stream_keeps_to_its_extensions(tmp_path, wrap, read, name, data, sample):
    write(tmp_path / name, gzip.compress(data))
    stats = write(tmp_path / "stats.json", b'{"rows": 1}')
    pipeline = fl.stream(tmp_path, wrap(read))
    first, state = pipeline.step(pipeline.init())
    assert (first, state.epoch) == (sample, 1)
    with pytest.raises(fl.StateMismatch):
        pipeline.step(fl.stream([tmp_path / name, stats], read).init())


def test_an_image_folder_follows_the_same_rules(tmp_path):
    touch_all(tmp_path, ["train/cat/a.jpg", "train/cat/b.HEIC", "val/cat/a.jpg", "_tmp/a.jpg"])
    with pytest.warns(UserWarning) as caught:
        assert sources.ImageFolder(tmp_path).classes == ["train", "val"]
    for warning, text in zip(caught, ["b.HEIC", "_tmp/a.jpg", "['train', 'val']"], strict=True):
        assert text in str(warning.message)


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
    with pytest.warns(UserWarning, match=r"part-0.* and 1 more: passed over.*Delta"):
        assert [row["x"] for row in sources.Parquet(tmp_path / paths)] == [1, 2]


def test_a_delta_table_in_a_bucket_gives_only_its_current_files(tmp_path, monkeypatch):
    delta(tmp_path / "bucket/table", [("add", 0, {}), ("add", 1, {})], [("remove", 0, {})])
    delta(tmp_path / "bucket/plain")
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        with pytest.warns(UserWarning, match="Delta"):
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
