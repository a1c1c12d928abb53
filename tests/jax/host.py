"""One process of a distributed run. It writes what it saw to a JSON file, and judges nothing."""

import functools
import json
import pickle
import signal
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import functional_loader as fl
from functional_loader.jax import Loader, should_stop

STEPS, SIGNALLED_AT = 12, 5
ROWS = np.arange(20 * 4).reshape(20, 4)

# The order of the four devices, the mesh's shape, and the spec.
LAYOUTS = {
    "data": ([0, 1, 2, 3], (4, 1), ("a",)),
    "both axes": ([0, 1, 2, 3], (2, 2), (("a", "b"),)),
    "data by model": ([0, 1, 2, 3], (2, 2), ("a",)),
    "model by data": ([0, 1, 2, 3], (2, 2), ("b",)),
    "interleaved": ([0, 2, 3, 1], (4, 1), ("a",)),
    "data and sequence": ([0, 1, 2, 3], (2, 2), ("a", "b")),
    "sequence": ([0, 1, 2, 3], (4, 1), (None, "a")),
    "replicated": ([0, 1, 2, 3], (4, 1), ()),
}


def sharding_of(name):
    order, shape, spec = LAYOUTS[name]
    mesh = Mesh(np.array(jax.devices())[order].reshape(shape), ("a", "b"))
    return NamedSharding(mesh, P(*spec))


def whole(tree):
    def gathered(leaf):
        if isinstance(leaf, bool):
            return leaf
        return multihost_utils.process_allgather(leaf, tiled=True).tolist()

    return jax.tree.map(gathered, tree)


def training_pipeline():
    def noisy(n, rng):
        return {"x": rng.normal(n, size=4).astype(np.float32) / 40, "id": n}

    return (
        fl.source(range(44))
        .shuffle()
        .random_map(noisy)
        .filter(lambda s: s["id"] % 7)
        .batch(8, "wrap")
    )


def ragged():
    return fl.source([[n] * (1 + n % 7) for n in range(16)])


def bucketed():
    return ragged().bucket({4: 8, 8: 4})


def packed():
    return ragged().pack(8).batch(4, "pad")


@jax.jit
def update(weights, batch):
    return weights - 0.1 * jax.grad(lambda w: ((batch["x"] @ w - 1) ** 2).mean())(weights)


def train(folder):
    """Goes on from the folder's checkpoint, or else runs until a signal and writes one."""
    import orbax.checkpoint as ocp

    pipeline, sharding, ids = training_pipeline(), sharding_of("data"), []
    weights = jax.device_put(np.zeros(4, np.float32), sharding_of("replicated"))
    run, path = {"step": 0, "weights": weights, "data": pipeline.init(seed=5)}, folder / "saved"
    with ocp.StandardCheckpointer() as checkpointer:
        if resumed := path.exists():
            run = checkpointer.restore(path, run)
        workers = 1 if jax.process_count() < 4 else 0
        with Loader(pipeline, sharding, workers=workers) as loader, fl.Preemption() as stop:
            while run["step"] < STEPS and not should_stop(stop):
                batch, run["data"] = loader.step(run["data"])
                run["weights"] = update(run["weights"], batch)
                run["step"] += 1
                ids.append(whole(batch["id"]))
                if not resumed and run["step"] == SIGNALLED_AT and jax.process_index() == 1:
                    signal.raise_signal(signal.SIGTERM)
        if not resumed:
            checkpointer.save(path, run)
    return {"ids": ids, "weights": run["weights"].tolist(), "state": run["data"].to_dict()}


def with_lanes():
    parts = {
        "a": fl.source(range(40)).shuffle(lanes=4).filter(lambda n: n % 3, window=4),
        "b": fl.source(range(100, 124)).shuffle(lanes=4),
    }
    return fl.mix(parts, {"a": 2, "b": 1}).batch(8)


def lanes(folder):
    """Four steps from the folder's checkpoint, or else from the start, and then it writes one."""
    import orbax.checkpoint as ocp

    pipeline, path, ids = with_lanes(), folder / "lanes", []
    run = {"data": pipeline.init(seed=5)}
    with ocp.StandardCheckpointer() as checkpointer:
        if resumed := path.exists():
            run = checkpointer.restore(path, run)
        with Loader(pipeline, sharding_of("interleaved"), workers=0) as loader:
            for step in range(4):
                batch, run["data"] = loader.step(run["data"])
                ids.append(whole(batch))
                if step == 1:
                    run = jax.jit(lambda tree: tree)(run)
        alone = pickle.loads(pickle.dumps(run["data"])) if jax.process_index() == 0 else None
        if not resumed:
            checkpointer.save(path, run)
    return {"ids": ids, "alone": alone and alone.to_dict()}


def accumulated(lanes=1):
    documents = fl.source([np.full(1 + n * 5 % 8, n + 1) for n in range(200)]).shuffle(lanes=lanes)
    rows = documents.pack(8, lengths=1 + np.arange(200) * 5 % 8, window=16)
    batches = rows.batch(8, "drop", microbatches=2, balance=lambda lengths: (lengths**2).sum())
    return batches.map(fl.causal_lm(shift=True))


