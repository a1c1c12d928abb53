"""A clone without Git LFS has a pointer in place of each large file. Every reader says so."""

import json

import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader import images, sources
from tests.sources.http_server import serve

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%b\nsize 12345\n" % (b"a" * 64)
READERS = {
    "a.csv": sources.Csv,
    "a.jsonl": sources.JsonLines,
    "a.jsonl.gz": sources.read_json_lines,
    "a.parquet": sources.Parquet,
    "a.arrow": sources.Arrow,
    "a.array_record": sources.ArrayRecord,
    "a.tfrecord": sources.TFRecord,
    "a.tfrecord.gz": sources.read_tfrecord,
    "a.tar": sources.Tar,
    "a.tgz": sources.read_tar,
    "a.zip": sources.Zip,
    "a.npy": lambda path: sources.Tokens(path, 2, "uint8"),
    "a.bin": sources.Documents,
    "a.txt": sources.Files,
}


@pytest.mark.parametrize("name", READERS)
def test_a_reader_names_a_pointer_on_disk_and_on_a_server(tmp_path, name):
    for own in (name, "a.idx"):
        (tmp_path / own).write_bytes(POINTER)
    with serve(tmp_path) as server:
        for path in (tmp_path / name, f"{server.url}/{name}"):
            with pytest.raises(fl.SourceError, match=rf"{name} is a Git LFS pointer.*git lfs pull"):
                list(READERS[name](path))


def test_an_mds_shard_that_is_a_pointer_is_named(tmp_path):
    shard = {"format": "mds", "version": 2, "compression": None, "samples": 1}
    shard |= {"column_names": ["x"], "column_encodings": ["int"], "column_sizes": [8]}
    shard["raw_data"] = {"basename": "a.mds", "bytes": 12345}
    (tmp_path / "index.json").write_text(json.dumps({"shards": [shard]}))
    (tmp_path / "a.mds").write_bytes(POINTER)
    with pytest.raises(fl.SourceError, match=r"a\.mds is a Git LFS pointer"):
        sources.MDS(tmp_path)


def test_an_image_that_is_a_pointer_is_named(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat/a.jpg").write_bytes(POINTER.replace(b"\n", b"\r\n"))
    with pytest.raises(fl.SourceError, match=r"a\.jpg is a Git LFS pointer"):
        sources.ImageFolder(tmp_path)[0]
    with pytest.raises(OSError, match="image file is a Git LFS pointer"):
        images.decode(POINTER)


def test_a_zarr_chunk_that_is_a_pointer_is_named(tmp_path):
    spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(tmp_path)}}
    ts.open(spec, create=True, dtype="uint8", shape=[4]).result()
    (tmp_path / "0").write_bytes(POINTER)
    with pytest.raises(fl.SourceError, match="/0 is a Git LFS pointer"):
        sources.TensorStore(tmp_path)[0]


def test_a_text_that_only_quotes_a_pointer_is_read(tmp_path):
    (tmp_path / "a.txt").write_bytes(POINTER * 10)
    assert sources.Files(tmp_path)[0]["data"] == POINTER * 10
