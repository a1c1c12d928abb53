"""An IterableDataset beside torch's loader and torchdata's, and resuming one."""

import pytest
from torch.utils import data

import functional_loader as fl
from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Bookmarked, Divided, noisy_collate, seed, stored, take

workers = pytest.mark.parametrize(
    "workers", [{}, {"num_workers": 3}, {"num_workers": 3, "persistent_workers": True}], ids=str
)


@workers
@pytest.mark.parametrize("batching", [{"batch_size": 3}, {"batch_size": 3, "drop_last": True}])
def test_batches_and_their_draws_are_torchs(workers, batching):
    found = []
    for kind in DataLoader, data.DataLoader:
        seed(0)
        loader = kind(Bookmarked(), **batching, **workers, collate_fn=noisy_collate)
        found.append([take(loader), take(loader)])
    assert found[0] == found[1]


@workers
@pytest.mark.parametrize(("kind", "every"), [(Divided, 1), (Bookmarked, 1), (Bookmarked, 2)])
def test_a_resume_gives_the_same_bytes(workers, kind, every):
    def make():
        options = {"collate_fn": noisy_collate, "snapshot_every_n_steps": every, **workers}
        return DataLoader(kind(), 3, **options)

    seed(0)
    loader = make()
    take(loader)
    batches, states, epoch = iter(loader), [stored(loader)], []
    for batch in batches:
        epoch += take([batch])
        states.append(stored(loader))
    finished, following = stored(loader), take(loader)
    for done in 0, 1, 4, len(epoch) - 1, len(epoch):
        seed(1)
        resumed = make()
        resumed.load_state_dict(states[done])
        assert [take(resumed), take(resumed)] == [epoch[done:], following], done
    resumed = make()
    resumed.load_state_dict(finished)
    assert take(resumed) == following


@pytest.mark.parametrize(("kind", "read"), [(Bookmarked, 7), (Divided, 13)])
def test_only_a_dataset_without_a_state_is_replayed(kind, read):
    loader, resumed = DataLoader(kind(), 3), DataLoader(kind(), 3)
    take(loader, 2)
    resumed.load_state_dict(loader.state_dict())
    assert len(take(resumed)) == 3
    assert resumed.dataset.read == read


class Countdown(data.IterableDataset):
    """Its own iterator, which is used up after one pass."""

    left = 6

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def test_workers_begin_each_epoch_with_a_new_copy_and_an_iterators_state_resumes():
    loader = DataLoader(Countdown(), None, num_workers=1)
    batches = iter(loader)
    assert [next(batches), next(batches)] == [5, 4]
    loader.load_state_dict(loader.state_dict())
    assert [list(loader), list(loader)] == [[3, 2, 1, 0], [5, 4, 3, 2, 1, 0]]


def test_a_state_dict_that_needs_arguments_is_passed_over():
    class Demanding(Divided):
        def state_dict(self, samples):
            raise AssertionError

        load_state_dict = state_dict

    loader = DataLoader(Demanding(), 3)
    batches = iter(loader)
    take(batches, 2)
    state, rest = loader.state_dict(), take(batches)
    loader.load_state_dict(state)
    assert take(loader) == rest


def test_a_dataset_that_has_become_too_short_is_refused():
    loader, resumed = DataLoader(Divided(), 3), DataLoader(Divided(), 3)
    take(loader, 4)
    resumed.dataset.part = lambda: range(4)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(fl.StateMismatch, match="ends after 2 batches"):
        take(resumed)


def test_more_batches_than_len_has_stated_are_warned_of():
    class Understated(Divided):
        def __len__(self):
            return 12

    loader = DataLoader(Understated())
    assert len(loader) == 12
    with pytest.warns(UserWarning, match="reported to be 12, but 13"):
        take(loader)
