"""Trains a small policy on a LeRobot data set: from a camera's frame to the next few actions.

With no data set it makes one, in which a red dot is steered to the middle of the picture.
"""

import argparse
import json
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq

import functional_loader as fl
from functional_loader.jax import Loader
from functional_loader.sources import LeRobot

HORIZON, SIZE = 4, 32
OPTIMIZER = optax.adam(3e-3)


def write_dots(root, episodes=60, length=12):
    """In LeRobot's format 2.0, which has a table and a video for each episode."""
    root, rng, every = Path(root), np.random.default_rng(0), []
    for folder in "meta", "data", "videos":
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number in range(episodes):
        places = rng.uniform(-26, 26, 2) * 0.93 ** np.arange(length)[:, None]
        with av.open(root / f"videos/{number}.mp4", "w") as container:
            stream = container.add_stream("libx264", 10, {"g": "2"}, width=64, height=64)
            for x, y in (32 + places).round().astype(int):
                frame = np.zeros((64, 64, 3), np.uint8)
                frame[y - 5 : y + 5, x - 5 : x + 5, 0] = 255
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            container.mux(stream.encode())
        every.append(actions := (-0.07 * places).astype(np.float32))
        columns = {"episode_index": [number] * length, "task_index": [0] * length}
        pq.write_table(
            pa.table(columns | {"action": list(actions)}), root / f"data/{number}.parquet"
        )

    actions = np.concatenate(every)
    paths = {
        "data_path": "data/{episode_index}.parquet",
        "video_path": "videos/{episode_index}.mp4",
    }
    features = {
        "observation.images.top": {"dtype": "video", "shape": [64, 64, 3]},
        "action": {"dtype": "float32", "shape": [2]},
    }
    info = {"codebase_version": "v2.0", "fps": 10, "chunks_size": 1000, "features": features}
    meta = {
        "info.json": [info | paths],
        "stats.json": [
            {"action": {"mean": actions.mean(0).tolist(), "std": actions.std(0).tolist()}}
        ],
        "tasks.jsonl": [{"task_index": 0, "task": "move to the middle"}],
        "episodes.jsonl": [{"episode_index": n, "length": length} for n in range(episodes)],
    }
    for name, rows in meta.items():
        (root / "meta" / name).write_text("\n".join(map(json.dumps, rows)))
    return root


def initial_params(key, outputs):
    shapes = [(SIZE * SIZE * 3, 64), (64, outputs)]
    draw, keys = jax.nn.initializers.lecun_normal(), jax.random.split(key, len(shapes))
    return [(draw(k, shape), jnp.zeros(shape[-1])) for k, shape in zip(keys, shapes, strict=True)]


@jax.jit
def loss_of(params, batch):
    (hidden, bias), (output, offset) = params
    pixels = batch["image"].reshape(len(batch["image"]), -1) / 255
    predicted = (jax.nn.relu(pixels @ hidden + bias) @ output + offset).reshape(
        batch["action"].shape
    )
    return ((predicted - batch["action"]) ** 2).mean(where=batch["real"][..., None])


@jax.jit
def update(params, optimizer_state, batch):
    changes, optimizer_state = OPTIMIZER.update(jax.grad(loss_of)(params, batch), optimizer_state)
    return optax.apply_updates(params, changes), optimizer_state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", nargs="?", help="a folder, a URL, or hf://datasets/<owner>/<name>")
    parser.add_argument("--camera", default="observation.images.top")
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    root, camera = options.root or write_dots("dots"), options.camera

    everything = LeRobot(root, features=["action"])
    if "action" not in everything.stats:
        parser.error(f"{root} has no stored statistics of 'action' to normalise by.")
    numbers, stats = list(everything.episodes), everything.stats["action"]

    def sample(frame):
        action = ((frame["action"] - stats["mean"]) / (stats["std"] + 1e-8)).astype(np.float32)
        return {"image": frame[camera], "action": action, "real": ~frame["action_is_pad"]}

    def samples(episodes):
        windows = {"action": range(HORIZON)}
        frames = LeRobot(root, windows, features=[camera], episodes=episodes, size=SIZE)
        return fl.source(frames).shuffle().map(sample)

    # Whole episodes are held out, since neighbouring frames are nearly the same.
    train = samples(set(numbers) - set(numbers[::5])).batch(32, "wrap")
    held_out = samples(numbers[::5]).batch(256)

    params = initial_params(jax.random.key(0), HORIZON * len(stats["mean"]))
    optimizer_state, state = OPTIMIZER.init(params), train.init(seed=0)
    with Loader(train) as loader:
        for _ in range(options.steps):
            batch, state = loader.step(state)
            params, optimizer_state = update(params, optimizer_state, batch)
    print(f"Held-out loss: {loss_of(params, held_out.step(held_out.init())[0]):.3f}")


if __name__ == "__main__":
    main()
