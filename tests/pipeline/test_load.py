"""Batches that are taken by columns, against the same pipeline with a map that forces rows."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.caching import read
from functional_loader.caching.format import decode
from functional_loader.sources.arrow.packed_rows import PackedRows
from functional_loader.sources.arrow.rows import ArrowRows
from tests.sources.checks import shipped

SIZE = 192
NUMBERS = ["int8", "uint16", "int64", "uint64", "float16", "float32", "float64", "bool"]


def numbers(rng, dtype, *shape):
    return (rng.random(shape) * 200 * (rng.random(shape) < 0.8)).astype(np.int64).astype(dtype)


def lists(rng, dtype, lengths):
    return pa.array([numbers(rng, dtype, n) for n in lengths], pa.list_(pa.from_numpy_dtype(dtype)))


def words(rng, gaps=0.0):
    return [None if rng.random() < gaps else "é" * rng.integers(3) for _ in range(SIZE)]


def rarely(rng, usual, odd):
    values = [usual] * SIZE
    values[rng.integers(SIZE)] = odd
    return values


def tensors(rng, dtype):
    kind = pa.fixed_shape_tensor(pa.from_numpy_dtype(dtype), [2, 3], permutation=[1, 0])
    flat = pa.FixedSizeListArray.from_arrays(numbers(rng, dtype, SIZE * 6), 6)
    return pa.ExtensionArray.from_storage(kind, flat)


COLUMNS = {
    "number": lambda rng, dtype: numbers(rng, dtype, SIZE),
    "text": lambda rng, _: words(rng),
    "text with nulls": lambda rng, _: pa.array(words(rng, 0.2), pa.large_string()),
    "bytes": lambda rng, _: [rng.bytes(rng.integers(3)) for _ in range(SIZE)],
    "category": lambda rng, _: pa.array(words(rng, 0.02)).dictionary_encode(),
    "date": lambda rng, _: [datetime.date(2000 + n, 1, 1) for n in range(SIZE)],
    "even lists": lambda rng, dtype: lists(rng, dtype, [rng.integers(3)] * SIZE),
    "ragged": lambda rng, dtype: lists(rng, dtype, rng.integers(5, size=SIZE)),
    "fixed": lambda rng, dtype: pa.FixedSizeListArray.from_arrays(numbers(rng, dtype, SIZE * 3), 3),
    "tensor": tensors,
    "nested": lambda rng, _: [[[n, 1], [2, 3]] for n in range(SIZE)],
    "lists of text": lambda rng, _: [["a"] * rng.integers(1, 3) for _ in range(SIZE)],
    "struct": lambda rng, dtype: pa.StructArray.from_arrays(
        [numbers(rng, dtype, SIZE), lists(rng, dtype, [2] * SIZE)], ["x", "y"]
    ),
    "a null": lambda rng, _: rarely(rng, 1.5, None),
    "a null in a list": lambda rng, _: rarely(rng, [1, 2], [1, None]),
    "a null struct": lambda rng, _: rarely(rng, {"x": 1}, None),
    "a huge integer": lambda rng, _: pa.array(rarely(rng, 1, 2**63), pa.uint64()),
}


def cached(rng, table, path, stored_types, rows):
    kept = [field.name for field in table.schema if field.type != pa.date32()]
    records = list(ArrowRows(table.select(kept), stored_types=stored_types))
    fl.cache(fl.stream([records], iter), path, version="1", workers=0)
    source = sources.Cache(path)
    source._block = rows
    if rng.integers(2):  # As from a bucket.
        source.read_block = source._read_block
    return source


def stored(rng, table, path, stored_types):
    """The table as a source, in one of its forms and in blocks of some size."""
    form, rows = rng.integers(6), int(rng.choice([3, 50, 64, 100, SIZE]))
    if form > 3:
        return cached(rng, table, path, stored_types, rows)
    if form == 0:
        return ArrowRows(pa.Table.from_batches(table.to_batches(rows)), stored_types=stored_types)
    if form == 1:
        pq.write_table(table, path, row_group_size=rows)
        return sources.Parquet(path, stored_types=stored_types)
    options = pa.ipc.IpcWriteOptions(compression="zstd" if form == 2 else None)
    with pa.ipc.new_file(path, table.schema, options=options) as writer:
        writer.write_table(table, rows)
    return sources.Arrow(path, stored_types=stored_types)


def mixed(first, second):
    return fl.mix({"a": first, "b": second}, {"a": 2, "b": 1})


def generated(seed, folder):
    """Samples, and what turns them into a host's batches."""
    rng = np.random.default_rng(seed)
    names = rng.choice(list(COLUMNS), 3, replace=False).tolist()
    wide = {f"wide {n}": str(rng.choice(NUMBERS)) for n in range(rng.choice([0, 6]))}
    usual, stored_types = np.dtype(rng.choice(NUMBERS)), bool(rng.integers(2))

    def part(number):
        dtype = usual if rng.random() < 0.85 else np.dtype(rng.choice(NUMBERS))
        columns = {name: COLUMNS[name](rng, dtype) for name in rng.permutation(names)}
        table = pa.table(columns | {name: numbers(rng, own, SIZE) for name, own in wide.items()})
        return stored(rng, table, folder / f"{seed}-{number}", stored_types)

    def ordered(source):
        subset = [slice(None), slice(5, 170), rng.random(SIZE) < 0.8][rng.integers(3)]
        samples = fl.source(source)[subset]
        blocks = 2 if hasattr(source, "blocks") else None
        return [samples, samples.shuffle(), samples.shuffle(blocks=blocks)][rng.integers(3)]

    arrays = {"n": np.arange(SIZE, dtype=">i4"), "m": numbers(rng, usual, SIZE, 2)}
    samples = [
        lambda: ordered(part(0)),
        lambda: ordered({"row": part(0), "word": np.array(words(rng)), **arrays}),
        lambda: fl.zip({"a": fl.source(part(0)), "b": fl.source(arrays)[::-1]}).shuffle(),
        lambda: fl.concat([fl.source(part(0)), fl.source(part(1))[9:]]).shuffle(),
        lambda: mixed(ordered(part(0)), ordered(part(1))),
        lambda: mixed(mixed(ordered(part(0)), ordered(part(1))), ordered(part(2))),
    ][rng.integers(6)]()
    pads = [None, fl.PadToLongest(), fl.PadToLongest(1, multiple_of=4)]
    pads += [fl.PadToLongest({names[0]: -1}, fields=names[:2])]
    collate, remainder = pads[rng.integers(4)], str(rng.choice(["drop", "wrap", "pad"]))
    shard = [(0, 1), (1, 2)][rng.integers(2)]
    return samples, lambda own: own.batch(120, remainder, collate=collate).shard(*shard)


