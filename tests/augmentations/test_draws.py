"""torchvision's transforms, albumentations and torch's generators, with no flag set."""

import random
import threading
from collections import OrderedDict

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import functional_loader as fl
from functional_loader.images import CenterCrop
from tests.images.pictures import JPEGS, photo

CROPPED = fl.source([{"image": JPEGS["4:2:0"], "label": 1}] * 8).map(CenterCrop(16), field="image")
FLIP = v2.RandomHorizontalFlip(1)


def first(pipeline):
    batches = pipeline.batch(2)
    return batches.step(batches.init())[0]["image"]


def flip_in_place(sample):
    sample["image"] = FLIP(sample["image"])
    return sample


@pytest.mark.parametrize(
    ("transform", "field"),
    [
        (FLIP, "image"),
        (v2.RandomHorizontalFlip(0), "image"),
        (v2.Compose([v2.ColorJitter(0.4), v2.ToImage()]), "image"),
        (v2.Normalize([0.5], [0.5]), None),
        (lambda image: v2.RandomVerticalFlip()(image).copy(), "image"),
        (flip_in_place, None),
    ],
)
def test_a_v2_transform_that_would_ignore_an_array_raises_every_time(transform, field):
    pipeline = CROPPED.map(transform, field=field).on_error("replace")
    for _ in range(2):
        with pytest.raises(fl.SampleError, match=r"got a NumPy array.*ToImage"):
            first(pipeline)


@pytest.mark.parametrize("field", ["image", None])
def test_the_advice_for_v2_works(field):
    flipped = first(CROPPED.map(v2.Compose([v2.ToImage(), FLIP]), field=field))
    assert np.array_equal(np.moveaxis(np.asarray(flipped), 1, -1), first(CROPPED)[:, :, ::-1])


def test_a_v2_transform_may_get_other_arrays_beside_an_image():
    def convert(sample):
        return {"image": Image.fromarray(sample["image"]), "camera": np.eye(3)}

    flipped = first(CROPPED.map(convert).map(FLIP).map(np.asarray, field="image"))
    assert np.array_equal(flipped, first(CROPPED)[:, :, ::-1])


class Dataset(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = A.Compose([A.RandomCrop(8, 8), A.RandomBrightnessContrast(p=1)])
        self.generator = torch.Generator()
        self.generator.seed()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        image = self.transform(image=np.asarray(photo()))["image"]
        return image, torch.rand(()), torch.rand((), generator=self.generator)


class SeedsItself(Dataset):
    def __getitem__(self, index):
        self.transform.set_random_seed(random.getrandbits(32))
        return super().__getitem__(index)


def build():
    transform = Dataset().transform
    parts = {
        "source": fl.source(Dataset()),
        "in bulk": fl.source(torch.utils.data.Subset(Dataset(), range(32))),
        "seeds itself": fl.source(SeedsItself(), seed_globals=True),
        "map": fl.source(range(32)).map(lambda _: (transform(image=np.asarray(photo()))["image"],)),
    }
    return fl.zip(parts).batch(8)


def columns(stepper):
    batches = [batch for batch, _ in stepper.iterate(fl.State(0), epochs=1)]
    return [
        [np.asarray(row).tobytes() for batch in batches for row in batch[part][column]]
        for part, own in batches[0].items()
        for column in range(len(own))
    ]


def test_albumentations_and_torch_draws_are_distinct_and_the_same_on_workers():
    before = torch.get_rng_state()
    inline = columns(build())
    assert torch.equal(torch.get_rng_state(), before)
    assert {len(set(column)) for column in inline} == {32}
    with fl.Loader(build(), workers=2) as loader:
        assert columns(loader) == inline


def test_mixup_in_a_collator_resumes():
    def collate(samples):
        return v2.MixUp(num_classes=8)(*torch.utils.data.default_collate(samples))[1]

    pipeline = fl.source(range(8)).map(lambda n: (torch.ones(3, 2, 2), n)).batch(4, collate=collate)
    _, (labels, _) = (one, state), _ = list(pipeline.iterate(pipeline.init(), steps=2))
    assert torch.equal(pipeline.step(state)[0], labels)
    assert not torch.equal(one[:, :4], labels[:, 4:])


class Slotted:
    __slots__ = ("tensor",)


class Example:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def examples(tensor):
    slotted, cycle = Slotted(), Example(tensor=tensor)
    slotted.tensor, cycle.others = tensor, OrderedDict(me=cycle)
    return {
        "plain": Example(tensor=tensor),
        "slots": slotted,
        "cycle": cycle,
        "beside a lock": Example(tensor=tensor, lock=threading.Lock()),
        "beside an image": Example(tensor=tensor, image=Image.new("L", (1, 1)), tags={"a"}),
        "subclass": Example(tensor=tv_tensors.Mask(tensor)),
    }


@pytest.mark.parametrize("kind", examples(torch.zeros(2, 2)))
def test_editing_a_sample_objects_tensor_leaves_the_source_alone(kind):
    tensor = torch.zeros(2, 2)
    pipeline = fl.source([examples(tensor)[kind]]).map(lambda x: float(x.tensor.add_(1).sum()))
    assert [pipeline.step(pipeline.init())[0] for _ in range(2)] == [4, 4]
    assert not tensor.any()


def test_a_decoder_that_keeps_a_pointer_in_a_tensor_is_not_copied():
    decoder = type("VideoDecoder", (Example,), {"__module__": "torchcodec.decoders"})(
        _decoder=torch.zeros(8)
    )
    pipeline = fl.source([Example(video=decoder, label=torch.ones(1))]).map(lambda x: id(x.video))
    assert pipeline.step(pipeline.init())[0] == id(decoder)
