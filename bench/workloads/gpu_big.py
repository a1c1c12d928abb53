"""The big workload, 39 MB a batch, feeding a GPU whose step is 40 large matrix products."""

import itertools
from functools import partial

from bench import gpu_steps
from bench.contenders import CORES, Contender, ours, torch_loader
from bench.workloads.big import BATCH, SHAPE, Constant

UNIT = "samples"
consume = gpu_steps.counted


def pipeline():
    import functional_loader as fl

    return fl.source(Constant()).shuffle().batch(BATCH, "wrap")


def with_ours(data, **options):
    return gpu_steps.torch_products(gpu_steps.our_tensors(pipeline(), **options))


def with_torch(data):
    return gpu_steps.torch_products(torch_loader(Constant(), BATCH, CORES, pin_memory=True))


def torch_alone(data):
    return gpu_steps.torch_products(gpu_steps.on_the_gpu((BATCH, *SHAPE), "float32"))


def with_our_jax_loader(data):
    from functional_loader.jax import Loader

    batches = pipeline()
    with Loader(batches) as loader:
        yield from gpu_steps.jax_products(batch for batch, _ in loader.iterate(batches.init()))


def numpy_into_jax(data):
    return gpu_steps.jax_products(ours(pipeline()))


def jax_alone(data):
    import jax.numpy as jnp

    return gpu_steps.jax_products(itertools.repeat(jnp.ones((BATCH, *SHAPE))))


CONTENDERS = [
    Contender("functional_loader, device", "ours", partial(with_ours, device="cuda")),
    Contender("functional_loader, pin_memory", "ours", partial(with_ours, pin_memory=True)),
    Contender("functional_loader, neither", "ours", with_ours),
    Contender("torch, workers, pin_memory", "peer", with_torch),
    Contender("torch's step alone", "limit", torch_alone),
    Contender("functional_loader.jax", "ours", with_our_jax_loader),
    Contender("functional_loader, NumPy into jit", "ours", numpy_into_jax),
    Contender("JAX's step alone", "limit", jax_alone),
]
