import gc
import os
import threading

import numpy as np
import psutil
import pytest

import functional_loader as fl
from functional_loader.sources import Cache
from functional_loader.storage import memory_maps
from tests.caching.support import inline, samples, typed
from tests.sources.checks import assert_every_way_reads
from tests.sources.http_server import serve


def documents(count):
    return fl.source(range(count)).map(lambda n: np.full(2000 + n % 7 * 500, n, np.uint16))


def test_every_way_reads_the_same_here_and_over_a_network(tmp_path):
    inline(fl.stream([70, 0, 20], range).map(lambda n: {"n": n, "text": "a" * n}), tmp_path)
    expected = [{"n": n, "text": "a" * n} for n in [*range(70), *range(20)]]
    assert_every_way_reads(Cache(tmp_path), expected)
    with serve(tmp_path) as server:
        assert_every_way_reads(Cache(server.url), expected)


def test_a_block_shuffle_fetches_each_block_once_in_a_large_range(tmp_path, monkeypatch):
    monkeypatch.setattr("functional_loader.caching.recipe.RUN", 500)

    def rows(source):
        return fl.source(source).shuffle(blocks=4).pack(8192, lengths=True).batch(8)

    inline(documents(1500), tmp_path)
    with serve(tmp_path) as server:
        source = Cache(server.url)
        assert len(server.requests) == 3
        remote = rows(source)
        remote.init()  # It measures a few documents.
        before = len(server.requests)
        assert typed(samples(remote)) == typed(samples(rows(Cache(tmp_path))))
    blocks, chunks = -(-1500 // source.blocks), 4
    assert blocks == 11 and len(server.requests) - before <= blocks + chunks - 1


def test_corruption_in_a_fetched_block_names_the_chunk(tmp_path):
    inline(documents(8), tmp_path)
    chunk = tmp_path / "chunks/000003-000000.msgpack"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"!")
    with serve(tmp_path) as server, pytest.raises(fl.SourceError, match=f"{chunk.name} is corrupt"):
        samples(fl.source(Cache(server.url)).shuffle(blocks=2))


def test_a_large_index_reaches_the_workers(tmp_path, monkeypatch):
    monkeypatch.setattr("functional_loader.caching.read._WORTH_MAPPING", 1)
    pipeline = inline(documents(40), tmp_path).shuffle().pack(8192, lengths=True).batch(4)
    with fl.Loader(pipeline, 1) as loader:
        assert typed(loader.step(pipeline.init())) == typed(pipeline.step(pipeline.init()))


def test_few_of_many_chunks_stay_open_and_none_once_the_source_is_dropped(tmp_path, monkeypatch):
    gc.collect()  # Or earlier tests' sources would return their shares to this budget.
    monkeypatch.setattr(memory_maps, "_descriptor_budget", threading.Semaphore(3))
    inline(fl.stream([1] * 12, range), tmp_path)

    def open_chunks():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    source = Cache(tmp_path)
    assert source.__getitems__([*range(12)] * 2) == [0] * 24 and open_chunks() == 3
    del source
    assert open_chunks() == 0


def test_a_chunk_that_goes_missing_is_named(tmp_path):
    stored = inline(documents(8), tmp_path)
    (tmp_path / "chunks/000003-000000.msgpack").unlink()
    with pytest.raises(fl.SourceError, match=r"000003-000000\.msgpack does not exist"):
        samples(stored)


@pytest.mark.parametrize("too_long", ["error", "skip"])
def test_pack_gets_the_lengths_of_the_field_that_it_packs(too_long, tmp_path):
    documents = fl.source(range(1, 60)).map(
        lambda n: {"tokens": np.full(n % 7 + 1, n), "embedding": np.zeros(32)}
    )

    def rows(pipeline, **options):
        return typed(samples(pipeline.pack(16, fields=["tokens"], too_long=too_long, **options)))

    assert rows(inline(documents, tmp_path), lengths=True) == rows(documents)


