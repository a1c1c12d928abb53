import json
import pickle
import shutil

import numpy as np
import pytest
import tensorstore as ts

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import TensorStore
from functional_loader.sources.tensorstore import specs
from functional_loader.sources.tensorstore.chunk_files import local_spec
from tests.sources import checks
from tests.sources.http_server import serve

DATA = np.arange(1, 1 + 23 * 6, dtype=np.uint16).reshape(23, 6)
FORMATS = {
    "zarr2": {"driver": "zarr"},
    "zarr3": {
        "driver": "zarr3",
        "schema": {"codec": {"driver": "zarr3", "codecs": [{"name": "zstd"}]}},
    },
    "sharded": {"driver": "zarr3"},
    "n5": {"driver": "n5"},
}


def write(where, kind="zarr3", data=DATA, **options):
    kvstore = where if isinstance(where, str) else {"driver": "file", "path": str(where)}
    store = ts.open(
        {**FORMATS[kind], "kvstore": kvstore},
        create=True,
        dtype=data.dtype,
        shape=data.shape,
        chunk_layout=ts.ChunkLayout(
            read_chunk_shape=[4, 3][: data.ndim],
            write_chunk_shape=[8, 6] if kind == "sharded" else [4, 3][: data.ndim],
        ),
        **options,
    ).result()
    store.write(data).result()
    return store


@pytest.mark.parametrize("kind", FORMATS)
def test_records_are_the_slices_and_blocks_are_the_inner_chunks(tmp_path, kind):
    write(tmp_path, kind)
    source = TensorStore(tmp_path)
    checks.assert_every_way_reads(source, DATA.tolist())
    assert (source.blocks, source[0].dtype, source.remote) == (4, np.uint16, False)


def test_every_way_to_name_an_array_gives_the_same_source(tmp_path, monkeypatch):
    folder = tmp_path / "a b.zarr"
    store = write(folder)
    monkeypatch.chdir(tmp_path)
    relative = {"driver": "zarr3", "kvstore": {"driver": "file", "path": "a b.zarr"}}
    names = ["a b.zarr/", folder.as_uri(), store, store.spec(), relative, ts.open(store.spec())]
    sources = [TensorStore(name) for name in names]
    monkeypatch.chdir("/")
    for source in sources:
        assert (
            checks.records_of(source) == checks.records_of(checks.shipped(source)) == DATA.tolist()
        )
        assert source.record_name(3) == "a b.zarr[3]"


def test_a_spec_that_creates_an_array_is_only_read(tmp_path):
    spec = write(tmp_path).spec().to_json() | {"create": True, "delete_existing": True}
    assert checks.records_of(TensorStore(spec)) == DATA.tolist()
    assert checks.records_of(TensorStore(ts.Spec(spec))) == DATA.tolist()


@pytest.mark.parametrize("axis", [1, -1, "time"])
def test_another_axis_counts_the_records(tmp_path, axis):
    write(tmp_path, domain=ts.IndexDomain(labels=["place", "time"]))
    source = TensorStore(tmp_path, axis=axis)
    checks.assert_every_way_reads(source, DATA.T.tolist())
    assert source.blocks == 3


def test_a_flat_array_gives_numbers(tmp_path):
    source = TensorStore(write(tmp_path, data=DATA[:, 0]))
    assert [type(source[0]), list(source)] == [np.uint16, DATA[:, 0].tolist()]


@pytest.mark.parametrize(
    ("view", "blocks"),
    [(np.s_[6:17, 1:], [2, 4, 4, 1]), (np.s_[5:7], [2]), (np.s_[::-1], [3, 4, 4, 4, 4, 4])],
)
def test_the_blocks_of_a_view_follow_the_stored_chunks(tmp_path, view, blocks):
    source = TensorStore(write(tmp_path)[view])
    checks.assert_every_way_reads(source, DATA[view].tolist())
    assert checks.block_sizes(source) == blocks


@pytest.mark.parametrize(
    "make",
    [
        lambda _: ts.array(DATA),
        lambda _: write("memory://"),
        lambda _: write("memory://").astype("int32"),
        lambda _: ts.concat([write("memory://")[:9], ts.array(DATA[9:])], axis=0),
        lambda path: ts.concat([write(path)[:9], ts.array(DATA[9:])], axis=0),
        lambda _: ts.virtual_chunked(
            lambda domain, out, _: np.copyto(out, DATA[domain.index_exp]),
            dtype="uint16",
            shape=[23, 6],
        ),
    ],
)
def test_stores_in_memory_and_joined_stores_reach_workers(tmp_path, make):
    checks.assert_every_way_reads(TensorStore(make(tmp_path)), DATA.tolist())


