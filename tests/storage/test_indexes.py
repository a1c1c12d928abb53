import os
import struct
import subprocess
import sys
import tracemalloc
import zlib
from pathlib import Path
from unittest import mock

import pytest

from functional_loader.sources import JsonLines, Tar, json_lines
from functional_loader.storage import indexes
from tests.sources.writers import mutations, tar_bytes, write


@pytest.fixture
def scanned(monkeypatch):
    """The names of the JSON Lines files that have been scanned."""
    names, scan = [], json_lines._scan

    def counting(stream, where, size):
        names.append(Path(where).name)
        return scan(stream, where, size)

    monkeypatch.setattr(json_lines, "_scan", counting)
    return names


def test_only_new_and_changed_files_are_scanned(tmp_path, scanned):
    write(tmp_path / "a", b"1\n"), write(tmp_path / "b", b"2\n")
    assert list(JsonLines(tmp_path)) == list(JsonLines(tmp_path)) == [1, 2]
    write(tmp_path / "b", b"2\n3\n"), write(tmp_path / "c", b"4\n")
    assert list(JsonLines(tmp_path)) == [1, 2, 3, 4]
    assert scanned == ["a", "b", "b", "c"]
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "c"]


def test_the_progress_bar_moves_within_a_file_and_ends_full(tmp_path, monkeypatch):
    bar = mock.MagicMock()
    monkeypatch.setattr(indexes, "progress_bar", bar)
    Tar(path := write(tmp_path / "a", tar_bytes([(f"{n}.x", bytes(10**5)) for n in range(5)])))
    steps = [call.args[0] for call in bar.return_value.__enter__.return_value.update.call_args_list]
    assert max(steps) < sum(steps) == bar.call_args.args[1] == path.stat().st_size


def test_a_rewrite_that_keeps_size_and_time_is_noticed(tmp_path):
    path = write(tmp_path / "a", b"1\n234\n")
    before = path.stat()
    assert list(JsonLines(path)) == [1, 234]
    write(path, b"1\n2\n3\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(JsonLines(path)) == [1, 2, 3]


def test_a_corrupt_index_is_built_again(tmp_path, index_folder):
    path = write(tmp_path / "a", b"1\n\n23\n")
    JsonLines(path)
    (stored,) = index_folder.glob("*.v1")
    whole = stored.read_bytes()
    for data in mutations(whole, 100):
        write(stored, data)
        assert list(JsonLines(path)) == [1, 23]
        assert stored.read_bytes() == whole


def test_the_stored_form_is_pinned(tmp_path, index_folder):
    JsonLines(write(tmp_path / "a", b"1\n\n23\n"))
    Tar(write(tmp_path / "b", archive := tar_bytes([("k.txt", b"abc")])))
    note = b'["k",{"txt":[512,3,%d]}]' % zlib.crc32(archive[:512])
    notes = note + b"\n"
    bodies = {
        "jsonl": struct.pack("<12q", 1, 2, 3, 0, 2, 0, 0, 2, 1, 3, 6, 3),
        "tar": struct.pack("<8q", 1, 1, 2, len(notes), 1, len(notes), 0, len(note)) + notes,
    }
    for kind, body in bodies.items():
        (stored,) = index_folder.glob(f"{kind}-*.v1")
        data = stored.read_bytes()
        assert data[:16] == b"FLINDEX\0" + struct.pack("<II", 1, zlib.crc32(body))
        assert data[48:] == body


def test_reopening_takes_no_memory_per_record_and_outlives_the_cache(tmp_path, index_folder):
    write(tmp_path / "a", b"1\n" * 100_000), write(tmp_path / "b", b"2\n" * 100_000)
    JsonLines(tmp_path)
    tracemalloc.start()
    try:
        source = JsonLines(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(source)
    finally:
        tracemalloc.stop()
    for stored in index_folder.iterdir():
        stored.unlink()
    assert source.__getitems__([0, 199_999]) == [1, 2]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(tmp_path, monkeypatch):
    path = write(tmp_path / "a", b"1\n")
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(path))
    with pytest.warns(UserWarning, match="Set FUNCTIONAL_LOADER_CACHE"):
        assert list(JsonLines(path)) == [1]


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("FUNCTIONAL_LOADER_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    JsonLines(write(tmp_path / "a", b"1\n"))
    assert len(list(tmp_path.glob("cache/functional_loader/indexes/*.v1"))) == 1


def test_ranks_that_start_together_scan_once(tmp_path):
    write(tmp_path / "a", b"1\n" * 200_000)
    script = """
from functional_loader.sources import json_lines
scan = json_lines._scan
json_lines._scan = lambda *arguments: print("scan") or scan(*arguments)
print(len(json_lines.JsonLines("a")))
"""
    command = [sys.executable, "-c", script]
    ranks = [subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) for _ in range(3)]
    words = b"".join(rank.communicate()[0] for rank in ranks).split()
    assert sorted(words) == [b"200000"] * 3 + [b"scan"]
