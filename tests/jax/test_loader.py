import gc
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import functional_loader as fl
from functional_loader.jax import Loader, should_stop


def on(*spec):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    return NamedSharding(mesh, P(*spec))


def samples(count=22):
    def make(n, rng):
        return {"x": rng.random((6, 2), np.float32), "y": n, "name": f"r{n}", "nothing": None}

    return fl.source(range(count)).shuffle().random_map(make)


def first_batch(pipeline, *sharding):
    with Loader(pipeline, *sharding, workers=0) as loader:
        return loader.step(pipeline.init())[0]


def wait_until_sent(loader, state):
    """Steps from `state`, once the workers are so far ahead that the next transfers can start."""
    for _ in range(200):
        batch, after = loader.step(state)
        if loader._ahead._queue:
            return batch, after
        state = after
        time.sleep(0.05)
    raise AssertionError("No transfer ran ahead.")


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "executor": "thread"}], ids=str
)
def test_batches_and_states_are_the_pipelines(options):
    pipeline = samples().batch(4, "pad")
    start = pipeline.init(seed=1)
    expected = list(pipeline.iterate(start, epochs=3))
    with Loader(pipeline, sharding=on("data"), **options) as loader:
        found = list(loader.iterate(start, epochs=3))
        jumps = [9, 10, 11, 2, 2, 3, 5, 6]
        found += [loader.step(expected[n - 1][1]) for n in jumps]
        found += loader.iterate(start, steps=2)
    expected += [expected[n] for n in [*jumps, 0, 1]]
    for (batch, state), (wanted, after) in zip(found, expected, strict=True):
        assert state == after
        assert batch.data["name"] == wanted.data["name"]
        assert batch.data["nothing"] == [None] * 4
        for array in batch.data["x"], batch.data["y"], batch.valid:
            assert array.sharding == on("data")
        jax.tree.map(np.testing.assert_array_equal, batch, wanted)


def test_without_a_sharding_batches_go_to_the_default_device():
    with jax.default_device(jax.devices()[2]):
        assert first_batch(samples().batch(4))["x"].devices() == {jax.devices()[2]}


def test_a_tree_gives_each_field_its_place():
    tree = {"x": on("data", "model"), "y": None, "name": on("data"), "nothing": None}
    batch, valid = first_batch(samples().batch(4, "pad"), tree)
    assert batch["x"].addressable_shards[0].data.shape == (2, 3, 2)
    assert (type(batch["y"]), batch["y"].dtype) == (np.ndarray, np.int64)
    assert type(batch["name"]) is list
    assert valid.sharding == on("data")

    batch, valid = first_batch(samples().batch(4, "pad"), fl.Padded(jax.devices()[1], None))
    assert batch["y"].devices() == {jax.devices()[1]}
    assert type(valid) is np.ndarray
    assert type(first_batch(samples().batch(4), None)["x"]) is np.ndarray


def test_one_sharding_serves_fields_of_every_rank():
    pipeline = samples().batch(4).map(lambda batch: {**batch, "scale": 0.5})
    batch = first_batch(pipeline, on("data", "model"))
    shapes = [batch[key].addressable_shards[0].data.shape for key in ("x", "y", "scale")]
    assert shapes == [(2, 3, 2), (2,), ()]


def test_types_are_jaxs_own_and_others_stay_on_the_host():
    kinds = ["int64", "uint64", "float64", ">i4", "uint8", "bool", jnp.bfloat16, "m8[s]", "M8[s]"]
    pipeline = fl.source(tuple(np.arange(2).astype(kind) for kind in kinds)).batch(2)
    *numbers, spans, dates = first_batch(pipeline)
    names = ["int32", "uint32", "float32", "int32", "uint8", "bool", "bfloat16"]
    assert [array.dtype.name for array in numbers] == names
    assert all(isinstance(array, jax.Array) and array.tolist() == [0, 1] for array in numbers)
    assert type(spans) is type(dates) is np.ndarray


@pytest.mark.parametrize(
    "value", [np.int64(2**31), np.int64(-(2**31) - 1), np.uint64(2**32), np.float64(1e39)]
)
def test_a_value_that_would_change_is_an_error_naming_the_field(value):
    pipeline = fl.source({"meta": {"id": np.array([0, value], value.dtype)}}).batch(2)
    with pytest.raises(fl.SampleError, match=r"field 'meta\.id' holds .* jax_enable_x64"):
        first_batch(pipeline)
    assert first_batch(pipeline, {"meta": None})["meta"]["id"][1] == value


def test_64_bit_types_pass_when_jax_has_them(x64):
    assert first_batch(fl.source(np.array([2**40])).batch(1)).tolist() == [2**40]


