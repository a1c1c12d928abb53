import numpy as np
import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, even_mix, failing_on, first, numbers, take

SIZES = np.random.default_rng(0).integers(1, 30, 200)
SHUFFLED = numbers(200).shuffle()
MEASURES = pytest.mark.parametrize("measure", [SIZES.item, SIZES], ids=["function", "array"])


def pairs(measures, rng):
    return [[n, n + 1] for n in range(0, len(measures) - 1, 2)]


def noting(seen):
    return lambda number: seen.append(number) or number


@MEASURES
def test_each_sample_is_in_one_list_and_the_lists_are_nearly_full(measure):
    rows = epoch(SHUFFLED.combine(measure, 64))
    assert sorted(n for row in rows for n in row) == list(range(200))
    assert max(SIZES[row].sum() for row in rows) == 64
    assert len(rows) <= SIZES.sum() // 64 + 2


def test_every_entry_of_a_budget_holds_and_other_measures_are_ignored():
    sizes = {"nodes": SIZES, "edges": SIZES[::-1] * 3, "name": np.array(["a"] * 200)}
    budget = {"edges": 150, "nodes": 64}
    rows = epoch(SHUFFLED.combine(sizes, budget))
    assert all(sizes[key][row].sum() <= budget[key] for row in rows for key in budget)
    assert len(rows) <= sizes["edges"].sum() / 150 * 1.1
    assert rows == epoch(SHUFFLED.combine(lambda n: {k: v[n] for k, v in sizes.items()}, budget))


def test_no_rounding_puts_a_list_over_its_budget():
    rows = epoch(fl.source([0.1, 0.2] * 20 + [0.3, 0.0]).combine(float, 0.3))
    assert max(map(sum, rows)) <= 0.3
    assert sum(map(len, rows)) == 42
    assert epoch(fl.source([0.25, 0.5, 0.25]).combine(float, 1)) == [[0.25, 0.5, 0.25]]


def test_with_an_array_a_host_reads_only_its_own_rows():
    seen = []
    host = SHUFFLED.map(noting(seen)).combine(SIZES, 64).batch(8, "drop", list).shard(1, 4)
    batches, _ = take(host, 3)
    assert seen == [n for batch in batches for row in batch for n in row]


def test_downstream_of_a_mix_the_arrays_are_given_by_part():
    mix = even_mix(numbers(200)[:100], numbers(200)[100:].shuffle())
    stated = mix.combine({"a": SIZES, "b": SIZES}, 64, window=50)
    assert take(stated, 30)[0] == take(mix.combine(SIZES.item, 64, window=50), 30)[0]
    with pytest.raises(fl.PipelineError, match=r"a dict for \['a', 'b'\]"):
        mix.combine(SIZES, 64)


def test_a_rule_may_leave_samples_out_and_draws_anew_in_each_window():
    def one_at_random(measures, rng):
        return [[], rng.integers(len(measures), size=1)]

    pipeline = numbers(200).combine(str, arrange=one_at_random, window=10)
    rows = epoch(pipeline)
    assert [n // 10 for (n,) in rows] == list(range(20))
    assert len({n % 10 for (n,) in rows}) > 4
    assert epoch(pipeline) == rows != epoch(pipeline, number=1)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ([[0, 0]], "index 0 twice"),
        ([[-1]], "indices from 0 to 3, not -1"),
        ([[4]], "indices from 0 to 3, not 4"),
        ([[0.0]], "indices from 0 to 3, not 0.0"),
        ([0, 1], "lists of indices"),
        ({0: [1]}, "lists of indices"),
        ([{0: [1]}], "lists of indices"),
        (None, "lists of indices"),
    ],
)
def test_a_faulty_rule_is_an_error_that_on_error_cannot_hide(made, message):
    pipeline = numbers(4).combine(int, arrange=lambda *_: made).on_error("skip")
    with pytest.raises(fl.SampleError, match=message):
        first(pipeline)


