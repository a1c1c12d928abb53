"""Sources that bend the protocol give the right records, alone and as columns."""

import logging
import random

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from tests.pipeline.running import epoch, first, flat, take


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index

    def __getitems__(self, indices):
        return np.array(indices)


class Blocked(Numbers):
    blocks = 4

    def read_block(self, start, stop):
        return np.arange(start, stop)


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index] * 100


class Subclass(Blocked):
    def __getitem__(self, index):
        return index * 100


class Reusing(Numbers):
    def __init__(self):
        self.buffer = np.zeros(8, int)

    def __getitems__(self, indices):
        self.buffer[: len(indices)] = indices
        return self.buffer[: len(indices)]


class Impostor(Reusing):
    __module__ = "functional_loader.sources.mine"


class GivesColumns(Numbers):
    def __getitems__(self, indices):
        return tuple([-1] * len(indices) for _ in indices)


class GivesTooFew(Numbers):
    def __getitems__(self, indices):
        return [-1] * (len(indices) - 1)


class ShortBlocks(Blocked):
    def read_block(self, start, stop):
        return np.arange(start + 1, stop)


PLACES = {
    "alone": (lambda column: column, lambda batch: batch),
    "dict": (lambda column: {"a": range(8), "x": column}, lambda batch: batch["x"]),
    "beside blocks": (lambda column: (Blocked(), column), lambda batch: batch[1]),
    "nested": (lambda column: {"a": (np.zeros(8), column)}, lambda batch: batch["a"][1]),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("column", "scale"),
    [
        (Forwarding(Numbers()), 100),
        (Forwarding(Blocked()), 100),
        (Subclass(), 100),
        (Reusing(), 1),
        (Impostor(), 1),
        (GivesColumns(), 1),
        (GivesTooFew(), 1),
        (ShortBlocks(), 1),
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_records_are_those_that_indexing_gives(column, scale, mapped, place):
    put, get = PLACES[place]
    pipeline = fl.source(put(column))
    batches = epoch((pipeline.map(lambda x: x) if mapped else pipeline).batch(4))
    assert flat(map(get, batches)) == [n * scale for n in range(8)]


def test_a_buffer_that_is_reused_within_one_batch_spoils_nothing():
    source = fl.source(Reusing())
    pipeline = fl.concat([source[:4], source[4:]])[[0, 4, 1, 5]].batch(4)
    assert first(pipeline).tolist() == [0, 4, 1, 5]


def test_a_subclass_of_a_reader_is_indexed_in_its_own_way(tmp_path):
    class Shifted(sources.Tokens):
        def __getitem__(self, index):
            return super().__getitem__(index) + 1

    np.save(tmp_path / "tokens.npy", np.arange(4))
    assert first(fl.source(Shifted(tmp_path / "tokens.npy", 2)).batch(2)).tolist() == [
        [1, 2],
        [3, 4],
    ]


class Dataset:
    __module__ = "torch.utils.data"


class Augmenting(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return random.random()


@pytest.mark.parametrize("place", PLACES)
def test_a_torch_data_set_is_seeded_wherever_it_stands(place):
    put, get = PLACES[place]
    once, again = (flat(map(get, epoch(fl.source(put(Augmenting())).batch(4)))) for _ in "ab")
    assert once == again
    assert len(set(once)) == 8


def test_two_columns_of_one_data_set_draw_differently():
    left, right, _ = first(fl.source((Augmenting(), Augmenting(), Blocked())))
    assert left != right


def test_a_failing_read_block_is_reported_once_a_block(caplog):
    class Broken(Blocked):
        def read_block(self, start, stop):
            raise TypeError("a slip")

    with caplog.at_level(logging.WARNING, "functional_loader"):
        assert flat(epoch(fl.source(Broken()).batch(2))) == list(range(8))
    assert [m[:16] for m in caplog.messages] == ["read_block(0, 4)", "read_block(4, 8)"]
    assert "TypeError('a slip')" in caplog.messages[0]


def test_a_source_of_one_block_is_decoded_once_however_it_is_shuffled():
    class Whole(Blocked):
        blocks = 8

        def read_block(self, start, stop):
            reads.append(start)
            return super().read_block(start, stop)

    reads = []
    take(fl.source(Whole()).shuffle().batch(2), 4)
    assert reads == [0]


def test_a_row_of_columns_is_one_record_with_its_columns_name():
    class Named(Blocked):
        def record_name(self, index):
            return f"file{index}"

    pipeline = fl.source({"label": range(8), "image": Named()}).batch(2)
    assert [placed.name for placed in pipeline.explain(pipeline.init())] == ["file0", "file1"]


def test_an_outage_that_a_reader_has_given_up_on_is_not_met_again_for_a_record():
    class Remote:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return self.__getitems__([index])

        def __getitems__(self, indices):
            tried.append(indices)
            raise fl.SourceError("no answer") from TimeoutError()

    tried = []
    with pytest.raises(fl.SourceError, match="no answer"):
        first(fl.source(Remote()).batch(4))
    assert len(tried) == 1


def test_a_map_cannot_edit_a_decoded_block():
    class Lists(Numbers):
        blocks = 8

        def read_block(self, start, stop):
            return [[number] for number in range(start, stop)]

    class Alone(Numbers):
        __getitems__ = None
        records = [[number] for number in range(8)]  # noqa: RUF012

        def __getitem__(self, index):
            return self.records[index]

    for source in Lists(), Alone():
        pipeline = fl.source(source).map(lambda row: row.append(-1) or row).batch(2)
        assert [first(pipeline).tolist() for _ in range(2)] == [[[0, -1], [1, -1]]] * 2


def test_blocks_of_empty_rows_make_a_batch():
    class Empty(Numbers):
        blocks = 4

        def read_block(self, start, stop):
            return np.zeros((stop - start, 2, 0))

    assert first(fl.source(Empty()).batch(6)).shape == (6, 2, 0)


def test_blocks_of_different_dtypes_are_not_cast_to_the_first():
    class Mixed(Numbers):
        blocks = 4

        def read_block(self, start, stop):
            return np.arange(start, stop) + (0.5 if start else 0)

    with pytest.raises(fl.SampleError, match="int64"):
        first(fl.source(Mixed()).batch(8))
