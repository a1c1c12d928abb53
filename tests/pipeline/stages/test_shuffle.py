"""`shuffle`, downstream of every kind of stage."""

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.material import Log
from tests.laws.test_counting import RECORDS, Chunks
from tests.pipeline.running import epoch, even_mix, failing_on, first, flat, numbers, odd, take

S, R = numbers(2000), fl.stream([0, 1000], lambda start: range(start, start + 1000))


@pytest.mark.parametrize(
    "above",
    [
        S.filter(odd),
        S.map(failing_on(*range(0, 2000, 2))).on_error("skip"),
        S.flat_map(lambda n: [n] * odd(n)),
        even_mix(S[1:1000:2], S[1001::2], length=1000),
        fl.concat([S[:1000].shuffle(), S[1000:].shuffle()]).filter(odd),
        fl.stream([0, 1000], lambda at: range(at, at + 1000), window=2000).filter(odd),
    ],
)
def test_a_shuffle_below_anything_reaches_across_the_whole_epoch(above):
    one, other = (epoch(above.shuffle(), seed) for seed in range(2))
    assert one != other
    assert len(set(one) & set(range(1, 2000, 2))) > 990
    assert {number // 200 for number in one[:100]} == set(range(10))


@pytest.mark.parametrize("lengths", [None, [400] * 64])
def test_a_batch_of_rows_from_long_books_holds_many_books(lengths):
    books = numbers(64).map(lambda n: np.full(400, n + 1)).shuffle()
    rows = books.pack(8, split=True, lengths=lengths)
    assert len(np.unique(first(rows.batch(32))["tokens"])) == 1
    assert len(np.unique(first(rows.shuffle().batch(32))["tokens"])) > 20


@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 3, "executor": "thread"}])
@pytest.mark.parametrize(
    "subset",
    [
        lambda p: p.split([0.2, 0.8])[0],
        lambda p: p[np.arange(RECORDS) % 25 == 0],
        lambda p: p[[239, 3, 3, 100, 4, 101, 55]],
        lambda p: p.sample(np.arange(RECORDS) % 3, 50),
        lambda p: p[::-3].split([0.5, 0.5])[1],
    ],
)
def test_a_subset_is_shuffled_by_blocks_and_each_is_decoded_once(subset, options, tmp_path):
    expected = sorted(epoch(subset(numbers(RECORDS))))
    pipeline = subset(fl.source(Chunks(log := Log(tmp_path / "log")))).shuffle(blocks=2).batch(4)
    with fl.Loader(pipeline, **options) as loader:
        found = flat(batch for batch, _ in loader.iterate(pipeline.init(), epochs=1))
    assert sorted(found) == expected != found
    assert log.numbers() == sorted({number // 10 for number in expected})


def test_scattered_reads_of_large_data_warn_and_ascending_ones_need_not(tmp_path, monkeypatch):
    monkeypatch.setattr("functional_loader.pipeline.choosing.blocks._BUDGET", 100)
    source = fl.source(Chunks(log := Log(tmp_path / "log")))
    for scattered in (
        source[np.arange(RECORDS)[::-1]],
        source.sample([1] * RECORDS, 99).filter(odd),
    ):
        with pytest.warns(UserWarning, match=r"block of about 10.*shuffle\(\) after it"):
            scattered.init()
    source[np.arange(RECORDS)[::-1]].shuffle().init()
    source.sample([1] * RECORDS, 99).shuffle().filter(odd).init()
    source = fl.source(Chunks(log := Log(tmp_path / "ascending")))
    assert flat(take(source[np.arange(RECORDS) % 40 < 9].batch(6), 9)[0])[-1] == 208
    assert log.numbers() == list(range(0, 24, 4))


def hundreds(*starts):
    return fl.stream(starts, lambda at: range(at, at + 100))


@pytest.mark.parametrize(
    "below",
    [
        lambda p: p.filter(bool, window=4).shuffle(),
        lambda p: p.shuffle().shuffle(),
        lambda p: p.filter(bool).shuffle()[:40].filter(bool).shuffle().shuffle(),
        lambda p: fl.mix({"a": p, "b": hundreds(500)[:30]}, {"a": 1, "b": 1}).shuffle(),
    ],
)
def test_a_shuffle_reaches_a_slice_through_other_stages(below):
    own = [n for n in take(below(hundreds(100)[:20]), 60)[0] if n < 500][:20]
    assert own != sorted(own) == list(range(100, 120))
