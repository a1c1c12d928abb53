"""The drop-in DataLoader beside torch's, plain and inside other libraries, in whole epochs."""

import itertools
import logging
import os
import statistics
import sys
import time
import warnings
from unittest import mock

import numpy as np
import psutil
import torch
from torch.utils import data

from functional_loader.torch import DataLoader

TORCHS = data.DataLoader
WORKERS = min(os.cpu_count() or 1, 8)


class Rows(data.Dataset):
    def __init__(self, count, *shape):
        self.count, self.rows = count, torch.rand(64, *shape)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.rows[index % 64], index


class Flipped(Rows):
    def __getitem__(self, index):
        row, label = super().__getitem__(index)
        return row.flip(-1) if torch.rand(()) < 0.5 else row, label


class Stream(data.IterableDataset):
    def __init__(self, count):
        self.rows = Rows(count, 1024)

    def __iter__(self):
        info = data.get_worker_info()
        return map(self.rows.__getitem__, range(info.id, len(self.rows), info.num_workers))


class Pictures(data.Dataset):
    transform = None

    def __init__(self, count):
        from PIL import Image

        pixels = np.random.default_rng(0).integers(256, size=(375, 500, 3), dtype=np.uint8)
        self.count, self.picture = count, Image.fromarray(pixels)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.transform(self.picture), index


def looping(loader):
    def epoch():
        for batch in loader:
            touch(batch)

    return epoch


def touch(batch):
    """Reads a value from each page, as a copy to a device would."""
    for part in batch.values() if isinstance(batch, dict) else batch:
        tensor = part[1] if isinstance(part, tuple) else part  # A graph yields names and values.
        tensor.as_subclass(torch.Tensor).flatten()[:: 4096 // tensor.element_size()].sum()


def derived(theirs, kind):
    """Another library's subclass of torch's loader, on top of `kind`."""
    return theirs if kind is TORCHS else type(theirs.__name__, (theirs, kind), {})


def plain(make, batch_size, workers, **options):
    def case(kind, count):
        return looping(kind(make(count), batch_size, num_workers=workers, **options))

    return case


def in_timm(kind, count):
    from timm.data import create_loader

    options = {"is_training": True, "num_workers": WORKERS, "device": torch.device("cpu")}
    with mock.patch.object(data, "DataLoader", kind):
        return looping(create_loader(Pictures(count), (3, 224, 224), 64, **options))


def in_lightning(kind, count):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Model(lightning.LightningModule):
        def training_step(self, batch):
            touch(batch)

        def configure_optimizers(self):
            return None

    loader = kind(Flipped(count, 3, 128, 128), 64, True, num_workers=WORKERS)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "max_epochs": 1, "enable_checkpointing": False, **quiet}
    return lambda: lightning.Trainer(**options).fit(Model(), loader)


def in_accelerate(kind, count):
    from accelerate import Accelerator

    loader = kind(Flipped(count, 3, 128, 128), 64, True, num_workers=WORKERS)
    return looping(Accelerator(cpu=True).prepare(loader))


def in_geometric(kind, count):
    from torch_geometric import loader
    from torch_geometric.data import Data

    sizes = itertools.islice(itertools.cycle(range(10, 50)), count)
    graphs = [Data(torch.rand(n, 32), torch.randint(n, (2, 4 * n))) for n in sizes]
    return looping(derived(loader.DataLoader, kind)(graphs, 128, True, num_workers=WORKERS))


def in_monai(kind, count):
    from monai import transforms
    from monai.data import DataLoader, Dataset, MetaTensor

    steps = [
        transforms.RandSpatialCropd("image", 96),
        transforms.RandFlipd("image", 0.5),
        transforms.RandShiftIntensityd("image", 0.1, prob=0.5),
    ]
    records = [{"image": MetaTensor(torch.rand(1, 128, 128, 128))}] * count
    dataset = Dataset(records, transforms.Compose(steps))
    options = {"batch_size": 4, "shuffle": True, "num_workers": WORKERS}
    return looping(derived(DataLoader, kind)(dataset, **options))


def tensors(count):
    return data.TensorDataset(torch.rand(count, 32), torch.arange(count))


CASES = {
    "TensorDataset, inline": (plain(tensors, 64, 0, shuffle=True), 200_000),
    "small rows, inline": (plain(lambda n: Rows(n, 32), 64, 0, shuffle=True), 200_000),
    "small images that draw, inline": (plain(lambda n: Flipped(n, 3, 32, 32), 64, 0), 50_000),
    "small rows": (plain(lambda n: Rows(n, 32), 64, WORKERS, shuffle=True), 100_000),
    "images": (plain(lambda n: Flipped(n, 3, 224, 224), 64, WORKERS, shuffle=True), 3_000),
    "an IterableDataset": (plain(Stream, 64, WORKERS), 50_000),
    "an epoch of ten batches": (plain(lambda n: Rows(n, 32), 64, WORKERS), 640),
    "timm": (in_timm, 1_000),
    "Lightning": (in_lightning, 8_000),
    "Accelerate": (in_accelerate, 8_000),
    "PyTorch Geometric": (in_geometric, 20_000),
    "MONAI": (in_monai, 300),
}


def cpu_seconds():
    """Of this process and of its descendants, whether they live or have ended."""
    own = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in [own, *own.children(recursive=True)])


def timed(epoch):
    started, used = time.perf_counter(), cpu_seconds()
    epoch()
    return time.perf_counter() - started, cpu_seconds() - used


def race(case, count, rounds):
    epochs = {"ours": case(DataLoader, count), "torch": case(TORCHS, count)}
    times = {name: [] for name in epochs}
    for name in list(epochs) * rounds:
        times[name].append(timed(epochs[name]))
    figures = {}
    for name, runs in times.items():
        figures[f"{name}, samples/s"] = count / statistics.median(wall for wall, _ in runs)
        figures[f"{name}, CPU µs a sample"] = 1e6 * statistics.median(c for _, c in runs) / count
    return {**figures, "speed-up": figures["ours, samples/s"] / figures["torch, samples/s"]}


def run(scale=0.5, rounds=7, only=""):
    warnings.simplefilter("ignore")
    chosen = {name: each for name, each in CASES.items() if only in name}
    return {name: race(case, int(n * scale), rounds) for name, (case, n) in chosen.items()}


if __name__ == "__main__":
    from bench.report import figures_table

    scale, rounds, only = [*sys.argv[1:], *["0.5", "7", ""][len(sys.argv) - 1 :]]
    print(figures_table(run(float(scale), int(rounds), only)))
