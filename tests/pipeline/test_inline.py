"""Remainders, shards, and the ways of moving a state."""

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import rows
from tests.laws.material import Stored
from tests.pipeline.running import epoch, first, flat, lists, numbers, take

FIVE = {
    "indexed": numbers(5),
    "filtered": numbers(9).filter(lambda n: n < 5, window=2),
    "streamed": fl.stream([5, 0], range, window=5),
}


@pytest.mark.parametrize("kind", FIVE)
@pytest.mark.parametrize(
    ("remainder", "batches", "places"),
    [
        ("keep", [[0, 1], [2, 3], [4], [0, 1]], [(0, 2), (0, 4), (1, 0), (1, 2)]),
        ("drop", [[0, 1], [2, 3], [0, 1], [2, 3]], [(0, 2), (1, 0), (1, 2), (2, 0)]),
        ("wrap", [[0, 1], [2, 3], [4, 0], [1, 2]], [(0, 2), (0, 4), (1, 1), (1, 3)]),
    ],
)
def test_remainders(kind, remainder, batches, places):
    pipeline = FIVE[kind].batch(2, remainder)
    taken = list(pipeline.iterate(pipeline.init(), steps=4))
    assert [batch.tolist() for batch, _ in taken] == batches
    assert [(state.epoch, state.cursor) for _, state in taken] == places
    assert pipeline.steps_per_epoch == (len(epoch(pipeline)) if kind == "indexed" else None)


@pytest.mark.parametrize("kind", FIVE)
def test_wrap_may_need_several_epochs(kind):
    (batch,), state = take(FIVE[kind].batch(12, "wrap"), 1)
    assert batch.tolist() == [*range(5), *range(5), 0, 1]
    assert (state.epoch, state.cursor) == (2, 2)


@pytest.mark.parametrize("kind", FIVE)
def test_filler_repeats_the_global_batchs_first_record_on_every_shard(kind):
    hosts = [epoch(FIVE[kind].batch(4, "pad").shard(index, 2)) for index in range(2)]
    assert lists(batch.data for host in hosts for batch in host) == [[0, 1], [4, 4], [2, 3], [4, 4]]
    assert lists(b.valid for host in hosts for b in host) == [[1, 1], [1, 0], [1, 1], [0, 0]]


@pytest.mark.parametrize("kind", FIVE)
def test_the_batch_size_may_change_at_a_resume(kind):
    _, state = take(FIVE[kind].batch(2), 1)
    assert lists(take(FIVE[kind].batch(3), 2, state)[0]) == [[2, 3, 4], [0, 1, 2]]
    bigger = FIVE[kind].batch(4, "drop")
    assert bigger.step(state)[0].tolist() == [0, 1, 2, 3]
    with pytest.raises(fl.StateError, match=r"no batch left.*epochs=2"):
        list(bigger.iterate(state, epochs=1))
    assert lists(batch for batch, _ in bigger.iterate(state, epochs=2)) == [[0, 1, 2, 3]]


def test_iterate_ends_at_the_first_limit():
    pipeline = numbers(4).batch(2)
    _, state = take(pipeline, 1)
    limits = [(2, None), (0, None), (None, 0), (1, 9), (9, 2)]
    assert [len(list(pipeline.iterate(state, *limit))) for limit in limits] == [3, 0, 0, 1, 2]


@pytest.mark.parametrize("remainder", ["keep", "drop", "wrap", "pad"])
@pytest.mark.parametrize("samples", [numbers(7), fl.mix({"a": numbers(3)}, {"a": 1}, length=7)])
def test_skip_is_stepping_from_any_cursor(samples, remainder):
    pipeline = samples.batch(3, remainder)
    for cursor in range(8):
        start = samples.skip(samples.init(), cursor)
        states = [start, *(state for _, state in pipeline.iterate(start, steps=9))]
        assert [pipeline.skip(start, steps) for steps in range(10)] == states


def test_skip_and_explain_load_nothing():
    pipeline = fl.source(range(10**6), name="n").shuffle().map(lambda _: 1 / 0).batch(4)
    state = pipeline.skip(pipeline.init(), 1_250_001)
    assert (state.epoch, state.cursor) == (5, 4)
    records = numbers(10**6).shuffle().batch(4).step(state)[0].tolist()
    assert list(pipeline.explain(state)) == [(r, "n", n, None, True) for r, n in enumerate(records)]


