"""What is computed, and when. Shown by events and counts, never by a clock."""

import ctypes
import time

import numpy as np
import pytest

import functional_loader as fl
from tests.runtime.accidents import until
from tests.runtime.support import numbers, rows


def test_one_slow_sample_does_not_idle_the_other_workers(executor, journal):
    done = journal()

    def work(n):
        if n == 4:
            until(lambda: len(done.read()) >= 1200)  # The usual depth is 512 at most.
        return done.note(n)

    pipeline = numbers(work, count=3000, size=2)
    with fl.Loader(pipeline, 2, executor) as loader:
        assert rows(loader, pipeline) == list(range(3000))
    assert sorted(done.read()) == list(range(3000))


def test_the_next_batch_is_loaded_while_the_trainer_holds_the_gil(tmp_path):
    def work(n):
        if n == 1:
            until((tmp_path / "held").exists)
        (tmp_path / str(n)).touch()
        return n

    pipeline = numbers(work, size=1)
    with fl.Loader(pipeline, 1) as loader:
        _, state = loader.step(pipeline.init())
        wait = "for n in $(seq 6000); do [ -e 2 ] && exit; sleep 0.01; done; exit 1"
        assert ctypes.PyDLL(None).system(f"cd '{tmp_path}'; touch held; {wait}".encode()) == 0
        loader._scheduler.executor.wait = None  # A step that had to wait would now fail.
        assert loader.step(state)[0].tolist() == [1]


@pytest.mark.parametrize("prefetch", [0, 1, 3, 50])
def test_prefetch_bounds_what_is_computed_ahead(executor, prefetch, journal):
    done = journal()
    pipeline = numbers(lambda n: done.note(time.sleep(0.1 * (n == 70)) or n), count=900, size=1)
    with fl.Loader(pipeline, 2, executor, prefetch=prefetch) as loader:
        state = pipeline.init()
        for step in range(150):
            _, state = loader.step(state)
            assert max(done.read()) <= step + prefetch
        until(lambda: max(done.read()) >= step + min(prefetch, 1))


def test_memory_limit_bounds_what_is_computed_ahead(executor, journal):
    done = journal()
    pipeline = numbers(lambda n: bytes(1 << 20 | done.note(n)), count=200, size=1)
    with fl.Loader(pipeline, 2, executor, prefetch=100, memory_limit=6 << 20) as loader:
        for step, _ in enumerate(loader.iterate(pipeline.init(), steps=30)):
            assert max(done.read()) <= step + 3


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"x": [array.tobytes()]}])
def test_memory_limit_bounds_the_windows_computed_ahead(executor, wrap, journal):
    done = journal()
    pipeline = fl.source(range(160)).map(lambda n: wrap(np.full(1 << 13, done.note(n))))
    pipeline = pipeline.filter(lambda _: True, window=16).map(lambda _: 0).batch(1)
    with fl.Loader(pipeline, 3, executor, prefetch=2, memory_limit=4 << 20) as loader:
        for step, _ in enumerate(loader.iterate(pipeline.init(), epochs=1)):
            assert max(done.read()) < step + 3 * 16  # A window is 1 MB.


def test_iterate_computes_nothing_past_its_end(executor, journal):
    done = journal()
    pipeline = numbers(done.note)
    with fl.Loader(pipeline, 2, executor) as loader:
        assert rows(loader, pipeline, steps=3) == list(range(12))
        assert rows(loader, pipeline, epochs=2) == list(range(40)) * 2
        assert rows(loader, pipeline, epochs=5, steps=1) == list(range(4))
        assert rows(loader, pipeline, steps=0) == []
        assert not any(worker.jobs for worker in loader._scheduler.executor.workers)
    assert sorted(done.read()) == sorted([*range(12), *range(40), *range(40), *range(4)])


def test_an_epoch_of_windows_computes_each_once_and_none_of_the_next(executor, journal):
    done = journal()
    pipeline = fl.source(range(200)).filter(lambda n: done.note(n) % 2, window=8).batch(5)
    with fl.Loader(pipeline, 2, executor) as loader:
        assert rows(loader, pipeline) == list(range(1, 200, 2))
    assert sorted(done.read()) == list(range(200))


def test_a_state_that_is_equal_but_not_the_same_object_is_no_miss(executor, journal):
    done = journal()
    pipeline = numbers(done.note, count=4000)
    with fl.Loader(pipeline, 2, executor) as loader:
        state = pipeline.init()
        for _ in range(20):
            _, state = loader.step(fl.State.from_dict(state.to_dict()))
    assert len(done.read()) == len(set(done.read()))


def test_any_state_will_do_at_any_time(executor):
    pipeline = fl.source(range(99)).shuffle().filter(lambda n: n % 4, window=8).batch(3)
    steps = [(state, *pipeline.step(state)) for _, state in pipeline.iterate(pipeline.init(), 3)]
    with fl.Loader(pipeline, 2, executor) as loader:
        for n in 0, 1, 1, 3, 2, 60, 61, 24, 25, 26, 30, 0, 70, 5:
            state, batch, after = steps[n]
            found, state = loader.step(state)
            assert (found.tolist(), state) == (batch.tolist(), after)


def test_steps_that_were_planned_before_a_jump_are_not_started_after_it(journal):
    done = journal()
    pipeline = numbers(lambda n: time.sleep(0.02) or done.note(n), count=900, size=1)
    with fl.Loader(pipeline, 1, "thread", prefetch=50) as loader:
        loader.step(pipeline.init())
        loader.step(pipeline.skip(pipeline.init(), 500))
    assert not set(done.read()) & set(range(10, 500))


def test_a_step_that_is_not_planned_yet_is_no_jump(monkeypatch):
    jumps, pipeline = [], numbers(abs)
    with fl.Loader(pipeline, 1, "thread", prefetch=0) as loader:
        monkeypatch.setattr(loader._scheduler.executor, "turn_away", lambda: jumps.append(1))
        assert (rows(loader, pipeline), jumps) == (list(range(40)), [1])
