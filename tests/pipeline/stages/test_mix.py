from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import STREAM, epoch, flat, mix_of_ranges, numbers, take

KINDS = {
    "indexed": lambda first: fl.source(range(first, first + 7)).shuffle(),
    "filtered": lambda first: KINDS["indexed"](first).filter(lambda n: n % 3, window=3),
    "streamed": lambda first: fl.stream([first, first + 4], lambda n: range(n, n + 4), window=3),
}


def mix_of(weights, kind="indexed", **options):
    """The part "a" gives numbers from 0, "b" from 100, and so on."""
    names = {name for w in weights.values() for name in w} if 0 in weights else weights
    parts = {name: KINDS[kind](100 * "abcd".index(name)) for name in names}
    return fl.mix(parts, weights, **options)


def of_part(samples, name):
    return [sample for sample in samples if sample // 100 == "abcd".index(name)]


@pytest.mark.parametrize("seed", range(5))
def test_each_share_is_within_a_point_of_its_weight_over_10000_samples(seed):
    pipeline = mix_of({"a": 5, "b": 3, "c": 1.9, "d": 0.1}).batch(10_000)
    shares = np.bincount(pipeline.step(pipeline.init(seed))[0] // 100) / 10_000
    assert np.abs(shares - [0.5, 0.3, 0.19, 0.01]).max() < 0.002


@pytest.mark.parametrize("size", [2, 8, 256])
def test_every_row_and_so_every_shard_sees_every_part_in_proportion(size):
    count = 51_200
    owners = take(mix_of({"a": 1, "b": 1}).batch(count), 1)[0][0].reshape(-1, size) // 100
    assert np.abs(owners.mean(axis=0) - 0.5).max() < 4.5 * 0.5 / np.sqrt(count / size)


def test_a_schedule_changes_the_weights_at_its_exact_sample_counted_over_epochs():
    pipeline = mix_of({0: {"a": 1}, 13: {"b": 1}, 14: {"c": 1}}, length=10).batch(4)
    batches, state = take(pipeline, 6)
    assert [n // 100 for n in flat(batches)] == [0] * 13 + [1] + [2] * 6
    assert (state.epoch, state.cursor, pipeline.steps_per_epoch) == (2, 0, 3)


def test_each_part_cycles_through_its_own_epochs():
    cycles = np.reshape(of_part(take(mix_of({"a": 1, "b": 3}), 200)[0], "a")[:28], (4, 7))
    assert all(sorted(cycle) == list(range(7)) for cycle in cycles)
    assert len(set(map(tuple, cycles))) > 1


def test_the_order_in_which_parts_are_written_changes_nothing():
    assert take(mix_of({"a": 1, "b": 2}), 30) == take(mix_of({"b": 4, "a": 2}), 30)


@pytest.mark.parametrize(
    "unread", [numbers(3).map(pytest.fail).filter(bool), fl.stream([1], pytest.fail)]
)
def test_a_part_of_weight_zero_is_not_read(unread):
    assert take(fl.mix({"a": numbers(2), "b": unread}, {"a": 1, "b": 0}), 4)[0] == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "empty",
    [numbers(3).filter(lambda _: False), fl.stream([0, 0], range), numbers(1).partition(1, 2)],
)
def test_an_empty_part_is_named(empty):
    with pytest.raises(fl.PipelineError, match="part 'b' is empty"):
        take(fl.mix({"a": numbers(2), "b": empty}, {"a": 1, "b": 1}), 20)


PHASES = [
    {"b": 1, "c": 1},
    {"b": 5, "c": 1},
    {"b": 0, "c": 1},
    {"a": 1, "b": 1, "c": 1},
    {"a": 1, "c": 2},
    {"a": 1, "b": 1, "c": 1},
]


@pytest.mark.parametrize(("kind", "below"), [*((kind, False) for kind in KINDS), ("indexed", True)])
def test_each_part_goes_on_where_it_stopped_through_new_weights_and_parts(kind, below):
    samples, state = [], fl.State(0)
    for weights in PHASES:
        if below:  # The open window may still draw on a part that is on its way out.
            weights = {"b": 0} | weights
        pipeline = mix_of(weights, kind)
        pipeline = pipeline.filter(lambda _: True, window=5) if below else pipeline
        batches, state = take(pipeline.batch(3), 4, through_json(state))
        samples += flat(batches)
    for name in "abc":
        own = of_part(samples, name)
        assert own == take(mix_of({name: 1}, kind), len(own))[0]


def test_below_a_mix_new_weights_apply_from_the_next_window():
    def filtered(weights):
        return mix_of(weights).filter(lambda _: True, window=10)

    _, state = take(filtered({"a": 1, "b": 0}), 4)
    samples, _ = take(filtered({"a": 0, "b": 1}), 12, state)
    assert [n // 100 for n in samples] == [0] * 6 + [1] * 6
    with pytest.raises(fl.StateMismatch, match="no longer has"):
        filtered({"b": 1}).step(state)
    assert filtered({"b": 1}).step(filtered({"b": 1}).adopt(state, inexact=True))[0] >= 100


def test_200_parts_each_get_their_share():
    parts = {str(n): fl.source([n]) for n in range(200)}
    pipeline = fl.mix(parts, dict.fromkeys(parts, 1), length=10_000).batch(1000)
    counts = Counter(flat(epoch(pipeline)))
    assert len(counts) == 200
    assert all(abs(count - 50) <= 6 for count in counts.values())


def test_new_weights_leave_an_inner_mix_alone():
    outer = fl.mix(
        {"inner": mix_of_ranges("a", "b"), "other": numbers(9)}, {"inner": 1, "other": 1}
    )
    drawn, _ = take(outer, 40, outer.reweigh(outer.init(), {"inner": 1, "other": 0}))
    assert 15 <= sum(n >= 50 for n in drawn) <= 25


def test_corrupt_weights_are_refused():
    mix = mix_of_ranges("a", "b")
    stored = mix.reweigh(mix.init(), {"a": 1, "b": 3}).to_dict()
    stored["carry"]["weights"][1] //= 2
    with pytest.raises(fl.StateError, match="weights"):
        mix.step(fl.State.from_dict(stored))


@pytest.mark.parametrize("excluded", [(), range(10)])
@pytest.mark.parametrize("records", [np.arange(40), range(40)], ids=["an array", "a sequence"])
def test_a_few_rows_of_a_mixs_part_are_those_of_a_bulk_read(records, excluded):
    def samples(size):
        own = fl.source(records).shuffle().partition(1, 2)
        own = own.map_with_context(lambda n, context: np.array([n, context.position]))
        pipeline = fl.mix({"a": own}, {"a": 1}).exclude([("a", n) for n in excluded]).batch(size)
        steps = pipeline.iterate(pipeline.init(), steps=60 // size)
        return np.concatenate([batch for batch, _ in steps]).tolist()

    assert samples(1) == samples(3) == samples(20)


def two_parts(weights, **options):
    parts = {"low": numbers(1000), "high": STREAM.map(lambda n: n + 1000)}
    return fl.mix(parts, dict(zip(parts, weights, strict=True)), **options)


@pytest.mark.parametrize(
    "finish",
    [
        lambda p: p,
        lambda p: p.filter(bool, window=16),
        lambda p: p.shuffle(lanes=2).filter(bool, window=4),
    ],
)
def test_reweigh_gives_what_a_mix_with_those_weights_would_and_is_remembered(finish):
    pipeline, other = (finish(two_parts(weights)).batch(10) for weights in ((1, 1), (1, 9)))
    _, state = take(pipeline, 3)
    steered = through_json(pipeline.reweigh(state, {"low": 1, "high": 9}))
    with fl.Loader(pipeline, 1, "thread") as loader:
        loader.step(state)
        found = list(loader.iterate(steered, steps=9))
    assert flat(batch for batch, _ in found) == flat(take(other, 9, state)[0])
    expected = other.reweigh(take(other, 9, state)[1], None)
    assert pipeline.reweigh(pipeline.adopt(found[-1][1]), None) == expected
    assert "weights" not in dict(expected.carry)


def test_reweigh_says_that_a_stored_state_must_be_read_first():
    pipeline = two_parts((1, 1))
    with pytest.raises(fl.StateError, match=r"Expected a State.*from_dict"):
        pipeline.reweigh(pipeline.init().to_dict(), {"low": 1, "high": 2})


def test_weights_for_other_parts_are_refused_until_they_are_replaced():
    state = two_parts((1, 1)).reweigh(two_parts((1, 1)).init(), {"low": 0, "high": 1})
    other = fl.mix({"low": numbers(1000), "new": numbers(3)}, {"low": 1, "new": 0})
    with pytest.raises(fl.StateMismatch, match="weights for other parts"):
        other.step(state)
    assert take(other, 4, other.reweigh(state, {"low": 0, "new": 1}))[0] == [0, 1, 2, 0]


def test_a_loader_that_is_reweighed_every_few_steps_stops_computing_what_is_thrown_away():
    loaded = []
    pipeline = two_parts((1, 1)).map(loaded.append).batch(1)
    state = pipeline.init()
    with fl.Loader(pipeline, 2, "thread", prefetch=8) as loader:
        for step in range(200):
            _, state = loader.step(state)
            if step % 5 == 4:
                state = pipeline.reweigh(state, {"low": step, "high": 50})
    assert len(loaded) <= 200 + 8
