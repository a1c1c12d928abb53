"""32×32×3 uint8 images through a Python function that crops and flips each, 256 a batch."""

from functools import partial

import numpy as np

from bench.contenders import CORES, Contender, grain_loader, ours, torch_loader, touch

BATCH = 256
UNIT = "images"
consume = touch


def images():
    return np.frombuffer(np.random.default_rng(0).bytes(20_000 * 3072), "u1").reshape(-1, 32, 32, 3)


def augment(image, rng):
    top, left = rng.integers(0, 5, 2)
    image = image[top : top + 28, left : left + 28]
    return np.ascontiguousarray(image[:, ::-1] if rng.random() < 0.5 else image)


def with_ours(data):
    import functional_loader as fl

    return ours(fl.source(images()).shuffle().random_map(augment).batch(BATCH))


class Augmented:
    """One generator serves all of a worker's samples, as is usual with torch."""

    def __init__(self):
        self.images, self.rng = images(), np.random.default_rng(0)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return augment(self.images[index], self.rng)


def with_torch(data, workers):
    return torch_loader(Augmented(), BATCH, workers)


def with_grain(data, how):
    return grain_loader(images(), BATCH, how, augment)


def bare_loop(data):
    dataset, batch = Augmented(), np.empty((BATCH, 28, 28, 3), np.uint8)
    while True:
        for row, index in enumerate(dataset.rng.integers(len(dataset), size=BATCH).tolist()):
            batch[row] = augment(dataset.images[index], dataset.rng)
        yield batch


CONTENDERS = [
    Contender("functional_loader", "ours", with_ours),
    Contender("torch, inline", "peer", partial(with_torch, workers=0)),
    Contender("torch, workers", "peer", partial(with_torch, workers=CORES)),
    Contender("Grain, inline", "peer", partial(with_grain, how="inline")),
    Contender("Grain, processes", "peer", partial(with_grain, how="processes")),
    Contender("a bare loop", "limit", bare_loop, CORES),
]
