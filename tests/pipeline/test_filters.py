import tracemalloc

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline.windows import window_node
from tests.pipeline.running import epoch, first, flat, numbers, take


@pytest.mark.parametrize(
    "above",
    [
        numbers(40).shuffle(),
        fl.stream([17, 0, 23], range, 2),
        fl.mix({"a": numbers(9), "b": numbers(5)}, {0: {"a": 1}, 13: {"a": 1, "b": 3}}, length=40),
    ],
)
def test_the_result_is_pythons_own_whatever_the_window(above):
    expected = [n for n in epoch(above) if n % 3 for _ in range(n % 4)]
    drawn = []
    for window in (1, 2, 7, 40, None):
        kept = above.filter(lambda n: n % 3, window=window).flat_map(lambda n: [n] * (n % 4))
        assert flat(epoch(kept.batch(5))) == expected
        drawn.append(epoch(kept.random_map(lambda _, rng: rng.random())))
    assert all(draws == drawn[0] for draws in drawn)


def test_a_filter_that_keeps_one_in_10000_holds_none_of_the_rest():
    large = numbers(10**12).map(lambda n: (n, bytes(10_000)))
    pipeline = large.filter(lambda sample: sample[0] % 10_000 == 9_999).batch(2)
    tracemalloc.start()
    try:
        kept, _ = first(pipeline)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept.tolist() == [9_999, 19_999]
    assert peak < 5_000_000


def never(sample):
    return False


@pytest.mark.parametrize(
    "pipeline",
    [
        numbers(600).filter(never, name="picky"),
        numbers(600).filter(never, name="picky").batch(4, "wrap"),
        numbers(600).flat_map(lambda _: [], name="picky").pack(4).batch(4, "drop"),
        fl.stream([5, 5], range).filter(never, name="picky").bucket({4: 2}),
        fl.mix({"a": numbers(9), "b": numbers(9).filter(never, name="picky")}, {"a": 1, "b": 1}),
        fl.mix({"a": numbers(9)}, {"a": 1}).filter(never, name="picky"),
        numbers(10**12).filter(never, name="picky"),
    ],
)
def test_keeping_nothing_is_an_error_that_names_the_stage(pipeline, monkeypatch):
    monkeypatch.setattr(window_node, "_BARREN_SAMPLES", 1000)
    monkeypatch.setattr(window_node, "_BARREN_WINDOWS", 4)
    with pytest.raises(fl.PipelineError, match=r"'picky'.* keeps nothing"):
        take(pipeline, 20)


def test_too_few_survivors_for_one_batch_is_an_error_that_says_so():
    with pytest.raises(fl.PipelineError, match="3 samples do not fill"):
        first(numbers(4).filter(bool).batch(4, "drop"))


@pytest.mark.parametrize("result", [None, "text", {"a": 1}, 3])
def test_flat_map_refuses_what_is_no_sequence_of_samples(result):
    with pytest.raises(fl.SampleError, match=f"record 0.*{type(result).__name__}"):
        first(numbers(1).flat_map(lambda _: result))


def test_a_filter_cannot_change_what_it_judges():
    def spoil(array):
        array += 1
        return True

    assert first(fl.source(np.zeros((1, 2))).filter(spoil)).tolist() == [0, 0]
