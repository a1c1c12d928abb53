"""Gradient accumulation over packed rows in JAX.

The loss is divided by the whole batch's count of targets. Microbatches differ in their counts, so a
mean of their means would be another loss. The states are those of `batch(size)`, so a resume may
use another number of microbatches.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import functional_loader as fl
from functional_loader.jax import Loader

documents = fl.source([np.arange(1, 2 + n % 9) for n in range(500)]).shuffle()
pipeline = documents.pack(16).batch(32, "drop", microbatches=4).map(fl.causal_lm(shift=True))
columns = NamedSharding(Mesh(jax.devices(), "data"), P(None, "data"))


def summed_loss(table, rows):
    scores = jax.nn.log_softmax(table[rows["input_ids"]])
    losses = -jnp.take_along_axis(scores, rows["targets"][..., None], -1)[..., 0]
    return (losses * rows["loss_mask"]).sum()


@jax.jit
def gradient(table, batch):
    def add(total, rows):
        return total + jax.grad(summed_loss)(table, rows), None

    return jax.lax.scan(add, jnp.zeros_like(table), batch)[0] / batch["loss_mask"].sum()


table = jnp.zeros((10, 10))
with Loader(pipeline, sharding=columns, workers=0) as loader:
    batch, _ = loader.step(pipeline.init(seed=0))

assert batch["input_ids"].shape == (4, 8, 16)
at_once = jax.grad(summed_loss)(table, batch) / batch["loss_mask"].sum()
np.testing.assert_allclose(gradient(table, batch), at_once, atol=1e-6)
