import numpy as np
import pytest

import functional_loader as fl

NUMBERS = fl.source(range(10))


def epoch(pipeline):
    return [sample for sample, _ in pipeline.iterate(pipeline.init(), epochs=1)]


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
