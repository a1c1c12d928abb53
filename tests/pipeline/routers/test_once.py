"""`mix(length="once")`: an epoch is one pass over every part."""

import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import flat, numbers, odd, take

SMALL, LARGE = numbers(7).shuffle(), numbers(60)[10:].shuffle()
LINES = fl.stream([100, 200], lambda at: range(at, at + 20)).shuffle()
EVERY = [*range(7), *range(10, 60)]


def once(**parts):
    return fl.mix(parts, dict.fromkeys(parts, 1), "once")


def epochs(pipeline, state, count):
    """Each epoch's records, with a resume at every step."""
    found = [[] for _ in range(count)]
    while state.epoch < count:
        batch, after = pipeline.step(state)
        found[state.epoch] += batch.tolist()
        state = through_json(after)
    return found


@pytest.mark.parametrize(
    ("pipeline", "expected"),
    [
        (once(a=SMALL, b=LARGE).batch(4), EVERY),
        (once(a=SMALL, b=LARGE).filter(odd, window=8).batch(4), list(filter(odd, EVERY))),
        (once(a=SMALL, b=LINES).batch(4), [*range(7), *range(100, 120), *range(200, 220)]),
        (once(a=SMALL.batch(2), b=LARGE.filter(bool).batch(8)), EVERY),
        (once(a=once(c=SMALL), b=LARGE).batch(4), EVERY),
        (once(a=SMALL, b=LARGE.exclude(range(20, 60), skip=True)).batch(4), EVERY[:17]),
    ],
)
def test_every_epoch_has_each_record_once(pipeline, expected):
    for seed in range(5):
        first, second = epochs(pipeline, pipeline.init(seed), 2)
        assert sorted(first) == sorted(second) == expected and first != second


def test_the_weights_hold_until_a_part_runs_out():
    parts = {"a": numbers(600), "b": numbers(3000)[1000:]}
    pipeline = fl.mix(parts, {"a": 3, "b": 1}, "once").batch(512)
    assert pipeline.steps_per_epoch == 6
    assert (pipeline.step(pipeline.init())[0] < 1000).sum() == pytest.approx(384, abs=3)


def test_a_dropped_remainder_does_not_shift_the_next_epoch():
    pipeline = once(a=SMALL, b=LARGE).batch(10, "drop")
    for records in epochs(pipeline, pipeline.init(), 3):
        assert len(set(records)) == len(records) == 50


@pytest.mark.parametrize("parts", [{"b": LARGE}, {"a": SMALL, "b": LARGE, "c": numbers(99)[90:]}])
def test_parts_may_come_and_go_in_the_middle_of_an_epoch(parts):
    before = once(a=SMALL, b=LARGE).batch(4)
    taken = list(before.iterate(before.init(), steps=2))
    (rest,) = epochs(once(**parts).batch(4), taken[-1][1], 1)
    given = flat(batch for batch, _ in taken) + rest
    added = [*range(90, 99)] if "c" in parts else []
    assert sorted(n for n in given if n >= 10) == EVERY[7:] + added


def test_a_part_that_could_never_be_passed_is_refused():
    with pytest.raises(fl.PipelineError, match="'b' has the weight 0"):
        fl.mix({"a": SMALL, "b": LARGE}, {"a": 1, "b": 0}, "once")
    with pytest.raises(fl.PipelineError, match="'a' is endless"):
        once(a=fl.mix({"c": SMALL}, {"c": 1}))


def test_each_lane_makes_its_own_pass():
    pipeline = once(a=numbers(8).filter(bool), b=LARGE.filter(bool)).shuffle(lanes=2)
    pipeline = pipeline.batch(2, "wrap")
    batches, state = take(pipeline, 20)
    assert len(set(flat(batches))) == 40
    halves = [take(pipeline.shard(host, 2), 20)[1] for host in range(2)]
    assert fl.State.merge(halves) == state
