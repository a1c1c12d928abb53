"""The images workload on JPEGs of 7 megapixels, 8 a batch."""

from functools import partial

from bench.workloads import images

BATCH = 8
UNIT = "images"
FILES = ["photos"]
consume = images.consume


def on_photos(batches, data):
    return batches({"images": data["photos"]}, batch=BATCH)


CONTENDERS = [
    each._replace(batches=partial(on_photos, each.batches))
    for each in images.CONTENDERS
    if not each.name.startswith("tf.data")
]
