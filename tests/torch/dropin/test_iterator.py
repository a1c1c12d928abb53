"""Errors, lost workers, the workers' lifetime, and several iterators."""

import os
import signal
import subprocess
import sys
import time
import types

import psutil
import pytest
import torch
from torch.utils import data

from functional_loader.torch import DataLoader
from tests.torch.dropin.material import Bookmarked, Divided, Noisy, seed, take


class Calling(data.Dataset):
    def __init__(self, call):
        self.call = call

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.call(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_uses_up_its_batch(workers):
    batches = iter(DataLoader(Calling(lambda n: 6 // (n - 2)), 2, num_workers=workers))
    assert take(batches, 1) == [[-3, -6]]
    with pytest.raises(ZeroDivisionError, match="worker process 1" if workers else "by zero"):
        next(batches)
    assert take(batches) == [[3, 2]]


def test_an_error_in_worker_init_fn_keeps_its_type():
    with pytest.raises(IndexError, match="worker process 0"):
        iter(DataLoader(range(4), num_workers=1, worker_init_fn=[].__getitem__))


def test_timeout_is_the_wait_for_a_batch():
    loader = DataLoader(Calling(lambda n: time.sleep(600)), num_workers=1, timeout=0.2)
    with pytest.raises(RuntimeError, match=r"timed out after 0\.2 seconds"):
        next(iter(loader))


@pytest.mark.parametrize("kind", [Noisy, Divided, Bookmarked])
def test_a_killed_worker_is_replaced_and_no_byte_changes(kind, tmp_path):
    def collate(samples):
        if samples[0][0] in (8, 108) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return data.default_collate(samples)

    found = []
    for _ in range(2):
        seed(0)
        found.append(take(DataLoader(kind(), 2, num_workers=3, collate_fn=collate)))
        assert (tmp_path / "killed").exists()
    assert found[0] == found[1]


def test_a_record_that_always_kills_is_named():
    dataset = Calling(lambda n: os.kill(os.getpid(), signal.SIGKILL) if n == 3 else n)
    with pytest.raises(RuntimeError, match="SIGKILL on record 3"):
        take(DataLoader(dataset, 2, num_workers=1))


def pids(batches, count=None):
    return {pid for [pid] in take(batches, count)}


def test_workers_end_with_their_iterator_unless_they_are_persistent():
    dataset = Calling(lambda _: os.getpid())
    loader = DataLoader(dataset, num_workers=2)
    kept = iter(loader)
    assert not any(map(psutil.pid_exists, pids(kept) | pids(loader, 2)))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    first = pids(loader, 2)
    assert pids(loader) == first and all(map(psutil.pid_exists, first))
    del loader
    assert not any(map(psutil.pid_exists, first))


def test_epochs_leave_no_descriptor_or_process_behind():
    loader, own = DataLoader(range(4), num_workers=1), psutil.Process()
    take(loader)
    before = own.num_fds(), len(own.children(recursive=True))
    for count in None, 1, None:
        take(loader, count)
    assert (own.num_fds(), len(own.children(recursive=True))) <= before


@pytest.mark.parametrize("workers", [0, 2])
def test_live_iterators_are_independent_as_under_torch(workers):
    found = []
    for kind in DataLoader, data.DataLoader:
        seed(0)
        loader = kind(range(12), 3, True, num_workers=workers)
        found.append(take(map(list, zip(loader, loader, strict=True))))
    assert found[0] == found[1]


def test_no_more_than_prefetch_factor_is_drawn_ahead():
    indices = iter(range(100))
    batches = iter(DataLoader(range(100), sampler=indices, num_workers=2, prefetch_factor=3))
    next(batches)
    assert next(indices) == 7


@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_reaches_every_batch(workers, monkeypatch):
    loader = DataLoader(range(9), 2, num_workers=workers, pin_memory=True)
    with pytest.warns(UserWarning, match="no accelerator"):
        expected = take(loader)
    backend = types.SimpleNamespace(current_device=int, set_device=int)
    monkeypatch.setattr("functional_loader.torch.dropin.iterator.pinning_backend", lambda: backend)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: -tensor)
    assert take(-batch for batch in loader) == expected


SCRIPT = """
import dataclasses
from functional_loader.torch import DataLoader

@dataclasses.dataclass
class Batch:
    samples: list

print("once")
batches = iter(DataLoader(range(99), 2, num_workers=2, collate_fn=Batch))
print(next(batches) == Batch([0, 1]))
"""


def test_a_script_gets_its_own_classes_back_and_exits_with_workers_running():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "once\nTrue\n"), done.stderr


def test_workers_end_when_their_trainer_is_killed():
    command = [sys.executable, "-u", "-c", f"{SCRIPT}input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        assert [trainer.stdout.readline() for _ in range(2)] == [b"once\n", b"True\n"]
        assert len(psutil.Process(trainer.pid).children(recursive=True)) >= 3
        trainer.kill()
        assert trainer.stdout.read() == b""  # It returns when no process holds the pipe.