def test_explain_names_each_record_through_mixes_and_packing():
    parts = {name: fl.source([[100 * n + i] * 2 for i in range(9)]) for n, name in enumerate("ab")}
    pipeline = fl.mix(parts, {"a": 1, "b": 1}).pack(4).batch(3)
    explained = pipeline.explain(pipeline.init())
    tokens = [100 * "ab".index(placed.source) + placed.index for placed in explained]
    assert tokens == first(pipeline)["tokens"][:, ::2].ravel().tolist()
    assert [placed.row for placed in explained] == [0, 0, 1, 1, 2, 2]
    assert repr(explained).splitlines()[0].split() == ["row", "source", "record", "name"]


@pytest.mark.parametrize("shuffle", [{}, {"blocks": 2, "lanes": 1024}])
def test_1024_shards_of_a_trillion_records_join_to_the_whole_batch(shuffle):
    ids = fl.source(Stored(10**12, 0, 1000)).map(lambda document: document["id"])
    whole = ids.shuffle(**shuffle).batch(2048, "drop")
    state = whole.skip(whole.init(), 123_456_789)
    batch, after = whole.step(state)
    hosts = [whole.shard(index, 1024).step(state) for index in range(1024)]
    assert flat(own for own, _ in hosts) == batch.tolist()
    assert len(set(batch.tolist())) == 2048
    assert {own_after for _, own_after in hosts} == {after}


def test_a_state_that_would_leave_shards_an_uneven_batch_is_refused():
    _, state = take(numbers(8).batch(5), 1)
    with pytest.raises(fl.StateError, match="3 rows, which 2 shards cannot split"):
        numbers(8).batch(4).shard(0, 2).step(state)


def test_a_pipeline_is_unchanged_by_those_made_from_it():
    base = fl.stream([9, 9], lambda n: ({"tokens": np.array([i])} for i in range(n)))
    small, large = (base.filter(bool, window=window) for window in (2, 5))
    alone = [[rows(sample) for sample in epoch(pipeline)] for pipeline in (small, large)]
    both = zip(*(p.iterate(p.init(), epochs=1) for p in (small, large)), strict=True)
    assert [[rows(a), rows(b)] for (a, _), (b, _) in both] == list(
        map(list, zip(*alone, strict=True))
    )


def test_a_slice_of_a_partition_is_iterated_by_steps():
    pipeline = numbers(9).partition(0, 2).filter(bool)[:4]
    with pytest.raises(fl.PipelineError, match="steps="):
        pipeline.iterate(pipeline.init(), epochs=1)


NUMBERS = np.arange(70 * 2).reshape(70, 2)


SOURCES = [
    NUMBERS,
    {"x": NUMBERS, "y": NUMBERS[:, 0]},
    {"x": NUMBERS, "y": NUMBERS[:, 0].astype(str)},
]


@pytest.mark.parametrize("data", SOURCES, ids=["array", "columns", "text"])
@pytest.mark.parametrize("remainder", ["keep", "drop", "wrap", "pad"])
@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_a_run_of_gathers_equals_steps_from_stored_states(data, remainder, shard):
    pipeline, other = (fl.source(data).shuffle().batch(8, remainder).shard(*shard) for _ in "ab")
    before = pipeline.init(seed=3)
    for batch, after in pipeline.iterate(before, steps=30):
        expected, state = other.step(fl.State.from_dict(before.to_dict()))
        np.testing.assert_equal(batch, expected)
        assert after == state
        before = after


def test_a_map_that_edits_a_gathered_row_changes_neither_the_source_nor_a_repeat():
    def negate(row):
        row *= -1
        return row

    data = NUMBERS.copy()
    pipeline = fl.source(data).repeat_each(2).map(negate).batch(16)
    assert pipeline.step(pipeline.init())[0].tolist() == (-NUMBERS[:8]).repeat(2, 0).tolist()
    assert (data == NUMBERS).all()


def test_the_first_window_of_the_next_epoch_is_computed_ahead_unless_the_loop_ends():
    def epochs_seen(**until):
        seen = set()
        pipeline = (
            fl.source(range(8))
            .map_with_context(lambda n, context: seen.add(context.epoch) or n)
            .filter(lambda n: True)
            .batch(1)
        )
        with fl.Loader(pipeline, workers=1, executor="thread", prefetch=1) as loader:
            for _ in loader.iterate(pipeline.init(), **until):
                pass
        return seen

    assert 1 in epochs_seen(steps=6)
    assert epochs_seen(epochs=1) == {0}
