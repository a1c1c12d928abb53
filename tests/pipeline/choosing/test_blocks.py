"""With no `blocks=`, compressed data is still decoded once an epoch."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.pipeline.choosing import blocks
from tests.pipeline.running import chosen, flat, take
from tests.sources.http_server import serve


class Chunks:
    """Its records are their own numbers, as int64."""

    blocks = 100

    def __init__(self, length=20_000, corrupt=()):
        self.length, self.corrupt, self.decoded = length, corrupt, Counter()

    def __len__(self):
        return self.length

    def read_block(self, start, stop):
        self.decoded[start] += 1
        if start in self.corrupt:
            raise ValueError("corrupt")
        return np.arange(start, stop)

    def __getitem__(self, index):
        start = index - index % self.blocks
        return self.read_block(start, start + self.blocks)[index - start]


@pytest.fixture
def small_budget(monkeypatch):
    """It holds between 16 and 32 blocks of `Chunks`."""
    monkeypatch.setattr(blocks, "_BUDGET", 20_000)


def one_epoch(pipeline, *chunks, seed=0):
    """The records, and the most times that a block was decoded after `init`."""
    state = pipeline.init(seed)
    for each in chunks:
        each.decoded.clear()
    records = flat(batch for batch, _ in pipeline.iterate(state, epochs=1))
    return records, max(max(each.decoded.values()) for each in chunks)


@pytest.mark.parametrize(
    "order",
    [
        lambda records: records.shuffle(),
        lambda records: records.split([0.5, 0.5])[1],
        lambda records: records.sample(np.ones(20_000), 3000),
        lambda records: records[[19_999, 5, 7000] * 99],
        lambda records: fl.concat([records, records]).shuffle(),
    ],
)
def test_small_data_is_kept_and_has_the_order_of_an_array(order):
    chunks = Chunks()
    records, decodes = one_epoch(order(fl.source(chunks)).batch(500), chunks)
    plain = order(fl.source(np.arange(20_000))).batch(500)
    assert records == flat(batch for batch, _ in plain.iterate(plain.init(), epochs=1))
    assert decodes == 1 + (len(records) == 40_000)


def test_large_data_mixes_the_blocks_that_the_budget_holds(small_budget):
    chunks = Chunks()
    pipeline = fl.source(chunks).shuffle().batch(500)
    by_hand = fl.source(chunks).shuffle(blocks=16).batch(500)
    assert chosen(pipeline) == {"blocks": 16}
    assert one_epoch(pipeline, chunks) == (one_epoch(by_hand, chunks)[0], 1)
    assert chosen(by_hand) == {}


@pytest.mark.parametrize("stratify", [None, np.arange(20_000) % 3])
def test_a_large_split_keeps_its_records_and_one_mixed_order(small_budget, stratify):
    chunks = Chunks()
    part = fl.source(chunks).split([0.7, 0.3], stratify=stratify)[1]
    plain = fl.source(range(20_000)).split([0.7, 0.3], stratify=stratify)[1].batch(6000)
    records, decodes = one_epoch(part.batch(500), chunks)
    assert decodes == 1 and sorted(records) == sorted(take(plain, 1)[0][0])
    assert records != sorted(records) and one_epoch(part.batch(500), chunks, seed=1)[0] == records
    assert one_epoch(part.shuffle().batch(500), chunks)[1] == 1


def test_a_slice_of_a_large_split_keeps_its_records_and_the_advice_works(small_budget):
    chunks = Chunks()
    part = fl.source(chunks).split([0.7, 0.3])[1][:1000]
    plain = fl.source(range(20_000)).split([0.7, 0.3])[1][:1000].batch(1000)
    with pytest.warns(UserWarning, match=r"With shuffle\(\) after it"):
        assert flat(take(part.batch(1000), 1)[0]) == flat(take(plain, 1)[0])
    assert one_epoch(part.shuffle().batch(500), chunks)[1] == 1


def test_the_parts_of_a_mix_and_lanes_share_the_budget(small_budget, monkeypatch):
    monkeypatch.setattr(blocks, "_LARGE_BUDGET", 20_000)
    mix = fl.mix({"a": fl.source(Chunks()), "b": fl.source(Chunks())}, {"a": 1, "b": 1})
    assert chosen(mix.shuffle().batch(8)) == {"/a:blocks": 8, "/b:blocks": 8}
    assert chosen(fl.source(Chunks()).shuffle(lanes=4).batch(8)) == {"blocks": 4}


def test_a_part_joins_a_shuffled_mix_with_blocks_of_its_own(small_budget):
    def mix(*names):
        parts = {name: fl.source(Chunks()) for name in names}
        return fl.mix(parts, dict.fromkeys(names, 1)).shuffle().batch(8)

    _, state = take(mix("a"), 2)
    _, after = take(mix("a", "b"), 2, state)
    assert [dict(after.carry)[f"=/{name}:blocks"] for name in "ab"] == [(16,), (8,)]
    assert mix("a", "b").skip(mix("a", "b").adopt(state), 2) == after


def test_one_corrupt_block_changes_no_choice(small_budget):
    assert chosen(fl.source(Chunks(corrupt=[10_000])).shuffle()) == {"blocks": 16}


@pytest.mark.parametrize("length", [2000, 20_000], ids=["small", "large"])
@pytest.mark.parametrize(
    "subset",
    [
        lambda records, n: records[np.arange(n) // 100 != n // 200],
        lambda records, n: records[: n // 2],
        lambda records, n: fl.concat([records[: n // 2], records[n // 2 + 100 :]]),
    ],
)
def test_a_block_that_a_subset_leaves_out_is_never_decoded(small_budget, subset, length):
    chunks = Chunks(length)
    pipeline = subset(fl.source(chunks), length).shuffle().batch(500)
    pipeline.init()
    assert length // 2 not in chunks.decoded
    records, decodes = one_epoch(pipeline, chunks)
    assert length // 2 not in chunks.decoded and decodes == 1
    assert sorted(records) == flat(
        take(subset(fl.source(range(length)), length).batch(length), 1)[0]
    )


def test_a_subset_that_uses_every_block_is_kept():
    assert chosen(fl.source(Chunks())[::2].shuffle()) == {"keep": 1}


def test_a_timeout_in_a_block_is_raised_with_its_place_unless_on_error_names_it():
    class Slow(Chunks):
        def read_block(self, start, stop):
            if start == 10_000:
                raise TimeoutError
            return super().read_block(start, stop)

    shuffled = fl.source(Slow()).shuffle()
    with pytest.raises(fl.SampleError, match="begins with record 10000: TimeoutError"):
        shuffled.init()
    assert chosen(shuffled.on_error("replace", errors=TimeoutError)) == {"keep": 1}


def test_a_kept_table_gives_the_rows_of_its_row_groups(tmp_path):
    ids = np.arange(3000)
    columns = {"id": ids, "wide": ids**5, "signed": 1500 - ids, "x": ids.astype(np.float32)}
    table = pa.table({**columns, "text": list(map(str, ids))})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=100)
    for names in None, ["id", "text"]:
        pipeline = fl.source(sources.Parquet(tmp_path / "rows.parquet", names)).shuffle().batch(64)
        assert chosen(pipeline) == {"keep": 1}
        kept, scattered = pipeline.step(pipeline.init())[0], pipeline.step(fl.State(0))[0]
        assert list(kept) == list(scattered)
        for name, column in kept.items():
            np.testing.assert_array_equal(column, scattered[name], strict=True)


def write_cache(folder):
    rows = fl.source(range(400)).map(lambda n: {"id": n, "data": bytes(2**15)})
    fl.cache(rows, folder / "data", version="1", workers=0)
    return sources.Cache


def write_arrow(folder):
    table = pa.table({"id": range(400), "data": [bytes(8)] * 400})
    pyarrow.feather.write_feather(table, folder / "data", "uncompressed", chunksize=20)
    return sources.Arrow


@pytest.mark.parametrize("write", [write_cache, write_arrow])
def test_lanes_have_one_order_from_a_disk_and_a_url(tmp_path, write):
    reader = write(tmp_path)
    with serve(tmp_path) as server:
        found = []
        for folder in tmp_path, server.url:
            pipeline = fl.source(reader(f"{folder}/data")).shuffle(lanes=2).batch(16)
            batches, state = take(pipeline, 3)
            found.append(([batch["id"].tolist() for batch in batches], state))
    assert found[0] == found[1]
