"""The paths that exist only for speed give what the general ones do."""

import numpy as np
import pytest

import functional_loader as fl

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


def test_a_substitute_that_a_map_keeps_is_copied_for_the_next_map():
    kept = np.zeros(2)

    def constant(row):
        if row[0] % 4:
            raise ValueError("bad")
        return kept

    def bump(row):
        row += 1
        return row

    pipeline = fl.source(NUMBERS).map(constant).on_error("replace").map(bump).batch(16)
    assert (pipeline.step(pipeline.init())[0] == 1).all()
    assert not kept.any()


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
