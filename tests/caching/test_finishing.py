"""`append=True`: a cache that takes in further deliveries."""

import json

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.caching import finishing
from functional_loader.sources import Cache, JsonLines, read_json_lines
from tests.caching.support import (
    calls,
    contents,
    inline,
    logging_calls,
    samples,
    tokenize,
    typed,
    write_texts,
)

READERS = [
    lambda folder: fl.stream(folder, read_json_lines),
    lambda folder: fl.source(JsonLines(folder)),
]


def deliver(folder, name, numbers):
    lines = [json.dumps({"n": n, "text": "new " * (n % 5 + 1)}) + "\n" for n in numbers]
    (folder / name).write_text("".join(lines))


@pytest.mark.parametrize("read", READERS)
def test_appending_computes_only_the_new_files_and_replaces_only_the_manifest(tmp_path, read):
    folder, path, log = write_texts(tmp_path / "web", [300, 200]), tmp_path / "c", tmp_path / "log"
    noting = logging_calls(log)
    inline(read(folder).map(noting), path)
    for name, new in ("2.jsonl", range(500, 620)), ("3.jsonl", range(620, 621)):
        before, reader = contents(path), Cache(path)
        deliver(folder, name, new)
        calls(log)
        with pytest.raises(fl.PipelineError, match=f"{name} is new.*append=True"):
            inline(read(folder).map(noting), path)
        stored = inline(read(folder).map(noting), path, append=True)
        assert len(calls(log).keys() - set(new)) <= 48  # The probes.
        assert typed(samples(stored)) == typed(samples(read(folder).map(tokenize)))
        after = contents(path)
        assert [name for name in before if before[name] != after[name]] == ["manifest.json"]
        assert reader[-1]["n"] == new[0] - 1
    assert Cache(path).lengths.tolist() == [len(each["tokens"]) for each in samples(stored)]
    assert inline(read(folder).map(noting), path).steps_per_epoch == 621


@pytest.mark.parametrize(
    "data", [range, lambda n: list(range(n)), np.arange, lambda n: {"x": np.arange(n)}]
)
def test_records_in_memory_can_be_appended(tmp_path, data):
    for count in 10, 300, 301:
        stored = inline(fl.source(data(count)).map(str), tmp_path, append=True)
        assert samples(stored) == samples(fl.source(data(count)).map(str))


def test_a_streams_parts_need_not_be_files_and_a_delivery_may_keep_nothing(tmp_path):
    for parts in [5], [5, 1], [5, 1, 3, 4]:
        pipeline = fl.stream(parts, range).filter(bool)
        assert samples(inline(pipeline, tmp_path, append=True)) == samples(pipeline)


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize(
    ("names", "why"),
    [
        (["0a.jsonl"], "0a.jsonl is inserted"),
        (["1.jsonl"], "1.jsonl had"),
        (["1.jsonl", "2.jsonl"], "1.jsonl had"),
    ],
)
def test_an_inserted_or_changed_file_is_named(tmp_path, read, names, why):
    folder = write_texts(tmp_path / "web", [30, 20])
    inline(read(folder), tmp_path / "c")
    for name in names:
        deliver(folder, name, range(70))
    with pytest.raises(fl.PipelineError, match=why):
        inline(read(folder), tmp_path / "c", append=True)
    assert len(Cache(tmp_path / "c")) == 50


def test_an_edit_that_comes_with_a_delivery_is_noticed(tmp_path):
    records = list(range(1000))
    inline(fl.source(records), tmp_path)
    edited = [*records[:200], -1, *records[201:], 1000]
    with pytest.raises(fl.PipelineError, match="may be stale"):
        inline(fl.source(edited), tmp_path, append=True)
    with pytest.raises(fl.PipelineError, match="cannot append to a cache of split"):
        inline(fl.source(records).split([0.5, 0.5])[0], tmp_path / "half", append=True)


def test_an_append_that_is_killed_leaves_the_old_cache_and_is_finished_later(tmp_path, monkeypatch):
    inline(fl.source(range(100)), tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(finishing.Manifest, "to_bytes", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            inline(fl.source(range(150)), tmp_path, append=True)
    assert len(Cache(tmp_path)) == 100
    assert samples(inline(fl.source(range(170)), tmp_path, append=True)) == list(range(170))
    for name in "chunks/000000-000000.msgpack", "added/100/index.bin":
        (tmp_path / name).unlink()
        assert samples(inline(fl.source(range(170)), tmp_path)) == list(range(170))
