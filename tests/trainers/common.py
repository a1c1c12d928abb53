"""The manual's own glue, and pipelines whose batches say which records and draws they hold."""

import re
from pathlib import Path

import numpy as np

import functional_loader as fl
from functional_loader.torch import DataLoader

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"
SEED = 7


def glue(name):
    """The class or function `name`, from the block of the page that defines it."""
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (block,) = [b for b in blocks if re.search(rf"^(class|def) {name}\(", b, re.MULTILINE)]
    imports = re.findall(r"^import (?:lightning.*|transformers|accelerate)$", "".join(blocks), re.M)
    names = {"DataLoader": DataLoader, "__name__": __name__}
    exec("\n".join([*imports, block]), names)
    return names[name]


def records(start, stop):
    def tokens(number, rng):
        ids = np.array([number, rng.integers(64), rng.integers(64)])
        return {"input_ids": ids, "labels": ids}

    return fl.source(range(start, stop)).shuffle().random_map(tokens)


def odd_draw(sample):
    return sample["input_ids"][1] % 2


# Each has three steps in an epoch.
PIPELINES = {
    "indexed": (records(0, 14).batch(4, "drop"), {}),
    "filtered": (records(0, 20).filter(odd_draw).batch(4, "drop"), {"steps_per_epoch": 3}),
    "endless": (
        fl.mix({"a": records(0, 9), "b": records(30, 37)}, {"a": 1, "b": 1}).batch(4),
        {"steps_per_epoch": 3},
    ),
}


def stream(pipeline, steps):
    batches = pipeline.iterate(pipeline.init(SEED), steps=steps)
    return [batch["input_ids"].tolist() for batch, _ in batches]
