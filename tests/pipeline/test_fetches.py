"""Runs of remote records are fetched together, and no batch depends on that."""

import contextlib
import itertools
import json
import os
import re
import struct
import threading
import weakref
import zipfile

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.errors import SourceError
from functional_loader.pipeline import fetches, task_results
from functional_loader.storage import prefetching
from functional_loader.storage.held_bytes import FetchedRuns
from tests.sources.conftest import index_folder, pauses  # noqa: F401
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import tar_bytes, tfrecord_bytes, write, write_megatron

FILES, EACH, SIZE = 6, 150, 400
RECORDS = FILES * EACH


def texts(file, size=SIZE):
    return [(b"%06d" % n * size)[:size] for n in range(file * EACH, (file + 1) * EACH)]


def tars(folder, size=SIZE):
    for file in range(FILES):
        members = [(f"{n}.x", text) for n, text in enumerate(texts(file, size))]
        write(folder / f"{file}.tar", tar_bytes(members))
    return sources.Tar


def json_lines(folder):
    for file in range(FILES):
        write(folder / f"{file}.jsonl", b"".join(b'"%b"\n' % text for text in texts(file)))
    return sources.JsonLines


def text_lines(folder):
    for file in range(FILES):
        write(folder / f"{file}.txt", b"\n".join(texts(file)))
    return sources.TextLines


def tfrecords(folder):
    for file in range(FILES):
        write(folder / f"{file}.tfrecord", tfrecord_bytes(texts(file)))
    return sources.TFRecord


def tokens(folder):
    for file in range(FILES):
        write(folder / f"{file}.bin", b"".join(texts(file)))
    return lambda root: sources.Tokens(root, SIZE, "u1", stride=SIZE - 1)


def documents(folder):
    for file in range(FILES):
        write_megatron(folder / str(file), [[list(text)] for text in texts(file)])
    return lambda root: sources.Documents(f"{root}/")


def array_records(folder):
    # The newest Python lacks it, and runs the other tests here.
    from array_record.python.array_record_module import ArrayRecordWriter

    for file in range(FILES):
        writer = ArrayRecordWriter(str(folder / f"{file}.array_record"), "group_size:1")
        for text in texts(file):
            writer.write(text)
        writer.close()
    return sources.ArrayRecord


def mds(folder):
    shards = []
    for file in range(FILES):
        offsets = 4 * (EACH + 2) + SIZE * np.arange(EACH + 1)
        data = struct.pack("<I", EACH) + offsets.astype("<u4").tobytes() + b"".join(texts(file))
        write(folder / f"{file}.mds", data)
        columns = {"column_names": ["x"], "column_encodings": ["bytes"], "column_sizes": [SIZE]}
        stored = {"compression": None, "raw_data": {"basename": f"{file}.mds", "bytes": len(data)}}
        shards.append({"format": "mds", "version": 2, "samples": EACH, **columns, **stored})
    write(folder / "index.json", json.dumps({"shards": shards}).encode())
    return sources.MDS


def zips(folder):
    for file in range(FILES):
        with zipfile.ZipFile(folder / f"{file}.zip", "w") as archive:
            for number, text in enumerate(texts(file)):
                archive.writestr(f"{file}-{number:03}", text)
    return sources.Zip


def cache(folder):
    records = [{"x": text} for file in range(FILES) for text in texts(file, 4000)]
    fl.cache(fl.source(records), folder / "cache", version="1", workers=0)
    return lambda root: sources.Cache(f"{root}/cache")


READERS = [tars, json_lines, text_lines, tfrecords, tokens, documents, array_records, mds, cache]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "bucket/data").mkdir(parents=True)
    return tmp_path / "bucket/data"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server


URL = "s3://bucket/data"


def listed(rows):
    return [row.tolist() if isinstance(row, np.ndarray) else row for row in rows]


def run(pipeline, server=None, steps=None, **loader):
    """An epoch's batches, or so many. The server forgets the requests from before the first."""
    state, horizon = pipeline.init(3), {"steps": steps} if steps else {"epochs": 1}
    if server:
        server.requests.clear()
    with fl.Loader(pipeline, **loader) if loader else contextlib.nullcontext(pipeline) as stepper:
        return [batch for batch, _ in stepper.iterate(state, **horizon)]


