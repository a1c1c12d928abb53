"""The types of a table's numbers, and `fill` and `column`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader import sources
from tests.sources.checks import plain, records_of, shipped

NARROW = pa.table(
    {
        "f": pa.array([0.1, 2, 3], "float32"),
        "i": pa.array([-1, 2, 3], "int8"),
        "u": pa.array([1, 2, 2**63 + 1], "uint64"),
        "s": pa.array([{"x": 1}] * 3, pa.struct({"x": pa.int16()})),
    }
)
GAPS = pa.table(
    {"n": [1, 2, None], "text": ["a", None, "c"], "list": [None, [1], [2]], "none": [None] * 3}
)


def parquet(folder, table, **options):
    pq.write_table(table, folder / "a.parquet", row_group_size=2)
    return sources.Parquet(folder / "a.parquet", **options)


def arrow(folder, table, **options):
    with pa.ipc.new_file(folder / "a.arrow", table.schema) as writer:
        writer.write_table(table, 2)
    return sources.Arrow(folder / "a.arrow", **options)


def in_memory(folder, table, **options):
    return sources.ArrowTable(pa.Table.from_batches(table.to_batches(2)), **options)


either = pytest.mark.parametrize("opened", [parquet, arrow, in_memory])


def batch_of(source):
    pipeline = fl.source(shipped(source)).batch(3)
    return pipeline.step(pipeline.init())[0]


@either
def test_stored_types_keep_narrow_and_unsigned_numbers(tmp_path, opened):
    batch = batch_of(opened(tmp_path, NARROW, stored_types=True))
    assert [batch[name].dtype for name in "fiu"] == ["float32", "int8", "uint64"]
    assert (batch["s"]["x"].dtype, batch["u"][2]) == ("int16", 2**63 + 1)


@either
def test_floats_and_uint64_keep_their_type_by_default(tmp_path, opened):
    source = opened(tmp_path, NARROW)
    for batch in (batch_of(source), batch_of(list(source))):
        assert [batch[name].dtype for name in "fiu"] == ["float32", "int64", "uint64"]
        assert batch["u"].tolist() == [1, 2, 2**63 + 1]


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        ("float32", "float64", "float64"),
        ("int64", "float32", "float64"),
        ("uint64", "int8", "int64"),
        ("uint8", "uint64", "uint64"),
    ],
)
def test_a_column_has_one_type_where_the_files_differ(tmp_path, first, second, common):
    pq.write_table(pa.table({"x": pa.array([1, 2], first)}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": pa.array([3], second)}), tmp_path / "b.parquet")
    batch = batch_of(sources.Parquet(tmp_path))
    np.testing.assert_array_equal(batch["x"], np.array([1, 2, 3], common), strict=True)


@either
def test_fill_replaces_nulls(tmp_path, opened):
    source = opened(tmp_path, GAPS, fill={"n": -1.0, "text": "", "list": [0], "none": 0.5})
    expected = {"n": [1, 2, -1], "text": ["a", "", "c"], "list": [[0], [1], [2]], "none": [0.5] * 3}
    assert plain(batch_of(source)) == expected
    assert records_of(opened(tmp_path, GAPS, fill={"n": None})) == GAPS.to_pylist()


@either
@pytest.mark.parametrize("fill", [{"n": 0.5}, {"n": "0"}, {"text": 0}, {"m": 0}, 0], ids=str)
def test_a_fill_that_does_not_fit_is_refused_on_opening(tmp_path, opened, fill):
    with pytest.raises(fl.PipelineError, match="fill "):
        opened(tmp_path, GAPS, fill=fill)


@pytest.mark.parametrize("opened", [parquet, arrow])
def test_a_column_is_read_alone_and_chooses_rows(tmp_path, opened):
    source = opened(tmp_path, GAPS, columns=["text"])
    assert (source.column("n").tolist(), source.column("n").dtype) == ([1, 2, None], object)
    assert source[2] == {"text": "c"}
    source = opened(tmp_path, GAPS, columns=["n", "text"], fill={"n": 7})
    np.testing.assert_array_equal(source.column("n"), np.array([1, 2, 7]), strict=True)
    pipeline = fl.source(source)[(source.column("n") > 1) & (source.column("text") == "c")].batch(3)
    assert plain(pipeline.step(pipeline.init())[0]) == {"n": [7], "text": ["c"]}
    with pytest.raises(fl.SourceError, match="has no column 'm'"):
        source.column("m")
    with pytest.raises(fl.PipelineError, match="single values, but 'list'"):
        source.column("list")


def test_a_table_in_memory_gives_its_columns_and_names_a_missing_one():
    source = sources.ArrowTable(GAPS, ["text", "n"], fill={"n": 0})
    assert source.column("n").tolist() == [1, 2, 0] and list(source[0]) == ["text", "n"]
    with pytest.raises(fl.PipelineError, match="no column 'm', only"):
        sources.ArrowTable(GAPS, ["m"])
