"""The records of `bucket`, through the crop of `images`."""

import os
from functools import cache

import numpy as np

from bench.contenders import CORES, ours, touch
from bench.workloads import bucket, images
from bench.workloads.bucket import contender

UNIT = "images"
SECONDS, WARM_UP = 5, 2
FILES, counters = bucket.FILES, bucket.counters


def consume(batch):
    return touch(batch["jpg"])


def with_ours(data, how):
    from functional_loader.images import RandomResizedCrop

    crop = RandomResizedCrop(images.SIZE, flip=True)
    return ours(bucket.records(how).random_map(crop, field="jpg").batch(bucket.BATCH, "wrap"))


_rng = cache(np.random.default_rng)


def crop(sample):
    """OpenCV, which is the faster of the peers' two ways in `images`."""
    import cv2

    image = cv2.imdecode(np.frombuffer(sample["jpg"], np.uint8), cv2.IMREAD_COLOR_RGB)
    return {"jpg": images.random_crop(image, _rng(os.getpid())), "cls": int(sample["cls"])}


_PEERS = {"transform": crop, "collate": None}
CONTENDERS = [
    contender("functional_loader, shuffle(blocks=8)", "ours", with_ours, how="blocks"),
    contender("as a stream", "ours", with_ours, how="stream"),
    contender("WebDataset", "peer", bucket.with_webdataset, workers=2 * CORES, **_PEERS),
    contender("litData", "peer", bucket.with_litdata, workers=CORES, **_PEERS),
]