def batches(pipeline, size=10):
    return pipeline.batch(size, "drop", collate=listed)


def fetched_bytes(server):
    total = 0
    for _, path, wanted in server.requests:
        if wanted:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            total += last + 1 - first
        else:
            total += (server.folder / path[1:]).stat().st_size
    return total


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def in_blocks(source):
    return batches(fl.source(source).shuffle(blocks=2))


def in_file_order(source):
    return batches(fl.source(source))


@pytest.mark.parametrize(
    ("make", "order"),
    [*itertools.product(READERS, [in_blocks, in_file_order]), (zips, in_file_order)],
)
def test_every_reader_fetches_each_byte_once_in_few_requests(server, folder, make, order):
    open_source = make(folder)
    assert run(order(open_source(URL)), server) == run(order(open_source(folder)))
    objects = {path for _, path, _ in server.requests}
    assert len(server.requests) <= len(objects) + 0.02 * RECORDS
    assert fetched_bytes(server) <= 1.02 * stored_bytes(folder)


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_workers_share_what_one_has_fetched(server, folder, executor):
    tars(folder)
    found = run(in_blocks(sources.Tar(URL)), server, workers=2, executor=executor)
    assert found == run(in_blocks(sources.Tar(folder)))
    assert len(server.requests) == FILES


def of_file(root, file):
    return fl.source(sources.Tar(f"{root}/{file}.tar"))


def whole(root):
    return fl.source(sources.Tar(root))


def is_even(record):
    return int(record["__key__"]) % 2 == 0


def tokens_of(record):
    return {"tokens": np.frombuffer(record["x"], np.uint8)}


def packed(pipeline, **options):
    return pipeline.map(tokens_of).pack(2 * SIZE, **options).map(lambda row: row["tokens"])


