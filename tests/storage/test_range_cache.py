import os
import shutil
import signal
import subprocess
import sys

import pytest

from functional_loader.errors import PipelineError
from functional_loader.sources import Files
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
def test_a_damaged_entry_is_fetched_again(server, tmp_path, edit):
    write(tmp_path / "a", b"data")
    source = Files(f"{server.url}/a", cache=tmp_path / "cache")
    source[0]
    (entry,) = tmp_path.glob("cache/ranges-v1/*/*")
    write(entry, edit(entry.read_bytes()))
    assert source[0]["data"] == b"data"


def test_the_least_recently_used_entries_make_room(tmp_path):
    cache = RangeCache.optional(tmp_path, 100_000)
    mine = write(tmp_path / "ranges-v1/notes.txt", b"not an entry")
    for number in range(40):
        for entry in tmp_path.glob("*/*/*"):  # A file system's clock is too coarse for this loop.
            os.utime(entry, (0, entry.stat().st_mtime - 1))
        cache.get("0")
        cache.put(str(number), bytes(8000))
        assert size_of(tmp_path) <= 100_000
    cache.put("too large", bytes(100_000))
    kept = [key for key in ("0", "1", "20", "38", "39", "too large") if cache.get(key)]
    assert kept == ["0", "38", "39"]
    assert mine.exists()


def test_processes_share_the_limit_and_survive_a_kill_mid_write(tmp_path):
    script = """
import os, signal, sys
from functional_loader.storage.range_cache import RangeCache
cache = RangeCache.optional(".", 200_000)
for number in range(300):
    if number == int(sys.argv[1]):
        os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
    cache.put(str(number % 50), bytes([number % 50]) * 9000)
    assert cache.get(str(number % 7)) in (None, bytes([number % 7]) * 9000)
"""
    command = [sys.executable, "-W", "error", "-c", script]
    ranks = [subprocess.Popen([*command, str(kill)], cwd=tmp_path) for kill in (20, 200, -1)]
    assert [rank.wait() for rank in ranks] == [-signal.SIGKILL, -signal.SIGKILL, 0]
    assert size_of(tmp_path) <= 200_000
    cache = RangeCache.optional(tmp_path, 200_000)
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
