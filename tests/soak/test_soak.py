"""200,000 steps with random kills, outages, edits, rewinds and resumes.

It takes minutes: `nox -s soak` runs it. `SOAK_STEPS` sets another length, from 10,000.
"""

import gc
import importlib
import json
import logging
import os
import random
import time
import zlib
from contextlib import closing, suppress

import numpy as np
import psutil
import pytest

import functional_loader as fl
from functional_loader.sources import Tokens
from tests.runtime.support import processes, templates, workers
from tests.soak.troubles import Server, write_code

STEPS, CHECKPOINTS = int(os.environ.get("SOAK_STEPS", 200_000)), 40

# How often each is expected in a run.
EVENTS = {"kills": 80, "template kills": 8, "rewinds": 80, "edits": 20, "outages": 8, "resumes": 13}


def every_mechanism(url):
    """An indexed part, windows, a stream and a remote file, in batches of changing size."""
    table = np.arange(5003 * 64, dtype=np.int32).reshape(-1, 64)

    def read(part):
        return (table[part * 700 + n] - 1 for n in range(700))

    def spread(batch):
        return {**batch, "wide": np.tile(batch["row"], (1 + int(batch["row"][0, 0]) % 61, 1))}

    parts = {
        "indexed": fl.source(table).shuffle(),
        "windows": fl.source(list(table)).shuffle().filter(lambda row: row[0] % 3, window=128),
        "stream": fl.stream(range(7), read, interleave=2, window=128).shuffle(),
        "remote": fl.source(Tokens(f"{url}/tokens.bin", 64, "<i4")).shuffle(),
    }
    mixed = fl.mix(parts, {"indexed": 20, "windows": 10, "stream": 10, "remote": 1}, length=30_001)
    jitter = importlib.import_module("soak_transform").jitter
    return mixed.random_map(jitter).batch(4).map(spread)


def checksum(batch, state):
    total = zlib.crc32(repr((batch["text"], batch["wide"].shape, state.to_dict())).encode())
    return zlib.crc32(batch["wide"], zlib.crc32(batch["row"], total))


def use(own):
    """Descriptors, mappings and megabytes of this process, and the largest worker's megabytes."""
    gc.collect()
    sizes = [0]
    for worker in workers():
        with suppress(psutil.Error):
            sizes.append(worker.memory_info().rss - worker.memory_info().shared)
    private = own.memory_info().rss - own.memory_info().shared
    return own.num_fds(), len(own.memory_maps(grouped=False)), private >> 20, max(sizes) >> 20


@pytest.fixture
def server(tmp_path, monkeypatch):
    np.arange(1000 * 64, dtype="<i4").tofile(tmp_path / "tokens.bin")
    write_code(tmp_path, 0)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / "cache"))
    with closing(Server(tmp_path)) as server:
        yield server


@pytest.mark.timeout(3600)
def test_a_long_run_with_accidents_gives_the_inline_bytes_and_does_not_grow(
    caplog, server, tmp_path
):
    caplog.set_level(logging.ERROR, "functional_loader")
    pipeline, chance, own = every_mechanism(server.url), random.Random(0), psutil.Process()
    began = time.monotonic()
    steps = pipeline.iterate(pipeline.init(3), steps=STEPS)
    expected = np.fromiter((checksum(*step) for step in steps), np.uint32)
    inline, descriptors = time.monotonic() - began, own.num_fds()

    loader, state, step = fl.Loader(pipeline, 2), pipeline.init(3), 0
    saved, kept, readings = (step, state), [None] * 20, []
    counts = dict.fromkeys(["steps", *EVENTS, "restarts"], 0)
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
        if step % (STEPS // 800) == 0:
            saved = step, state

        if chance.random() > sum(EVENTS.values()) / STEPS:
            continue
        [event] = chance.choices(list(EVENTS), list(EVENTS.values()))
        if event == "resumes" and step > STEPS // 2:
            continue  # One loader must grow old.
        counts[event] += 1
        if event in ("kills", "template kills"):
            known = workers()  # Once their template is dead, only those seen before can be found.
            victims = known if event == "kills" else templates()
            with suppress(IndexError, psutil.NoSuchProcess):  # The last kill may be a moment ago.
                victims[counts[event] % 2 - 1].kill()
        elif event == "rewinds":
            step, state = saved
        elif event == "edits":
            write_code(tmp_path, counts[event])
        elif event == "outages":
            server.go_away(25 if counts[event] == 1 else 1)
        else:
            counts["restarts"] += loader.stats()["restarts"]
            loader.close()
            write_code(tmp_path, 0)  # A new loader takes the code as it is now.
            pipeline = every_mechanism(server.url)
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
    assert min(counts.values()) > 0 and late.all()
    assert (late <= early + np.array([4, 200, 10, 10, 64])).all(), table
    assert processes() == [] and own.num_fds() <= descriptors
