import jax
import jax.numpy as jnp
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import functional_loader as fl
from functional_loader.jax import Loader
from tests.gpu.common import LARGE, STEPS, expected_rows
from tests.jax.test_examples import (  # noqa: F401
    test_an_interrupted_run_ends_with_the_same_bits_on_other_workers,
    test_digits_reach_95_percent_with_each_held_out_record_counted_once,
    test_the_language_model_learns,
    unbroken,
)
from tests.jax.test_traceable import PIPELINES, assert_same_as_host


@pytest.fixture(autouse=True)
def on_a_gpu():
    assert jax.default_backend() == "gpu"


def extremes(x):
    busy = jax.lax.fori_loop(
        0, 8, lambda _, m: jnp.tanh(m @ m), jnp.full((4096, 4096), x[0, 0] / 9)
    )
    return x.min(1), x.max(1), busy.sum(), x + 1


@pytest.mark.parametrize("keeping", ["dropped", "donated", "kept"])
@pytest.mark.parametrize("named", [False, True])
def test_batches_are_whole_although_their_buffers_are_reused(named, keeping):
    sharding = [NamedSharding(Mesh(jax.devices()[:1], "data"), P("data"))] * named
    read = jax.jit(extremes, donate_argnums=[0] if keeping == "donated" else [])
    with Loader(LARGE, *sharding, workers=4, prefetch=4) as loader:
        batches = (batch["x"] for batch, _ in loader.iterate(LARGE.init(), steps=STEPS))
        found = [read(x)[:2] for x in (list(batches) if keeping == "kept" else batches)]
    assert {device.platform for device in found[0][0].devices()} == {"gpu"}
    assert [least.tolist() for least, _ in found] == expected_rows()
    assert [most.tolist() for _, most in found] == expected_rows()


@pytest.mark.parametrize("name", PIPELINES)
def test_a_traced_step_gives_the_hosts_batches(name):
    pipeline = PIPELINES[name]()
    assert_same_as_host(pipeline, pipeline.init(), pipeline.skip(pipeline.init(2**63 + 5), 7))


def test_workers_stay_off_the_gpu():
    pipeline = fl.source(range(1)).map(lambda _: jax.default_backend()).batch(1)
    with Loader(pipeline, workers=1) as loader:
        assert loader.step(pipeline.init())[0] == ["cpu"]
