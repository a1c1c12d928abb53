"""When the batches come, with 16 workers whose 64 samples a batch each sleep for 16 ms.

Times are in ms, from when the workers are up. One worker takes about 1,030 for a batch.
"""

import time
from itertools import islice

import numpy as np

import functional_loader as fl

WORKERS, BATCH, SECONDS, STEPS = 16, 64, 0.016, 96


class Sleepy:
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(SECONDS)
        return np.zeros((64, 64, 3), np.uint8)


def figures(batches):
    started = time.perf_counter()
    times = np.array([time.perf_counter() - started for _ in islice(batches, STEPS)]) * 1e3
    return {
        "the first batch": times[0],
        "the second": times[1],
        f"the first {STEPS}": times[-1],
        "the longest gap after the second": np.diff(times[1:]).max(),
    }


def run():
    from torch.utils.data import DataLoader

    pipeline = fl.source(Sleepy()).shuffle().batch(BATCH)
    with fl.Loader(pipeline, WORKERS) as loader:
        time.sleep(3)
        ours = figures(loader.iterate(pipeline.init()))
    # Its workers begin to load as they start, so the clock starts once all have been forked.
    theirs = figures(iter(DataLoader(Sleepy(), BATCH, num_workers=WORKERS)))
    return {"functional_loader": ours, "torch": theirs}
