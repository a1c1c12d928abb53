import io
import re
import shutil
import sys
import threading
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader.sources import Cache, JsonLines, Parquet, read_json_lines
from tests.caching.support import (
    calls,
    contents,
    inline,
    logging_calls,
    samples,
    texts,
    tokenize,
    typed,
    write_texts,
)

NUMBERS = fl.source(range(300))


def fails_on_sevens(n):
    return 1 // (n % 7) * 0 + n


PIPELINES = {
    "source": NUMBERS,
    "subsets": NUMBERS[10::2].split([0.7, 0.3])[0].repeat_each(2).map(str),
    "concat and zip": fl.zip({"a": fl.concat([NUMBERS[:5], NUMBERS[5:].map(abs)]), "b": NUMBERS}),
    "a filter that empties chunks": NUMBERS.filter(lambda n: n > 290),
    "flat_map and skip": NUMBERS.map(fails_on_sevens).on_error("skip").flat_map(lambda n: [n] * 2),
    "pack": NUMBERS.map(lambda n: np.arange(n % 13)).pack(32, window=32).map(dict),
    "map_many": NUMBERS.map_many(np.negative),
    "stream": fl.stream([0, 120, 50, 0, 1, 100], range).filter(lambda n: n % 3).map(float),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_cache_holds_the_pipelines_samples_in_order(name, tmp_path):
    stored, expected = inline(PIPELINES[name], tmp_path), samples(PIPELINES[name])
    assert typed(samples(stored)) == typed(expected)
    assert stored.steps_per_epoch == len(expected)


def test_every_executor_and_path_gives_the_same_files(tmp_path):
    data = write_texts(tmp_path / "data", [170, 0, 60])
    inline(texts(data), tmp_path / "inline")
    moved = shutil.copytree(data, tmp_path / "moved")
    for executor in "thread", "process":
        fl.cache(texts(moved), tmp_path / executor, version="1", workers=3, executor=executor)
        assert contents(tmp_path / executor) == contents(tmp_path / "inline")


def test_each_sample_is_computed_once_and_a_later_call_recomputes_only_a_few(tmp_path):
    log = tmp_path / "log"
    pipeline = texts(write_texts(tmp_path / "data", [300] * 4), logging_calls(log))
    fl.cache(pipeline, tmp_path / "cache", version="1", workers=3, executor="thread")
    building = calls(log)
    inline(pipeline, tmp_path / "cache")
    probing = calls(log)
    assert 0 < probing.total() <= 48
    assert building - probing == {n: 1 for n in range(1200) if n % 5}


def test_workers_share_one_long_part(tmp_path):
    meeting = threading.Barrier(3)

    def meet(n):
        if n in (20, 70, 120):  # In three chunks, which must therefore be in hand at once.
            meeting.wait(60)
        return n

    pipeline = fl.stream([400], range).map(meet)
    stored = fl.cache(pipeline, tmp_path, version="1", workers=3, executor="thread")
    assert samples(stored) == list(range(400))


def test_memory_does_not_grow_with_a_part(tmp_path):
    def peak(count):
        tracemalloc.start()
        inline(fl.stream([count], range).map(lambda n: bytes(20_000)), tmp_path / str(count))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(1500) < 1.2 * peak(150)


def test_a_compressed_block_is_decoded_for_one_chunk(tmp_path, monkeypatch):
    pq.write_table(pa.table({"n": range(2400)}), tmp_path / "t.parquet", row_group_size=120)
    decoded, decode = [], Parquet._decode
    monkeypatch.setattr(Parquet, "_decode", lambda *a: decoded.append(a[2]) or decode(*a))
    pipeline = fl.source(Parquet(tmp_path / "t.parquet")).filter(lambda row: row["n"] % 2)
    assert inline(pipeline, tmp_path / "cache").steps_per_epoch == 1200
    assert len(decoded) <= 20 + 6  # And each of three probes may touch two.


def test_hosts_pack_their_own_rows_from_one_state(tmp_path):
    pipeline = texts(write_texts(tmp_path / "data", [200, 100]))
    stored = inline(pipeline, tmp_path / "cache")
    rows = stored.shuffle().pack(64, fields=["tokens"], lengths=True).batch(8, "drop")
    plain = fl.source(samples(pipeline)).shuffle().pack(64, fields=["tokens"]).batch(8, "drop")
    expected, _ = plain.step(plain.skip(plain.init(3), 5))
    state = rows.skip(rows.init(3), 5)
    halves = [rows.shard(host, 2).step(state)[0]["tokens"] for host in range(2)]
    assert np.array_equal(np.concatenate(halves), expected["tokens"])


def test_a_cache_opens_elsewhere_without_its_data_and_keeps_its_states(tmp_path):
    data = write_texts(tmp_path / "data", [100])
    stored = inline(fl.source(JsonLines(data)).map(tokenize), tmp_path / "cache").shuffle()
    state = stored.skip(stored.init(1), 7)
    expected = stored.step(state)[0]
    shutil.rmtree(data)
    (tmp_path / "cache").rename(tmp_path / "moved [1]")
    moved = fl.source(Cache(tmp_path / "moved [1]")).shuffle()
    assert typed(moved.step(state)[0]) == typed(expected)


def test_a_state_does_not_fit_a_cache_of_as_many_other_samples(tmp_path):
    first, second = inline(NUMBERS, tmp_path / "a"), inline(NUMBERS.map(float), tmp_path / "b")
    with pytest.raises(fl.StateMismatch, match="other data"):
        second.step(first.init())


def test_functions_that_need_worker_init_never_run_in_the_caller(tmp_path):
    def start(_):
        sys.offset_of_this_worker = 5

    pipeline = NUMBERS[:20].map(lambda n: n + sys.offset_of_this_worker)
    stored = fl.cache(pipeline, tmp_path, version="1", workers=1, worker_init=start)
    assert samples(stored) == list(range(5, 25))


def test_a_terminal_shows_the_chunks_and_parts_that_are_done(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def waiting(n):
        until = time.monotonic() + 60
        while n == 120 and "of 1 parts" not in terminal.getvalue() and time.monotonic() < until:
            time.sleep(0.05)
        return n

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    inline(fl.stream([150], range).map(waiting), tmp_path)
    assert re.search(r"Caching: [12].*chunk.*0 of 1 parts", terminal.getvalue())


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (NUMBERS.shuffle(), "shuffle: the samples would depend on the seed"),
        (fl.concat([NUMBERS.random_map(lambda n, rng: n)]), "random_map.*the seed"),
        (
            fl.concat([NUMBERS.exclude([("source", 1)])]),
            "exclude: .* Put it downstream of fl.cache",
        ),
        (NUMBERS.on_error("replace"), r'Use on_error\("skip"\)'),
        (fl.source(range(3), seed_globals=True), "seed_globals=False"),
        (fl.mix({"a": NUMBERS}, {"a": 1}, 5), "Cache each part"),
        (NUMBERS.batch(2), "batch: .* Put it downstream of fl.cache"),
        (NUMBERS.partition(0, 2), "partition"),
        (fl.stream([3, 4], range, interleave=2), "interleave"),
        (fl.stream([3], range).map(np.arange).pack(8), "pack downstream of a stream"),
        (range(3), "takes a pipeline, not a range"),
    ],
)
def test_what_cannot_be_stored_is_refused_before_anything_is_written(pipeline, message, tmp_path):
    with pytest.raises(fl.PipelineError, match=message):
        inline(pipeline, tmp_path)
    assert not contents(tmp_path)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    data = write_texts(tmp_path / "data", [3])
    with pytest.raises(fl.PipelineError, match=r"holds 0\.jsonl, .* a new or an empty folder"):
        inline(fl.stream(data, read_json_lines), data)
    assert list(contents(data)) == ["0.jsonl"]


def test_a_pipeline_that_keeps_nothing_is_an_error(tmp_path):
    with pytest.raises(fl.PipelineError, match="gives no samples"):
        inline(NUMBERS.filter(lambda n: False), tmp_path)


def test_a_misspelt_option_is_an_error_although_nothing_is_missing(tmp_path):
    inline(NUMBERS, tmp_path)
    with pytest.raises(TypeError, match="num_workers"):
        fl.cache(NUMBERS, tmp_path, version="1", num_workers=2)
