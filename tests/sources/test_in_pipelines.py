"""The readers as users meet them: in pipelines, shuffled, sharded, resumed and on workers."""

import gzip
import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader import sources
from tests.laws.compare import through_json
from tests.laws.material import Log
from tests.pipeline.running import epoch, first, flat, take
from tests.sources.writers import tar_bytes, write, write_megatron

FILES = {"a": range(17), "b": range(17, 17), "c": range(17, 30), "d": range(30, 48)}
EVERY = list(range(48))


def zarr(path, array, chunk):
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
    layout = ts.ChunkLayout(read_chunk_shape=[chunk, *array.shape[1:]])
    options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": layout}
    store = ts.open(spec, create=True, **options).result()
    store.write(array).result()
    return store


def write_tars(folder, compress=bytes, extension="tar"):
    for name, numbers in FILES.items():
        members = [(f"{n}.cls", b"%d" % n) for n in numbers]
        write(folder / f"{name}.{extension}", compress(tar_bytes(members)))


def write_lines(folder, compress=bytes, extension="jsonl"):
    for name, numbers in FILES.items():
        lines = "".join(json.dumps({"n": n}) + "\n" for n in numbers)
        write(folder / f"{name}.{extension}", compress(lines.encode()))


def write_parquet(folder):
    for name, numbers in FILES.items():
        table = pa.table({"n": pa.array(numbers, pa.int64())})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=5)


def write_tokens(folder):
    for name, numbers in FILES.items():
        write(folder / f"{name}.bin", np.repeat(numbers, 3).astype("<u2").tobytes())


def write_arrays(folder):
    zarr(folder / "x", np.arange(48 * 2).reshape(48, 2), 4)
    zarr(folder / "y", np.arange(48), 6)


def open_columns(folder):
    specs = {name: {"driver": "zarr3", "kvstore": f"file://{folder}/{name}/"} for name in "xy"}
    stores = {name: ts.open(spec).result() for name, spec in specs.items()}
    return fl.source({**stores, "z": np.arange(48)})


