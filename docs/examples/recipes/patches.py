"""Recipes for patches: stitching predictions, and sampling the foreground of scans.

The script writes its toy data into the working folder.
"""

import numpy as np
import tensorstore as ts

import functional_loader as fl
from functional_loader.sources import Patches

heat = np.random.default_rng(0).random((40, 60, 90), np.float32)
spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": "heat.zarr"}}
layout = ts.ChunkLayout(chunk_shape=[8, 30, 30])
store = ts.open(spec, create=True, dtype="float32", shape=heat.shape, chunk_layout=layout).result()
store.write(heat).result()


# --- Stitching predictions
#
# Pad, so that patches cover everything, and average where they overlap.


def model(inputs):
    return 2 * inputs


size = (4, 32, 32)
tiles = fl.source(Patches(store, size, stride=(4, 24, 24), edge="pad")).batch(16)
total, count = np.zeros(heat.shape), np.zeros(heat.shape)

for batch, _ in tiles.iterate(tiles.init(), epochs=1):
    for start, prediction in zip(batch["start"], model(batch["data"]), strict=True):
        box = tuple(map(slice, start, start + size))
        within = tuple(map(slice, total[box].shape))  # Leaves out the padding.
        total[box] += prediction[within]
        count[box] += 1

assert np.allclose(total / count, 2 * heat)


# --- Random patches, more often at the foreground
#
# With a small stride, `sample` draws patches by weight. The `shuffle(blocks=)` after it puts the
# draws from one volume close together, so that each volume is loaded once an epoch. For a NIfTI
# file, the array is `nibabel.load(path).dataobj`.


def scan(depth):
    label = np.zeros((depth, 48, 48), np.uint8)
    label[12:20, 20:28, 20:28] = 1
    image = 100 * label.astype(np.float32)
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"scan{depth}.zarr"}}
    stored = ts.open(spec, create=True, dtype="float32", shape=image.shape).result()
    stored.write(image).result()
    return {"image": stored, "label": label}


scans = [scan(depth) for depth in (32, 40, 57)]
cubes = Patches(scans, (16, 16, 16), stride=(2, 2, 2))

volumes, starts = cubes.locate()
weights = np.zeros(len(cubes))
for number, own in enumerate(scans):
    centres = starts[volumes == number] + 8
    is_foreground = np.asarray(own["label"])[*centres.T] > 0
    # Every scan is drawn equally often, and two thirds of its draws are centred on the foreground.
    shares = np.where(is_foreground, 2 / is_foreground.sum(), 1 / (~is_foreground).sum())
    weights[volumes == number] = shares

pipeline = fl.source(cubes).sample(weights, 32 * len(scans)).shuffle(blocks=2).batch(96)
batch, state = pipeline.step(pipeline.init(seed=0))
assert 0.5 < batch["label"][:, 8, 8, 8].mean() < 0.8
