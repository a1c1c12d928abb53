"""Orders beside torch's, and resuming a map-style dataset."""

import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

import functional_loader as fl
from functional_loader.torch import DataLoader
from tests.torch.dropin.material import (
    ORDERS,
    Noisy,
    Pairs,
    draw,
    noisy_collate,
    seed,
    stored,
    take,
)

orders = pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
NUMBERS = torch.arange(22)


@orders
@pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_epochs_and_the_trainers_generators_are_as_under_torch(order, workers):
    found = []
    for kind in DataLoader, data.DataLoader:
        seed(0)
        loader = kind(NUMBERS, **order(), **workers)
        found.append([take(loader), take(loader), draw()])
    assert found[0] == found[1]


def train(loader, count=None):
    """Takes batches, and draws between them as dropout does."""
    batches = []
    for batch in itertools.islice(loader, count):
        batches += take([batch])
        draw()
    return batches


@orders
@pytest.mark.parametrize(("before", "after", "done"), [(0, 0, 0), (2, 0, 3), (0, 3, 1), (0, 0, 99)])
def test_a_resume_gives_the_same_bytes_on_any_number_of_workers(order, before, after, done):
    def make(workers):
        return DataLoader(Noisy(), **order(), num_workers=workers, collate_fn=noisy_collate)

    seed(0)
    loader = make(before)
    train(loader)
    batches = iter(loader)
    train(batches, done)
    state = stored(loader)
    expected = [train(batches)] * (done < 99) + [train(loader), train(loader)]
    seed(1)
    resumed = make(after)
    resumed.load_state_dict(state)
    assert stored(resumed) == state
    assert [train(resumed) for _ in expected] == expected


def test_a_resume_reads_no_earlier_sample_and_leaves_the_trainers_generators():
    loader, resumed = DataLoader(Noisy(), 4, True), DataLoader(Noisy(), 4, True)
    earlier = [index for indices, _ in take(loader, 3) for index in indices]
    resumed.load_state_dict(loader.state_dict())
    seed(5)
    expected = draw()
    seed(5)
    take(resumed)
    assert set(resumed.dataset.read) == set(range(22)) - set(earlier)
    assert draw() == expected


def test_a_state_from_before_the_first_iter_or_after_the_last_batch_resumes_there():
    loader = DataLoader(NUMBERS, 11, True)
    first = loader.state_dict()
    draw()
    epoch = take(loader, 2)
    last, following = loader.state_dict(), take(loader)
    loader.load_state_dict(first)
    iter(loader)
    assert take(loader) == epoch
    loader.load_state_dict(last)
    assert [take(loader), take(loader)] == [[], following]


def test_an_endless_sampler_resumes():
    class Endless(data.Sampler):
        def __iter__(self):
            while True:
                yield from torch.randperm(22).tolist()

    seed(0)
    expected = take(data.DataLoader(NUMBERS, 5, sampler=Endless()), 30)
    seed(0)
    loader, resumed = (DataLoader(NUMBERS, 5, sampler=Endless(), num_workers=n) for n in (2, 0))
    head = train(loader, 13)
    resumed.load_state_dict(stored(loader))
    assert head + train(resumed, 17) == expected


def test_set_epoch_is_saved_and_a_later_one_ends_the_saved_epoch():
    def make(epoch):
        loader = DataLoader(NUMBERS, 3, sampler=data.DistributedSampler(NUMBERS, 2, 1))
        loader.sampler.set_epoch(epoch)
        return loader

    loader = make(0)
    batches = iter(loader)
    loader.sampler.set_epoch(3)
    take(batches, 2)
    for epoch, expected in (0, take(make(3))[2:]), (3, take(make(3))[2:]), (4, take(make(4))):
        resumed = make(epoch)
        resumed.load_state_dict(loader.state_dict())
        assert take(resumed) == expected


def test_a_sampler_that_gives_other_indices_is_refused():
    loader, resumed = DataLoader(NUMBERS, 4, True), DataLoader(NUMBERS[:20], 4, True)
    take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(fl.StateMismatch, match=r"load_state_dict\(\{\}\)"):
        take(resumed)
    resumed.load_state_dict({})
    assert len(take(resumed)) == 5


@pytest.mark.parametrize("order", [ORDERS["shuffle"], ORDERS["lazy"]])
@pytest.mark.parametrize("draws_first", [False, True])
def test_seeding_again_gives_the_same_epoch_again(order, draws_first):
    loader, found = DataLoader(NUMBERS, **order()), []
    for number in 0, 0, 1, 0:
        seed(number)
        if draws_first:
            draw()
        found.append(train(loader))
    assert found[0] == found[1] == found[3] != found[2]


def test_seeding_numpy_alone_is_followed():
    loader = DataLoader(NUMBERS, batch_sampler=Pairs())
    for number in range(3):
        np.random.seed(number)
        expected = take(Pairs())
        np.random.seed(number)
        assert train(loader) == expected


def test_a_new_loader_does_not_repeat_the_numbers_of_one_that_drew_beside_the_trainer():
    class Uniform(data.Sampler):
        def __iter__(self):
            return (np.random.randint(2**30, size=16).tolist() for _ in range(8))

    seed(0)
    first, second = (train(DataLoader(range(2**30), batch_sampler=Uniform())) for _ in range(2))
    assert not np.intersect1d(first, second).size


def test_ranks_with_one_seed_draw_alike_only_for_the_same_indices():
    def noise(indices):
        seed(0)
        return take(DataLoader(Noisy(), batch_sampler=[indices]))[0][1]

    assert noise([0, 2]) == noise([0, 2]) != noise([1, 3])


def test_a_sampler_that_counts_its_own_epochs_resumes_between_two_of_them():
    class Counting:
        def __init__(self):
            self.epoch = 0

        def __iter__(self):
            self.epoch += 1
            return iter([self.epoch, self.epoch + 10])

    loader, resumed = (DataLoader(range(20), 2, sampler=Counting()) for _ in range(2))
    assert take(loader) + take(loader) == [[1, 11], [2, 12]]
    resumed.load_state_dict(loader.state_dict())
    assert take(resumed) == [[3, 13]]
