import importlib
import importlib.util
import json
import sys
import types
from decimal import Decimal

import numpy as np
import pytest
from PIL import Image

import functional_loader as fl
from functional_loader import images, sources
from tests.sources.checks import assert_every_way_reads, mutations, records_of
from tests.sources.http_server import serve

COLUMNS = {"text": "str", "id": "int", "tokens": "ndarray:uint16"}
ROWS = [{"id": -n, "text": "é" * n, "tokens": list(range(n + 1))} for n in range(40)]


@pytest.fixture(scope="module")
def mosaic():
    """Mosaic's writer and reader, without the rest of the package and all that it imports."""
    (folder,) = importlib.util.find_spec("streaming").submodule_search_locations
    for name, path in [("streaming", folder), ("streaming.base", f"{folder}/base")]:
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    return importlib.import_module("streaming.base.format")


def written(mosaic, folder, columns=COLUMNS, rows=None, **options):
    rows = rows or [{**row, "tokens": np.array(row["tokens"], np.uint16)} for row in ROWS]
    with mosaic.MDSWriter(out=str(folder), columns=columns, size_limit=1500, **options) as writer:
        for row in rows:
            writer.write(row)
    return folder


@pytest.mark.parametrize("compression", [None, "zstd:7", "gz", "bz2", "br", "snappy"])
def test_every_compression_gives_the_samples_and_the_same_identity(mosaic, tmp_path, compression):
    source = sources.MDS(written(mosaic, tmp_path / "a", compression=compression))
    assert_every_way_reads(source, ROWS)
    assert len(source.blocks) > 2 and hasattr(source, "read_block") == bool(compression)
    assert source.record_name(0).startswith("shard.00000.mds")
    index = json.loads((tmp_path / "a/index.json").read_text())
    assert list(source.blocks) == [shard["samples"] for shard in index["shards"]]
    with serve(tmp_path) as server:
        remote = sources.MDS(f"{server.url}/a", ["id"])
        assert remote.__getitems__([39, 1]) == [{"id": -39}, {"id": -1}]
        assert remote.identity == source.identity
    assert source.identity == "c7063995badca3e479eeeafc0b2ec532"  # Stored states depend on it.


def test_every_encoding_gives_the_value_that_was_written(mosaic, tmp_path):
    picture, wide = Image.new("RGB", (3, 2), (9, 8, 7)), np.arange(600, dtype="f2").reshape(300, 2)
    values = {
        "bytes": b"\0",
        "json": {"a": [1]},
        "str_int": 2**70,
        "str_float": 0.1,
        "str_decimal": Decimal("1.10"),
        **{kind: np.dtype(kind).type(7) for kind in ("uint8", "int16", "uint64", "float32")},
        **dict.fromkeys(("ndarray", "ndarray:float16", "ndarray:float16:300,2"), wide),
        **dict.fromkeys(("pil", "png"), picture),
        **dict.fromkeys(("list[pil]", "list[png]"), [picture] * 2),
        "jpeg_array": [b"one", b"three"],
    }
    record = sources.MDS(written(mosaic, tmp_path / "a", {k: k for k in values}, [values]))[0]
    assert list(record) == sorted(values) and type(record["png"]) is bytes
    for kind, value in values.items():
        if "pil" in kind or "png" in kind:
            found = record[kind][1] if "list" in kind else record[kind]
            assert images.decode(found).tolist() == np.array(picture).tolist()
        else:
            assert type(record[kind]) is type(value)
            np.testing.assert_array_equal(record[kind], value, strict=True)


def test_a_pickled_column_is_refused_and_can_be_left_out(mosaic, tmp_path):
    folder = written(mosaic, tmp_path / "a", {"id": "int", "x": "pkl"}, [{"id": 1, "x": {2}}])
    with pytest.raises(fl.SourceError, match=r"Column 'x' .* is pickled.* columns="):
        sources.MDS(folder)
    assert records_of(sources.MDS(folder, ["id"])) == [{"id": 1}]
    with pytest.raises(fl.SourceError, match=r"no column 'y'. Its columns are \['id', 'x'\]"):
        sources.MDS(folder, ["y"])


def test_bad_files_are_named(mosaic, tmp_path):
    folder = written(mosaic, tmp_path / "a")
    shard = folder / "shard.00001.mds"
    sound, refused = shard.read_bytes(), 0
    for data in mutations(sound, 60):
        shard.write_bytes(data)
        try:
            records_of(sources.MDS(folder))
        except fl.SourceError as error:
            refused += "shard.00001.mds" in str(error)
    assert refused > 10
    shard.write_bytes(sound[:-1])
    with pytest.raises(fl.SourceError, match=r"shard.00001.mds has \d+ bytes, but index.json says"):
        sources.MDS(folder)
    (folder / "index.json").write_text('{"chunks": []}')
    with pytest.raises(fl.SourceError, match="no index of MDS shards"):
        sources.MDS(folder)
