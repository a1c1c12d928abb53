"""Datasets, samplers and comparisons for the tests of a dataset's DataLoader."""

import itertools
import json
import random

import numpy as np
import torch
from torch.utils import data


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def draw():
    return torch.rand(()).item() + np.random.rand() + random.random()


def take(batches, count=None):
    """Batches as plain lists."""
    return [plain(batch) for batch in itertools.islice(batches, count)]


def plain(batch):
    return [plain(part) for part in batch] if isinstance(batch, list) else batch.tolist()


def stored(loader):
    return json.loads(json.dumps(loader.state_dict()))


def noisy_collate(samples):
    return [data.default_collate(samples), torch.tensor(draw())]


class Noisy(data.Dataset):
    """Draws from the global generators, from one that it holds, and from one that it makes late."""

    def __init__(self):
        self.held, self.late, self.read = np.random.default_rng(), None, []

    def __len__(self):
        return 22

    def __getitem__(self, index):
        self.read.append(int(index))
        self.late = self.late or random.Random()
        return index, draw() + self.held.random() + self.late.random()


class Pairs(data.Sampler):
    """Draws each batch from NumPy's global generator only when it is asked for."""

    def __iter__(self):
        for _ in range(7):
            yield np.random.choice(22, 2, replace=False)


class Counting(data.Sampler):
    """Counts its own epochs."""

    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(22).tolist())


class Cursor(data.Sampler):
    """Keeps its place, and hides its epoch."""

    def __init__(self):
        self.place = {"turn": 0, "given": 0}

    def __iter__(self):
        order = np.random.default_rng(self.place["turn"]).permutation(22).tolist()
        for index in order[self.place["given"] :]:
            self.place["given"] += 1
            yield index
        self.place = {"turn": self.place["turn"] + 1, "given": 0}

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = dict(state)


def own():
    return torch.Generator().manual_seed(3)


ORDERS = {
    "sequential": lambda: {"batch_size": 4},
    "shuffle": lambda: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "generator": lambda: {"batch_size": 4, "shuffle": True, "generator": own()},
    "unbatched": lambda: {"batch_size": None, "sampler": data.RandomSampler(range(6))},
    "weighted": lambda: {"batch_size": 4, "sampler": data.WeightedRandomSampler(range(22), 19)},
    "replacement": lambda: {
        "batch_size": 16,
        "sampler": data.RandomSampler(range(22), True, 100, own()),
    },
    "lazy": lambda: {"batch_sampler": Pairs()},
    "counting": lambda: {"batch_size": 4, "sampler": Counting()},
    "stateful": lambda: {"batch_size": 4, "sampler": Cursor()},
    "lists": lambda: {"batch_sampler": [[3], (1, 2), [5, 5, 5], [0]]},
}


class Divided(data.IterableDataset):
    """Workers get parts of different lengths, and the second gets none."""

    def __init__(self):
        self.read = 0

    def part(self):
        info = data.get_worker_info()
        return [range(7), range(0), range(100, 114)][info.id] if info else range(13)

    def __iter__(self):
        for number in self.part():
            self.read += 1
            yield number, draw()


class Bookmarked(Divided):
    """Keeps its place, and counts its epochs."""

    def __init__(self):
        self.read, self.given, self.epoch = 0, 0, 0

    def __iter__(self):
        for number in self.part()[self.given :]:
            self.read, self.given = self.read + 1, self.given + 1
            yield number + 1000 * self.epoch, draw()
        self.given, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"given": self.given, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.given, self.epoch = state["given"], state["epoch"]
