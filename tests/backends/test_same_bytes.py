"""Run once in each of nox's backend sessions, which name themselves in BACKEND."""

import hashlib
import os
from importlib.util import find_spec

import numpy as np

import functional_loader as fl

BACKEND = os.environ.get("BACKEND", "numpy")
ROWS = np.arange(600 * 8, dtype=np.int32).reshape(600, 8)
GOLDEN = "e85a8b7b2e1d9c46c1b04aac65385d7b"


def pipeline_over(rows):
    return (
        fl.source(rows)
        .shuffle()
        .random_map(lambda row, rng: row[: 1 + int(rng.bit_generator.random_raw() % 8)])
        .pack(16, window=64)
        .batch(4, remainder="drop")
    )


def from_numpy(folder, rows=ROWS):
    pipeline = pipeline_over(rows)
    with fl.Loader(pipeline, workers=2) as loader:
        return [batch for batch, _ in loader.iterate(pipeline.init(7), epochs=2)]


def from_jax(folder):
    import jax

    from functional_loader.jax import Loader

    pipeline = pipeline_over(jax.numpy.asarray(ROWS))
    sharding = jax.device_put(0, jax.devices()[0]).sharding
    with Loader(pipeline, sharding=sharding, workers=2) as loader:
        batches = [batch for batch, _ in loader.iterate(pipeline.init(7), epochs=2)]
    assert isinstance(batches[0]["tokens"], jax.Array)
    return batches


def from_torch(folder):
    import torch

    from functional_loader.torch import DataLoader

    with DataLoader(pipeline_over(torch.from_numpy(ROWS)), seed=7, workers=2) as loader:
        batches = [*loader, *loader]
    assert isinstance(batches[0]["tokens"], torch.Tensor)
    return batches


def from_tensorstore(folder):
    import tensorstore as ts

    spec = {"driver": "zarr3", "kvstore": f"file://{folder}"}
    store = ts.open(spec, create=True, dtype="int32", shape=ROWS.shape).result()
    store[...] = ROWS
    return from_numpy(folder, store)


def test_no_other_framework_is_installed():
    installed = {name for name in ("jax", "torch") if find_spec(name)}
    assert installed == {BACKEND} & {"jax", "torch"}


def test_every_backend_gives_the_same_bytes(tmp_path):
    digest = hashlib.sha256()
    for batch in globals()[f"from_{BACKEND}"](tmp_path):
        for field in "tokens", "segment_ids", "positions":
            digest.update(np.asarray(batch[field]).tobytes())
    assert digest.hexdigest()[:32] == GOLDEN