def test_a_failure_upstream_is_raised_or_skipped_whatever_the_rule():
    pipeline = numbers(7).map(failing_on(3)).combine(int, arrange=pairs)
    with pytest.raises(fl.SampleError, match="record 3"):
        first(pipeline)
    assert epoch(pipeline.on_error("skip")) == [[0, 1], [2, 4], [5, 6]]


def test_a_sample_over_the_budget_is_named_and_the_advice_works():
    record = int(np.argmax(SIZES > 25))
    with pytest.raises(fl.SampleError, match=f"record {record}.*over the budget of 25.*subset"):
        first(numbers(200).combine(SIZES, 25))
    rows = epoch(numbers(200)[SIZES <= 25].combine(SIZES, 25))
    assert sum(map(len, rows)) == np.count_nonzero(SIZES <= 25)


@pytest.mark.parametrize(
    ("measure", "budget", "message"),
    [
        (lambda n: -1, 5, "must be 0 or more"),
        (lambda n: float("nan"), 5, "must be 0 or more"),
        (lambda n: {"a": 1}, 5, "must be a number"),
        (lambda n: 1, {"a": 5}, r"must be a dict with \['a'\]"),
        (lambda n: {"b": 1}, {"a": 5}, r"must be a dict with \['a'\]"),
    ],
)
def test_a_measure_must_fit_the_budget_in_kind(measure, budget, message):
    with pytest.raises(fl.SampleError, match=message):
        first(SHUFFLED.combine(measure, budget))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SHUFFLED.combine(int), "either a budget or arrange="),
        (lambda: SHUFFLED.combine(int, 5, arrange=pairs), "and not both"),
        (lambda: SHUFFLED.combine(int, 0), "budget"),
        (lambda: SHUFFLED.combine("size", 5), "a function, an array"),
        (lambda: SHUFFLED.combine(SIZES[:9], 64), "each of the 200 records"),
        (lambda: SHUFFLED.filter(bool).combine(SIZES, 64), "Give a function in its place"),
        (lambda: SHUFFLED.combine(SIZES, 64).filter(bool), "Give a function in its place"),
        (lambda: SHUFFLED.on_error("replace").combine(SIZES, 64), "a substitute has another"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(fl.PipelineError, match=message):
        make()


@MEASURES
def test_exclude_takes_one_sample_out_of_its_list(measure):
    pipeline = SHUFFLED.combine(measure, 64).batch(4, "keep", list)
    rows, state = pipeline.step(pipeline.init(0))
    gone = rows[1].pop(0)
    without = pipeline.exclude([("source", gone)])
    assert without.step(pipeline.init(0)) == (rows, state)
    listed = [(placed.index, placed.valid) for placed in without.explain(pipeline.init(0))]
    assert listed == [(n, True) for row in rows for n in row]


@MEASURES
def test_another_list_takes_the_place_of_one_that_is_excluded_whole(measure):
    pipeline = SHUFFLED.combine(measure, 64).batch(4, "pad", list)
    gone = first(pipeline).data[1]
    rows, valid = first(pipeline.exclude([("source", n) for n in gone]))
    assert valid.tolist() == [True, False, True, True]
    assert rows[1] and set(gone).isdisjoint(rows[1])


def test_with_an_array_an_excluded_record_is_not_read():
    pipeline = numbers(6).map(failing_on(2)).combine(SIZES[:6], arrange=pairs)
    assert epoch(pipeline.exclude([("source", 2)])) == [[0, 1], [3], [4, 5]]


def test_exclude_is_refused_where_a_later_stage_depends_on_the_lists():
    with pytest.raises(fl.PipelineError, match="upstream of combine"):
        first(SHUFFLED.combine(int, 999).filter(bool).exclude([("source", 2)]))


def test_a_state_is_refused_under_another_budget():
    _, state = take(SHUFFLED.combine(SIZES, 64), 2)
    with pytest.raises(fl.StateMismatch):
        SHUFFLED.combine(SIZES, 65).step(state)