def exactly(value):
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes(), value.flags.writeable
    if isinstance(value, dict):
        return [(key, exactly(item)) for key, item in value.items()]
    return (type(value), [*map(exactly, value)]) if isinstance(value, list | tuple) else repr(value)


def outcomes(pipeline):
    """Each of four steps' batch, or its error."""
    for step in range(4):
        try:
            yield exactly(pipeline.step(pipeline.skip(pipeline.init(seed=5), step))[0])
        except fl.SampleError as error:
            yield str(error)


@pytest.fixture
def rows_made(monkeypatch):
    made, make = [], ArrowRows._row
    monkeypatch.setattr(ArrowRows, "_row", lambda *args: made.append(1) or make(*args))
    row = PackedRows.__getitem__
    monkeypatch.setattr(PackedRows, "__getitem__", lambda *args: made.append(1) or row(*args))
    monkeypatch.setattr(read, "decode", lambda data: made.append(1) or decode(data))
    return made


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_columns_give_the_bytes_and_the_errors_of_rows(tmp_path, rows_made):
    by_columns = errors = 0
    for seed in range(150):
        samples, batched = generated(seed, tmp_path)
        found = []
        for outcome in outcomes(batched(samples)):
            by_columns, errors = by_columns + (not rows_made), errors + isinstance(outcome, str)
            found.append(outcome)
            rows_made.clear()
        assert found == list(outcomes(batched(samples.map(lambda row: row)))), seed
        rows_made.clear()
    assert by_columns > 100 and errors > 50


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_no_row_is_made_and_the_batch_is_the_callers(tmp_path, rows_made, executor):
    table = pa.table(
        {"n": range(600), "list": [[n] * (n % 3) for n in range(600)], "t": ["a"] * 600}
    )
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=200)
    (tmp_path / "a.csv").write_text("n\n" + "1\n" * 90)
    rows = sources.Parquet(tmp_path / "a.parquet")
    parts = [fl.source(rows)[50:].shuffle(blocks=2), fl.concat([fl.source(table)] * 2).shuffle()]
    both = mixed(*parts).batch(400, collate=fl.PadToLongest()).shard(1, 2)
    for pipeline in (both, fl.source(sources.Csv(tmp_path / "a.csv")).batch(40, "wrap")):
        expected = list(outcomes(pipeline))
        for column in pipeline.step(pipeline.init(seed=5))[0].values():
            column[0] = 77
        with fl.Loader(pipeline, workers=1, executor=executor) as loader:
            steps = loader.iterate(pipeline.init(seed=5), steps=4)
            assert [exactly(batch) for batch, _ in steps] == expected == list(outcomes(pipeline))
    assert not rows_made


