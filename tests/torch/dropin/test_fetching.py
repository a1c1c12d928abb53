"""Collation, and what a worker is told, beside torch's loader."""

import collections
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Noisy, seed, take

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


def varied(number):
    return {
        "views": [torch.full((3, 20, 20), number), np.full((2,), number, np.float32)],
        "point": Point(number, number / 2),
        "half": torch.full((600,), number, dtype=torch.bfloat16),
        "tagged": torch.full((600,), number).as_subclass(Tagged),
        "empty": torch.zeros(0),
        "flag": number % 2 == 0,
    }


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)
    else:
        assert ours == theirs


class Bulk(data.Dataset):
    def __len__(self):
        return 9

    def __getitems__(self, indices):
        return [(index, len(indices), "text") for index in indices]


DATASETS = {
    "varied": ([varied(number) for number in range(40)], {"batch_size": 2}),
    "unbatched": ([varied(number) for number in range(3)], {"batch_size": None}),
    "tensors": (data.TensorDataset(torch.rand(9, 20).T, torch.arange(20)), {"batch_size": 8}),
    "bulk": (Bulk(), {"batch_size": 4}),
    "keys": ({"a": 1.5, ("b", 2): 2.5}, {"sampler": [("b", 2), "a"], "batch_size": 2}),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("dataset", "options"), DATASETS.values(), ids=DATASETS)
def test_batches_are_torchs_and_stay_as_they_are(dataset, options, workers):
    ours = list(DataLoader(dataset, num_workers=workers, **options))
    assert_same(ours, list(data.DataLoader(dataset, **options)))


def test_a_collator_may_keep_what_it_has_stacked():
    kept = []

    def collate(samples):
        kept.append(data.default_collate(samples))
        return kept[0].sum()

    dataset = [torch.full((2000,), number) for number in range(1, 30)]
    assert take(DataLoader(dataset, num_workers=1, collate_fn=collate)) == [2000] * 29


class Informed(data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        info = data.get_worker_info()
        assert info.dataset is self
        return [info.id, info.num_workers, info.seed, torch.initial_seed(), self.started]


def start(worker):
    data.get_worker_info().dataset.started = int(np.random.randint(1000)) + 1000 * worker


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_get_torchs_info_seeds_and_turns(persistent):
    found = []
    for kind in DataLoader, data.DataLoader:
        seed(0)
        options = {"num_workers": 2, "worker_init_fn": start, "persistent_workers": persistent}
        loader = kind(Informed(), **options)
        found.append([take(loader), take(loader)])
    assert found[0] == found[1]
    assert data.get_worker_info() is None


def test_draws_are_the_same_on_any_workers_and_differ_between_batches_and_epochs():
    found = []
    for options in {}, {"num_workers": 3}, {"num_workers": 1, "multiprocessing_context": "spawn"}:
        seed(0)
        found.append(take(DataLoader(Noisy(), 4, **options)))
    assert found[0] == found[1] == found[2]
    loader = DataLoader(Noisy(), 4, num_workers=2, persistent_workers=True)
    assert len({x for _ in range(2) for _, noise in take(loader) for x in noise}) == 44


def test_a_dataset_that_draws_only_now_and_then_is_exact_inline():
    class Rare(data.Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.random.rand() if index > 2 else 0.0

    found = []
    for workers in 0, 1:
        seed(0)
        found.append([take(DataLoader(Rare(), num_workers=workers)), np.random.rand()])
    assert found[0] == found[1]


def test_workers_see_edits_and_what_cannot_be_pickled(monkeypatch):
    class Live(data.Dataset):
        def __init__(self):
            self.size, self.lock = 2, threading.Lock()
            self.reads = multiprocessing.get_context("fork").Value("i", 0)

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            with self.reads.get_lock():
                self.reads.value += 1
            return self.size * int(os.environ["FACTOR"])

    loader = DataLoader(Live(), 4, num_workers=1, multiprocessing_context="fork")
    monkeypatch.setenv("FACTOR", "1")
    assert take(loader) == [[2, 2]]
    monkeypatch.setenv("FACTOR", "10")
    loader.dataset.size = 3
    assert take(loader) == [[30, 30, 30]]
    assert loader.dataset.reads.value == 5
