"""Shuffled windows of 2,048 uint16 tokens from a 400 MB file, 64 a batch."""

from functools import partial

import numpy as np

from bench.contenders import CORES, Contender, grain_loader, ours, torch_loader, touch

LENGTH, BATCH = 2048, 64
UNIT = "windows"
FILES = ["tokens"]
consume = touch


def windows_of(path):
    flat = np.asarray(np.memmap(path, np.uint16, "r"))
    return flat[: len(flat) // LENGTH * LENGTH].reshape(-1, LENGTH)


def with_ours(data):
    import functional_loader as fl
    from functional_loader.sources import Tokens

    return ours(fl.source(Tokens(data["tokens"], LENGTH, "uint16")).shuffle().batch(BATCH))


class Rows:
    def __init__(self, path):
        self.path, self.windows = path, windows_of(path)

    def __reduce__(self):
        return type(self), (self.path,)

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, index):
        return self.windows[index].copy()


class Gathered(Rows):
    def __getitems__(self, indices):
        return self.windows[indices]


def torch_by_row(data, workers):
    return torch_loader(Rows(data["tokens"]), BATCH, workers)


def torch_gathered(data):
    import torch

    return torch_loader(Gathered(data["tokens"]), BATCH, 0, collate_fn=torch.from_numpy)


def with_grain(data, how):
    return grain_loader(Rows(data["tokens"]), BATCH, how)


def bare_gather(data):
    windows, rng = windows_of(data["tokens"]), np.random.default_rng(0)
    while True:
        order = rng.permutation(len(windows))
        for start in range(0, len(order), BATCH):
            yield windows.take(order[start : start + BATCH], axis=0)


CONTENDERS = [
    Contender("functional_loader", "ours", with_ours),
    Contender("torch, inline, hand-written __getitems__", "peer", torch_gathered),
    Contender("torch, inline", "peer", partial(torch_by_row, workers=0)),
    Contender("torch, workers", "peer", partial(torch_by_row, workers=CORES)),
    Contender("Grain, inline", "peer", partial(with_grain, how="inline")),
    Contender("Grain, processes", "peer", partial(with_grain, how="processes")),
    Contender("a bare gather", "limit", bare_gather),
]
