"""The class itself, beside torch's."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.utils import data

import functional_loader as fl
from functional_loader.torch import DataLoader, PipelineLoader
from tests.torch.dropin.material import Divided, Noisy, seed, take


def test_it_has_torchs_arguments_and_attributes():
    theirs = inspect.signature(data.DataLoader).parameters.values()
    ours = inspect.signature(DataLoader).parameters.values()
    described = [[(p.name, p.kind, p.default) for p in each] for each in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]

    dataset = data.TensorDataset(torch.arange(10))
    loader, reference = DataLoader(dataset, 3, True), data.DataLoader(dataset, 3, True)
    assert isinstance(loader, data.DataLoader)
    assert loader.dataset is dataset
    assert vars(reference).keys() <= vars(loader).keys()
    assert len(loader) == len(iter(loader)) == 4
    with pytest.raises(ValueError, match="should not be set"):
        loader.batch_size = 2


@pytest.mark.parametrize(
    "options",
    [{"num_workers": -1}, {"batch_size": 0}, {"shuffle": True, "sampler": [0]}, {"timeout": -1}],
)
def test_bad_arguments_get_torchs_errors(options):
    with pytest.raises(ValueError) as theirs:
        data.DataLoader(range(3), **options)
    with pytest.raises(ValueError) as ours:
        DataLoader(range(3), **options)
    assert str(ours.value) == str(theirs.value)


def test_a_subclass_can_wrap_the_iterator():
    class Doubling(DataLoader[int]):
        def __init__(self, dataset, factor, **options):
            super().__init__(dataset, **options)
            self.factor = factor

        def __iter__(self):
            return (batch * self.factor for batch in super().__iter__())

    assert take(Doubling(range(4), 2, batch_size=2, num_workers=1)) == [[0, 2], [4, 6]]
    with pytest.raises(TypeError, match="PipelineLoader"):
        Doubling(fl.source(range(4)), 2)


def test_a_pipeline_gets_a_loader_that_trainers_do_not_rebuild():
    pipeline = fl.source(range(4)).batch(2)
    for loader in DataLoader(pipeline, workers=0), DataLoader(pipeline=pipeline, workers=0):
        assert type(loader) is PipelineLoader
        assert isinstance(loader, DataLoader) and not isinstance(loader, data.DataLoader)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_used_loader_goes_on_like_it(duplicate):
    loader = DataLoader(range(20), 5, True, num_workers=1)
    take(loader)
    other = duplicate(loader)
    assert take(other) == take(loader)
    with pytest.raises(NotImplementedError):
        duplicate(iter(loader))


def test_a_datapipe_is_sharded_by_torch():
    pipe = data.datapipes.iter.IterableWrapper(range(12)).shuffle().sharding_filter()
    found = []
    for kind in DataLoader, data.DataLoader:
        seed(0)
        found.append(take(kind(pipe, 2, num_workers=2)))
    assert found[0] == found[1]
    with pytest.raises(fl.StateError, match="DataPipe"):
        DataLoader(pipe).load_state_dict({})


def test_a_place_in_mid_epoch_needs_the_same_batch_size_and_parts():
    loader = DataLoader(Divided(), 2)
    take(loader, 2)
    with pytest.raises(fl.StateMismatch, match="batch_size was 2 and is 3"):
        DataLoader(Divided(), 3).load_state_dict(loader.state_dict())
    other = DataLoader(Divided(), 2, num_workers=3)
    with pytest.raises(fl.StateMismatch, match="num_workers was 0 and is 3"):
        other.load_state_dict(loader.state_dict())
    take(loader)
    other.load_state_dict(loader.state_dict())
    assert len(take(other)) == 11


def as_rank(monkeypatch, rank):
    for module in "loader", "iterator":
        monkeypatch.setattr(f"functional_loader.torch.dropin.{module}.own_rank", lambda: rank)


def test_rank_zeros_state_resumes_every_rank_of_a_distributed_sampler(monkeypatch):
    def make(rank):
        seed(0)
        return DataLoader(Noisy(), 3, sampler=data.DistributedSampler(range(22), 2, rank))

    first = make(0)
    take(first, 1)
    state, expected = first.state_dict(), take(make(1))[1:]
    as_rank(monkeypatch, 1)
    resumed = make(1)
    resumed.load_state_dict(state)
    assert take(resumed) == expected


def test_rank_zeros_state_never_gives_its_samples_to_a_rank_with_another_seed(monkeypatch):
    seed(0)
    first = DataLoader(range(24), 3, True)
    take(first, 1)
    midway = first.state_dict()
    take(first)
    between, following = first.state_dict(), take(first)
    as_rank(monkeypatch, 1)
    seed(1)
    second = DataLoader(range(24), 3, True)
    with pytest.raises(fl.StateMismatch, match="one state for each rank"):
        second.load_state_dict(midway)
    second.load_state_dict(between)
    assert take(second) != following
