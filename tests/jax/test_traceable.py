import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_loader as fl
from functional_loader.jax import traceable


def numbers(count, first=0):
    return fl.source(np.arange(first, first + count))


def table(count):
    rng = np.random.default_rng(count)
    return {"x": rng.random((count, 3), np.float32), "y": np.arange(count)}


@jax.jit
def twelve_steps(step, state):
    def body(state, _):
        batch, state = step(state)
        return state, (batch, state)

    return jax.lax.scan(body, state, length=12)


def assert_same_as_host(pipeline, *states):
    step = traceable(pipeline)
    for start in states:
        last, stacked = jax.device_get(twelve_steps(step, start))
        for number, (expected, after) in enumerate(pipeline.iterate(start, steps=12)):
            batch, state = jax.tree.map(lambda leaf, n=number: leaf[n], stacked)
            assert state == after
            assert jax.tree.structure(batch) == jax.tree.structure(expected)
            jax.tree.map(np.testing.assert_array_equal, batch, expected)
        assert last == after


PIPELINES = {
    "drop": lambda: fl.source(table(23)).shuffle().batch(5, "drop"),
    "pad": lambda: fl.source(table(23)).shuffle().batch(5, "pad"),
    "wrap": lambda: fl.source(table(23)).shuffle().batch(5, "wrap"),
    "microbatches": lambda: fl.source(table(23)).batch(8, "pad", microbatches=2).shard(1, 2),
    "wrap over several epochs": lambda: numbers(3).shuffle().batch(8, "wrap"),
    "wrap of a whole epoch": lambda: numbers(4).shuffle().batch(4, "wrap"),
    "pad beyond the epoch": lambda: numbers(3).shuffle().batch(8, "pad"),
    "short shuffle, many rows": lambda: numbers(1024).shuffle().batch(300, "pad"),
    "long shuffle": lambda: numbers(1025).shuffle().batch(300, "wrap"),
    "subsets": lambda: numbers(40)[::-2][[3, 1, 4, 1, 5, 9, 2, 6]].repeat_each(3).batch(7, "pad"),
    "split": lambda: numbers(3000).split([0.3, 0.7], key=5)[1].shuffle().batch(512, "drop"),
    "sample": lambda: numbers(9).sample(np.arange(9) % 4, 50).batch(16, "wrap"),
    "concat": lambda: (
        fl.concat([numbers(1500).shuffle(), numbers(0), numbers(7, 5000)[1:], numbers(4, 9000)])
        .shuffle()
        .batch(400, "pad")
    ),
    "zip": lambda: (
        fl.zip({"a": fl.source(table(10)), "b": fl.concat([numbers(5), numbers(20)[::4]])})
        .shuffle()
        .batch(4, "drop")
    ),
    "shard": lambda: numbers(23).shuffle().batch(6, "pad").shard(2, 3),
    "partition": lambda: numbers(23).shuffle().partition(1, 2).batch(4, "wrap"),
    "no batch": lambda: fl.source((range(10, 0, -2), np.eye(5, dtype=bool))).shuffle(),
    "the longest epoch": lambda: numbers(2**10).repeat_each(2**20).shuffle().batch(8, "wrap"),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_a_scan_gives_the_hosts_batches_and_states(name):
    pipeline = PIPELINES[name]()
    first, length = pipeline.init(seed=3), pipeline._program.batches.samples.length
    late = dataclasses.replace(first, seed=2**64 - 5, epoch=2**32 - 1, cursor=length - 1)
    spent = dataclasses.replace(first, cursor=length)
    assert_same_as_host(pipeline, first, late, spent, fl.State(seed=9))


@pytest.mark.parametrize("count", [20, 3])
def test_keep_is_traced_where_all_batches_have_one_size(count):
    pipeline = numbers(count).shuffle().batch(5)
    assert_same_as_host(pipeline, pipeline.init(seed=1))


@pytest.mark.parametrize("name", ["concat", "sample", "wrap"])
def test_64_bit_types_change_no_order(name, x64):
    pipeline = PIPELINES[name]()
    assert_same_as_host(pipeline, pipeline.init(seed=2**40))


def test_host_and_device_go_on_from_each_others_states():
    pipeline = numbers(10).shuffle().batch(4, "wrap")
    step, state = traceable(pipeline), pipeline.init(seed=0)
    for number, (expected, _) in enumerate(pipeline.iterate(state, steps=6)):
        batch, state = (step if number % 2 else pipeline.step)(state)
        np.testing.assert_array_equal(batch, expected)
    assert state.to_dict() == pipeline.skip(pipeline.init(seed=0), 6).to_dict()


def test_data_and_tables_are_arguments_and_not_constants():
    def compiled_size(count):
        rng = np.random.default_rng(0)
        picked = fl.source(table(count))[rng.permutation(count)]
        pipeline = picked.sample(rng.random(count), 64).batch(8)
        return len(twelve_steps.lower(traceable(pipeline), pipeline.init()).as_text())

    assert compiled_size(60_000) < compiled_size(40_000) + 1000


def test_changed_leaves_give_changed_batches():
    pipeline = numbers(6).batch(3)
    doubled = jax.tree.map(lambda leaf: 2 * leaf, traceable(pipeline))
    assert doubled(pipeline.init())[0].tolist() == [0, 2, 4]


def test_vmap_runs_a_state_for_each_seed():
    pipeline = numbers(2000).shuffle().batch(4)
    states = [pipeline.init(seed) for seed in range(3)]
    batches, _ = jax.vmap(traceable(pipeline))(jax.tree.map(lambda *s: jnp.stack(s), *states))
    np.testing.assert_array_equal(batches, [pipeline.step(state)[0] for state in states])


@pytest.mark.parametrize(
    ("pipeline", "message"),
    [
        (numbers(8).map(abs, name="magnitude").batch(2), "'magnitude' cannot be traced"),
        (numbers(8).batch(2).map(abs), r"'map\(abs\)' cannot be traced"),
        (numbers(8).filter(bool).batch(2), r"'filter\(bool\)' cannot be traced"),
        (fl.concat([numbers(2), numbers(2).map(abs)]), r"'map\(abs\)' cannot be traced"),
        (fl.mix({"a": numbers(2)}, {"a": 1}).batch(2), "'mix' cannot be traced"),
        (fl.stream([1], range).batch(2), "'stream' cannot be traced"),
        (numbers(8).batch(2, collate=list), "'batch' cannot be traced: it calls Python"),
        (numbers(8).batch(3), "'batch' cannot be traced: it ends an epoch on a batch of 2"),
        (fl.source({"a": np.ones(2), "b": [1, 2]}), "'source' .* no array in field 'b'"),
        (fl.source({"a": np.array(["x"])}), "'source' .* <U1 in field 'a'"),
        (fl.concat([numbers(2), fl.source(np.ones(2))]), r"'concat' .* int64\[\] and float64"),
        (numbers(8).repeat_each(2**30)[:4], r"'repeat_each' .* over 2\*\*30"),
        (fl.source({"id": np.array([1, 2**31])}), "field 'id' holds the int64 2147483648"),
        (numbers(0), "epoch is empty"),
        (np.arange(3), "takes a pipeline"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(pipeline, message):
    with pytest.raises(fl.PipelineError, match=message):
        traceable(pipeline)


def test_an_unfit_state_raises_at_once_or_when_a_traced_result_is_read():
    pipeline = numbers(2000).shuffle().batch(4)
    step, state = traceable(pipeline), pipeline.init()
    fewer = numbers(1000).shuffle().batch(4)
    newer = jax.tree.map(lambda words: jnp.asarray(words).at[0].set(2), state)
    for unfit, error, message in [
        (numbers(2001).shuffle().batch(4).init(), fl.StateMismatch, "from other data"),
        (numbers(2000).batch(4).init(), fl.StateMismatch, "from another ordering"),
        (pipeline.adopt(fewer.skip(fewer.init(), 3)), fl.StateError, "has grown"),
        (dataclasses.replace(state, cursor=2001), fl.StateError, "cursor, 2001, past"),
        (dataclasses.replace(state, cursor=2**32), fl.StateError, "cursor, 4294967296, past"),
        (dataclasses.replace(state, cursor=1998), fl.StateError, "last batch is short"),
        (newer, fl.StateError, "newer format 2"),
    ]:
        with pytest.raises(error, match=message):
            step(unfit)
        after, _ = twelve_steps(step, unfit)
        with pytest.raises(error, match=message):
            after.to_dict()
    with pytest.raises(fl.StateError, match="Expected a State, not a dict"):
        step(state.to_dict())


def test_a_slice_whose_step_passes_the_end_is_traced():
    pipeline = fl.source(np.arange(9))[3 :: 2**40].batch(1)
    assert traceable(pipeline)(pipeline.init())[0].tolist() == [3]
