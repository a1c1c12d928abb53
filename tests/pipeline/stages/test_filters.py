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


NUMBERS = fl.source(range(10))


def inverses(numbers):
    return [1 / (n - 6) for n in numbers]


def test_the_function_gets_a_window_at_a_time_and_may_return_an_array():
    pipeline = NUMBERS.map_many(lambda numbers: np.array(numbers) * 10 + len(numbers), window=4)
    assert epoch(pipeline) == [4, 14, 24, 34, 44, 54, 64, 74, 82, 92]


def test_a_field_is_replaced_and_the_source_is_not_edited():
    def upper(lists):
        for words in lists:
            words[0] = words[0].upper()
        return lists

    records = [{"id": 0, "words": ["a"]}, {"id": 1, "words": ["b"]}]
    found = epoch(fl.source(records).map_many(upper, field="words"))
    assert found == [{"id": 0, "words": ["A"]}, {"id": 1, "words": ["B"]}]
    assert records[0]["words"] == ["a"]


def test_a_bad_record_is_named_and_can_be_skipped_alone():
    with pytest.raises(fl.SampleError, match=r"'map_many\(inverses\)' failed on record 6: Zero"):
        epoch(NUMBERS.map_many(inverses))
    assert epoch(NUMBERS.map_many(inverses).on_error("skip")) == inverses([*range(6), 7, 8, 9])


def out_of_memory(numbers):
    if len(numbers) > 1:
        raise MemoryError
    return numbers


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda numbers: numbers[:1], "a result for each of its 10 samples, and gave 1"),
        (lambda numbers: {"ids": numbers}, "and gave a dict"),
        (lambda numbers: [int(*numbers)], "record 0, record 1, record 2 and 7 more: TypeError"),
        (out_of_memory, "MemoryError"),
    ],
)
def test_a_failure_that_is_no_records_fault_is_never_skipped(function, message):
    with pytest.raises(fl.SampleError, match=message):
        epoch(NUMBERS.map_many(function).on_error("skip"))


def test_a_passing_failure_changes_no_other_samples_company():
    failures = [TimeoutError()]

    def flaky(n):
        if n == 3 and failures:
            raise failures.pop()
        return n

    pipeline = fl.source(range(4)).map(flaky).map_many(lambda many: [len(many)] * len(many))
    with pytest.raises(fl.SampleError, match="TimeoutError"):
        pipeline.step(pipeline.init())
    assert pipeline.step(pipeline.init())[0] == 4
