"""What a workload declares, and the few things that its contenders share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Contender(NamedTuple):
    """`batches(data)` is endless. The first contender of a workload is ours, with its defaults."""

    name: str
    role: Literal["ours", "peer", "limit"]
    batches: Callable[[dict[str, str]], Iterable[Any]]
    copies: int = 1
    """Processes that run it side by side, and whose rates are added."""
    isolated: bool = False
    """Whether it runs in a network namespace that has only loopback."""


def stolen_seconds() -> float:
    """How long the cores have waited for a hypervisor since the system started."""
    if not os.path.exists("/proc/stat"):
        return 0.0
    with open("/proc/stat") as counters:
        return int(counters.readline().split()[8]) / os.sysconf("SC_CLK_TCK")


def touch(batch: Any) -> tuple[int, int]:
    """Reads a value from each page of a batch. Returns the useful items, and all of them."""
    array = np.asarray(batch["image"] if isinstance(batch, dict) else batch)
    array.reshape(-1)[:: 4096 // array.itemsize].max()
    return len(array), len(array)


def ours(pipeline: Any, **options: Any) -> Iterator[Any]:
    import functional_loader as fl

    with fl.Loader(pipeline, **options) as loader:
        for batch, _ in loader.iterate(pipeline.init(0)):
            yield batch


def use_own_pyav() -> None:
    """See the session `bench_media`."""
    sys.path.insert(0, os.path.join(sys.prefix, "own_pyav"))


def torch_loader(
    dataset: Any, size: int, workers: int, kind: Any = None, **options: Any
) -> Iterable[Any]:
    """One endless epoch, so that torch never pays for starting another."""
    import torch
    from torch.utils.data import DataLoader, RandomSampler

    if workers:
        torch.set_num_threads(1)
    sampler = RandomSampler(dataset, num_samples=len(dataset) * 10**6)
    return (kind or DataLoader)(dataset, size, sampler=sampler, num_workers=workers, **options)


def grain_loader(source: Any, size: int, how: str, transform: Any = None) -> Iterable[Any]:
    import grain

    dataset = grain.MapDataset.source(source).seed(0).shuffle().repeat()
    if transform:
        dataset = dataset.random_map(transform)
    threads = CORES if how == "threads" else 0
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return in_processes(dataset.batch(size).to_iter_dataset(options), how == "processes")


def in_processes(dataset: Any, wanted: bool) -> Iterable[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    options = grain.MultiprocessingOptions(num_workers=CORES, per_worker_buffer_size=2)
    return dataset.mp_prefetch(options) if wanted else dataset