@pytest.mark.parametrize("stored_types", [False, True])
def test_a_wide_block_gives_the_rows_that_the_file_does(tmp_path, stored_types):
    rng = np.random.default_rng(0)
    columns = {"text": ["a"] * 9000, **{kind: numbers(rng, kind, 9000) for kind in NUMBERS}}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    source = sources.Parquet(tmp_path / "a.parquet", stored_types=stored_types)
    block = shipped(source.read_block(5, 9000))
    assert type(block) is PackedRows and len(block) == 8995
    for row in [*range(0, 8995, 97), 8994]:
        assert exactly(block[row]) == exactly(source[5 + row])


def test_rows_chosen_by_a_column_keep_their_blocks(tmp_path, rows_made, monkeypatch):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    rows = sources.Parquet(tmp_path / "a.parquet")
    n = rows.column("n")
    pipeline = fl.source(rows)[(n % 2 == 0) & (n >= 300)].shuffle(blocks=2).batch(50)
    decoded, decode = [], sources.Parquet._decode
    monkeypatch.setattr(sources.Parquet, "_decode", lambda *a: decoded.append(a[2]) or decode(*a))
    batches = [batch["n"] for batch, _ in pipeline.iterate(pipeline.init(seed=0), epochs=1)]
    assert sorted(np.concatenate(batches)) == list(range(300, 1000, 2))
    assert sorted(decoded) == list(range(3, 10)) and not rows_made


def test_a_subclass_that_changes_its_records_is_read_by_rows(tmp_path):
    class Doubled(sources.Parquet):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["n"]

    pq.write_table(pa.table({"n": [1, 2]}), tmp_path / "a.parquet")
    pipeline = fl.source(Doubled(tmp_path / "a.parquet")).batch(2)
    assert pipeline.step(pipeline.init())[0].tolist() == [2, 4]


@pytest.mark.parametrize("stored_types", [False, True])
def test_a_wide_block_narrows_its_integers_and_gives_them_back_whole(tmp_path, stored_types):
    edges = [-1, 0, 255, 256, 2**16 - 1, 2**16, 2**32 - 1, 2**32, 2**63 - 1]
    pq.write_table(pa.table({str(n): [n, 1] for n in edges}), tmp_path / "a.parquet")
    source = sources.Parquet(tmp_path / "a.parquet", stored_types=stored_types)
    block = shipped(source.read_block(0, 2))
    assert block._bytes.shape == (2, 40) and exactly(block[0]) == exactly(source[0])
    assert exactly(block.read_columns(np.arange(2))) == exactly(source.read_columns(np.arange(2)))
