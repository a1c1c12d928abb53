"""Steps a second for a small model: an epoch scanned on the device, beside a loop on the host."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np

import functional_loader as fl
from functional_loader.jax import traceable

RECORDS, FEATURES, HIDDEN, CLASSES, BATCH = 60_000, 64, 32, 10, 32


def update(params, batch):
    def loss_of(params):
        logits = jax.nn.relu(batch["x"] @ params[0]) @ params[1]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(batch["y"], CLASSES)).sum(-1).mean()

    return jax.tree.map(lambda p, g: p - 0.05 * g, params, jax.grad(loss_of)(params))


def run(rounds: int = 25) -> dict:
    """Steps a second for each way, as the median and the range of interleaved epochs."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((RECORDS, FEATURES), np.float32)
    data = {"x": x, "y": x[:, :CLASSES].argmax(1).astype(np.int32)}
    pipeline = fl.source(data).shuffle().batch(BATCH, remainder="drop")
    shapes = (FEATURES, HIDDEN), (HIDDEN, CLASSES)
    params = [jnp.asarray(0.1 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    step, jitted = traceable(pipeline), jax.jit(update)

    def host_loop(params, state):
        # The fastest host loop for arrays: inline, with NumPy batches handed straight to jit.
        for _ in range(pipeline.steps_per_epoch):
            batch, state = pipeline.step(state)
            params = jitted(params, batch)
        return params, state

    @jax.jit
    def scan(step, params, state):
        def body(carry, _):
            batch, state = step(carry[1])
            return (update(carry[0], batch), state), None

        return jax.lax.scan(body, (params, state), length=pipeline.steps_per_epoch)[0]

    @jax.jit
    def model_alone(batches, params):
        return jax.lax.scan(lambda params, batch: (update(params, batch), None), params, batches)

    cut = {key: jnp.asarray(rows.reshape(-1, BATCH, *rows.shape[1:])) for key, rows in data.items()}
    ways = {
        "host loop": host_loop,
        "scan": lambda *carry: scan(step, *carry),
        "limit: a scan of batches cut beforehand": lambda params, _: model_alone(cut, params),
    }
    rates = {name: [] for name in ways}
    for seed in range(rounds + 1):
        ends = []
        for name, epoch in ways.items():
            started = time.perf_counter()
            ends.append(jax.block_until_ready(epoch(params, pipeline.init(seed))))
            if seed:  # The first round compiles.
                rates[name].append(pipeline.steps_per_epoch / (time.perf_counter() - started))
        assert ends[0][1] == ends[1][1]
        np.testing.assert_allclose(ends[0][0][0], ends[1][0][0], atol=0.02)

    result = {
        name: {"median": statistics.median(found), "min": min(found), "max": max(found)}
        for name, found in rates.items()
    }
    return result | {
        "scan ÷ host loop": {"median": result["scan"]["median"] / result["host loop"]["median"]}
    }
