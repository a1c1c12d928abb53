import datetime
import decimal
import pickle

import numpy as np
import pyarrow as pa
import pytest

from functional_loader.errors import PipelineError
from functional_loader.sources.arrow.rows import ArrowRows
from functional_loader.sources.arrow.values import Values
from tests.sources import checks

SPEECH = pa.struct({"wave": pa.list_(pa.float32()), "rate": pa.int32()})
COLUMNS = {
    "int": pa.array([1, None, -3], pa.int8()),
    "big": pa.array([2**64 - 1, 0, 1], pa.uint64()),
    "float": pa.array([0.1, 2.0, None], pa.float32()),
    "bool": pa.array([True, None, False]),
    "text": pa.array(["é", None, ""]),
    "bytes": pa.array([b"\0", b"", None], pa.large_binary()),
    "null": pa.nulls(3),
    "time": pa.array([datetime.datetime(2020, 1, 2), None, datetime.datetime(1960, 3, 4)]),
    "decimal": pa.array([decimal.Decimal("1.5"), None, decimal.Decimal("2.5")]),
    "category": pa.array(["a", "b", "a"]).dictionary_encode(),
    "map": pa.array([[("k", 1)], [], None], pa.map_(pa.string(), pa.int32())),
    "tokens": pa.array([[1, 2], [], None], pa.large_list(pa.uint16())),
    "holes": pa.array([[1, None], [2, 3], [None]]),
    "flags": pa.array([[True], [False, True], []]),
    "words": pa.array([["a"], [], ["b", None]]),
    "fixed": pa.array([[1, 2], None, [5, 6]], pa.list_(pa.int32(), 2)),
    "boxes": pa.array([[[1, 2]], [], [[3, 4], [5, 6]]], pa.list_(pa.list_(pa.int16(), 2))),
    "nested": pa.array([[[1, 2], [3, 4]], [[1], [2, 3]], [None, [4]]]),
    "speech": pa.array([{"wave": [0.5], "rate": 8}, None, {"wave": None, "rate": 1}], SPEECH),
    "turns": pa.array([[{"role": "user"}], [], [{"role": None}]]),
}
TABLE = pa.concat_tables([pa.table(COLUMNS)] * 7)


@pytest.mark.parametrize(
    "table",
    [TABLE, TABLE.slice(2, 14), TABLE.combine_chunks().slice(10), pa.record_batch(COLUMNS)],
)
def test_values_are_those_that_pyarrow_reads(table):
    checks.assert_every_way_reads(ArrowRows(table), table.to_pylist())


def test_lists_of_numbers_are_arrays_of_their_own_dtype():
    first, second, _ = ArrowRows(pa.table(COLUMNS))
    arrays = {k: (v.dtype.name, v.shape) for k, v in first.items() if isinstance(v, np.ndarray)}
    assert arrays == {
        "tokens": ("uint16", (2,)),
        "flags": ("bool", (1,)),
        "fixed": ("int32", (2,)),
        "boxes": ("int16", (1, 2)),
        "nested": ("int64", (2, 2)),
    }
    assert first["speech"]["wave"].dtype == np.float32
    assert (second["tokens"].dtype, second["boxes"].shape) == (np.uint16, (0, 2))
    assert [row.shape for row in second["nested"]] == [(1,), (2,)]
    assert [type(first[name]) for name in ("int", "float", "bool")] == [int, np.float32, bool]


@pytest.mark.parametrize("axes", [None, [2, 0, 1]])
def test_a_tensor_column_has_its_logical_shape(axes):
    stored = np.arange(48, dtype=np.int8).reshape(2, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int8(), [2, 3, 4], permutation=axes)
    column = kind.wrap_array(pa.array(stored.reshape(2, 24).tolist(), kind.storage_type))
    expected = [{"x": row.transpose(axes or [0, 1, 2]).tolist()} for row in stored]
    checks.assert_every_way_reads(ArrowRows(pa.table({"x": column})), expected)


def test_another_librarys_type_is_its_storage_in_every_process():
    class Scaled(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.list_(pa.int8()), "tests.scaled")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage_type, serialized):
            return cls()

    rows = ArrowRows(pa.table({"x": Scaled().wrap_array(pa.array([[1, 2]], pa.list_(pa.int8())))}))
    assert checks.in_fresh_process("print(value[0])", rows) == str(rows[0])
    assert rows[0]["x"].dtype == np.int8


STAMPS = np.arange(300) * 86_399 * 3 - 10**6
WORDS = [["é", "", "a b"][: n % 4] for n in range(300)]


@pytest.mark.parametrize(
    "column",
    [
        *(pa.array(STAMPS, pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
        *(pa.array(STAMPS, pa.timestamp(unit, "Europe/Paris")) for unit in ("s", "ns")),
        pa.array(STAMPS, pa.timestamp("us", "-03:30")),
        pa.array(range(-150, 150), pa.date32()),
        pa.array(WORDS),
        pa.array(WORDS, pa.large_list(pa.large_string())),
        pa.array([[*words, "zero\0byte"] for words in WORDS]),
    ],
    ids=lambda column: str(column.type),
)
def test_times_and_lists_of_text_are_read_as_whole_columns(column, monkeypatch):
    rows, order = ArrowRows(pa.table({"x": column.slice(1)})), np.arange(299)[::-1]
    expected = column.to_pylist()[:0:-1]
    monkeypatch.delattr(Values, "getter")  # It reads values one by one.
    assert repr(rows.read_columns(order)["x"]) == repr(expected)


def test_editing_a_record_changes_nothing_else():
    rows = checks.shipped(ArrowRows(TABLE))
    rows[0]["tokens"][:] = 0
    assert rows[0]["tokens"].tolist() == [1, 2]


def test_a_pickled_slice_holds_only_its_own_rows_and_those_out_of_band():
    table = pa.table({"x": [[n] * 100 for n in range(1000)], "text": ["a" * 100] * 1000})
    buffers = []
    data = pickle.dumps(ArrowRows(table.slice(500, 10)), 5, buffer_callback=buffers.append)
    assert len(data) < 500 and 9_000 < sum(len(buffer.raw()) for buffer in buffers) < 11_000


def test_reading_imports_no_other_heavy_library():
    rows = ArrowRows(TABLE.drop_columns("time"))
    code = "list(value); print({'pandas', 'pyarrow.compute'} & set(sys.modules))"
    assert checks.in_fresh_process(code, rows) == "set()"


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(PipelineError, match="'x'"):
        ArrowRows(pa.table([[1], [2]], names=["x", "x"]))
