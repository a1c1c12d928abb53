"""`mix(by="tokens")` measures all of a part, and the state remembers the result."""

import json

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.pipeline import mean_length
from tests.pipeline.running import chosen, take
from tests.sources.http_server import serve


def tokens(record):
    return np.ones(len(record["text"]), np.int32)


def uneven_stream(folder, location=None):
    """Files of short and of long documents, and of different sizes. Their mean length is 28."""
    for number, (length, count) in enumerate([(10, 900), (100, 100), (10, 700), (100, 300)]):
        (folder / f"{number}.jsonl").write_text((json.dumps({"text": "x" * length}) + "\n") * count)
    parts = [f"{location or folder}/{number}.jsonl" for number in range(4)]
    return fl.stream(parts, sources.read_json_lines).map(tokens)


def halves(part, length=28):
    other = fl.source(np.zeros((10, length), np.int32))
    return fl.mix({"a": part, "b": other}, {"a": 1, "b": 1}, by="tokens")


def mean_of(part):
    return chosen(halves(part))["/a:mean"] / 1024


def test_a_stream_gives_its_share_of_the_tokens(tmp_path):
    (batch,), _ = take(halves(uneven_stream(tmp_path).shuffle()).batch(12_000, collate=list), 1)
    assert np.concatenate(batch).mean() == pytest.approx(0.5, abs=0.02)


def test_files_that_are_too_long_to_count_are_weighed_by_size(tmp_path, monkeypatch):
    assert mean_of(uneven_stream(tmp_path)) == 28
    monkeypatch.setattr(mean_length, "_MOST_COUNTED", 4 * 50)
    assert mean_of(uneven_stream(tmp_path)) == pytest.approx(28, rel=0.3)


def test_files_that_a_filter_empties_do_not_count(tmp_path):
    assert mean_of(uneven_stream(tmp_path).filter(lambda row: len(row) > 10)) == 100


def test_a_url_gives_the_mean_that_a_disk_gives(tmp_path, monkeypatch):
    monkeypatch.setattr(mean_length, "_MOST_COUNTED", 4 * 50)
    rows = fl.source(range(3000)).map(lambda n: {"text": "x" * (2000 + n // 10)})
    fl.cache(rows, tmp_path / "cache", version="1", workers=0)
    with serve(tmp_path) as server:
        assert mean_of(uneven_stream(tmp_path)) == mean_of(uneven_stream(tmp_path, server.url))
        caches = [sources.Cache(f"{folder}/cache") for folder in (tmp_path, server.url)]
        assert len({mean_of(fl.source(cache).map(tokens)) for cache in caches}) == 1


def test_a_run_keeps_its_means_when_the_estimate_changes(tmp_path):
    stream = uneven_stream(tmp_path)
    before, after = (halves(stream, length).batch(50, collate=list) for length in (28, 280))
    state = before.init()
    assert after.explain(state) == before.explain(state) != after.explain(after.init())
    assert after.reweigh(state, {"a": 1, "b": 3}) == before.reweigh(state, {"a": 1, "b": 3})


def test_compressed_records_are_measured_a_few_blocks_at_a_time():
    decoded = []

    class Compressed:
        blocks = 100

        def __len__(self):
            return 10**6

        def read_block(self, start, stop):
            decoded.append(start)
            return [np.ones(28)] * (stop - start)

        def __getitem__(self, index):
            return self.read_block(index, index + 1)[0]

    halves(fl.source(Compressed()))
    assert 0 < len(decoded) <= 64
