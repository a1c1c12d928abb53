"""Patches of 64³ from NIfTI scans of unequal size, 8 a scan, centred on the foreground."""

from functools import partial
from pathlib import Path

import numpy as np

from bench.contenders import CORES, Contender, ours, touch

SIDE, EACH, BATCH = 64, 8, 4
UNIT = "patches"
FILES = ["volumes"]
consume = touch


def write(folder, count=16):
    import nibabel

    folder.mkdir()
    rng = np.random.default_rng(0)
    for number in range(count):
        shape = rng.integers(140, 200, 3)
        label = np.zeros(shape, np.uint8)
        label[tuple(slice(side // 3, side // 3 + 40) for side in shape)] = 1
        image = rng.integers(0, 64, shape, np.int16) + np.int16(500) * label
        for name, values in ("image", image), ("label", label):
            nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), folder / f"{number}-{name}.nii.gz")
    return folder


def scans(data):
    images = sorted(Path(data["volumes"]).glob("*-image.nii.gz"))
    return [(path, path.with_name(path.name.replace("image", "label"))) for path in images]


def with_ours(data):
    import nibabel

    import functional_loader as fl
    from functional_loader.sources import Patches

    volumes = [
        {"image": nibabel.load(image).dataobj, "label": nibabel.load(label).dataobj}
        for image, label in scans(data)
    ]
    patches = Patches(volumes, (SIDE,) * 3, stride=(4,) * 3)
    numbers, starts = patches.locate()
    weights = np.zeros(len(patches))
    for number, volume in enumerate(volumes):
        own = numbers == number
        weights[own] = np.asarray(volume["label"])[*(starts[own] + SIDE // 2).T]
    drawn = fl.source(patches).sample(weights, EACH * len(volumes))
    return ours(drawn.shuffle(blocks=4).batch(BATCH))


def with_torchio(data, workers):
    import torch
    import torchio

    torch.set_num_threads(1)
    subjects = [
        torchio.Subject(image=torchio.ScalarImage(image), label=torchio.LabelMap(label))
        for image, label in scans(data)
    ]
    sampler = torchio.LabelSampler(SIDE, "label")
    queue = torchio.Queue(
        torchio.SubjectsDataset(subjects), 4 * EACH, EACH, sampler, num_workers=workers
    )
    while True:
        for batch in torchio.SubjectsLoader(queue, batch_size=BATCH):
            yield batch["image"][torchio.DATA]


CONTENDERS = [
    Contender("functional_loader, blocks=4", "ours", with_ours),
    Contender("TorchIO's queue, inline", "peer", partial(with_torchio, workers=0)),
    Contender("TorchIO's queue, workers", "peer", partial(with_torchio, workers=CORES)),
]
