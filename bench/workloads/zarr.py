"""Rows of 1,024 uint16 in zstd chunks of 256 rows, 64 a batch. Only the peers shuffle in full."""

from collections import deque
from functools import cached_property, partial

import numpy as np

from bench.contenders import CORES, Contender, grain_loader, ours, torch_loader, touch

ROWS, CHUNK, BATCH = 2**17, 256, 64
UNIT = "rows"
FILES = ["zarr"]
consume = touch


def opened(path):
    import tensorstore as ts

    return ts.open({"driver": "zarr3", "kvstore": f"file://{path}"}).result()


def with_ours(data):
    import functional_loader as fl
    from functional_loader.sources import TensorStore

    return ours(fl.source(TensorStore(data["zarr"])).shuffle(blocks=32).batch(BATCH))


class Rows:
    def __init__(self, path):
        self.path = path

    @cached_property
    def store(self):
        return opened(self.path)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return self.store[index].read().result()

    def __getitems__(self, indices):
        return self.store[indices].read().result()


def with_torch(data, workers):
    import torch

    return torch_loader(Rows(data["zarr"]), BATCH, workers, collate_fn=torch.from_numpy)


def with_grain(data, how):
    return grain_loader(Rows(data["zarr"]), BATCH, how)


def sequential_read(data):
    """Eight chunks a read, with enough reads in flight to keep every core decoding."""
    store, reads = opened(data["zarr"]), deque()
    while True:
        for start in range(0, ROWS, 8 * CHUNK):
            reads.append(store[start : start + 8 * CHUNK].read())
            if len(reads) > CORES:
                yield reads.popleft().result()


def mixing():
    """How well `blocks=32` mixes, beside a full shuffle and no shuffle."""
    import functional_loader as fl

    class Numbers:
        blocks = CHUNK

        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return index

    rows, figures = fl.source(Numbers()), {}
    orders = {"blocks=32": rows.shuffle(blocks=32), "full shuffle": rows.shuffle(), "none": rows}
    for name, order in orders.items():
        pipeline = order.batch(BATCH)
        batches = np.array([batch for batch, _ in pipeline.iterate(pipeline.init(0), epochs=1)])
        chunks = batches // CHUNK
        figures[name] = {
            "chunks in a batch": np.mean([len(set(batch)) for batch in chunks.tolist()]),
            "neighbours from one chunk": np.mean(np.diff(chunks.ravel()) == 0),
            "correlation of record and position": np.corrcoef(batches.ravel(), range(ROWS))[0, 1],
        }
    return figures


CONTENDERS = [
    Contender("functional_loader, blocks=32", "ours", with_ours),
    Contender("torch, inline", "peer", partial(with_torch, workers=0)),
    Contender("torch, workers", "peer", partial(with_torch, workers=CORES)),
    Contender("Grain, threads", "peer", partial(with_grain, how="threads")),
    Contender("Grain, processes", "peer", partial(with_grain, how="processes")),
    Contender("a sequential read", "limit", sequential_read),
]
