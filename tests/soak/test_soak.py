"""200,000 steps with random kills, rewinds and resumes. It takes minutes: `nox -s soak` runs it."""

import gc
import json
import logging
import random
import time
import zlib
from contextlib import suppress

import numpy as np
import psutil
import pytest

import functional_loader as fl

STEPS, CHECKPOINTS = 200_000, 40


def every_mechanism():
    """An indexed part, windows and a stream, in batches of changing size."""
    table = np.arange(5003 * 64, dtype=np.int32).reshape(-1, 64)

    def read(part):
        return (table[part * 700 + n] - 1 for n in range(700))

    def jitter(row, rng):
        return {"row": row + rng.integers(9, dtype=np.int32), "text": f"row {row[0]}"}

    def spread(batch):
        return {**batch, "wide": np.tile(batch["row"], (1 + int(batch["row"][0, 0]) % 61, 1))}

    parts = {
        "indexed": fl.source(table).shuffle(),
        "windows": fl.source(list(table)).shuffle().filter(lambda row: row[0] % 3, window=128),
        "stream": fl.stream(range(7), read, interleave=2, window=128).shuffle(),
    }
    mixed = fl.mix(parts, {"indexed": 2, "windows": 1, "stream": 1}, length=30_001)
    return mixed.random_map(jitter).batch(4).map(spread)


def checksum(batch, state):
    total = zlib.crc32(repr((batch["text"], batch["wide"].shape, state.to_dict())).encode())
    return zlib.crc32(batch["wide"], zlib.crc32(batch["row"], total))


def use(own):
    """Descriptors, mappings and megabytes of this process, and the largest worker's megabytes."""
    gc.collect()
    sizes = [0]
    for worker in own.children():
        with suppress(psutil.Error):
            sizes.append(worker.memory_info().rss - worker.memory_info().shared)
    private = own.memory_info().rss - own.memory_info().shared
    return own.num_fds(), len(own.memory_maps(grouped=False)), private >> 20, max(sizes) >> 20


@pytest.mark.timeout(3600)
def test_a_long_run_with_accidents_gives_the_inline_bytes_and_does_not_grow(caplog):
    caplog.set_level(logging.ERROR, "functional_loader")
    pipeline, chance, own = every_mechanism(), random.Random(0), psutil.Process()
    began, descriptors = time.monotonic(), own.num_fds()
    steps = pipeline.iterate(pipeline.init(3), steps=STEPS)
    expected = np.fromiter((checksum(*step) for step in steps), np.uint32)
    inline = time.monotonic() - began

    loader, state, step = fl.Loader(pipeline, 2), pipeline.init(3), 0
    saved, kept, readings = (step, state), [None] * 20, []
    counts = dict.fromkeys(["steps", "kills", "rewinds", "resumes", "restarts"], 0)
    while step < STEPS:
        batch, state = loader.step(state)
        assert checksum(batch, state) == expected[step], step
        counts["steps"] += 1
        if chance.random() < 1 / 50:
            if earlier := kept[place := chance.randrange(len(kept))]:
                assert checksum(*earlier[:2]) == expected[earlier[2]]
            kept[place] = batch, state, step
        step += 1
        if step > len(readings) * (STEPS // CHECKPOINTS):
            readings.append((*use(own), int(loader.stats()["buffer_bytes"]) >> 20))
        if step % 250 == 0:
            saved = step, state

        if (luck := chance.random()) < 1 / 2500:
            counts["kills"] += 1
            chance.choice(own.children()).kill()
        elif luck < 2 / 2500:
            counts["rewinds"] += 1
            step, state = saved
        elif luck < 2 / 2500 + 1 / 15_000 and step < STEPS // 2:  # Then one loader grows old.
            counts["resumes"] += 1
            counts["restarts"] += loader.stats()["restarts"]
            loader.close()
            pipeline = every_mechanism()
            loader = fl.Loader(pipeline, 2)
            step, state = saved[0], fl.State.from_dict(json.loads(json.dumps(saved[1].to_dict())))
    counts["restarts"] += loader.stats()["restarts"]
    loader.close()

    names = "descriptors", "mappings", "trainer MB", "worker MB", "buffer MB"
    table = np.array(readings)
    early, late = (
        table[CHECKPOINTS // 8 : CHECKPOINTS // 2].max(0),
        table[-CHECKPOINTS // 4 :].max(0),
    )
    print(f"\ninline {inline:.0f} s, loader {time.monotonic() - began - inline:.0f} s, {counts}")
    print({name: f"{a} -> {b}" for name, a, b in zip(names, early, late, strict=True)})
    assert min(counts.values()) > 0
    assert (late <= early + np.array([0, 200, 10, 10, 64])).all(), table
    assert (own.children(), own.num_fds()) == ([], descriptors)
