"""What every reader of uncompressed files promises to a pipeline."""

import hashlib
import os
import pickle
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from functional_loader import sources
from functional_loader.errors import SourceError
from tests.sources import formats
from tests.sources.formats import plain
from tests.sources.writers import is_skippable, write

IDENTITIES = {
    "files": "7487bbb25bcb3313abeb5ec2cd38b37a",
    "tokens": "917767e5b5aad899187c19a77371fff5",
    "documents": "010ec98ca467e11db64662a66681629d",
    "tar": "813835f051496088fc4e7f756e92619e",
    "json_lines": "73601dba5dbcdcdc825fe0f73b822511",
    "text_lines": "9c3893dec6bfd55f5ace7de5f9156556",
    "tfrecord": "5117be40fb4de0774f81a4199ec4262c",
    "image_folder": "34d56de0a8c5ed9496773a10a16ff8d3",
}


@pytest.fixture(params=formats.FORMATS)
def make(request):
    return request.param


@pytest.fixture
def example(make, tmp_path):
    return make(tmp_path / "data")


@pytest.fixture
def source(example, tmp_path):
    return example.open([tmp_path / "data" / name for name in example.names])


def test_records_come_singly_or_in_bulk(source, example):
    assert plain(source) == example.records
    order = [4, 0, 4, 2, -2]
    for indices in (order, np.array(order, np.int32)):
        assert plain(source.__getitems__(indices)) == [example.records[index] for index in order]
    assert len(source.__getitems__([])) == 0


def test_an_index_out_of_range_is_refused(source):
    for index in (5, -6):
        with pytest.raises(IndexError, match="has 5 records"):
            source[index]
        with pytest.raises(IndexError, match="has 5 records"):
            source.__getitems__([0, index])


def test_editing_a_record_changes_no_later_one(source, example):
    for record in source:
        if isinstance(record, np.ndarray):
            record += 1
        elif isinstance(record, dict):
            record.clear()
    assert plain(source) == example.records


def test_blocks_are_the_files_that_hold_records(source, make):
    expected = {formats.files: 1, formats.image_folder: 1, formats.documents: [5]}
    assert np.asarray(source.blocks).tolist() == expected.get(make, [3, 2])
    assert not source.remote


def test_a_record_is_named_by_its_file(source, example, make, tmp_path):
    name = "a.bin" if make is formats.documents else example.names[-1]
    assert source.record_name(4).startswith(name)
    assert repr(source).endswith(f"('{tmp_path}/data/', files={len(example.names)}, records=5)")


def test_identities_are_pinned(source, make):
    assert source.identity == IDENTITIES[make.__name__]


def test_an_identity_is_a_digest_of_names_and_counts(tmp_path):
    formats.json_lines(tmp_path)
    described = struct.pack("<8q", 3, 0, 7, 14, 21, 3, 0, 2) + b"a.jsonlb.jsonlc.jsonl"
    for paths in (tmp_path, tmp_path / "*.jsonl", sorted(tmp_path.iterdir())):
        assert sources.JsonLines(paths).identity == hashlib.sha256(described).hexdigest()[:32]


def test_a_pickled_source_reads_from_any_folder_and_thread(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = example.open([f"data/{name}" for name in example.names])
    monkeypatch.chdir(tmp_path / "data")
    unused = pickle.dumps(source)
    assert plain(source) == example.records
    assert len(pickle.dumps(source)) == len(unused)
    with ThreadPoolExecutor(4) as pool:
        records = pool.map(pickle.loads(unused).__getitem__, list(range(5)) * 20)
        assert plain(records) == example.records * 20


def test_a_vanished_file_is_never_skipped(source, example, tmp_path):
    source[0]
    (tmp_path / "data" / example.names[0]).unlink()
    with pytest.raises(SourceError, match=f"{example.names[0]} does not exist") as caught:
        source[0]
    assert not is_skippable(caught.value)


@pytest.mark.parametrize("make", formats.WITHOUT_LISTING[1:])
def test_a_file_cut_off_under_an_open_source_is_never_skipped(source, example, tmp_path):
    source[0]
    os.truncate(tmp_path / "data" / example.names[0], 0)
    with pytest.raises(SourceError, match=f"{example.names[0]} has changed") as caught:
        source[0]
    assert not is_skippable(caught.value)


@pytest.mark.slow
def test_many_files_and_sources_need_few_descriptors(tmp_path):
    for number in range(10_000):
        write(tmp_path / f"{number:05}", b"%05d\n" % (number + 10_000))
    script = """
import resource
from functional_loader.sources import Files, JsonLines, Tokens
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
every = range(10_000)
tokens, lines, files = Tokens(".", 6, "u1"), JsonLines("."), Files(".")
single = [Tokens(f"{number:05}", 6, "u1") for number in range(300)]
print(sum(int(bytes(source[0])) for source in single))
print(sum(int(bytes(row)) for row in tokens.__getitems__(every)))
print(sum(lines.__getitems__(every)), sum(int(row["data"]) for row in files.__getitems__(every)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    expected = [sum(range(10_000, 10_300))] + [sum(range(10_000, 20_000))] * 3
    assert list(map(int, output.split())) == expected


def test_readers_are_imported_on_first_use():
    script = """
import sys
from functional_loader import sources
assert "functional_loader.sources.tar" not in sys.modules
assert all(getattr(sources, name).__name__ == name for name in sources.__all__)
assert set(sources.__all__) <= set(dir(sources)) and not hasattr(sources, "Rar")
assert not {"obstore", "pyarrow", "tensorstore", "google_crc32c", "tqdm"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