def detection():
    images = fl.source([{"boxes": [[n, 0, 9, 9]] * (n % 4)} for n in range(20)]).shuffle()
    return images.map(fl.PadTo({"boxes": (3, 4)}, value=0.0, mask=True)).batch(8, "pad")


RECIPES = {
    "accumulated": (accumulated, "sequence"),
    "accumulated in lanes": (functools.partial(accumulated, 2), "sequence"),
    "detection": (detection, "data"),
}


def recipes(folder):
    """Two steps of each from the folder's state, or else from the start, and then it saves one."""
    found = {}
    for name, (make, layout) in RECIPES.items():
        pipeline, path = make(), folder / f"{name}.json"
        resumed = jax.process_count() != 2
        state = fl.State.from_dict(json.loads(path.read_text())) if resumed else pipeline.init()
        with Loader(pipeline, sharding_of(layout), workers=0) as loader:
            batches, states = zip(*loader.iterate(state, steps=2), strict=True)
        if not resumed and jax.process_index() == 0:
            path.write_text(json.dumps(states[-1].to_dict()))
        found[name] = whole(batches)
    return found


def ramp(length, size):
    parts = {"a": ragged().shuffle(lanes=4), "b": ragged().map(np.negative).shuffle(lanes=4)}
    return fl.mix(parts, {"a": 1, "b": 1}).pack(length, split=True, window=4).batch(size)


RAMP = [(4, 4, {"a": 1, "b": 3}), (4, 8, {"a": 1, "b": 0}), (6, 4, None)]


def steered(_):
    """Two steps with each row length, batch size and weights."""
    state, found = ramp(4, 4).init(seed=5), []
    with Loader(ramp(4, 4), sharding_of("data"), workers=0) as loader:
        for length, size, weights in RAMP:
            state = loader.reweigh(loader.switch(ramp(length, size), state), weights)
            for _ in range(2):
                batch, state = loader.step(state)
                found.append(whole(batch["tokens"]))
        return {"tokens": found, "state": state.to_dict()}


def epoch(pipeline, *sharding):
    try:
        with Loader(pipeline, *sharding, workers=0) as loader:
            batches = [batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
    except fl.PipelineError as error:
        return str(error)
    return whole(batches) if sharding else [batch.tolist() for batch in batches]


def layouts(_):
    found = {}
    for name in LAYOUTS:
        read = []
        noting = fl.source(range(20)).map(lambda n, read=read: read.append(n) or ROWS[n])
        found[name] = {"batches": epoch(noting.batch(8, "pad"), sharding_of(name)), "read": read}
    read = []
    noting = fl.source(range(20)).map(lambda n: read.append(n) or ROWS[n])
    batches = epoch(noting.batch(8, "pad", microbatches=2), sharding_of("sequence"))
    return {**found, "microbatches": {"batches": batches, "read": read}}


def cases(_):
    data, index, count = sharding_of("data"), jax.process_index(), jax.process_count()
    numbers, pad = fl.source(range(16)), fl.PadToLongest()
    pairs = fl.source({"a": range(16), "b": range(16)}).batch(8)
    second_axis = sharding_of("sequence")
    return {
        "bucket": epoch(bucketed(), data),
        "shifted": epoch(packed().map(fl.causal_lm(shift=True)), data),
        "unshifted": epoch(packed().map(fl.causal_lm), data),
        "map below batch": epoch(numbers.batch(8).map(np.negative), data),
        "tree": epoch(pairs, {"a": data, "b": sharding_of("replicated")}),
        "own shard": epoch(numbers.batch(8).shard(index, count), data),
        "local arrays": epoch(numbers.batch(8).shard(index, count)),
        "everything": epoch(ragged().batch(8, collate=pad).shard(0, 1), data),
        "partition": epoch(numbers.partition(index, count).batch(4, "drop"), data),
        "shared partition": epoch(
            numbers.partition(index, count).batch(4, "drop"), sharding_of("data by model")
        ),
        "nothing shards": epoch(numbers.batch(8)),
        "wrong shard": epoch(numbers.batch(8).shard((index + 1) % count, count), data),
        "longest": epoch(ragged().batch(8, collate=pad), data),
        "own collator": epoch(ragged().batch(8, collate=lambda rows: pad(rows)), data),
        "total": epoch(numbers.batch(8).map(lambda rows: {"total": rows.sum()}), data),
        "reshaped": epoch(numbers.batch(8).map(lambda rows: rows.reshape(2, 4)), second_axis),
        "stacked": epoch(numbers.batch(4).batch(2), second_axis),
        "stacked, all rows": epoch(numbers.batch(4).batch(2).shard(0, 1), second_axis),
        "divided microbatches": epoch(numbers.batch(8, microbatches=4), data),
        "no batch": epoch(numbers, data),
    }


def join(port, index, count):
    from jax._src.lib import xla_client

    # Gloo would listen on the address of the machine's name, and JAX has no setting for it.
    native = xla_client._xla
    native.make_gloo_tcp_collectives = functools.partial(
        native.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


if __name__ == "__main__":
    folder, (port, index, count) = Path(sys.argv[1]), map(int, sys.argv[2:5])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 // count)
    if count > 1:
        join(port, index, count)
    seen = {job: globals()[job](folder) for job in sys.argv[5:]}
    (folder / f"{index}-of-{count}.json").write_text(json.dumps(seen))
