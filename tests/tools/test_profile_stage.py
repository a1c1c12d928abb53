import json
import time

import numpy as np
import pytest

import functional_loader as fl
from functional_loader._util import trees
from tests.tools.clock import NAP, install, slow
from tests.tools.material import Compressed, kinds, numbers, same

PLAIN, PROFILED = kinds(), kinds(lambda pipeline: pipeline.profile("here"))


def plain_steps(steps):
    return [([np.asarray(x).tolist() for _, x in trees.leaves(b)], state) for b, state in steps]


def measurements(stats):
    return [count for name, count in stats.items() if name.endswith("/measurements")]


@pytest.mark.parametrize("kind", PLAIN)
def test_profile_stands_after_any_stage_and_changes_nothing(kind):
    plain, profiled = PLAIN[kind], PROFILED[kind]
    assert profiled.init(3) == plain.init(3)
    with fl.Loader(profiled, 1, "thread") as loader:
        found = plain_steps(loader.iterate(plain.init(3), steps=6))
        stats = loader.stats()
    assert found == plain_steps(plain.iterate(plain.init(3), steps=6))
    assert min(measurements(stats)) > 0
    assert all(seconds > 0 for name, seconds in stats.items() if name.endswith("mean_seconds"))


def nap(x):
    time.sleep(0.002)
    return x


@pytest.mark.parametrize("workers", [0, 2])
def test_profile_measures_all_that_is_above_it_wherever_that_runs(workers):
    pipeline = numbers(24).map(nap).profile("one", iters_per_measurement=4)
    pipeline = pipeline.filter(lambda n: True).map(nap).profile("two").batch(6).profile("batch")
    with fl.Loader(pipeline, workers) as loader:
        assert len(list(loader.iterate(pipeline.init(), epochs=1))) == 4
        stats = loader.stats()
    assert measurements(stats) == [6, 24, 4]
    for label, naps in {"one": 1, "two": 2, "batch": 12}.items():
        assert stats[f"profile/{label}/mean_seconds"] >= 0.002 * naps


class SlowBlocks(Compressed):
    def read_block(self, start, stop):
        return list(map(slow(same), range(start, stop)))


def kept(pipeline):
    return pipeline.filter(lambda sample: True)


def packed(pipeline, **settings):
    return pipeline.map(lambda n: [n]).pack(1, **settings)


SLOW_STREAM = fl.stream([10], lambda count: map(slow(same), range(count)))


@pytest.mark.parametrize(
    ("pipeline", "naps"),
    [
        (kept(numbers(10).map(slow(same)).filter(lambda n: n % 2).profile()), 2),
        (kept(packed(numbers(10).map(slow(same))).profile()), 1),
        (packed(numbers(10).map(slow(same)), lengths=np.ones(10, int)).profile(), 1),
        (kept(SLOW_STREAM).profile(), 1),
        (packed(SLOW_STREAM).profile(), 1),
        (fl.source(SlowBlocks())[:10].profile(), 1),
    ],
)
def test_time_spent_in_windows_readers_and_blocks_counts(pipeline, naps, monkeypatch):
    with fl.Loader(pipeline := pipeline.batch(5), 0) as loader:
        install(monkeypatch)
        loader.step(pipeline.init())
        assert loader.stats()["profile/0/mean_seconds"] == pytest.approx(naps * NAP, rel=0.01)


def test_stats_are_plain_data_that_print_as_a_table():
    pipeline = numbers(20).map(lambda n: 1 / (n % 10)).on_error("skip").batch(6)
    with fl.Loader(pipeline, 1) as loader:
        list(loader.iterate(pipeline.init(), epochs=1))
        stats = loader.stats()
    assert json.loads(json.dumps(stats)) == stats
    assert [stats[name] for name in ("steps", "samples", "skipped", "restarts")] == [3, 18, 2, 0]
    assert stats["samples_per_second"] == pytest.approx(18 / stats["seconds"])
    assert 0 < stats["wait_share"] <= 1 and 0 < stats["worker_busy_share"] <= 1
    assert ["skipped", "2"] in [line.split() for line in str(stats).splitlines()]
