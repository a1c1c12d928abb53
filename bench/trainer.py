"""What loading costs the trainer's own process, with 32 workers whose samples sleep."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

WORKERS, BATCH, STEP = 32, 8, 0.004
SIZES = {"32 kB": 4096, "8 MB": 1 << 20}


class Sleepy:
    """Together the workers could give a batch every 2 ms, twice what the trainer takes."""

    def __init__(self, size, slow=None):
        self.sample, self.slow = np.ones(size, np.uint8), slow

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        time.sleep(2 if index == self.slow else WORKERS * STEP / 2 / BATCH)
        return self.sample


def with_ours(dataset):
    import functional_loader as fl

    pipeline = fl.source(dataset).batch(BATCH)
    with fl.Loader(pipeline, WORKERS) as loader:
        state = pipeline.init()
        while True:
            batch, state = loader.step(state)
            yield batch


def with_torch(dataset):
    from torch.utils.data import DataLoader

    return iter(DataLoader(dataset, BATCH, num_workers=WORKERS))


def hold_the_gil():
    until = time.perf_counter() + STEP
    while time.perf_counter() < until:
        pass


def handover(batches, steps=1000):
    """Between batches the trainer computes without letting go of the GIL."""
    sys.setswitchinterval(10)
    waits, busy = [], []
    for _ in range(2 * steps):
        cpu, started = time.process_time(), time.perf_counter()
        batch = next(batches)
        waits.append(time.perf_counter() - started)
        del batch
        busy.append(time.process_time() - cpu)
        hold_the_gil()
    waits = waits[steps:]
    return {
        "median hand-over, µs": 1e6 * statistics.median(waits),
        "mean hand-over, µs": 1e6 * statistics.mean(waits),
        "CPU a batch, µs": 1e6 * statistics.mean(busy[steps:]),
        "steps that waited over 1 ms": sum(wait > 1e-3 for wait in waits) / steps,
    }


def after_a_slow_sample(loader):
    """Seconds for 1,000 batches, one of which holds a sample that takes 2 s. Alone they take 2."""
    batches = loader(Sleepy(4096, slow=1001 * BATCH))
    for _ in range(1000):
        next(batches)
    started = time.perf_counter()
    for _ in range(1000):
        next(batches)
    return time.perf_counter() - started


def measure(name):
    loader = {"functional_loader": with_ours, "torch": with_torch}[name]
    figures = {}
    for label, size in SIZES.items():
        figures |= {f"{k}, {label}": v for k, v in handover(loader(Sleepy(size))).items()}
    return figures | {"seconds for 1,000 batches, one 2 s late": after_a_slow_sample(loader)}


def run():
    figures = {}
    for name in "functional_loader", "torch":
        command = [sys.executable, "-m", "bench.trainer", name]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], capture_output=True, check=True
        )
        figures[name] = json.loads(done.stdout)
    return figures


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
