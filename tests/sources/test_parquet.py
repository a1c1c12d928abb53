import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import Parquet
from tests.sources import checks
from tests.sources.arrow.test_rows import TABLE
from tests.sources.http_server import serve


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_values_are_those_that_pyarrow_reads(tmp_path, compression):
    path = tmp_path / "part-0.PARQUET"
    pq.write_table(TABLE.drop_columns("fixed"), path, row_group_size=5, compression=compression)
    checks.assert_every_way_reads(Parquet(tmp_path), pq.ParquetFile(path).read().to_pylist())
    assert Parquet(path)[0]["tokens"].dtype == np.uint16


def test_partition_folders_give_their_columns_back(tmp_path):
    rows = [
        {"x": 0, "year": -5, "place": "7"},
        {"x": 1, "year": 2020, "place": "a/b c"},
        {"x": 2, "year": None, "place": "7"},
    ]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, ["year", "place"])
    checks.assert_every_way_reads(Parquet(tmp_path), rows)
    assert list(Parquet(tmp_path, ["year"])) == [{"year": row["year"]} for row in rows]
    assert list(Parquet(tmp_path / "year=2020")) == [{"x": 1, "place": "a/b c"}]


def test_a_failed_checksum_names_its_row_group_and_spares_the_others(tmp_path):
    path, table = tmp_path / "a.parquet", pa.table({"x": ["one", "two", "three", "four"]})
    options = {"compression": "none", "write_statistics": False, "write_page_checksum": True}
    pq.write_table(table, path, row_group_size=2, **options)
    path.write_bytes(path.read_bytes().replace(b"three", b"tHree"))
    source = Parquet(path)
    assert source[1] == {"x": "two"}
    with pytest.raises(SourceError, match=r"a\.parquet .* row group 1 \(rows 2 to 3\)") as caught:
        source[3]
    assert not checks.is_outage(caught.value)


def test_text_that_is_not_utf8_names_its_row(tmp_path):
    path, text = tmp_path / "a.parquet", pa.array([b"a", b"b", b"c", b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"x": text}), path, row_group_size=2)
    block = checks.shipped(Parquet(path).read_block(2, 4))
    assert block[0] == {"x": "c"}
    with pytest.raises(SourceError, match=r"a\.parquet .* row 3"):
        block[1]


def test_a_remote_row_group_costs_one_request_for_only_the_wanted_columns(tmp_path):
    rng = np.random.default_rng(0)
    points = [{"x": n, "y": [n]} for n in range(8)]
    table = pa.table({"id": range(8), "point": points, "image": [rng.bytes(10**5) for _ in points]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4)
    with serve(tmp_path) as server:
        source = Parquet(f"{server.url}/a.parquet", ["id", "point"])
        source.read_block(0, 4)
        server.requests.clear()
        assert checks.plain(source.read_block(4, 8)[1]) == {"id": 5, "point": points[5]}
    [(_, _, wanted)] = server.requests
    first, last = map(int, wanted.removeprefix("bytes=").split("-"))
    assert last - first < 2000


def test_a_footer_whose_total_is_zero_goes_by_its_row_groups(tmp_path):
    pq.write_table(pa.table({"x": range(55)}), path := tmp_path / "a.parquet")
    data = path.read_bytes()
    total = data.index(b"\x16\x6e\x19", len(data) - 8 - int.from_bytes(data[-8:-4], "little"))
    path.write_bytes(data[: total + 1] + b"\0" + data[total + 2 :])
    assert pq.read_metadata(path).num_rows == 0
    assert [row["x"] for row in Parquet(path)] == list(range(55))


@pytest.mark.parametrize(
    "refusal",
    [
        None,
        pa.ArrowNotImplementedError("Nested data conversions not implemented for chunked array"),
        pa.ArrowInvalid("offset overflow while concatenating arrays"),
    ],
)
def test_a_row_group_too_large_for_one_array_is_read_in_parts(tmp_path, monkeypatch, refusal):
    """The footer shows its size, or else pyarrow refuses it. A real one would need over 2 GiB."""

    def read_whole(*arguments, **options):
        raise refusal or AssertionError("The footer's size was ignored.")

    monkeypatch.setattr(pq.ParquetFile, "read_row_group", read_whole)
    monkeypatch.setattr(
        "functional_loader.sources.parquet._BYTES_AT_ONCE", 2**30 if refusal else 100
    )
    rows = [{"a": {"b": str(n)}} for n in range(90)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=60)
    checks.assert_every_way_reads(Parquet(path), rows)


def test_what_pyarrow_cannot_read_is_not_called_corrupt(tmp_path):
    (path := tmp_path / "a.parquet").write_bytes(b"PARE" + bytes(20) + b"\4\0\0\0PARE")
    with pytest.raises(SourceError, match=r"a footer that pyarrow cannot read: .*ncrypt"):
        Parquet(path)


def test_partitions_that_differ_only_by_zeros_stay_apart(tmp_path):
    for folder in ("m=01/id=007", "m=02/id=7"):
        (tmp_path / folder).mkdir(parents=True)
        pq.write_table(pa.table({"x": [0]}), tmp_path / folder / "a.parquet")
    assert [(row["m"], row["id"]) for row in Parquet(tmp_path)] == [(1, "007"), (2, "7")]
    assert Parquet(tmp_path / "m=01")[0]["id"] == "007"


def test_nanoseconds_are_kept_without_pandas(tmp_path):
    types = {"at": pa.timestamp("ns", "Europe/Paris"), "for": pa.duration("ns")}
    columns = {name: pa.array([1001, None], kind) for name, kind in types.items()}
    columns["in"] = pa.array([[1001], []], pa.list_(pa.timestamp("ns")))
    columns["whole"] = pa.array([1000, 0], pa.timestamp("ns"))
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    code = """
class Hide:
    def find_spec(self, name, *rest):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, Hide())
import datetime, numpy as np, functional_loader as fl
from functional_loader.sources import Parquet
at, whole = np.datetime64(1001, "ns"), datetime.datetime(1970, 1, 1, microsecond=1)
rows = Parquet(value)
assert rows[0] == {"at": at, "for": np.timedelta64(1001, "ns"), "in": [at], "whole": whole}
assert rows[1]["at"] is None
pipeline = fl.source(Parquet(value, ["at"]))[[0, 0]].batch(2)
assert list(pipeline.step(pipeline.init())[0]["at"]) == [at, at]
"""
    checks.in_fresh_process(code, path)


def test_a_corrupt_column_in_a_remote_footer_is_an_error_that_names_the_file(tmp_path):
    table, path = pa.table({"list": [[1, None], None, [2]]}), tmp_path / "a.parquet"
    pq.write_table(table, path, store_schema=False)
    sound, errors = path.read_bytes(), 0
    with serve(tmp_path) as server:
        for at in range(len(sound) - 8 - pq.read_metadata(path).serialized_size, len(sound) - 8):
            (tmp_path / f"{at}.parquet").write_bytes(sound[:at] + b"\x00" + sound[at + 1 :])
            try:
                list(Parquet(f"{server.url}/{at}.parquet"))
            except SourceError as error:
                assert f"{at}.parquet" in str(error)
                errors += 1
    assert errors > 20
