"""Trains a small convolutional forecaster on patches of a chunked zarr array.

The array is time × height × width. Without --data, it is a field that drifts and spreads. The
network sees two steps of a patch and predicts the third. Stop it with Ctrl-C and start it again,
with any number of workers: it ends with the same parameters, bit for bit.
"""

import argparse
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tensorstore as ts
from tqdm import tqdm

import functional_loader as fl
from functional_loader.jax import Loader, should_stop
from functional_loader.sources import Patches

OPTIMIZER = optax.adam(1e-2)


def write_weather(path):
    rng = np.random.default_rng(0)
    steps = [rng.normal(size=(64, 64))]
    for _ in range(159):
        drifted = 0.7 * np.roll(steps[-1], 1, axis=1) + 0.3 * np.roll(steps[-1], 1, axis=0)
        steps.append(drifted + rng.normal(0, 0.1, drifted.shape))
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}.partial"}}
    layout = ts.ChunkLayout(chunk_shape=[8, 32, 32])
    options = {"dtype": "float32", "shape": [160, 64, 64], "chunk_layout": layout}
    store = ts.open(spec, create=True, delete_existing=True, **options).result()
    store.write(np.float32(steps)).result()
    Path(f"{path}.partial").rename(path)


def past_and_next(patch):
    steps = np.moveaxis(patch["data"], 0, -1).astype(np.float32)
    return {"past": steps[..., :-1], "next": steps[..., -1:]}


def predict(kernels, past):
    layout = "NHWC", "HWIO", "NHWC"
    hidden = jax.lax.conv_general_dilated(past, kernels[0], (1, 1), "SAME", None, None, layout)
    return jax.nn.gelu(hidden) @ kernels[1]


@jax.jit
def update(kernels, moments, batch):
    def loss_of(kernels):
        return jnp.mean((predict(kernels, batch["past"]) - batch["next"]) ** 2)

    changes, moments = OPTIMIZER.update(jax.grad(loss_of)(kernels), moments)
    return optax.apply_updates(kernels, changes), moments


def evaluate(kernels, patches):
    """Compares the forecast with assuming that nothing changes."""
    pipeline = fl.source(patches).map(past_and_next).batch(64)
    error = unchanged = 0.0
    for batch, _ in pipeline.iterate(pipeline.init(), epochs=1):
        error += float(((predict(kernels, batch["past"]) - batch["next"]) ** 2).sum())
        unchanged += float(((batch["past"][..., -1:] - batch["next"]) ** 2).sum())
    print(f"Held-out squared error: {error / unchanged:.2f} times that of no change")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the folder or URL of a zarr array")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--workers", type=int, help="by default, as many as suit the machine")
    parser.add_argument("--checkpoint", type=Path, default="forecaster.npz")
    args = parser.parse_args()
    data = args.data or Path("weather.zarr")
    if not args.data and not data.exists():
        write_weather(data)

    # The last fifth of the time is held out. No patch reaches across that line.
    train, held_out = Patches(data, (3, 16, 16), stride=(1, 8, 8)).split([0.8, 0.2])
    pipeline = fl.source(train).shuffle().map(past_and_next).batch(32, "wrap")

    draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(jax.random.key(0))
    kernels = [draw(keys[0], (3, 3, 2, 16)), draw(keys[1], (16, 1))]
    done, moments, state = 0, OPTIMIZER.init(kernels), pipeline.init(seed=0)
    if args.checkpoint.exists():  # The loader's state is one more leaf of the checkpoint.
        structure = jax.tree.structure((done, kernels, moments, state))
        with np.load(args.checkpoint) as saved:
            done, kernels, moments, state = jax.tree.unflatten(structure, list(saved.values()))
        print(f"Resuming after step {done}")

    with (
        Loader(pipeline, workers="auto" if args.workers is None else args.workers) as loader,
        fl.Preemption(signals=[signal.SIGINT, signal.SIGTERM]) as stop,
    ):
        for step in tqdm(range(done + 1, args.steps + 1), initial=int(done), total=args.steps):
            batch, state = loader.step(state)
            kernels, moments = update(kernels, moments, batch)
            stopping = should_stop(stop)
            if stopping or step % 100 == 0 or step == args.steps:
                partial = args.checkpoint.with_suffix(".partial.npz")
                np.savez(partial, *jax.tree.leaves((step, kernels, moments, state)))
                partial.replace(args.checkpoint)
            if stopping:
                raise SystemExit(f"Stopped after step {step}. Run it again to go on.")
    evaluate(kernels, held_out)


if __name__ == "__main__":
    main()