@pytest.mark.parametrize("field", ["tokens", ["tokens", "labels"]])
def test_bucket_gets_the_lengths_of_the_fields_that_it_pads(field, tmp_path):
    def document(n):
        return {"tokens": np.full(n % 7 + 1, n), "labels": np.ones(5), "embedding": np.zeros(32)}

    def batches(pipeline, **options):
        return typed(samples(pipeline.bucket({5: 3, 8: 2}, field=field, **options)))

    documents = fl.source(range(1, 60)).map(document)
    assert batches(inline(documents, tmp_path), lengths=True) == batches(documents)


def picture(n):
    return {"image": np.full((150 + n, 160, 3), n, np.uint8), "label": n}


def pictures(folder):
    return inline(fl.stream([3, 0, 1, 2], range).map(picture), folder)


PICTURES = [picture(n) for n in (0, 1, 2, 0, 0, 1)]


def test_large_records_are_the_same_alone_and_in_bulk(tmp_path):
    pictures(tmp_path)
    source = Cache(tmp_path)
    assert typed(list(source)) == typed(source.__getitems__(range(6))) == typed(PICTURES)
    assert typed(source[-1]) == typed(PICTURES[-1])


def test_a_large_record_is_read_just_before_its_map_into_the_memory_that_the_map_gets(
    tmp_path, monkeypatch
):
    stored, reads, read_into = pictures(tmp_path), [], memory_maps.ScatteredReads.read_into

    def noted(self, memory, *place):
        reads.append(memory)
        return read_into(self, memory, *place)

    def erase(image):
        is_the_last_read, corner = np.shares_memory(image, reads[-1]), int(image[0, 0, 0])
        image[:] = 255
        return np.array([is_the_last_read, corner])

    monkeypatch.setattr(memory_maps.ScatteredReads, "read_into", noted)
    pipeline = stored.map(erase, field="image").batch(6)
    for _ in range(2):
        batch, _ = pipeline.step(pipeline.init())
        assert batch["image"].tolist() == [[1, sample["label"]] for sample in PICTURES]


def test_a_subclass_that_keeps_its_large_records_is_not_edited(tmp_path):
    class Keeping(Cache):
        def __getitem__(self, index):
            return kept[index]

    pictures(tmp_path)
    kept = Cache(tmp_path).__getitems__(range(6))
    samples(fl.source(Keeping(tmp_path)).map(lambda image: image.fill(255), field="image"))
    assert typed(kept) == typed(PICTURES)


def flip_a_bit(chunk):
    data = bytearray(chunk.read_bytes())
    data[-1000] ^= 1
    chunk.write_bytes(data)


def replace_with_zeros(chunk):
    chunk.with_suffix(".new").write_bytes(bytes(chunk.stat().st_size))
    chunk.with_suffix(".new").replace(chunk)


@pytest.mark.parametrize(
    ("spoil", "is_open"),
    [
        (flip_a_bit, True),
        (lambda chunk: os.truncate(chunk, 100), True),
        (replace_with_zeros, False),
        (os.unlink, False),
    ],
)
def test_corruption_of_a_large_record_names_the_chunk(tmp_path, spoil, is_open):
    pipeline = pictures(tmp_path).map(lambda sample: sample["label"])
    chunk = tmp_path / "chunks/000002-000000.msgpack"
    if is_open:
        samples(pipeline)
    spoil(chunk)
    with pytest.raises(fl.SourceError, match=chunk.name):
        samples(pipeline)
    assert samples(pipeline[:3]) == [0, 1, 2]


def test_a_corrupt_large_record_fails_in_its_own_place(tmp_path):
    pipeline = pictures(tmp_path).map(lambda sample: sample["label"])
    flip_a_bit(tmp_path / "chunks/000002-000000.msgpack")
    assert samples(pipeline.on_error("skip")) == [0, 1, 2, 0, 1]


def test_a_large_record_outlives_its_chunk(tmp_path):
    pictures(tmp_path)
    record = Cache(tmp_path)[0]
    os.truncate(tmp_path / "chunks/000000-000000.msgpack", 0)
    assert typed(record) == typed(PICTURES[0])
