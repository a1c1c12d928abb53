import random
import tracemalloc
from collections import UserDict
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import functional_loader as fl
from functional_loader._util.arrays import ArrayRows
from tests.laws.material import Stored
from tests.pipeline.running import epoch, first, flat, lists, numbers, take

GRID = np.arange(12, dtype=np.int16).reshape(6, 2)


class Pair(NamedTuple):
    x: object
    y: object


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T,
        GRID[::2],
        GRID[:, 0],
        GRID[:, :0],
        GRID.astype(">f4"),
        GRID.astype(bool),
        GRID[:, 0].astype("M8[s]"),
        np.array([(1, 0.5), (2, 1.5)], "i2,f4"),
    ],
)
@pytest.mark.parametrize("mapped", [False, True])
def test_an_array_keeps_its_rows_and_dtype(array, mapped):
    pipeline = fl.source(array).map(lambda row: row) if mapped else fl.source(array)
    batch = first(pipeline[::-1].batch(8))
    assert batch.dtype == array.dtype
    assert np.array_equal(batch, array[::-1])
    assert batch.flags.c_contiguous and batch.flags.writeable
    assert not np.shares_memory(batch, array)


def test_a_memmap_gives_ordinary_arrays(tmp_path):
    np.save(tmp_path / "grid.npy", GRID)
    batch = first(fl.source(np.load(tmp_path / "grid.npy", mmap_mode="r")).batch(4))
    assert type(batch) is np.ndarray
    assert batch.tolist() == GRID[:4].tolist()


def test_columns_keep_their_structure():
    names = np.array(list("abcdef"))
    batch = first(fl.source({"pair": Pair(GRID, range(6)), "more": (names, [None] * 6)}).batch(2))
    assert type(batch["pair"]) is Pair
    assert lists(batch["pair"]) == [[[0, 1], [2, 3]], [0, 1]]
    assert batch["more"] == (["a", "b"], [None, None])


def test_any_mapping_with_names_is_columns_and_one_with_indices_is_records(tmp_path):
    np.savez(tmp_path / "data.npz", ids=[7, 8])
    with np.load(tmp_path / "data.npz") as archive:
        for data in (archive, UserDict(ids=[7, 8])):
            assert epoch(fl.source(data)) == [{"ids": 7}, {"ids": 8}]
    assert epoch(fl.source(UserDict({0: "a", 1: "b"}))) == ["a", "b"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.source({"a": GRID, "b": GRID}).shuffle().batch(3),
        lambda: fl.source((GRID, GRID)).shuffle().profile().batch(6).shard(1, 2),
        lambda: (
            fl.zip({"a": fl.source(GRID), "b": fl.source(GRID)[::-1]}).shuffle().batch(3, "pad")
        ),
    ],
)
def test_arrays_are_read_with_one_gather_a_batch(make, monkeypatch):
    reads, gather = [], ArrayRows.__getitems__
    monkeypatch.setattr(ArrayRows, "__getitem__", None)
    monkeypatch.setattr(
        ArrayRows, "__getitems__", lambda s, i: reads.append(len(i)) or gather(s, i)
    )
    first(make())
    assert reads == [3, 3]


def test_a_batched_read_is_used_and_a_bad_record_in_it_is_still_named():
    class Source:
        def __getitems__(self, indices):
            reads.append(indices)
            return [self[index] for index in indices]

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return 12 // (4 - index)

        def record_name(self, index):
            return f"file{index}"

    reads, pipeline = [], fl.source(Source(), name="train").batch(3)
    (batch,), state = take(pipeline, 1)
    assert (batch.tolist(), reads) == ([3, 4, 6], [[0, 1, 2]])
    with pytest.raises(fl.SampleError, match=r"record 4 \(file4\) of 'train': ZeroDivision"):
        pipeline.step(state)


def test_editing_a_sample_or_a_batch_leaves_the_source_alone():
    def spoil(sample):
        sample["x"] += 1
        sample["list"].append(1)
        return sample

    records = [{"x": np.zeros(2), "list": ["a"]} for _ in range(3)]
    source = fl.source(records)
    spoil(first(source))
    first(source.batch(2))["list"][0].append(1)
    first(source.map(spoil).filter(spoil).flat_map(lambda sample: [spoil(sample)]))
    first(source.batch(2, collate=lambda samples: list(map(spoil, samples))))
    assert [(r["x"].tolist(), r["list"]) for r in records] == [([0, 0], ["a"])] * 3


