"""What Parquet and Arrow have in common."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import Arrow, Parquet
from tests.sources import checks
from tests.sources.http_server import serve

ROWS = [{"id": n, "text": f"row {n}", "tokens": list(range(n % 5))} for n in range(30)]
TABLE = pa.Table.from_pylist(ROWS)
IDENTITIES = {
    Parquet: "359973963e70177a3e04c7b7dd88b849",
    Arrow: "d933cb216be3c7edd85c1d90ee3cb7ec",
}


class Format:
    def __init__(self, reader, writer, compression=None):
        self.reader, self.writer, self.compression = reader, writer, compression
        self.suffix = reader.__name__.lower()

    def write(self, folder, name, *blocks):
        options = {"options": pa.ipc.IpcWriteOptions(compression=self.compression)}
        path = folder / f"{name}.{self.suffix}"
        with self.writer(path, blocks[0].schema, **options if self.compression else {}) as writer:
            for block in blocks:
                empty = pa.RecordBatch.from_pylist([], block.schema)
                writer.write(block.combine_chunks() if len(block) else empty)
        return path


FORMATS = {
    "parquet": Format(Parquet, pq.ParquetWriter),
    "file": Format(Arrow, pa.ipc.new_file),
    "stream": Format(Arrow, pa.ipc.new_stream),
    "lz4 file": Format(Arrow, pa.ipc.new_file, "lz4"),
    "zstd stream": Format(Arrow, pa.ipc.new_stream, "zstd"),
}


@pytest.fixture(params=FORMATS)
def form(request):
    return FORMATS[request.param]


def write_set(form, folder):
    return [
        form.write(folder, "a", TABLE[:0].select(["id"])),
        form.write(folder, "b", TABLE[:8], TABLE[:0], TABLE[8:11]),
        form.write(folder, "c", TABLE[11:].select(["tokens", "id", "text"])),
    ]


def test_empty_parts_markers_and_column_order_make_no_difference(tmp_path, form):
    write_set(form, tmp_path)
    for marker in ("_SUCCESS", "_metadata", f".b.{form.suffix}.crc", "README.md"):
        (tmp_path / marker).write_text("x")
    source = form.reader(tmp_path)
    checks.assert_every_way_reads(source, ROWS)
    assert checks.block_sizes(source) == [8, 3, 19]
    assert list(source[0]) == list(source[-1]) == ["id", "text", "tokens"]
    assert source.record_name(12) == f"c.{form.suffix}, record 1"
    assert hasattr(source, "read_block") == (form.reader is Parquet or bool(form.compression))
    assert source.identity == IDENTITIES[form.reader]


def test_equal_blocks_are_one_number(tmp_path, form):
    assert form.reader(form.write(tmp_path, "a", TABLE[:8], TABLE[8:16], TABLE[16:19])).blocks == 8


def test_columns_are_chosen_by_name(tmp_path, form):
    write_set(form, tmp_path)
    source = form.reader(tmp_path, ["tokens", "id"])
    checks.assert_every_way_reads(source, TABLE.select(["tokens", "id"]).to_pylist())
    assert list(source[0]) == ["tokens", "id"]
    assert form.reader(tmp_path, columns="id")[3] == {"id": 3}
    with pytest.raises(SourceError, match=r"b\.\w+ has no column 'ID'.*'id', 'text'"):
        form.reader(tmp_path, ["ID"])
    for columns in ([], ["id", "id"], [0], 3):
        with pytest.raises(PipelineError, match="distinct names"):
            form.reader(tmp_path, columns)


def test_files_that_differ_in_columns_must_be_told_which_to_read(tmp_path, form):
    form.write(tmp_path, "a", pa.table({"x.y": [None], "x": [1]}))
    form.write(tmp_path, "b", pa.table([["s"], [2], [3]], names=["x.y", "z", "z"]))
    with pytest.raises(SourceError, match=r"b\.\w+ has the columns .* columns="):
        form.reader(tmp_path)
    with pytest.raises(SourceError, match="more than one column named 'z'"):
        form.reader(tmp_path / f"b.{form.suffix}")
    checks.assert_every_way_reads(form.reader(tmp_path, ["x.y"]), [{"x.y": None}, {"x.y": "s"}])


def test_a_batch_decodes_each_block_once(tmp_path, form, monkeypatch):
    source, decoded, decode = form.reader(write_set(form, tmp_path)), [], form.reader._decode
    monkeypatch.setattr(form.reader, "_decode", lambda *at: decoded.append(at[1:]) or decode(*at))
    source.__getitems__([0, 29, 1, 28, 2, 27])
    source[26]
    assert sorted(decoded) == [(1, 0), (2, 0)]


def test_threads_may_share_a_source(tmp_path, form):
    source, order = form.reader(write_set(form, tmp_path)), [n * 7 % 30 for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert checks.plain(list(pool.map(source.__getitem__, order))) == [ROWS[n] for n in order]


def test_more_files_than_descriptors_are_read(tmp_path, form):
    data = form.write(tmp_path, "0", TABLE[:2]).read_bytes()
    for number in range(1, 100):
        (tmp_path / f"{number}.{form.suffix}").write_bytes(data)
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
reader, folder = value
print(sum(record["id"] for record in reader(folder)))
"""
    assert checks.in_fresh_process(code, (form.reader, tmp_path)) == "100"