@pytest.mark.parametrize("bad", [lambda: 2**40, lambda: 1 // 0], ids=["too big", "raises"])
def test_a_failure_met_ahead_is_raised_by_its_own_step_alone(bad):
    pipeline = fl.source(range(8)).map(lambda n: bad() if n == 4 else n).batch(1)
    with Loader(pipeline, workers=1, executor="thread") as loader:
        state = pipeline.init()
        for number in range(4):
            batch, state = loader.step(state)
            assert batch.tolist() == [number]
            time.sleep(0.05)
        for _ in range(2):
            with pytest.raises(fl.SampleError):
                loader.step(state)
        assert loader.step(pipeline.skip(state, 1))[0].tolist() == [5]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transfer_starts_before_its_step(monkeypatch, workers):
    sent, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array: sent.append(array[0]) or put(array))
    pipeline = fl.source(np.arange(1000)).batch(1)
    with Loader(pipeline, workers=workers, executor="thread") as loader:
        batch, state = wait_until_sent(loader, pipeline.init())
        assert sent[-1] > batch[0]
        loader.step(state)
    assert sent == list(range(len(sent)))


def test_nothing_is_loaded_past_the_end_of_an_iteration():
    loaded = []
    pipeline = fl.source(range(6)).map(lambda n: loaded.append(n) or n).batch(1)
    for limit, count in ({"steps": 4}, 4), ({"epochs": 1}, 6):
        with Loader(pipeline, workers=1, executor="thread") as loader:
            for _ in loader.iterate(pipeline.init(), **limit):
                time.sleep(0.02)
        assert loaded == list(range(count))
        loaded.clear()


@pytest.mark.parametrize("spec", [None, ("data",), (None, "model"), ()], ids=str)
def test_a_kept_array_never_changes_although_buffers_are_reused(spec):
    pipeline = fl.source(range(240)).map(lambda n: np.full(2**15, n, np.int32)).batch(4)
    placing, kept = {} if spec is None else {"sharding": on(*spec)}, {}
    with Loader(pipeline, workers=2, memory_limit=2**23, **placing) as loader:
        for number, (batch, _) in enumerate(loader.iterate(pipeline.init(), epochs=1)):
            if number % 3 == 0:
                kept[number] = batch
            elif number % 3 == 1:  # A donated buffer must not be the loader's.
                kept[number] = jax.jit(jnp.abs, donate_argnums=0)(batch)
    gc.collect()
    for number, batch in kept.items():
        expected = np.arange(4 * number, 4 * number + 4).repeat(2**15)
        np.testing.assert_array_equal(np.ravel(batch), expected)


def test_a_state_may_ride_through_the_jitted_step_and_be_donated():
    pipeline = samples().batch(4, "drop")
    train = jax.jit(lambda total, state, y: (total + y.sum(), state), donate_argnums=1)
    total, state = 0, pipeline.init()
    with Loader(pipeline, workers=1, executor="thread") as loader:
        for _ in range(12):
            batch, state = loader.step(state)
            total, state = train(total, jax.device_put(state), batch["y"])
    assert state == pipeline.skip(pipeline.init(), 12)
    assert total == sum(b["y"].sum() for b, _ in pipeline.iterate(pipeline.init(), steps=12))


def test_padding_to_the_longest_works_in_one_process():
    pipeline = fl.source([[1], [2, 3]]).batch(2, collate=fl.PadToLongest())
    assert first_batch(pipeline, on("data")).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    ("pipeline", "sharding", "message"),
    [
        (samples().batch(5, "drop"), lambda: on("data"), "Use a batch size of 4 or 6"),
        (samples(21).batch(4), lambda: on("data"), "last batch"),
        (samples().batch(4), lambda: P("data"), r"NamedSharding\(mesh, spec\)"),
        (samples().batch(4), lambda: on().mesh, r"NamedSharding\(mesh, spec\)"),
        (samples().batch(4), lambda: {"x": on()}, r"names \['x'\], but the batch has \['x', 'y'"),
        (samples().batch(4), lambda: on(None, ("data", "model")), r"'x' has the shape \(4, 6, 2"),
    ],
)
def test_a_sharding_that_does_not_fit_is_refused(pipeline, sharding, message):
    with pytest.raises(fl.PipelineError, match=message):
        first_batch(pipeline, sharding())


def test_a_closed_loader_hands_out_nothing_more():
    pipeline = fl.source(range(1000)).map(abs).batch(1)
    with Loader(pipeline, workers=1, executor="thread") as loader:
        _, state = wait_until_sent(loader, pipeline.init())
    with pytest.raises(fl.LoaderError, match="closed"):
        loader.step(state)


def test_should_stop_follows_the_signal_in_one_process():
    with fl.Preemption(signals=[signal.SIGUSR1]) as stop:
        assert should_stop(stop) is False
        signal.raise_signal(signal.SIGUSR1)
        assert should_stop(stop) is True
