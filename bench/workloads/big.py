"""float32 samples of 3×224×224 that cost nothing to make, 64 a batch."""

import mmap
from functools import partial

import numpy as np

from bench.contenders import CORES, Contender, grain_loader, ours, torch_loader, touch

SHAPE, BATCH = (3, 224, 224), 64
UNIT = "samples"
consume = touch


class Constant:
    def __init__(self):
        self.sample = np.ones(SHAPE, np.float32)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return self.sample


def with_ours(data):
    import functional_loader as fl

    return ours(fl.source(Constant()).shuffle().batch(BATCH))


def with_torch(data, workers):
    return torch_loader(Constant(), BATCH, workers)


def with_grain(data, how):
    return grain_loader(Constant(), BATCH, how)


def bare_copy(data):
    sample = Constant()[0]
    batch = np.ndarray((BATCH, *SHAPE), np.float32, mmap.mmap(-1, BATCH * sample.nbytes))
    while True:
        for row in range(BATCH):
            batch[row] = sample
        yield batch


CONTENDERS = [
    Contender("functional_loader", "ours", with_ours),
    Contender("torch, inline", "peer", partial(with_torch, workers=0)),
    Contender("torch, workers", "peer", partial(with_torch, workers=CORES)),
    Contender("Grain, inline", "peer", partial(with_grain, how="inline")),
    Contender("Grain, threads", "peer", partial(with_grain, how="threads")),
    Contender("Grain, processes", "peer", partial(with_grain, how="processes")),
    Contender("copying into one reused buffer", "limit", bare_copy, CORES),
]
