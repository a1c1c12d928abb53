"""Data and pipelines of every kind for the tools to look into."""

import io

import numpy as np
from PIL import Image

import functional_loader as fl

LENGTHS = np.random.default_rng(0).integers(1, 12, 200)


def jpeg(colour, size=(24, 16)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def photos(root, count, corrupt=()):
    data = jpeg("red")
    for number in range(count):
        path = root / f"class{number % 2}" / f"{number:04}.jpg"
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(data[:-40] if number in corrupt else data)
    return root


def document(n):
    return np.full(LENGTHS[n % 200], n, np.int32)


def read(part):
    yield from range(100 * part, 100 * part + 40)


def same(x):
    return x


class Compressed:
    """Blocks of 10 records. Counts the records that it decodes."""

    blocks = 10

    def __init__(self):
        self.decoded = 0

    def __len__(self):
        return 400

    def read_block(self, start, stop):
        self.decoded += stop - start
        return list(range(start, stop))

    def __getitem__(self, index):
        return self.read_block(index - index % 10, index - index % 10 + 10)[index % 10]


def numbers(count=200):
    return fl.source(range(count))


def documents():
    return numbers().map(document)


def noise(x, rng):
    return x + rng.random()


def kinds(mark=same):
    """A pipeline for each kind of stage. `mark` is applied directly below that stage."""
    array = fl.source(np.arange(200))
    packed = documents().pack(16, window=32)
    return {
        "array": mark(array).batch(8),
        "source": mark(numbers()).shuffle().random_map(noise).batch(8),
        "columns": mark(fl.source({"a": Compressed(), "b": np.arange(400)})).batch(8),
        "shuffle": mark(array.shuffle()).shuffle().batch(8),
        "lanes": mark(fl.source(Compressed()).shuffle(blocks=2, lanes=2)).batch(8).shard(1, 2),
        "subset": mark(numbers()[10:])[::2].batch(8),
        "split": mark(numbers().split([0.5, 0.5])[0]).batch(8),
        "sample": mark(numbers().sample(np.ones(200), 99)).batch(8),
        "repeat_each": mark(numbers().repeat_each(2)).random_map(noise).batch(8),
        "partition": mark(numbers().partition(1, 2)).random_map(noise).batch(8),
        "random_map": mark(numbers().random_map(noise)).random_map(noise).batch(8),
        "context": mark(numbers().map_with_context(lambda x, c: c.position)).batch(8),
        "replace": mark(numbers().map(lambda n: 1 / (n % 9)).on_error("replace")).batch(8),
        "skip": mark(numbers().map(lambda n: 1 / (n % 9)).on_error("skip")).batch(8),
        "filter": mark(numbers().filter(lambda n: n % 2)).filter(same).batch(8),
        "flat_map": mark(numbers().flat_map(lambda n: [n, n])).random_map(noise).batch(8),
        "above lengths": mark(documents()).pack(16, lengths=LENGTHS).batch(4),
        "pack": mark(packed).batch(4),
        "planned pack": mark(documents().pack(16, split=True, lengths=LENGTHS)).batch(4),
        "bucket": mark(documents().bucket({4: 8, 12: 4})).shard(0, 2),
        "stream": mark(fl.stream(range(4), read, 2, window=16)).shuffle().batch(8),
        "stream partition": mark(fl.stream(range(4), read, window=16)).partition(0, 2).batch(8),
        "concat": mark(fl.concat([mark(numbers(10)), numbers()])).shuffle().batch(8),
        "zip": mark(fl.zip({"a": mark(numbers()), "b": array})).batch(8),
        "mix": mark(fl.mix({"a": mark(packed), "b": packed}, {"a": 1, "b": 2})).batch(4),
        "packed mix": mark(fl.mix({"a": documents()}, {"a": 1})).pack(16, window=32).batch(4),
        "batch": mark(numbers(10).batch(8, "pad")).shard(1, 2).map(same),
        "shard": mark(numbers().batch(8).shard(1, 2)).random_map(noise),
        "no batch": mark(numbers().random_map(noise)),
    }