def test_a_cut_off_file_is_refused_wherever_it_ends(tmp_path, form):
    path = form.write(tmp_path, "a", TABLE[:2], TABLE[2:4])
    data = path.read_bytes()
    for end in [*range(0, len(data), 8), len(data) - 1]:
        path.write_bytes(data[:end])
        with pytest.raises(SourceError, match=r"a\.\w+ is truncated") as caught:
            form.reader(path)
        assert not checks.is_outage(caught.value)


def test_a_mutated_file_gives_all_its_rows_or_an_error_that_names_it(tmp_path, form):
    table = TABLE.append_column("kind", TABLE["text"].combine_chunks().dictionary_encode())
    data, refused = form.write(tmp_path, "a", table[:4], table[4:8]).read_bytes(), 0
    for number, changed in enumerate(checks.mutations(data, 300)):
        path = tmp_path / f"mutant{number}"
        path.write_bytes(changed)
        try:
            source = form.reader(path)
            assert len(list(source)) == 8
            if hasattr(source, "read_block"):
                assert len(checks.shipped(source.read_block(1, 7))) == 6
        except SourceError as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 50


@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: path.write_text("")])
def test_a_file_that_goes_away_is_not_skipped(tmp_path, form, change):
    paths = write_set(form, tmp_path)
    source = form.reader(paths)
    source[0]
    change(paths[1])
    with pytest.raises(SourceError, match=paths[1].name) as caught:
        source[9]
    assert checks.is_outage(caught.value)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickled_column_type_is_never_loaded(tmp_path, form):
    trap = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": pickle.dumps(Trap(tmp_path / "sprung")),
    }
    table = pa.table([[7]], pa.schema([pa.field("x", pa.int64(), metadata=trap)]))
    source = form.reader(form.write(tmp_path, "a", table))
    assert source[0] == {"x": 7} and not (tmp_path / "sprung").exists()


def test_remote_files_survive_faults_and_are_cached(tmp_path, form):
    paths = write_set(form, tmp_path)
    with serve(tmp_path) as server:
        source = form.reader([f"{server.url}/{path.name}" for path in paths], cache=tmp_path / "c")
        server.faults += [503, "cut"]
        checks.assert_every_way_reads(source, ROWS)
        server.requests.clear()
        assert checks.records_of(checks.shipped(source)) == ROWS and not server.requests
    assert source.remote and hasattr(source, "read_block")
    assert source.identity == form.reader(paths).identity


def test_a_refused_request_is_not_skipped_and_keeps_its_signature_secret(tmp_path, form):
    path = form.write(tmp_path, "a", TABLE)
    with serve(tmp_path) as server:
        source = form.reader(f"{server.url}/{path.name}?signature=SECRET")
        server.query = "signature=renewed"
        with pytest.raises(SourceError, match="403") as caught:
            source[0]
    assert checks.is_outage(caught.value)
    assert "SECRET" not in checks.everything_said(caught.value) + repr(source)