def test_a_transaction_is_read_here_and_refused_to_workers(tmp_path):
    store = write(tmp_path).with_transaction(ts.Transaction())
    store[0] = 9
    source = TensorStore(store)
    assert source[0].tolist() == [9] * 6
    with pytest.raises(PipelineError, match="transaction"):
        pickle.dumps(source)


def test_a_worker_keeps_to_its_threads_and_to_the_length_at_opening(tmp_path):
    store = write(tmp_path)
    source = TensorStore(store)
    store.resize(exclusive_max=[40, None]).result()
    code = """
print(len(value), value[-1].tolist())
print(value._store.spec(retain_context=True).to_json()["context"]["data_copy_concurrency"])
"""
    said = checks.in_fresh_process(code, source, OMP_NUM_THREADS="1")
    assert said == f"23 {DATA[-1].tolist()}\n{{'limit': 1}}"


def test_identity_is_pinned_and_follows_the_bounds_but_not_the_place(tmp_path):
    store = write(tmp_path / "a")
    assert TensorStore(store).identity == TensorStore(write(tmp_path / "b", "n5")).identity
    assert TensorStore(store).identity == "7b46864de34c22a6"
    others = [TensorStore(store, axis=1), TensorStore(store[:5]), TensorStore(store[5:10])]
    assert len({source.identity for source in [TensorStore(store), *others]}) == 4


def test_a_corrupt_chunk_is_named_and_spares_the_others(tmp_path):
    write(tmp_path)
    chunk = tmp_path / "c" / "1" / "0"
    chunk.write_bytes(chunk.read_bytes()[:-5])
    source = TensorStore(tmp_path)
    with pytest.raises(SourceError, match=r"records 4 to 7 of .*c/1/0") as caught:
        source.read_block(4, 8)
    assert not checks.is_outage(caught.value)
    assert source[8].tolist() == DATA[8].tolist()


def test_an_absent_chunk_is_the_fill_value_unless_the_spec_forbids_it(tmp_path):
    spec = write(tmp_path).spec().to_json()
    (tmp_path / "c" / "0" / "0").unlink()
    assert TensorStore(tmp_path)[0].tolist() == [0, 0, 0, 4, 5, 6]
    with pytest.raises(SourceError, match="record 0"):
        checks.shipped(TensorStore(spec | {"fill_missing_data_reads": False}))[0]


def test_an_array_that_vanishes_does_not_read_as_zeros(tmp_path):
    source = TensorStore(write(tmp_path / "a"))
    worker = checks.shipped(source)
    shutil.rmtree(tmp_path / "a")
    for reader in (source, worker):
        with pytest.raises(SourceError, match="does not exist") as caught:
            reader[0]
        assert checks.is_outage(caught.value)


def test_what_is_not_an_array_is_explained(tmp_path):
    with pytest.raises(SourceError, match="nothing does not exist"):
        TensorStore(tmp_path / "nothing")
    with pytest.raises(SourceError, match="not a zarr or N5 array"):
        TensorStore(tmp_path)
    write(tmp_path / "wind")
    (tmp_path / "zarr.json").write_text('{"zarr_format": 3, "node_type": "group"}')
    with pytest.raises(SourceError, match=r"is a group.*'wind'"):
        TensorStore(tmp_path)
    (tmp_path / "wind" / "zarr.json").write_text('{"shape": [23,')
    with pytest.raises(SourceError, match=r"wind/zarr\.json"):
        TensorStore(tmp_path / "wind")
    with pytest.raises(PipelineError, match="not ndarray"):
        TensorStore(DATA)
    with pytest.raises(PipelineError, match=r"no axis 2 in an array of shape \(23, 6\)"):
        TensorStore(ts.array(DATA), axis=2)
    with pytest.raises(IndexError):
        TensorStore(ts.array(DATA)).__getitems__([0, 23])


def test_a_remote_batch_fetches_each_chunk_once_and_retries(tmp_path):
    write(tmp_path / "a.zarr")
    with serve(tmp_path) as server:
        source = TensorStore(f"{server.url}/a.zarr")
        server.requests.clear()
        assert source.__getitems__([9, 1, 8, 2, 9]).tolist() == DATA[[9, 1, 8, 2, 9]].tolist()
        paths = sorted(path for _, path, _ in server.requests)
        assert paths == [f"/a.zarr/c/{row}/{column}" for row in (0, 2) for column in (0, 1)]
        server.faults += [503, "cut"]
        assert source.remote and checks.shipped(source)[20].tolist() == DATA[20].tolist()


