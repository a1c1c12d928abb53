"""Warnings fail the tests, so each that expects none checks that too."""

import functools
import random

import albumentations as A
import numpy as np
import pytest
from PIL import Image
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
        (v2.Compose([v2.ColorJitter(0.4), v2.GaussianBlur(3)]), "image"),
        (v2.Normalize([0.5], [0.5]), None),
        (lambda image: FLIP(image), "image"),
        (flip_in_place, None),
    ],
)
def test_a_v2_transform_that_ignores_an_array_warns(transform, field):
    with pytest.warns(UserWarning, match=r"left its images as they were.*ToImage"):
        first(CROPPED.map(transform, field=field, seed_globals=True))


@pytest.mark.parametrize("field", ["image", None])
def test_the_advice_for_v2_works(field):
    flipped = first(CROPPED.map(v2.Compose([v2.ToImage(), FLIP]), field=field))
    assert np.array_equal(np.moveaxis(np.asarray(flipped), 1, -1), first(CROPPED)[:, :, ::-1])


def test_a_transform_that_only_happens_to_do_nothing_does_not_warn():
    def seldom(image):
        return np.asarray(FLIP(Image.fromarray(image))) if image.size > 10**6 else image

    never = v2.RandomHorizontalFlip(0)
    on_tensors = CROPPED.map(v2.ToImage(), field="image").map(never, field="image")
    assert first(CROPPED.map(seldom, field="image")).size == np.asarray(first(on_tensors)).size


class Dataset:
    def __init__(self):
        self.transform = A.Compose([A.RandomCrop(8, 8), A.RandomBrightnessContrast(p=1)])

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transform(image=np.asarray(photo()))


class SeededDataset(Dataset):
    def __getitem__(self, index):
        self.transform.set_random_seed(random.getrandbits(32))
        return super().__getitem__(index)


def test_unseeded_albumentations_warns_wherever_it_is_kept():
    transform = Dataset().transform
    for build in (
        lambda: fl.source(Dataset()),
        lambda: CROPPED.map(lambda sample: transform(**sample), seed_globals=True),
        lambda: CROPPED.map(functools.partial(lambda sample, t: t(**sample), t=transform)),
    ):
        with pytest.warns(UserWarning, match="albumentations.*set_random_seed"):
            build()


@pytest.mark.parametrize("where", ["source", "map"])
def test_the_advice_for_albumentations_gives_an_exact_resume(where):
    transform = Dataset().transform

    def augment(image):
        transform.set_random_seed(random.getrandbits(32))
        return transform(image=image)["image"]

    in_a_map = CROPPED.map(augment, field="image", seed_globals=True)
    pipeline = in_a_map if where == "map" else fl.source(SeededDataset(), seed_globals=True)
    pipeline = pipeline.batch(2)
    one, state = pipeline.step(pipeline.init())
    two, _ = pipeline.step(state)
    assert not np.array_equal(one["image"], two["image"])
    with fl.Loader(pipeline, workers=1) as loader:
        assert np.array_equal(loader.step(state)[0]["image"], two["image"])