def agreed(row):
    (number,) = {row["x"][0] // 2, row["y"].item(), row["z"]}
    return number


def label(sample):
    return int(sample["cls"])


def n_of(row):
    return row["n"]


# How to write the numbers 0 to 47, and how to read them back shuffled.
READERS = {
    "Tokens": (write_tokens, lambda f: fl.source(sources.Tokens(f, 3, "<u2")).shuffle().map(min)),
    "Tar": (write_tars, lambda f: fl.source(sources.Tar(f)).shuffle(blocks=2).map(label)),
    "JsonLines": (write_lines, lambda f: fl.source(sources.JsonLines(f)).shuffle().map(n_of)),
    "Parquet": (write_parquet, lambda f: fl.source(sources.Parquet(f)).shuffle(blocks=3).map(n_of)),
    "TensorStore": (
        write_arrays,
        lambda f: fl.source(sources.TensorStore(f / "y")).shuffle(blocks=2, lanes=2),
    ),
    "open stores": (write_arrays, lambda f: open_columns(f).shuffle(blocks=2).map(agreed)),
    "read_tar": (
        lambda f: write_tars(f, gzip.compress, "tar.gz"),
        lambda f: fl.stream(f, sources.read_tar, 2, window=10).shuffle().map(label),
    ),
    "read_json_lines": (
        lambda f: write_lines(f, gzip.compress, "jsonl.gz"),
        lambda f: fl.stream(f"{f}/*.gz", sources.read_json_lines, window=10).shuffle().map(n_of),
    ),
}


@pytest.mark.parametrize("reader", READERS)
def test_an_epoch_has_each_record_once_and_resumes_on_moved_data_and_other_hosts(reader, tmp_path):
    make, read = READERS[reader]
    (tmp_path / "here").mkdir()
    make(tmp_path / "here")
    pipeline = read(tmp_path / "here").batch(4, "drop")
    whole = [batch for batch, _ in pipeline.iterate(pipeline.init(), epochs=1)]
    assert sorted(flat(whole)) == EVERY != flat(whole)
    _, state = take(pipeline, 5)

    shutil.move(tmp_path / "here", tmp_path / "there")
    moved, hosts = read(tmp_path / "there").batch(4, "drop"), []
    for index, executor in enumerate(["process", "thread"]):
        with fl.Loader(moved.shard(index, 2), 2, executor) as loader:
            hosts.append([batch for batch, _ in loader.iterate(through_json(state), epochs=1)])
    assert flat(batch for step in zip(*hosts, strict=True) for batch in step) == flat(whole[5:])


def test_documents_are_packed_by_their_own_lengths(tmp_path):
    documents = [[[n] * (n % 7), [n] * (n % 3)] for n in range(60)]
    shuffled = fl.source(sources.Documents(write_megatron(tmp_path / "a", documents))).shuffle()
    measured, planned = (shuffled.pack(8, split=True, lengths=n).batch(4) for n in (None, True))
    with fl.Loader(planned, 2) as loader:
        batches = [batch for batch, _ in loader.iterate(planned.init(), epochs=1)]
    assert flat(b["tokens"] for b in batches) == flat(b["tokens"] for b in epoch(measured))
    tokens = np.concatenate([batch["tokens"][batch["segment_ids"] > 0] for batch in batches])
    assert tokens.dtype == np.uint16
    assert sorted(tokens) == [n for document in documents for s in document for n in s]


def test_open_stores_collate_as_their_arrays_do(tmp_path):
    write_arrays(tmp_path)
    batch = first(open_columns(tmp_path)[3:].batch(5))
    assert batch["x"].tolist() == np.arange(6, 16).reshape(5, 2).tolist()
    assert batch["y"].tolist() == batch["z"].tolist() == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_row_group_is_decoded_once_whatever_the_worker_count(workers, tmp_path):
    log = Log(tmp_path / "log")

    class Counted(sources.Parquet):
        def read_block(self, start, stop):
            log.add(start)
            return super().read_block(start, stop)

        def __getitem__(self, index):
            raise AssertionError("a direct read would decode the row group again")

        __getitems__ = __getitem__

    write_parquet(tmp_path)
    pipeline = fl.source(Counted(f"{tmp_path}/*.parquet")).shuffle(blocks=3).batch(4)
    with fl.Loader(pipeline, workers) as loader:
        numbers = flat(batch["n"] for batch, _ in loader.iterate(pipeline.init(), epochs=1))
    assert sorted(numbers) == EVERY
    assert log.numbers() == [start for numbers in FILES.values() for start in numbers[::5]]


def test_a_full_shuffle_of_small_chunked_storage_keeps_it(tmp_path):
    write_arrays(tmp_path)
    pipeline = open_columns(tmp_path).shuffle().map(agreed).batch(8)
    batches, state = take(pipeline, pipeline.steps_per_epoch)
    assert "keep" in repr(state)
    assert flat(batches) == flat(epoch(pipeline)) and sorted(flat(batches)) == EVERY


def test_a_rechunked_array_no_longer_fits_a_block_shuffles_state(tmp_path):
    old, new = (fl.source(zarr(tmp_path / str(n), np.arange(48), n)) for n in (4, 6))
    assert new.step(take(old, 3)[1])[0] == 3
    with pytest.raises(fl.StateMismatch, match="blocks"):
        new.shuffle(blocks=2).step(old.shuffle(blocks=2).init())


def test_a_corrupt_line_is_named_and_can_be_skipped_only_where_there_is_an_index(tmp_path):
    path = write(tmp_path / "a.jsonl", b"1\n{oops\n3\n")
    indexed, streamed = fl.source(sources.JsonLines(path)), fl.stream(path, sources.read_json_lines)
    for pipeline in (indexed, streamed.on_error("skip")):
        with pytest.raises(fl.SourceError, match=r"a\.jsonl.*line 2|[Ll]ine 2.*a\.jsonl"):
            epoch(pipeline)
    assert epoch(indexed.on_error("skip")) == [1, 3]


def test_the_fingerprints_of_files_never_change(tmp_path):
    write_tars(tmp_path / "tar")
    write_arrays(tmp_path)
    tar, array = fl.source(sources.Tar(tmp_path / "tar")), open_columns(tmp_path)
    assert [p.shuffle(blocks=2).init().fingerprint for p in (tar, array)] == [
        1639994593839012,
        96785414794650,
    ]
