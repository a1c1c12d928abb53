import json
import time

import pytest

import functional_loader as fl
from tests.runtime.accidents import image
from tests.runtime.support import images, numbers, rows


@pytest.mark.parametrize(("workers", "executor"), [(0, None), (2, "thread"), (2, "process")])
def test_stats_count_what_happened(workers, executor):
    pipeline = fl.source(range(40)).map(lambda n: image(1 // (n % 10))).on_error("skip")
    pipeline = pipeline.map(lambda x: x).profile("all").batch(5)
    with fl.Loader(pipeline, workers, executor) as loader:
        assert not any(value for key, value in loader.stats().items() if key != "workers")
        rows(loader, pipeline)
        stats = loader.stats()
    counts = {"steps": 8, "samples": 36, "skipped": 4, "replaced": 0, "restarts": 0}
    assert stats.items() >= {**counts, "workers": workers, "profile/all/measurements": 36}.items()
    assert stats["samples_per_second"] == pytest.approx(36 / stats["seconds"])
    assert (stats["buffer_bytes"] > 0) == (executor == "process")
    assert json.loads(json.dumps(stats)) == stats
    assert loader.stats() == {**stats, "buffer_bytes": 0}


def test_replaced_records_are_counted_and_logged(executor, caplog):
    pipeline = fl.source(range(40)).map(lambda n: 1 // (n != 7)).on_error("replace").batch(4)
    with fl.Loader(pipeline, 1, executor) as loader:
        rows(loader, pipeline)
        assert loader.stats()["replaced"] == 1
    assert "record 7" in caplog.text


def test_the_shares_account_for_the_time_that_each_side_slept(executor):
    pipeline = numbers(lambda n: time.sleep(0.05) or n, count=4, size=1)
    with fl.Loader(pipeline, 1, executor, prefetch=0) as loader:
        for _ in loader.iterate(pipeline.init(), epochs=1):
            time.sleep(0.05)
        stats = loader.stats()
    busy, waited = (stats[f"{name}_share"] * stats["seconds"] for name in ("worker_busy", "wait"))
    assert 0.2 <= busy <= waited <= stats["seconds"] - 0.15


def test_stats_print_as_a_short_table():
    loader = fl.Loader(images(4000, 100), 0)
    rows(loader, images(4000, 100))
    lines = str(loader.stats()).splitlines()
    assert len(lines) == len(loader.stats()) < 15
    assert len(set(map(len, lines))) == 1
    assert ["samples", "4,000"] in [line.split() for line in lines]
