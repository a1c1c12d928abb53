import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.errors import PipelineError
from functional_loader.sources import Files, Tokens
from functional_loader.storage.range_cache import RangeCache
from tests.sources import formats
from tests.sources.formats import plain
from tests.sources.http_server import serve
from tests.sources.writers import write


@pytest.fixture
def server(tmp_path):
    with serve(tmp_path) as server:
        yield server


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("make", formats.WITHOUT_LISTING[1:])
def test_a_second_epoch_in_another_order_asks_for_nothing(server, tmp_path, make):
    example = make(tmp_path)

    def signed(signature):
        urls = [f"{server.url}/{name}?X-Amz-Signature={signature}" for name in example.names]
        return example.open(urls, cache=tmp_path / "cache")

    signed("SECRET").__getitems__(range(5))
    source = signed("other")
    server.requests.clear()
    assert plain([source[index] for index in range(4, -1, -1)]) == example.records[::-1]
    assert server.requests == []
    stored = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert b"SECRET" not in b"".join(bytes(path) + path.read_bytes() for path in stored)


@pytest.mark.parametrize("tags", [True, False])
def test_a_changed_file_is_fetched_again(server, tmp_path, tags):
    server.tags = tags
    for seconds, data in enumerate((b"old", b"new")):
        os.utime(write(tmp_path / "a", data), (seconds, seconds))
        assert Files(f"{server.url}/a", cache=tmp_path / "cache")[0]["data"] == data


def test_urls_that_differ_in_more_than_a_signature_share_nothing(server, tmp_path):
    write(tmp_path / "a", b"data")
    source = Files([f"{server.url}/a?id={n}" for n in (1, 2)], cache=tmp_path / "cache")
    server.requests.clear()
    list(source)
    assert len(server.requests) == 2


@pytest.mark.parametrize("edit", [lambda data: b"", lambda data: data[:-1], bytes.swapcase])
def test_a_corrupt_entry_is_fetched_again(server, tmp_path, edit):
    write(tmp_path / "a", b"data")
    source = Files(f"{server.url}/a", cache=tmp_path / "cache")
    source[0]
    (entry,) = tmp_path.glob("cache/ranges-v1/*/*/*")
    write(entry, edit(entry.read_bytes()))
    assert source[0]["data"] == b"data"


RECORD = bytes(4092)  # With its checksum it fills one page.
ROOM = 100


def open_cache(folder, root, records, room=ROOM):
    return RangeCache.optional(folder, (room + 1) * 4096).of_dataset(root, records * len(RECORD))


def hits(cache, keys):
    """The share of the keys that the cache has, while each miss is offered to it."""
    found = 0
    for key in keys:
        if cache.get(f"{cache.dataset}{key}"):
            found += 1
        else:
            cache.put(f"{cache.dataset}{key}", RECORD)
    return found / len(keys)


