import functools
import gzip

import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.storage.listing import find
from tests.sources.writers import tar_bytes, touch_all, write

JSONL, PARQUET, ARROW = (".jsonl", ".ndjson"), sources.Parquet._SUFFIXES, sources.Arrow._SUFFIXES
TAR, VIDEO = sources.Tar._SUFFIXES, (".mp4", ".mkv")
CACHED = "cache-1219019d74fbfab5_00000_of_00001.arrow"


def names(paths, suffixes=()):
    root, locations, _ = find(paths, suffixes)
    return [location.removeprefix(root) for location in locations]


def shards(numbers, total, ending=".parquet"):
    return [f"part-{number:05}-of-{total:05}{ending}" for number in numbers]


@pytest.mark.parametrize(
    ("suffixes", "glob", "kept", "left"),
    [
        (JSONL, "", ["a.jsonl.gz"], ["stats.json", "README.md", "logs/0.log", "a.jsonl.md5"]),
        (JSONL, "*", ["a.jsonl"], ["dataset_info.json", "LICENSE", "a.jsonl.idx"]),
        (JSONL, "", ["a.json.gz"], ["README.md"]),
        (JSONL, "", ["a.json"], ["dataset_info.json"]),
        (JSONL, "*.md", ["a.md"], ["b.jsonl"]),
        (JSONL, "*.json*", ["a.jsonl", "b.json.gz"], []),
        (JSONL, "", ["latest.jsonl", "train_b.jsonl", "training_a.jsonl"], []),
        (TAR, "", ["00.tar"], ["00.parquet", "00_stats.json", "labels.csv"]),
        (VIDEO, "", ["_x1.mp4", "a (1).mp4", "a (2).mp4"], ["annotations.json"]),
        (PARQUET, "", ["a.parquet"], ["_tmp/a.parquet", "_spark_metadata/0"]),
        (PARQUET, "**/*.parquet", ["a.parquet"], ["d/_staging-7/a.parquet"]),
        (PARQUET, "", ["_k=1/a.parquet", "_k=2/a.parquet"], []),
        (PARQUET, "", ["split=test/a.parquet", "split=train/a.parquet"], []),
        (PARQUET, "", shards([0, 1], 2), []),
        (PARQUET, "", shards([1, 2], 2), []),
        (PARQUET, "part-0000[01]-*", shards([0, 1], 3), shards([2], 3)),
        (PARQUET, "part-0000*", shards(range(1, 10), 11), shards([10, 11], 11)),
        (ARROW, "", ["a.arrow"], [CACHED]),
        (ARROW, "cache-*", [CACHED], ["a.arrow"]),
        ((), "", ["README.md", "_temple/a", "a.index", "page-1-of-3.png"], ["_tmp/a"]),
        ((), "", ["cat", "dog", "owl", "test_tube", "train"], []),
        ((), "_tmp", ["a"], []),
    ],
)
def test_a_folder_gives_its_data(tmp_path, suffixes, glob, kept, left):
    touch_all(tmp_path / glob if glob == "_tmp" else tmp_path, kept + left)
    assert names(tmp_path / glob, suffixes) == kept


@pytest.mark.parametrize(
    ("kind", "suffixes", "glob", "kept", "left", "named"),
    [
        ("descriptions", JSONL, "", ["a.json"], ["summary.json"], "'summary.json'"),
        ("descriptions", JSONL, "*.json", ["a.json", "vocab.json"], [], "'vocab.json'"),
        ("extensions", JSONL, "", ["a.jsonl"], ["b.json.gz", "c.jsonl.1"], "'b.json.gz' and 1"),
        ("extensions", JSONL, "*", ["a.jsonl", "b.txt"], [], "'b.txt'"),
        ("extensions", PARQUET, "", ["a.parquet"], ["part-00001"], "'part-00001'"),
        ("extensions", TAR, "", ["a.tar"], ["b.zip"], "'b.zip'"),
        ("extensions", VIDEO, "", ["a.mp4"], ["b.mxf"], "'b.mxf'"),
        ("copies", JSONL, "", ["a.jsonl", "a.jsonl.gz"], [], "read twice"),
        ("copies", JSONL, "", ["a (1).jsonl", "a.jsonl"], [], "read twice"),
        ("copies", TAR, "", ["a.tar", "a.tgz"], [], "read twice"),
        ("copies", (), "", ["a.txt.gz", "a.txt.zst"], [], "read twice"),
        ("copies", PARQUET, "", sorted(shards([0], 1) + shards([0, 1], 2)), [], "two sets"),
        ("underscores", PARQUET, "", ["_old/a.parquet", "a.parquet"], [], "'_old/a.parquet'"),
        ("missing files", PARQUET, "", shards([0, 2], 3), [], "part-00001-of-00003"),
        ("missing files", PARQUET, "*.parquet", shards([0, 1], 3), [], None),
        ("missing files", PARQUET, "", shards([1, 2], 3), [], "only 2 of the 3"),
        ("missing files", PARQUET, "", shards([1, 3], 3), [], "part-00002-of-00003"),
        ("missing files", (), "", shards([0], 2, ""), [], "only 1 of the 2"),
        ("splits", (), "", ["data/test-00000-of-00001", "data/train-00000-of-00001"], [], None),
        ("splits", (), "*", ["Test/a", "Train/a", "Train/test_tube"], [], "'Test/a'"),
        ("splits", (), "", ["train2017/a", "validation2017/a"], [], None),
        ("splits", JSONL, "", ["split=test/a.jsonl", "split=train/a.jsonl"], [], None),
        ("splits", TAR, "", ["0.tar", "1.tar", "2.tar", "val/0.tar"], [], "'val/0.tar'"),
    ],
)
def test_a_doubtful_folder_is_refused_unless_it_is_allowed_or_listed(
    tmp_path, kind, suffixes, glob, kept, left, named
):
    touch_all(tmp_path, kept + left)
    with pytest.raises(fl.SourceError, match=named) as raised:
        find(tmp_path / glob, suffixes)
    assert f"sources.allow({str(tmp_path / glob)!r}, {kind!r})" in str(raised.value)
    assert names(sources.allow(tmp_path / glob, kind), suffixes) == kept
    assert len(names([tmp_path / name for name in kept + left], suffixes)) == len(kept + left)


def test_allowing_one_doubt_leaves_the_others(tmp_path):
    touch_all(tmp_path, ["train.jsonl", "train.jsonl.gz", "test.jsonl"])
    with pytest.raises(fl.SourceError, match=r"read twice.*'copies', 'splits'\)"):
        find(sources.allow([tmp_path], "splits"), JSONL)
    with pytest.raises(fl.PipelineError, match=r"some of \['splits'"):
        sources.allow(tmp_path, "split")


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
