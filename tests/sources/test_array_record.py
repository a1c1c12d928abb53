import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

from functional_loader.errors import SourceError
from functional_loader.sources import ArrayRecord
from tests.sources import checks
from tests.sources.http_server import serve

RECORDS = [b"", *(np.random.default_rng(n).bytes(n * 1500) for n in range(1, 20))]


def write(path, records, options="group_size:1"):
    writer = ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record)
    writer.close()
    return path


def write_set(folder, options):
    parts = [RECORDS[:9], [], RECORDS[9:]]
    return [write(folder / f"a.array_record-{n}-of-3", p, options) for n, p in enumerate(parts)]


@pytest.mark.parametrize(
    ("options", "blocks"),
    [("group_size:1", [9, 11]), ("group_size:4", [4, 4, 1, 4, 4, 3]), ("group_size:9", [9, 9, 2])],
)
def test_records_are_the_bytes_written_and_blocks_are_groups_or_files(tmp_path, options, blocks):
    write_set(tmp_path, options)
    (tmp_path / "features.json").write_text("{}")
    source = ArrayRecord(tmp_path)
    checks.assert_every_way_reads(source, RECORDS)
    assert checks.block_sizes(source) == blocks
    assert hasattr(source, "read_block") == (options != "group_size:1")
    assert source.record_name(10) == "a.array_record-2-of-3, record 1"
    assert source.identity == "e3616b966e2a18b9fac9b588796965c1"


@pytest.mark.parametrize(
    "options",
    [
        "group_size:1,zstd",
        "group_size:4,uncompressed",
        "group_size:3,snappy,pad_to_block_boundary",
        "group_size:5,brotli,transpose",
    ],
)
def test_remote_files_give_the_same_records(tmp_path, options, monkeypatch):
    paths = write_set(tmp_path, options)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with serve(tmp_path) as server:
        source = ArrayRecord([f"{server.url}/{path.name}" for path in paths])
        server.faults += [503, "cut"]
        checks.assert_every_way_reads(source, RECORDS)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(source.__getitem__, range(20))) == RECORDS
    assert checks.block_sizes(source) == checks.block_sizes(ArrayRecord(paths))
    assert sorted(tmp_path.iterdir()) == paths


def test_a_remote_record_costs_its_own_bytes_however_long_the_index(tmp_path):
    write(tmp_path / "a", [b"%d" % n for n in range(20_000)], "group_size:1,uncompressed")
    with serve(tmp_path) as server:
        source = ArrayRecord(f"{server.url}/a")
        server.requests.clear()
        assert source[12_345] == b"12345"
        [(_, _, wanted)] = server.requests
        assert source.__getitems__(range(17_000, 20_000))[-1] == b"19999"
    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
    assert last - first < 100


@pytest.mark.parametrize("remote", [False, True])
def test_a_failed_checksum_names_its_record_and_spares_the_others(tmp_path, remote):
    path = write(tmp_path / "a", [b"one", b"two", b"three"], "group_size:1,uncompressed")
    path.write_bytes(path.read_bytes().replace(b"two", b"tWo"))
    with serve(tmp_path) as server:
        source = ArrayRecord(f"{server.url}/a" if remote else path)
        with pytest.raises(SourceError, match="/a is corrupt at record 1") as caught:
            source.__getitems__([0, 1, 2])
        assert source.__getitems__([2, 0]) == [b"three", b"one"]
    assert not checks.is_outage(caught.value)


def test_a_cut_off_file_is_refused(tmp_path):
    data = write(tmp_path / "a", RECORDS).read_bytes()
    with serve(tmp_path) as server:
        for end in (0, 100, 2**16, len(data) - 2**16, len(data) - 1):
            (tmp_path / f"cut{end}").write_bytes(data[:end])
            for folder in (tmp_path, server.url):
                with pytest.raises(SourceError, match=f"cut{end} is truncated"):
                    ArrayRecord(f"{folder}/cut{end}")


@pytest.mark.parametrize("remote", [False, True])
def test_a_mutated_file_gives_the_records_or_an_error(tmp_path, remote):
    data, refused = write(tmp_path / "a", [b"a", b"b"]).read_bytes(), 0
    with serve(tmp_path) as server:
        folder = server.url if remote else tmp_path
        for start, stop in ((64, 400), (2**16, 2**16 + 110)):
            for number, changed in enumerate(checks.mutations(data[start:stop], 40)):
                (tmp_path / f"{start}-{number}").write_bytes(data[:start] + changed + data[stop:])
                try:
                    assert list(ArrayRecord(f"{folder}/{start}-{number}")) == [b"a", b"b"]
                except SourceError as error:
                    assert f"{start}-{number}" in str(error) and not checks.is_outage(error)
                    refused += 1
    assert refused > 40


def test_a_file_that_goes_away_is_not_skipped_and_one_rewritten_is_read_anew(tmp_path):
    path = write(tmp_path / "a", [b"old"])
    source = ArrayRecord(path)
    path.unlink()
    with pytest.raises(SourceError, match="does not exist") as caught:
        source[0]
    assert checks.is_outage(caught.value)
    assert list(ArrayRecord(write(path, [b"new", b"er"]))) == [b"new", b"er"]


def test_more_files_than_descriptors_are_read(tmp_path):
    write(tmp_path / "0", [b"x"])
    for number in range(1, 100):
        (tmp_path / str(number)).hardlink_to(tmp_path / "0")
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
from functional_loader.sources import ArrayRecord
print(len(b"".join(ArrayRecord(value).__getitems__(range(100)))))
"""
    assert checks.in_fresh_process(code, tmp_path) == "100"
