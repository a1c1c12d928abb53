import ctypes
import os
import signal
import time
import zlib

import numpy as np
import pytest

import functional_loader as fl
from tests.ray.nodes import ON_SECOND


def exact(batch):
    return batch["id"].tolist(), zlib.crc32(batch["tokens"])


def documents():
    """Its windows are too large to travel within Ray's messages, so they stay on their node."""

    def document(n):
        return {"id": n, "tokens": np.arange(n, n + 8192, dtype=np.int32)}

    return fl.source(range(400)).shuffle().map(document)


def stream():
    def read(part):
        for n in range(100 * part, 100 * part + 100):
            yield {"id": n, "tokens": np.arange(n, n + 8192, dtype=np.int32)}

    return fl.stream(range(4), read, window=50)


def test_a_node_killed_mid_epoch_changes_no_byte(cluster, caplog):
    """Two workers are left, and the cluster has no room for their companions' replacements."""
    parts = {
        "indexed": documents(),
        "filtered": documents().filter(lambda d: d["id"] % 3, window=40),
        **{f"stream {n}": stream() for n in range(4)},
    }
    pipeline = fl.mix(parts, dict.fromkeys(parts, 1), length=1200).batch(12)
    expected = [(exact(b), after) for b, after in pipeline.iterate(pipeline.init(), epochs=1)]
    found = []
    with fl.Loader(pipeline, 4, "ray", prefetch=8) as loader:
        while not all(worker.ready for worker in loader._scheduler.executor.workers):
            loader.step(pipeline.init())
            time.sleep(0.2)
        for batch, after in loader.iterate(pipeline.init(), epochs=1):
            found.append((exact(batch), after))
            if len(found) == 30:
                cluster.kill_second()
        assert loader.stats()["restarts"] >= 2
    assert found == expected
    assert "was lost" in caplog.text


def test_a_window_that_died_with_its_node_is_computed_again(cluster, caplog):
    """Every worker and every copy was on that node, and the timeout is shorter than the wait."""
    pipeline = documents().filter(lambda d: d["id"] % 3, window=200).batch(4)
    expected = [exact(batch) for batch, _ in pipeline.iterate(pipeline.init(), epochs=1)]
    found = []
    with fl.Loader(pipeline, 2, "ray", prefetch=4, timeout=5, ray_options=ON_SECOND) as loader:
        for batch, _ in loader.iterate(pipeline.init(), epochs=1):
            found.append(exact(batch))
            if len(found) == 3:
                cluster.kill_second()
                cluster.mend()
    assert found == expected
    assert "Computing it again" in caplog.text


def test_a_killed_worker_is_replaced_and_its_windows_outlive_it(cluster, tmp_path):
    def visit(n):
        with open(tmp_path / "visits", "a") as file:
            print(n, file=file)
        return np.full(8192, n)

    rows = fl.source(range(100)).map(visit).filter(lambda row: True, window=100)
    pipeline = rows.map(lambda row: (row[0], os.getpid())).batch(5)
    with fl.Loader(pipeline, 1, "ray", prefetch=0) as loader:
        (first, pids), state = loader.step(pipeline.init())
        os.kill(pids[0], signal.SIGKILL)
        rest = [n for (ns, _), _ in loader.iterate(state, steps=18) for n in ns.tolist()]
        assert loader.stats()["restarts"] == 1
    assert [*first, *rest] == list(range(95))
    assert (tmp_path / "visits").read_text().split() == [str(n) for n in range(100)]


def test_a_record_that_kills_its_workers_is_named(cluster):
    pipeline = fl.source(range(12)).map(lambda n: os._exit(3) if n == 6 else n).batch(4)
    with fl.Loader(pipeline, 2, "ray", prefetch=0) as loader:
        batch, state = loader.step(pipeline.init())
        assert batch.tolist() == [0, 1, 2, 3]
        with pytest.raises(fl.WorkerError, match="lost on record 6, which has now cost 3 workers"):
            loader.step(state)
        assert loader.step(pipeline.skip(state, 1))[0].tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_timeout_names_the_record_that_hangs(cluster, holds_the_gil):
    def hang_on_six(n):
        if n == 6:
            (ctypes.PyDLL if holds_the_gil else ctypes.CDLL)(None).sleep(1000)
        return n

    pipeline = fl.source(range(4, 8)).map(lambda n: hang_on_six(n)).batch(4)
    where = "holds the GIL" if holds_the_gil else "in hang_on_six"
    with (
        fl.Loader(pipeline, 1, "ray", timeout=3, prefetch=0) as loader,
        pytest.raises(fl.WorkerError, match=f"(?s)no progress for 3 s on record 2.*{where}"),
    ):
        loader.step(pipeline.init())


def test_a_timeout_is_for_one_record_and_not_for_a_batch(cluster):
    pipeline = fl.source(range(30)).map(lambda n: time.sleep(0.2) or n).batch(30)
    with fl.Loader(pipeline, 1, "ray", timeout=4) as loader:
        assert loader.step(pipeline.init())[0].tolist() == list(range(30))
        assert loader.stats()["restarts"] == 0


def test_a_replacement_runs_the_code_that_the_loader_started_with(cluster, tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text("import os\ndef work(n): return 1, os.getpid()")
    monkeypatch.syspath_prepend(tmp_path)
    pipeline = fl.source([0]).map(lambda n: __import__("edited").work(n))
    path = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    with fl.Loader(pipeline, 1, "ray", prefetch=0, worker_env=path) as loader:
        (_, first), state = loader.step(pipeline.init())
        (tmp_path / "edited.py").write_text("import os\ndef work(n): return 22, os.getpid()")
        os.kill(first, signal.SIGKILL)
        (version, second), _ = loader.step(state)
    assert version == 1 and second != first
