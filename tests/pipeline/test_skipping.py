"""`exclude(skip=True)`: the other records close up in the same order, and a state fits any list."""

from collections import Counter

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json
from tests.pipeline.running import DOCUMENTS, epoch, flat, numbers, odd, take

POOL = fl.source(np.arange(1000), name="pool")
OTHER = fl.source(np.arange(1000, 1050), name="other")
SOLVED = np.random.default_rng(0).random(1000) < 0.9


def unsolved(values):
    return [n for n in values if n >= 1000 or not SOLVED[n]]


@pytest.mark.parametrize(
    "samples",
    [
        POOL.shuffle(),
        POOL.shuffle().repeat_each(4),
        POOL.shuffle().filter(odd, window=16),
        POOL.shuffle().flat_map(lambda n: [n, n]),
        fl.concat([OTHER, POOL]).shuffle(),
        fl.concat([OTHER.filter(odd), POOL]),
        fl.zip({"a": POOL, "b": numbers(1000)}).shuffle().map(lambda pair: pair["a"]),
        fl.mix({"a": POOL.shuffle(), "b": OTHER}, {"a": 9, "b": 1}, 1500),
        fl.mix({"a": POOL.shuffle(), "b": OTHER}, {"a": 9, "b": 1}, 1500).filter(odd),
    ],
)
def test_the_rest_close_up_in_the_same_order(samples):
    expected = unsolved(flat(epoch(samples.batch(64))))
    before = samples.exclude({"pool": SOLVED}, skip=True).batch(8)
    after = samples.batch(8).exclude({"pool": np.flatnonzero(SOLVED)}, skip=True)
    for pipeline in before, after:
        batches = epoch(pipeline)
        assert flat(batches) == expected
        assert {len(batch) for batch in batches[:-1]} == {8}
        assert pipeline.count_steps(pipeline.init()) == len(batches)


def test_a_streams_records_are_passed_over():
    lines = fl.stream([0, 100], lambda at: range(at, at + 100)).shuffle()
    solved = [("source", n, "part 100") for n in range(90)]
    expected = [n for n in flat(epoch(lines.batch(8))) if not 100 <= n < 190]
    assert flat(epoch(lines.batch(8).exclude(solved, skip=True))) == expected


def test_each_open_prompt_comes_once_an_epoch_as_the_list_changes_on_any_number_of_hosts():
    groups = POOL.shuffle().repeat_each(4).batch(16, "pad")
    order = flat(epoch(POOL.shuffle().batch(100)))
    rng, solved, state = np.random.default_rng(1), np.zeros(1000, bool), groups.init()
    while not state.epoch:
        solved = rng.random(1000) < rng.choice([0, 0.5, 0.95])
        solved[order[-1]] = False  # So that the epoch has a batch left.
        hosts = rng.choice([1, 2, 4]).item()
        steps = [
            groups.shard(host, hosts).exclude(solved, skip=True).step(state)
            for host in range(hosts)
        ]
        expected = [n for n in order[state.cursor // 4 :] if not solved[n]][:4]
        given = flat(batch.data[batch.valid] for batch, _ in steps)
        assert given == np.repeat(expected, 4).tolist()
        assert len({after for _, after in steps}) == 1
        state = through_json(steps[0][1])
        groups.step(state)  # It fits the pipeline with no list too.


def test_one_prompt_in_a_hundred_is_enough_and_all_come_equally_often():
    pipeline = POOL.shuffle().batch(5, "wrap").exclude(np.arange(10, 1000), skip=True)
    assert Counter(flat(take(pipeline, 20)[0])) == dict.fromkeys(range(10), 10)


def test_samples_draw_as_they_would_with_no_list():
    drawn = POOL.shuffle().random_map(lambda n, rng: np.array([n, rng.integers(2**40)])).batch(8)
    plain = dict(flat(epoch(drawn)))
    assert all(plain[n] == draw for n, draw in flat(epoch(drawn.exclude(SOLVED, skip=True))))


def test_in_a_part_the_mix_keeps_its_weights():
    part = POOL.shuffle().exclude(SOLVED, skip=True)
    pipeline = fl.mix({"a": part, "b": OTHER}, {"a": 1, "b": 1}).batch(16)
    batches, state = take(pipeline, 16)
    own = [n for n in flat(batches) if n < 1000]
    assert own == unsolved(own) and len(own) == pytest.approx(128, abs=2)
    assert pipeline.skip(pipeline.init(), 16) == state


def test_each_lane_closes_up_and_explain_lists_what_comes():
    pipeline = POOL.shuffle(lanes=2).filter(odd).batch(4).exclude(SOLVED, skip=True)
    state = pipeline.skip(pipeline.init(), 3)
    batch = pipeline.step(state)[0].tolist()
    assert batch == unsolved(batch) == [record.index for record in pipeline.explain(state)]
    assert batch == flat(pipeline.shard(host, 2).step(state)[0] for host in range(2))


def test_a_skipped_record_is_no_substitute():
    fragile = numbers(8).map(lambda n: n + 0 // n).on_error("replace", limit=99)
    assert set(flat(take(fragile.batch(2).exclude(range(2, 8), skip=True), 20)[0])) == {1}


@pytest.mark.parametrize(
    ("pipeline", "why"),
    [
        (POOL.batch(4).exclude(range(1000), skip=True), "passes over all"),
        (fl.mix({"a": POOL}, {"a": 1}).batch(4).exclude(range(1000), skip=True), "Giving up"),
        (DOCUMENTS.pack(16).batch(2).exclude([3], skip=True), "Leave out skip=True"),
        (POOL.attach("b", OTHER).exclude({"other": [1]}, skip=True), "that attach draws"),
        (POOL.batch(4).shard(0, 2).exclude([], skip=True), 'remainder="drop"'),
    ],
)
def test_what_cannot_be_done_is_refused(pipeline, why):
    with pytest.raises(fl.PipelineError, match=why):
        pipeline.step(pipeline.init())