def shuffled(records, epoch, block=1):
    blocks = np.random.default_rng(epoch).permutation(records // block)
    return [number * block + place for number in blocks for place in range(block)]


@pytest.mark.parametrize("block", [1, 20, 200])
def test_a_cache_for_half_the_data_hits_half_the_time(tmp_path, block):
    rates = [hits(open_cache(tmp_path, "a", 200), shuffled(200, n, block)) for n in range(8)]
    assert rates == [0] + [0.5] * 7
    assert size_of(tmp_path) <= (ROOM + 1) * 4096


def test_a_source_under_a_shuffle_requests_only_what_has_no_room(server, tmp_path):
    write(tmp_path / "a", np.random.default_rng(0).bytes(64 * 32764))
    limit = 2**20 + 3 * 4096  # The ledger and the head of the file take three pages.
    tokens = Tokens(f"{server.url}/a", 32764, "u1", cache=tmp_path / "c", cache_limit=limit)
    pipeline = fl.source(tokens).shuffle().batch(1)
    state, requests = pipeline.init(), []
    for _ in range(3):
        server.requests.clear()
        *_, (_, state) = pipeline.iterate(state, epochs=1)
        requests.append(len(set(server.requests)))  # A busy machine may time out, and retry.
    assert requests == [64, 32, 32]


def test_data_sets_that_are_read_together_keep_their_entries(tmp_path):
    caches = [open_cache(tmp_path, root, 100) for root in "ab"]
    for epoch in range(5):
        rates = [hits(cache, [key]) for key in shuffled(100, epoch) for cache in caches]
        assert sum(rates) == (100 if epoch else 0)


def test_a_data_set_that_is_no_longer_read_makes_room_at_once(tmp_path):
    mine = write(tmp_path / "ranges-v1/notes.txt", b"not an entry")
    hits(open_cache(tmp_path, "old", 10**9), range(200))
    age(tmp_path)
    new = open_cache(tmp_path, "new", 80)
    rates = [hits(new, shuffled(80, epoch)) for epoch in range(3)]
    assert rates[1] > 0.9 and rates[2] == 1
    assert mine.exists()


@pytest.mark.parametrize(("records", "epochs"), [(160, 5), (10**9, 22)])
def test_ranges_that_a_data_set_no_longer_reads_make_room_in_time(tmp_path, records, epochs):
    cache = open_cache(tmp_path, "a", records)
    hits(cache, range(ROOM))
    age(tmp_path)
    rates = [hits(cache, range(ROOM, ROOM + 80)) for _ in range(epochs + 1)]
    assert rates[-1] == 1


def age(folder):
    """Sets all times back, since a file system's clock is too coarse for these loops."""
    for path in folder.rglob("*"):
        os.utime(path, (0, path.stat().st_mtime - 10))


def test_entries_of_no_data_set_are_taken_over_or_evicted(tmp_path):
    earlier, cache = RangeCache.optional(tmp_path, 2**20), open_cache(tmp_path, "a", 1000)
    for key in range(ROOM):
        earlier.put(f"{cache.dataset}{key}", RECORD)
    assert hits(cache, range(30)) == 1
    hits(cache, range(200, 270))
    assert hits(cache, [*range(30), *range(200, 270)]) == 1


def test_a_lower_limit_is_kept_and_a_larger_entry_is_left_out(tmp_path):
    hits(open_cache(tmp_path, "a", 200), range(ROOM))
    cache = open_cache(tmp_path, "a", 200, room=10)
    cache.put("other", RECORD)
    cache.put("too large", RECORD * 11)
    assert size_of(tmp_path) <= 11 * 4096 and cache.get("too large") is None


def test_a_cache_whose_entries_were_deleted_fills_again(tmp_path):
    cache = open_cache(tmp_path, "a", 200)
    hits(cache, range(ROOM))
    shutil.rmtree(tmp_path / "ranges-v1" / cache.dataset)
    assert [hits(cache, range(200)) for _ in range(3)][-1] == 0.5


def test_processes_share_the_limit_and_survive_a_kill_mid_write(tmp_path):
    script = """
import os, signal, sys
from functional_loader.storage.range_cache import RangeCache
cache = RangeCache.optional(".", 200_000).of_dataset("a", 10**5)
for number in range(300 if sys.argv[1] == "-1" else 10**6):
    if number == int(sys.argv[1]):
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
    cache.put(str(number % 50), bytes([number % 50]) * 9000)
    assert cache.get(str(number % 7)) in (None, bytes([number % 7]) * 9000)
"""
    command = [sys.executable, "-W", "error", "-c", script]
    ranks = [subprocess.Popen([*command, str(kill)], cwd=tmp_path) for kill in (20, 200, -1)]
    assert [rank.wait() for rank in ranks] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert size_of(tmp_path) <= 200_000
    age(tmp_path)
    cache = RangeCache.optional(tmp_path, 200_000).of_dataset("after", 4)
    cache.put("after", b"data")
    cache.put("after", b"data")
    assert cache.get("after") == b"data"


def test_a_cache_that_fails_costs_only_a_warning(server, tmp_path):
    write(tmp_path / "a", b"data")
    source = Files(f"{server.url}/a", cache=tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    write(tmp_path / "cache", b"")
    with pytest.warns(UserWarning, match="Going on without it"):
        assert source[0]["data"] == b"data"


@pytest.mark.parametrize(
    "options",
    [
        {"cache": True},
        {"cache": "s3://b/c"},
        {"cache": "a"},
        {"cache_limit": "1GB"},
        {"cache_limit": 0},
    ],
)
def test_bad_options_are_refused(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PipelineError, match="cache"):
        Files(write(tmp_path / "a", b""), **options)


def test_a_limit_must_fit_the_counts_on_disk(tmp_path):
    with pytest.raises(PipelineError, match="cache_limit"):
        RangeCache.optional(tmp_path, 2**63)


def test_counts_of_misses_that_are_all_zeros_are_begun_again(tmp_path):
    cache = RangeCache.optional(tmp_path, 3 * 4096).of_dataset("data/", 10**6)
    write(Path(cache.folder, cache.dataset, "misses"), bytes(4))  # As a power cut may leave it.
    for key in "abcd":
        cache.put(key, b"x")
    assert cache.get("a") == b"x"
