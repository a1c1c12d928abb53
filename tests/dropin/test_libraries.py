"""A dataset's DataLoader inside the libraries that build, wrap or subclass torch's."""

import warnings

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Bookmarked, Noisy, seed, take

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    import accelerate
    import monai
    import timm.data
    import torch_geometric
    from torchdata.stateful_dataloader import StatefulDataLoader

TORCHS = data.DataLoader


class Pictures(data.Dataset):
    transform = None

    def __len__(self):
        return 512

    def __getitem__(self, index):
        pixels = np.random.default_rng(index).integers(256, size=(20, 24, 3), dtype=np.uint8)
        return self.transform(Image.fromarray(pixels)), index


def from_timm(monkeypatch, kind, **options):
    monkeypatch.setattr(data, "DataLoader", kind)
    seed(0)
    options = {"num_workers": 2, "device": torch.device("cpu"), **options}
    return timm.data.create_loader(Pictures(), (3, 16, 16), 64, **options)


def test_timms_evaluation_has_the_same_pixels(monkeypatch):
    ours, theirs = (list(from_timm(monkeypatch, kind)) for kind in (DataLoader, TORCHS))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_timms_training_has_the_same_order_and_resumes(monkeypatch):
    options = {"is_training": True, "auto_augment": "rand-m9"}
    theirs = from_timm(monkeypatch, TORCHS, **options)
    labels = [labels for _ in range(2) for _, labels in theirs]
    ours = from_timm(monkeypatch, DataLoader, **options)
    torch.testing.assert_close([labels for _ in range(2) for _, labels in ours], labels)

    batches = iter(ours.loader)
    next(batches)
    resumed = from_timm(monkeypatch, DataLoader, num_workers=0, **options).loader
    resumed.load_state_dict(ours.loader.state_dict())
    torch.testing.assert_close(list(resumed), list(batches), rtol=0, atol=0)


def test_timms_repeated_augmentation_and_endless_sampler_give_their_order():
    class MultiEpochs(timm.data.loader.MultiEpochsDataLoader, DataLoader):
        pass

    found = []
    for kind in MultiEpochs, timm.data.loader.MultiEpochsDataLoader:
        seed(0)
        sampler = timm.data.distributed_sampler.RepeatAugSampler(range(300), 2, 1)
        sampler.set_epoch(2)
        repeated = kind(range(300), batch_size=32, sampler=sampler, num_workers=1)
        shuffled = kind(range(300), batch_size=32, shuffle=True, num_workers=1)
        found.append([take(shuffled), take(shuffled), take(repeated)])
    assert found[0] == found[1]


def test_accelerate_prepares_it_as_it_does_torchs():
    found = []
    for kind in DataLoader, TORCHS:
        seed(0)
        loader = accelerate.Accelerator(cpu=True).prepare(kind(range(22), 4, True, num_workers=1))
        skipped = accelerate.skip_first_batches(loader, 2)
        found.append([len(loader), take(loader), take(skipped)])
    assert found[0] == found[1]


def test_geometrics_collation_gives_the_same_graphs():
    class Graphs(torch_geometric.loader.DataLoader, DataLoader):
        pass

    graphs = [
        torch_geometric.data.Data(torch.rand(n, 64), torch.randint(n, (2, 3 * n)), name=str(n))
        for n in range(2, 22)
    ]
    found = []
    for kind in Graphs, torch_geometric.loader.DataLoader:
        seed(0)
        found.append(list(kind(graphs, 6, True, follow_batch=["x"], num_workers=2)))
    for ours, theirs in zip(*found, strict=True):
        assert isinstance(ours, torch_geometric.data.Batch)
        assert ours.pop("name") == theirs.pop("name")
        torch.testing.assert_close(ours.to_dict(), theirs.to_dict(), rtol=0, atol=0)
        assert torch.equal(ours[1].edge_index, theirs[1].edge_index)


class Volumes(monai.data.DataLoader, DataLoader):
    pass


def scans(*transforms):
    images = torch.arange(8 * 12**3.0).reshape(8, 1, 12, 12, 12)
    records = [{"image": monai.data.MetaTensor(image)} for image in images]
    spacing = monai.transforms.Spacingd("image", (1.5, 1.0, 1.0))
    return monai.data.Dataset(records, monai.transforms.Compose([spacing, *transforms]))


def test_monais_batches_keep_their_metadata():
    both = (kind(scans(), batch_size=3, num_workers=2) for kind in (Volumes, monai.data.DataLoader))
    for ours, theirs in zip(*both, strict=True):
        assert type(ours["image"]) is monai.data.MetaTensor
        assert torch.equal(ours["image"], theirs["image"])
        assert torch.equal(ours["image"].affine, theirs["image"].affine)
        assert monai.data.decollate_batch(ours)[0]["image"].applied_operations


def test_monais_random_transforms_resume_on_other_workers():
    def make(workers):
        crops = monai.transforms.RandSpatialCropSamplesd("image", 4, 2)
        noise = monai.transforms.RandGaussianNoised("image", 1.0)
        return Volumes(scans(crops, noise), batch_size=2, shuffle=True, num_workers=workers)

    loader, resumed = make(2), make(0)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    ours, expected = (take(batch["image"] for batch in each) for each in (resumed, batches))
    assert len(ours) == 3 and ours == expected


@pytest.mark.parametrize(("kind", "workers"), [(Noisy, 0), (Bookmarked, 0), (Bookmarked, 3)])
@pytest.mark.parametrize("done", [2, 99])
def test_a_resume_gives_the_samples_that_torchdatas_does(kind, workers, done, monkeypatch):
    monkeypatch.setattr(torch, "set_vital", lambda *_: None, raising=False)  # torch has dropped it.
    found = []
    for loader in DataLoader, StatefulDataLoader:
        first, second = (loader(kind(), 3, num_workers=workers) for _ in range(2))
        take(first, done)
        second.load_state_dict(first.state_dict())
        found.append([[numbers for numbers, _ in take(second)] for _ in range(2)])
    assert found[0] == found[1]