def test_seed_globals_makes_a_source_that_augments_repeatable():
    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return random.random(), np.random.rand()

    pipeline = fl.source(Noisy(), seed_globals=True)
    before = random.getstate(), np.random.get_state()[1].tolist()
    draws = epoch(pipeline) + epoch(pipeline, number=1) + epoch(pipeline, seed=1)
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before
    assert len({number for pair in draws for number in pair}) == 24
    assert epoch(pipeline) == draws[:4]


def test_concat_and_zip():
    assert epoch(fl.concat([numbers(2), numbers(0), numbers(3).map(str)])) == [0, 1, "0", "1", "2"]
    zipped = fl.zip({"a": numbers(2), "b": numbers(4)[2:]})
    assert epoch(zipped) == [{"a": 0, "b": 2}, {"a": 1, "b": 3}]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: p.shuffle(),
        lambda p: p.shuffle(blocks=4, lanes=2),
        lambda p: p.split([0.9, 0.1])[0].repeat_each(2).shuffle(),
        lambda p: p[3::4].shuffle(blocks=4),
        lambda p: p.partition(1, 2).shuffle(blocks=4),
        lambda p: (
            p[::4]
            .repeat_each(3)
            .shuffle(blocks=40)
            .map_with_context(lambda n, c: n + c.position % 128 * 10**13)
        ),
        lambda p: fl.concat([p[: 10**12 // 2 + 7], p[10**12 // 2 + 7 :]]).shuffle(blocks=4),
        lambda p: fl.mix({"a": fl.concat([p, p[1::2]]).shuffle()}, {"a": 1}),
    ],
)
def test_a_trillion_records_need_no_memory_at_any_place(arrange):
    tracemalloc.start()
    try:
        source = fl.source(Stored(10**12, 0, 1000)).map(lambda document: document["id"])
        pipeline = arrange(source).batch(64)
        ids = flat(take(pipeline, 2, pipeline.skip(pipeline.init(0), 10**10))[0])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(set(ids)) == 128
    assert max(ids) > 2**32
    assert peak < 5_000_000


def test_a_data_frame_is_read_by_position_with_each_columns_dtype():
    frame = pd.DataFrame(
        {
            "n": np.array([1, 2, 3], np.int8),
            "x": [0.5, 1.5, 2.5],
            "text": ["a", "b", "c"],
            "kind": pd.Categorical(["u", "v", "u"]),
            "when": np.array([1, 2, 3], "M8[ns]"),
            "list": [[1, 2], [3, 4], [5, 6]],
        },
        index=[9, 0, 4],
    )
    batch = first(fl.source(frame)[::-1].batch(2))
    assert (batch["text"], batch["kind"]) == (["c", "b"], ["u", "v"])
    assert {name: (batch[name].tolist(), batch[name].dtype) for name in ("n", "x", "when")} == {
        "n": ([3, 2], "int8"),
        "x": ([2.5, 1.5], "float64"),
        "when": ([3, 2], "M8[ns]"),
    }
    assert batch["list"].tolist() == [[5, 6], [3, 4]]


def test_a_missing_value_does_not_round_the_integers_beside_it():
    assert epoch(fl.source(pd.Series([2**60 + 1, None], dtype="Int64"))) == [2**60 + 1, None]


def test_two_columns_of_one_name_are_refused():
    with pytest.raises(fl.PipelineError, match="two columns"):
        fl.source(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_an_arrow_table_gives_dicts(make):
    table = make({"n": [1, 2, 3], "ids": [[1], [2], [3]], "t": list("abc")})
    batch = first(fl.source(table)[[2, 0]].batch(2))
    assert batch["n"].tolist() == [3, 1]
    assert (batch["ids"].tolist(), batch["t"]) == ([[3], [1]], ["c", "a"])


@pytest.mark.parametrize("column", [pa.array([1, 2]), pa.chunked_array([[1], [2]])])
def test_an_arrow_column_gives_values_and_not_arrow_scalars(column):
    assert first(fl.source({"n": column}).batch(2))["n"].tolist() == [1, 2]


def test_pillow_images_stay_objects_and_are_copied_for_a_map():
    def paint(image):
        image.putpixel((0, 0), 255)
        return image

    images = [Image.new("L", (2, 2)), Image.new("L", (3, 2))]
    batch = first(fl.source(images).map(paint).batch(2))
    assert [image.getpixel((0, 0)) for image in batch + images] == [255, 255, 0, 0]


@pytest.mark.parametrize("data", [range(2**62 + 1), range(2**70), {"a": range(2**70)}])
def test_a_source_past_the_limit_is_refused_at_once(data):
    with pytest.raises(fl.PipelineError, match=r"over 2\*\*62 records"):
        fl.source(data)
