"""Idle workers share the first steps. The batches are those of a step that is loaded whole."""

import os
import threading
import time

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.runtime import pace
from tests.runtime.accidents import die, first_time, until
from tests.runtime.support import numbers, rows


def who(_):
    return os.getpid() * 2**22 + threading.get_native_id()


@pytest.fixture
def every_step_is_slow(monkeypatch):
    monkeypatch.setattr(pace, "_SHARED_SECONDS", 0)


def test_all_workers_load_the_first_batch_at_once(executor, journal):
    arrived = journal()

    def meet(n):
        arrived.note(n)
        until(lambda: len(arrived.read()) >= 3)
        return who(n)

    pipeline = numbers(meet, size=6)
    with fl.Loader(pipeline, 3, executor) as loader:
        batch, _ = loader.step(pipeline.init())
    assert sorted(arrived.read()[:3]) == [0, 2, 4]
    assert len(set(batch.tolist())) == 3


def test_the_next_steps_are_cut_at_ever_later_places_and_then_left_whole():
    with fl.Loader(numbers(abs), 0) as loader:
        loader._settings.workers = 6
        assert pace.Pace(loader._settings).opening() == [[1] * 6, [4, 2], [5, 1]]


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}])
def test_portions_change_no_byte_and_load_each_record_once(
    options, executor, journal, every_step_is_slow
):
    loaded, buffers = journal(), {}

    def sample(n, rng):
        own = buffers.setdefault(who(n), np.empty(1000))  # Each sample overwrites the last.
        own[:] = rng.random()
        return {"x": own, "n": loaded.note(n) if n % 7 else loaded.note(n) + 0.5, "s": str(n)}

    pipeline = fl.source(range(50)).shuffle().random_map(sample).batch(12, "wrap").shard(1, 2)
    with fl.Loader(pipeline, 5, executor, **options) as loader:
        found = list(loader.iterate(pipeline.init(), steps=4))
    assert len(loaded.read()) == len(set(loaded.read())) == 24
    np.testing.assert_equal(found, list(pipeline.iterate(pipeline.init(), steps=4)))


def test_an_excluded_record_is_in_no_portion(executor):
    pipeline = fl.source(range(8), name="all").map(abs).batch(8).exclude([("all", 5)])
    with fl.Loader(pipeline, 2, executor) as loader:
        assert rows(loader, pipeline) == rows(pipeline, pipeline) != list(range(8))


def test_the_error_is_that_of_the_first_bad_row(executor):
    def fail(n):
        time.sleep(0.2 * (n == 1))
        return 1 / (n % 4 != 1)

    pipeline = numbers(fail, size=8)
    with fl.Loader(pipeline, 2, executor) as loader, pytest.raises(fl.SampleError) as caught:
        loader.step(pipeline.init())
    assert (caught.value.stage, caught.value.record) == ("work", 1)


def test_a_portion_outlives_its_worker(tmp_path):
    pipeline = numbers(lambda n: die("SIGKILL") if n == 3 and first_time(tmp_path / "f") else n)
    with fl.Loader(pipeline, 2) as loader:
        assert rows(loader, pipeline) == list(range(40))
        assert loader.stats()["restarts"] == 1


def test_samples_need_not_pickle_if_their_batch_does():
    pipeline = numbers(lambda n: iter(n for _ in "x")).map(lambda batch: list(map(next, batch)))
    with fl.Loader(pipeline, 2) as loader:
        assert rows(loader, pipeline) == list(range(40))


@pytest.mark.parametrize(("collate", "options"), [(np.array, {}), (None, {"memory_limit": 2**30})])
def test_a_collator_or_a_memory_limit_keeps_a_step_on_one_worker(collate, options):
    pipeline = fl.source(range(8)).map(who).batch(8, collate=collate)
    with fl.Loader(pipeline, 2, **options) as loader:
        assert len(set(loader.step(pipeline.init())[0].tolist())) == 1