PIPELINES = {
    "filter": lambda root: whole(root).shuffle(blocks=2).filter(is_even),
    "split": lambda root: whole(root).split([0.9, 0.1])[0].shuffle(blocks=2),
    "pack": lambda root: packed(whole(root).shuffle(blocks=2)),
    "lengths": lambda root: packed(whole(root).shuffle(blocks=2), lengths=[SIZE] * RECORDS),
    "lanes": lambda root: whole(root).shuffle(blocks=1, lanes=2),
    "concat": lambda root: fl.concat([of_file(root, n) for n in range(FILES)]).shuffle(blocks=2),
    "zip": lambda root: fl.zip({"a": whole(root), "b": whole(root)}).shuffle(blocks=2),
    "dict": lambda root: fl.source({"a": sources.Tar(root), "b": range(RECORDS)}),
    "profile": lambda root: whole(root).shuffle(blocks=2).profile(),
    "mix": lambda root: fl.mix(
        {"a": whole(root).shuffle(blocks=2), "b": of_file(root, 0)}, {"a": 3, "b": 1}
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_other_stages_keep_the_order_and_the_few_requests(server, folder, name):
    tars(folder)
    found = run(batches(PIPELINES[name](URL)), server, steps=40)
    assert found == run(batches(PIPELINES[name](folder)), steps=40)
    assert len(server.requests) <= 20


def test_the_next_group_is_fetched_before_a_step_needs_it(server, folder):
    tars(folder)
    run(in_blocks(sources.Tar(URL)), server, steps=2 * EACH // 10 - 8, workers=1, executor="thread")
    assert len({path for _, path, _ in server.requests}) >= 4  # A group has two files.


@pytest.mark.parametrize("few", ["shard", "mixed shard", "slice", "split"])
def test_a_host_that_reads_few_of_the_records_fetches_only_those(server, folder, few, monkeypatch):
    monkeypatch.setattr(fetches, "_MOST_WASTED", 20_000)
    tars(folder, size=20_000)
    shuffled = whole(URL).shuffle(blocks=2)
    mixed = fl.mix({"a": shuffled, "b": shuffled}, {"a": 1, "b": 1})
    pipeline = {
        "shard": lambda: batches(shuffled, 8).shard(0, 8),
        "mixed shard": lambda: batches(mixed, 8).shard(0, 8),
        "slice": lambda: batches(shuffled[:10], 1),
        "split": lambda: batches(whole(URL).split([0.1, 0.9])[0].shuffle(blocks=2), 1),
    }[few]()
    run(pipeline, server, steps=10)
    assert fetched_bytes(server) < 10 * 21_000


def test_large_records_are_fetched_if_a_group_could_hold_more_files(server, folder, monkeypatch):
    monkeypatch.setattr(fetches, "_MOST_WASTED", SIZE)
    tars(folder)
    run(batches(whole(URL).shuffle(blocks=64)), server, steps=5)
    assert len(server.requests) == FILES


def test_a_group_far_too_large_warns_and_its_advice_works(server, folder, caplog):
    tars(folder, size=4000)
    pipeline = batches(whole(URL).shuffle(blocks=2))
    run(pipeline, server, steps=2, workers=0, memory_limit=100_000)
    assert fetched_bytes(server) < 20 * 6000
    (advised,) = re.findall(r"memory_limit of at least (\d+) MB", caplog.text)
    run(pipeline, server, workers=0, memory_limit=int(advised) * 10**6)
    assert len(server.requests) <= 2 * FILES


def test_a_resume_and_a_switch_give_the_records_of_a_disk(server, folder):
    tars(folder)
    pipeline, expected = in_blocks(sources.Tar(URL)), run(in_blocks(sources.Tar(folder)))
    with fl.Loader(pipeline, workers=2, executor="thread") as loader:
        for steps in 50, 3, 70:
            assert loader.step(pipeline.skip(pipeline.init(3), steps))[0] == expected[steps]
            loader.switch(pipeline.map(list))


def test_a_host_fetches_only_its_own_lanes(server, folder):
    tars(folder)
    run(batches(whole(URL).shuffle(blocks=1, lanes=3), 12).shard(1, 3), server)
    assert len(server.requests) == FILES // 3


@pytest.fixture
def most_held(monkeypatch):
    """A list whose maximum is the most bytes that the results of live fetches have taken."""
    sizes, alive, finish = [0], weakref.WeakSet(), task_results.Entry.finish

    def measured(entry, result, *others):
        finish(entry, result, *others)
        if isinstance(result, FetchedRuns):
            alive.add(entry)
            sizes.append(sum(each.data.nbytes for held in alive for each in held.result))

    monkeypatch.setattr(task_results.Entry, "finish", measured)
    return sizes


@pytest.mark.parametrize("workers", [0, 2])
def test_a_group_that_does_not_fit_is_fetched_in_part(server, folder, most_held, workers):
    tars(folder)
    limit = stored_bytes(folder)  # Fetches get a quarter, and a group is a third.
    options = {"workers": workers, "executor": "thread", "memory_limit": limit}
    assert run(in_blocks(sources.Tar(URL)), server, **options) == run(
        in_blocks(sources.Tar(folder))
    )
    assert limit / 8 < max(most_held) <= limit / 4
    assert len(server.requests) < RECORDS / 2


def test_a_concat_lets_go_of_the_parts_that_it_has_finished(server, folder, most_held):
    tars(folder)
    parts = [of_file(URL, file).shuffle(blocks=1).filter(is_even) for file in range(FILES)]
    run(batches(fl.concat(parts)), server)
    assert 0 < max(most_held) < stored_bytes(folder) / 2


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("status", [206, 200])
def test_fetches_outlast_broken_replies(server, folder, monkeypatch, scheme, status):
    tars(folder)
    monkeypatch.setattr(prefetching, "_REQUEST_BYTES", 50_000)
    root = URL if scheme == "s3" else f"{server.url}/bucket/data"
    pipeline = in_blocks(sources.Tar([f"{root}/{file}.tar" for file in range(FILES)]))
    pipeline.init(0)
    server.range_status = status
    server.faults = ["cut", 503, "short", "drop", None, 429] * 2
    assert run(pipeline, server) == run(in_blocks(sources.Tar(folder)))
    assert not server.faults and len(server.requests) < 80


def test_a_fetch_refuses_another_range(server, folder):
    tars(folder)
    pipeline = in_file_order(sources.Tar(URL))
    *_, (_, state) = pipeline.iterate(pipeline.init(0), steps=8)
    server.faults = ["shifted"] * 1000
    with pytest.raises(SourceError, match="the server sent"):
        pipeline.step(state)


def test_a_fetch_refuses_another_version(server, folder):
    tokens(folder)
    pipeline = in_blocks(sources.Tokens(URL, SIZE, "u1"))
    state = pipeline.init(0)
    for path in folder.iterdir():
        os.utime(write(path, path.read_bytes()[::-1]), (1000, 1000))
    with pytest.raises(SourceError, match="has changed"):
        pipeline.step(state)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_an_outage_is_waited_for_once(server, folder, monkeypatch, pauses, is_mixed):  # noqa: F811
    tokens(folder)
    monkeypatch.setenv("FUNCTIONAL_LOADER_OUTAGE_SECONDS", "100")
    part = fl.source(sources.Tokens(f"{URL}/0.bin", SIZE, "u1"))
    parts = {"a": part.shuffle(), "b": part.shuffle()}
    pipeline = batches(fl.mix(parts, {"a": 1, "b": 1}) if is_mixed else part, 2)
    state = pipeline.init(0)
    server.faults = [503] * 10_000
    with pytest.raises(SourceError, match="Gave up after 100 seconds"):
        pipeline.step(state)
    assert sum(pauses) <= (200 if is_mixed else 100)
    server.faults = []
    assert len(pipeline.step(state)[0]) == 2


def test_a_corrupt_record_fails_alone(server, folder):
    tfrecords(folder)
    data = bytearray((folder / "2.tfrecord").read_bytes())
    data[100] ^= 1
    write(folder / "2.tfrecord", data)
    pipeline = fl.source(sources.TFRecord(URL)).shuffle(blocks=2).on_error("skip")
    assert len(run(batches(pipeline, 1), server)) == RECORDS - 1
    assert len(server.requests) <= 0.05 * RECORDS


def test_any_order_finds_what_a_fetch_has_cached(server, folder, tmp_path):
    tars(folder)
    source = sources.Tar(URL, cache=tmp_path / "ranges")
    assert run(in_blocks(source), server) == run(in_blocks(sources.Tar(folder)))
    assert len(server.requests) == FILES
    run(batches(fl.source(source).shuffle()), server, steps=5)
    assert not server.requests


@pytest.mark.parametrize("make", [tars, tokens])
@pytest.mark.parametrize("kind", ["mix", "concat"])
def test_the_parts_of_a_mix_or_concat_wait_for_their_records_at_once(server, folder, make, kind):
    open_source, count = make(folder), 8

    def build(root):
        # Parts that are far apart in the files, so that no two records share a request.
        parts = {str(n): fl.source(open_source(root))[[100 * n + 1, 100 * n]] for n in range(count)}
        if kind == "mix":
            return batches(fl.mix(parts, dict.fromkeys(parts, 1)), count)
        return batches(fl.concat([part[:1] for part in parts.values()]).shuffle(), count)

    pipeline = build(URL)
    state = pipeline.init(0)
    server.requests.clear()
    batch, _ = pipeline.step(state)
    assert batch == build(folder).step(build(folder).init(0))[0]
    assert len(server.requests) >= FILES - 1
    server.barrier = threading.Barrier(len(server.requests))
    assert pipeline.step(state)[0] == batch
    assert not server.barrier.broken


def test_remote_files_that_are_records_are_read_in_order(tmp_path, monkeypatch):
    for name in "abc":
        write(tmp_path / f"bucket/{name}.bin", name.encode())
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        pipeline = fl.source(sources.Files("s3://bucket/")).batch(3)
        assert pipeline.step(pipeline.init())[0]["data"] == [b"a", b"b", b"c"]


def test_a_full_shuffle_plans_no_fetches(tmp_path):
    tokens(tmp_path)
    with serve(tmp_path) as server:
        records = fl.source(sources.Tokens(f"{server.url}/0.bin", SIZE, "u1"))
        assert records.shuffle(blocks=2)._node.has_tasks and not records.shuffle()._node.has_tasks
