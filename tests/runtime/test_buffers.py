"""A batch arrives without a copy, is the caller's for ever, and the pool stays bounded."""

import os
from pathlib import Path

import numpy as np
import pytest

import functional_loader as fl
from tests.runtime.support import images, numbers, output_of, rows


def place_of(array):
    """The file that holds an array's memory, as its inode and an offset. The heap's inode is 0."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, offset, _, inode = line.split()[:5]
        start, stop = (int(address, 16) for address in span.split("-"))
        if start <= array.ctypes.data < stop:
            return int(inode), int(offset, 16) + array.ctypes.data - start
    raise AssertionError


def pool_bytes(batch):
    """What the system has really given to the file beneath a batch."""
    inode, _ = place_of(batch)
    links = (Path("/proc/self/fd") / name for name in os.listdir("/proc/self/fd"))
    return next(s.st_blocks * 512 for p in links if p.exists() and (s := p.stat()).st_ino == inode)


def test_the_caller_gets_the_very_memory_that_the_samples_were_written_into():
    def locate(batch):
        from tests.runtime.test_buffers import place_of

        return batch, place_of(batch["image"])

    pipeline = numbers(lambda n: {"image": np.full(5000, n)}).map(locate)
    with fl.Loader(pipeline, 1) as loader:
        for (batch, written_at), _ in loader.iterate(pipeline.init(), epochs=2):
            assert place_of(batch["image"]) == written_at
            assert written_at[0] and batch["image"].ctypes.data % 64 == 0


KEEPERS = [
    lambda batch: batch,
    lambda batch: batch[1, 3:5],
    lambda batch: batch.T.view(np.uint64)[::-1],
    lambda batch: memoryview(batch[2]),
    lambda batch: np.frombuffer(batch.data, np.int64, 3, 8),
    np.from_dlpack,
]


@pytest.mark.parametrize("memory_limit", [None, 400_000])
def test_whatever_is_kept_of_a_batch_never_changes(executor, memory_limit):
    pipeline, kept = images(4000), []
    with fl.Loader(pipeline, 2, executor, memory_limit=memory_limit) as loader:
        for n, (batch, _) in enumerate(loader.iterate(pipeline.init(), epochs=1)):
            if n % 7 == 0:
                part = KEEPERS[n % len(KEEPERS)](batch)
                kept.append((part, np.array(part)))
    assert all(np.array_equal(part, copy) for part, copy in kept)


def test_editing_a_batch_changes_no_other(executor):
    pipeline = fl.source(np.ones((40, 1000))).filter(np.any, window=16).batch(4)
    with fl.Loader(pipeline, 1, executor) as loader:
        for batch, _ in loader.iterate(pipeline.init(), epochs=2):
            assert batch.all()
            batch[:] = 0


def test_a_forked_child_and_the_trainer_each_keep_their_own_batches(tmp_path):
    code = """
    pipeline = fl.source(range(400)).map(image).batch(4)
    loader = fl.Loader(pipeline, 1, prefetch=1)
    reused, state = loader.step(pipeline.skip(pipeline.init(), 1))
    kept, state = loader.step(state)
    for closed in False, True:
        if not os.fork():
            until(Path("moved on").exists)
            print(closed or reused[:, -1, -1], kept[:, -1, -1])
            kept[:] = -1
            os._exit(0)
        reused = None
        for _ in range(0 if closed else 50):
            _, state = loader.step(state)
        Path("moved on").touch()
        os.wait()
        loader.close()
    print(kept[:, -1, -1])
    """
    found = output_of(tmp_path, code, OPENBLAS_NUM_THREADS="1").splitlines()
    assert found == ["[4 5 6 7] [ 8  9 10 11]", "True [ 8  9 10 11]", "[ 8  9 10 11]"]


def test_a_batch_larger_than_the_limit_still_arrives(executor):
    pipeline = images()
    with fl.Loader(pipeline, 2, executor, memory_limit=100) as loader:
        assert rows(loader, pipeline) == list(range(40))


def test_the_pool_stays_within_the_limit_while_the_caller_keeps_everything():
    pipeline, limit, kept = numbers(lambda n: np.full(1 << 13, n), count=600), 4 << 20, []
    with fl.Loader(pipeline, 2, memory_limit=limit) as loader:
        for batch, _ in loader.iterate(pipeline.init(), epochs=1):
            kept.append(batch)
            assert max(pool_bytes(kept[0]), loader.stats()["buffer_bytes"]) <= limit
    assert np.vstack(kept)[:, -1].tolist() == list(range(600))


def test_batches_of_changing_size_do_not_grow_the_pool():
    def size(n):
        return 3 << 20 if n % 23 == 22 else 3000 + n * 7919 % 200_000

    pipeline = numbers(lambda n: np.full(size(n), n % 251, np.uint8), count=400, size=1)
    with fl.Loader(pipeline, 2, prefetch=8, memory_limit=8 << 20) as loader:
        first, state = loader.step(pipeline.init())
        for n, (batch, _) in enumerate(loader.iterate(state, epochs=1), 1):
            assert batch.shape == (1, size(n)) and (batch == n % 251).all()
            assert pool_bytes(first) <= (8 + 3 + 1) << 20


def test_the_limit_keeps_windows_from_being_computed_far_ahead():
    pipeline = fl.source(range(320)).map(lambda n: np.full(1 << 13, n))
    pipeline = pipeline.filter(lambda _: True, window=16).batch(1)
    with fl.Loader(pipeline, 3, memory_limit=4 << 20) as loader:
        first, state = loader.step(pipeline.init())
        assert max(pool_bytes(first) for _ in loader.iterate(state, epochs=1)) <= 6 << 20


def test_closing_gives_back_all_but_the_callers_batches():
    pipeline = numbers(lambda n: np.full(1 << 17, n))
    with fl.Loader(pipeline, 2) as loader:
        batch, _ = loader.step(pipeline.init())
        inode, _ = place_of(batch)
        links = [Path("/proc/self/fd") / name for name in os.listdir("/proc/self/fd")]
        file = os.dup(next(int(p.name) for p in links if p.exists() and p.stat().st_ino == inode))
    with open(file, "rb"):
        assert os.fstat(file).st_blocks * 512 < 1.1 * batch.nbytes
    assert batch[:, -1].tolist() == [0, 1, 2, 3]
    del batch
    assert f" {inode} " not in Path("/proc/self/maps").read_text()


def test_windows_of_a_few_large_samples_are_not_held_for_batches_that_are_ready():
    frames = fl.source(range(400)).map(lambda n: np.full(1 << 20, n % 251, np.uint8))
    pipeline = frames.filter(lambda _: True, window=2).batch(4)
    with fl.Loader(pipeline, 2, prefetch=8) as loader:
        for number, (batch, _) in enumerate(loader.iterate(pipeline.init(), epochs=1)):
            assert batch[0, 0] == 4 * number % 251
        # Eleven batches of 4 MB. Holding the windows of each would take as much again.
        assert loader.stats()["buffer_bytes"] < 2 * 11 * 4 << 20
