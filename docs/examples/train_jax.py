"""Trains a small convolutional network on scikit-learn's digits, or on a folder of images.

Stop it with Ctrl-C and start it again, with any number of workers: it ends with the same
parameters, bit for bit. On a GPU the batches are the same, but XLA's arithmetic varies between
runs unless you ask otherwise, with XLA_FLAGS=--xla_gpu_deterministic_ops=true.
"""

import argparse
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from tqdm import tqdm

import functional_loader as fl
from functional_loader.images import CenterCrop, RandomResizedCrop
from functional_loader.jax import Loader, should_stop
from functional_loader.sources import ImageFolder

OPTIMIZER = optax.adam(2e-3)


def digits():
    """The training samples, the held-out samples and the number of classes."""
    data = load_digits()
    records = fl.source({"image": data.images[..., None] * 16, "label": data.target})
    train, held_out = records.split([0.8, 0.2])
    noisy = train.random_map(lambda image, rng: rng.normal(image, 16), field="image")
    return noisy, held_out, 10


def photos(root):
    folder = ImageFolder(root)
    train, held_out = fl.source(folder).split([0.8, 0.2])
    train = train.random_map(RandomResizedCrop(32, scale=(0.5, 1), flip=True), field="image")
    return train, held_out.map(CenterCrop(32, resize=36), field="image"), len(folder.classes)


def initial_params(key, image_shape, classes):
    height, width, channels = image_shape
    shapes = [(3, 3, channels, 32), (3, 3, 32, 64), (height * width * 4, classes)]
    draw, keys = jax.nn.initializers.he_normal(), jax.random.split(key, len(shapes))
    return [(draw(k, shape), jnp.zeros(shape[-1])) for k, shape in zip(keys, shapes, strict=True)]


def predict(params, images):
    x = images / 128 - 1
    for kernel, bias in params[:-1]:
        x = jax.lax.conv_general_dilated(
            x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        x = jax.nn.relu(x + bias)
    weights, bias = params[-1]
    return x.reshape(len(x), -1) @ weights + bias


@jax.jit
def update(params, moments, batch):
    def loss_of(params):
        logits = predict(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    changes, moments = OPTIMIZER.update(gradients, moments)
    return optax.apply_updates(params, changes), moments, loss


def evaluate(params, samples, workers):
    """Every batch has one shape, and `valid` marks the filler in the last."""
    pipeline = samples.batch(64, remainder="pad")
    right = seen = 0
    with Loader(pipeline, workers=workers) as loader:
        for (batch, valid), _ in loader.iterate(pipeline.init(), epochs=1):
            guesses = jax.jit(predict)(params, batch["image"]).argmax(-1)
            right += int((valid & (guesses == batch["label"])).sum())
            seen += int(valid.sum())
    print(f"Held-out accuracy: {right / seen:.1%} ({right} of {seen})")


def save(path, tree):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(partial := path.with_suffix(".partial.npz"), *jax.tree.leaves(tree))
    partial.replace(path)


def restore(path, like):
    with np.load(path) as saved:
        return jax.tree.unflatten(jax.tree.structure(like), list(saved.values()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a subfolder for each class; 20%% is held out")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--workers", type=int, help="by default, as many as suit the machine")
    parser.add_argument("--checkpoints", type=Path, default="checkpoints")
    args = parser.parse_args()
    workers = "auto" if args.workers is None else args.workers
    path = args.checkpoints / f"{args.data.resolve().name if args.data else 'digits'}.npz"

    train, held_out, classes = photos(args.data) if args.data else digits()
    pipeline = train.shuffle().batch(32, remainder="wrap")
    state = pipeline.init(seed=0)
    example, _ = pipeline.step(state)
    params = initial_params(jax.random.key(0), example["image"].shape[1:], classes)
    done, moments = 0, OPTIMIZER.init(params)
    if path.exists():  # The loader's state is one more leaf of the checkpoint.
        done, params, moments, state = restore(path, like=(done, params, moments, state))
        print(f"Resuming {path} after step {done}, from {state}")

    with (
        Loader(pipeline, workers=workers) as loader,
        fl.Preemption(signals=[signal.SIGINT, signal.SIGTERM]) as stop,
        tqdm(range(done + 1, args.steps + 1), initial=int(done), total=args.steps) as bar,
    ):
        for step in bar:
            batch, state = loader.step(state)
            params, moments, loss = update(params, moments, batch)
            bar.set_postfix(epoch=state.epoch, loss=f"{loss:.3f}", refresh=False)
            stopping = should_stop(stop)
            if stopping or step % 100 == 0 or step == args.steps:
                save(path, (step, params, moments, state))
            if stopping:
                raise SystemExit(f"Stopped after step {step}. Run it again to go on.")
    evaluate(params, held_out, workers)


if __name__ == "__main__":
    main()