def test_a_signature_reaches_the_server_and_no_message(tmp_path):
    write(tmp_path / "a.zarr")
    with serve(tmp_path) as server:
        server.query = "signature=SECRET"
        source = TensorStore(f"{server.url}/a.zarr?signature=SECRET")
        assert source[0].tolist() == DATA[0].tolist()
        (tmp_path / "a.zarr" / "c" / "1" / "0").write_bytes(b"junk")
        with pytest.raises(SourceError, match="c/1/0") as corrupt:
            source[4]
        server.query = "signature=renewed"
        with pytest.raises(SourceError, match="403") as refused:
            source[8]
    said = checks.everything_said(corrupt.value) + checks.everything_said(refused.value)
    assert "SECRET" not in said + repr(source) + source.record_name(0)
    assert checks.is_outage(refused.value) and not checks.is_outage(corrupt.value)


@pytest.mark.parametrize("kind", FORMATS)
def test_an_array_removed_from_a_server_or_its_folder_does_not_read_as_zeros(tmp_path, kind):
    write(tmp_path / "a", kind, np.concatenate([0 * DATA[:4], DATA]))
    with serve(tmp_path) as server:
        sources = [TensorStore(f"{server.url}/a"), TensorStore(tmp_path / "a")]
        assert [source[0].tolist() for source in sources] == [[0] * 6] * 2
        shutil.rmtree(tmp_path / "a")
        (tmp_path / "a").mkdir()
        for source in sources:
            with pytest.raises(SourceError, match="does not exist any more") as caught:
                source[9]
            assert checks.is_outage(caught.value)


def test_zarr_2_opens_where_absent_keys_are_forbidden(tmp_path):
    write(tmp_path / "a", "zarr2")
    with serve(tmp_path) as server:
        server.absent = 403
        assert TensorStore(f"{server.url}/a")[0].tolist() == DATA[0].tolist()
        with pytest.raises(SourceError, match="403"):
            TensorStore(f"{server.url}/b")


def as_xarray(folder, version, data, attributes, fill=None):
    """An array of the dimensions place and time, with its attributes where xarray puts them."""
    names = ["place", "time"]
    if version == 2:
        spec = {"driver": "zarr", "metadata": {"dtype": data.dtype.str, "fill_value": fill}}
    else:
        attributes = attributes | ({} if fill is None else {"_FillValue": fill})
        spec = {"driver": "zarr3", "metadata": {"attributes": attributes, "dimension_names": names}}
    spec["kvstore"] = {"driver": "file", "path": str(folder)}
    store = ts.open(spec, create=True, dtype=data.dtype, shape=data.shape).result()
    store.write(data).result()
    if version == 2:
        (folder / ".zattrs").write_text(json.dumps(attributes | {"_ARRAY_DIMENSIONS": names}))
    return store


@pytest.mark.parametrize(
    ("version", "stored", "attributes", "fill", "values"),
    [
        (2, np.int16([30, -9]), {"scale_factor": 0.25, "add_offset": 273}, -9, [280.5, np.nan]),
        (3, np.int16([30, -9]), {"scale_factor": 0.25, "add_offset": 273}, -9, [280.5, np.nan]),
        (3, np.float64([1, -9999]), {}, "AAAAAICHw8A=", [1, np.nan]),
        (2, np.float32([1, 1e20]), {"missing_value": 1e20}, "NaN", [1, np.nan]),
        (2, np.int8([-2, -1]), {"_Unsigned": "true"}, -1, [254, np.nan]),
    ],
)
def test_packed_values_are_unpacked_or_refused(tmp_path, version, stored, attributes, fill, values):
    store = as_xarray(tmp_path, version, stored[None], attributes, fill)
    for given in (tmp_path, store, ts.concat([store, store], 0)):
        if stored.dtype.kind == "f":
            np.testing.assert_array_equal(TensorStore(given)[0], values)
        else:
            with pytest.raises(PipelineError, match=f"{next(iter(attributes))}.*unpack=False"):
                TensorStore(given)
        unpacked, as_stored = TensorStore(given, unpack=True), TensorStore(given, unpack=False)
        np.testing.assert_array_equal(checks.shipped(unpacked)[0], values)
        assert as_stored[0].tolist() == stored.tolist()
        assert as_stored.identity == unpacked.identity


