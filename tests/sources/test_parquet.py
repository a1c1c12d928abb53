import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import Parquet
from tests.sources import checks
from tests.sources.http_server import serve
from tests.sources.test_arrow_rows import TABLE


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
