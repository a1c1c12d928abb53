"""Datasets, transforms and collators that were written for torch's own loader."""

import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.testing import assert_close
from torch.utils import data
from torchvision.transforms import v2

import functional_loader as fl
from functional_loader.torch import DataLoader


class Records(data.Dataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return {
            "half": torch.arange(4).div(3).add(index).bfloat16(),
            "pair": (torch.tensor(index), np.full(2, index, np.float32)),
            "number": index / 2,
            "name": f"record {index}",
        }


def same(ours, theirs):
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for number in range(10):
        (folder := root / "ab"[number % 2]).mkdir(exist_ok=True)
        pixels = rng.integers(0, 256, (20 + number, 24, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return root


def test_batches_equal_those_of_torchs_loader():
    theirs = data.DataLoader(Records(), 3)
    with DataLoader(fl.source(Records()).batch(3), workers=1) as ours:
        assert (len(ours), len(ours.dataset)) == (len(theirs), len(theirs.dataset))
        for our, their in zip(ours, theirs, strict=True):
            assert our.pop("name") == their.pop("name")
            assert our["half"].dtype == torch.bfloat16
            same(our, their)


@pytest.mark.parametrize("collate", [None, data.default_collate])
def test_torchs_own_dataset_classes_work(collate):
    table = data.TensorDataset(torch.arange(18.0).view(9, 2), torch.arange(9))
    dataset = data.Subset(data.ConcatDataset([table, table]), [17, 3, 9, 0, 4])
    ours = DataLoader(fl.source(dataset).batch(2, "drop", collate), workers=0)
    same(list(ours), list(data.DataLoader(dataset, 2, drop_last=True)))


def test_pillow_images_arrive_as_a_list_or_go_through_a_map(photos):
    dataset, resize = torchvision.datasets.ImageFolder(photos), v2.Resize((8, 8))
    with DataLoader(fl.source(dataset).batch(10), workers=1) as loader:
        ((images, labels),) = loader
    assert [image.tobytes() for image in images] == [image.tobytes() for image, _ in dataset]
    assert labels.tolist() == dataset.targets
    transform = v2.Compose([resize, v2.ToImage()])
    ((stacked, _),) = DataLoader(fl.source(dataset).map(transform, field=0).batch(10), workers=0)
    same(stacked, torch.stack([transform(image) for image in images]))


def test_random_transforms_resume_exactly_whatever_the_workers(photos):
    inside = v2.Compose([v2.RandomResizedCrop(8), v2.ColorJitter(0.5), v2.ToImage()])
    pipeline = (
        fl.source(torchvision.datasets.ImageFolder(photos, inside))
        .map(v2.RandomRotation(90), field=0, seed_globals=True)
        .batch(4)
    )
    inline = DataLoader(pipeline, seed=3, workers=0)
    first, second = list(inline), list(inline)
    assert not torch.equal(first[0][0], second[0][0])
    inline.set_epoch(0)
    next(iter(inline))
    with DataLoader(pipeline, workers=2) as loader:
        loader.load_state_dict(inline.state_dict())
        same([*loader, *loader], first[1:] + second)


def test_loading_leaves_the_trainers_generators_alone():
    class Noise(data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return torch.rand(1).item(), random.random()

    before = torch.get_rng_state(), random.getstate()
    ((from_torch, from_python),) = DataLoader(fl.source(Noise()).batch(4), workers=0)
    assert len({*from_torch.tolist(), *from_python.tolist()}) == 8
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


class Curriculum:
    def __init__(self):
        self.epoch, self.offsets = 0, np.zeros(4096, np.int64)
        self.length = 4

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return 10 * self.epoch + index + self.offsets[index], os.getpid()


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_an_edit_between_epochs_reaches_the_workers(executor):
    dataset = Curriculum()
    with DataLoader(fl.source(dataset).batch(4), workers=1, executor=executor) as loader:
        dataset.set_epoch(1)
        ((first, _),) = loader
        dataset.offsets[0] = 100
        ((second, worker),), ((_, same_worker),) = loader, loader
    assert (first.tolist(), second.tolist()) == ([10, 11, 12, 13], [110, 11, 12, 13])
    same(worker, same_worker)


def test_a_dataset_that_changes_its_length_is_refused():
    dataset = Curriculum()
    with DataLoader(fl.source(dataset).batch(4), workers=0) as loader:
        dataset.length = 6
        with pytest.raises(fl.PipelineError, match="changed its length"):
            next(iter(loader))
    longer = fl.source(dataset).batch(4)
    assert longer.count_steps(longer.adopt(loader.state)) == 2


class Counting(data.IterableDataset):
    def __iter__(self):
        return itertools.count()


def test_an_iterable_dataset_is_pointed_to_stream():
    with pytest.raises(fl.PipelineError, match=r"fl\.stream"):
        fl.source(Counting())


def test_the_arguments_of_torchs_loader_are_answered_with_ours():
    with pytest.raises(TypeError, match=r"'num_workers'\. Use workers="):
        DataLoader(fl.source(Records()).batch(2), num_workers=2)


UNPATCHED = """
import sys, torch, torch.utils.data

def contents():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.utils.data"):
            for key, value in vars(module).items():
                found[name, key] = value
                if isinstance(value, type):
                    found.update({(name, key, k): v for k, v in vars(value).items()})
    table = torch.utils.data._utils.collate.default_collate_fn_map
    return {**found, **table}

before = contents()
assert ("torch.utils.data", "DataLoader", "__iter__") in before
import functional_loader as fl
from functional_loader.torch import DataLoader

dataset = torch.utils.data.TensorDataset(torch.arange(4))
with DataLoader(fl.source(dataset).batch(2), workers=1) as loader:
    assert [rows.tolist() for rows, in loader] == [[0, 1], [2, 3]]
after = contents()
changed = [key for key in {*before, *after} if before.get(key) is not after.get(key)]
# copyreg notes the slots of any class whose instance is pickled.
changed = [key for key in changed if key[-1] != "__slotnames__"]
assert not changed, changed
"""


def test_nothing_in_torch_is_patched():
    result = subprocess.run([sys.executable, "-c", UNPATCHED], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