def test_attributes_that_leave_the_values_in_doubt_are_refused(tmp_path):
    zeros = as_xarray(tmp_path / "a", 2, np.float32([[0, 1]]), {}, fill=0)
    scaled = as_xarray(tmp_path / "b", 2, np.float32([[0, 1]]), {"scale_factor": 2})
    as_xarray(tmp_path / "c", 2, np.float32([[0, 1]]), {})
    (tmp_path / "c" / ".zattrs").write_text('{"scale_fa')
    for given in (zeros, ts.concat([zeros, scaled], 0), tmp_path / "c"):
        with pytest.raises((PipelineError, SourceError), match="unpack=False"):
            TensorStore(given)
        assert TensorStore(given, unpack=False)[0].tolist() == [0, 1]


@pytest.mark.parametrize(("version", "nan"), [(2, "NaN"), (3, "AAAAAAAA+H8=")])
def test_xarrays_dimensions_name_the_axis_and_plain_values_are_kept(tmp_path, version, nan):
    store = as_xarray(tmp_path, version, DATA.astype(float), {"scale_factor": 1.0}, nan)
    for given in (tmp_path, store.T):
        assert checks.records_of(TensorStore(given, axis="time")) == DATA.T.tolist()
    assert checks.records_of(TensorStore(store[2], axis="time")) == DATA[2].tolist()


VIEWS = [
    lambda store: store,
    lambda store: store[::-1][::-1].astype("int32"),
    lambda store: store[list(range(23))],
    lambda store: ts.concat([store[:6], store[6:]], 0),
    lambda store: ts.downsample(store, [1, 2], "mean"),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_chunk_written_during_the_run_is_an_error_and_spares_the_others(tmp_path, kind, view):
    store = write(tmp_path, kind)
    source = TensorStore(view(store))
    before = source[0].tolist()
    store[9, 5] = 0
    for reader in (source, checks.shipped(source)):
        with pytest.raises(SourceError, match="has changed since") as caught:
            reader.__getitems__([0, 10])
        assert checks.is_outage(caught.value) and reader[0].tolist() == before
    assert TensorStore(store)[9][5] == 0


def test_a_chunk_deleted_during_the_run_is_an_error_and_a_chmod_is_none(tmp_path):
    write(tmp_path)
    source = TensorStore(tmp_path)
    source[0]
    (tmp_path / "c" / "0" / "0").chmod(0o600)
    (tmp_path / "c" / "1" / "0").unlink()
    assert source[0].tolist() == DATA[0].tolist()
    with pytest.raises(SourceError, match="added or removed"):
        source[4]


def test_an_older_chunk_that_is_moved_into_place_is_an_error(tmp_path):
    write(tmp_path)
    source = TensorStore(tmp_path)
    source[0]
    (tmp_path / "c" / "1" / "0").replace(tmp_path / "c" / "0" / "0")
    with pytest.raises(SourceError, match="has changed since"):
        source[0]


def test_another_machine_may_have_a_newer_copy_of_the_chunks(tmp_path, monkeypatch):
    write(tmp_path)
    source = TensorStore(tmp_path)
    source[0]
    (tmp_path / "c" / "0" / "0").touch()
    monkeypatch.setattr("socket.gethostname", lambda: "another node")
    assert checks.shipped(source)[0].tolist() == DATA[0].tolist()


@pytest.mark.parametrize("dtype", ["|S3", "|V3"])
def test_byte_strings_are_refused_and_never_empty(tmp_path, dtype):
    kvstore, metadata = {"driver": "file", "path": str(tmp_path)}, {"dtype": dtype, "shape": [2]}
    ts.open({"driver": "zarr", "kvstore": kvstore, "metadata": metadata}, create=True).result()
    with pytest.raises(SourceError, match="holds byte strings"):
        TensorStore(tmp_path)


@pytest.mark.parametrize(("word", "is_public"), [("true", True), ("Yes", True), ("no", False)])
def test_a_bucket_is_public_by_the_same_words_as_for_other_readers(word, is_public, monkeypatch):
    monkeypatch.setenv("AWS_SKIP_SIGNATURE", word)
    spec = specs._kvstore("s3://bucket/array")  # It makes no request.
    assert (spec.get("aws_credentials") == {"type": "anonymous"}) == is_public


def test_a_view_of_two_rows_checks_only_the_chunk_of_the_row_that_is_read(tmp_path):
    store = write(tmp_path)
    source = TensorStore(store[[0, 9]])
    source[0]
    store[9, 5] = 0
    assert source[0].tolist() == DATA[0].tolist()
    with pytest.raises(SourceError, match="has changed since"):
        source[1]


def test_only_a_store_with_local_files_is_checked_for_changes(tmp_path):
    assert local_spec(write("memory://")) is None
    assert local_spec(write(tmp_path))["kvstore"]["path"] == str(tmp_path)
