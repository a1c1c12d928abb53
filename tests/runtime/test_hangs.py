"""A worker that hangs is found and named, and never keeps `close` from returning."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import functional_loader as fl
from functional_loader.runtime import executor as executor_module
from tests.runtime.accidents import hold_the_gil, until
from tests.runtime.support import numbers, processes, rows, workers


@pytest.fixture
def stuck(tmp_path):
    """A pipeline that hangs on record 5 until the test is over or makes the file "go"."""

    def wait_for_ever(n):
        if n == 5:
            (tmp_path / "stuck").touch()
            until((tmp_path / "go").exists, 250)
        return n

    yield numbers(wait_for_ever, count=40_000)
    (tmp_path / "go").touch()


def test_a_hang_names_the_record_and_shows_the_stack(executor, stuck, tmp_path):
    with fl.Loader(stuck, 2, executor, timeout=1) as loader:
        _, state = loader.step(stuck.init())
        with pytest.raises(fl.WorkerError, match=r"(?s)1 s on record 5.*in wait_for_ever"):
            loader.step(state)
        (tmp_path / "go").touch()
        assert loader.step(state)[0].tolist() == [4, 5, 6, 7]


def test_a_hang_in_a_c_call_that_holds_the_gil_shows_the_stack():
    pipeline = numbers(lambda n: hold_the_gil() if n == 2 else n)
    loader = fl.Loader(pipeline, 1, timeout=1)
    with loader, pytest.raises(fl.WorkerError, match=r"(?s)record 2.*in hold_the_gil"):
        loader.step(pipeline.init())


def test_a_stopped_worker_is_a_hang():
    pipeline = numbers(lambda n: signal.raise_signal(signal.SIGSTOP) if n == 2 else n)
    loader = fl.Loader(pipeline, 1, timeout=0.5)
    with loader, pytest.raises(fl.WorkerError, match=r"(?s)record 2.*does not answer"):
        loader.step(pipeline.init())


def test_a_hang_in_a_collator_is_an_error_too():
    pipeline = fl.source(range(4)).batch(4, collate=lambda _: hold_the_gil())
    loader = fl.Loader(pipeline, 1, timeout=0.3)
    with loader, pytest.raises(fl.WorkerError, match=r"(?s)whole batch.*in hold_the_gil"):
        rows(loader, pipeline)


def test_the_timeout_is_for_one_record_and_not_for_a_batch():
    pipeline = numbers(lambda n: time.sleep(0.02) or n, count=100, size=100)
    with fl.Loader(pipeline, 1, timeout=1) as loader:
        assert rows(loader, pipeline) == list(range(100))


def test_time_in_which_the_trainer_does_not_wait_does_not_count(stuck, tmp_path):
    with fl.Loader(stuck, 1, timeout=1) as loader:
        _, state = loader.step(stuck.init())
        until((tmp_path / "stuck").exists)
        time.sleep(1.5)
        threading.Timer(0.15, (tmp_path / "go").touch).start()
        assert loader.step(state)[0].tolist() == [4, 5, 6, 7]


def test_a_slow_start_is_logged_and_does_not_count(executor, monkeypatch, caplog):
    monkeypatch.setattr(executor_module, "_SLOW_START", 0.1)
    pipeline = numbers(abs)
    with fl.Loader(pipeline, 1, executor, timeout=1, worker_init=lambda _: time.sleep(1.5)) as it:
        assert rows(it, pipeline) == list(range(40))
    [message] = caplog.messages
    assert "still starting" in message


def test_a_rewind_does_not_queue_behind_a_hung_batch_that_nobody_wants(executor, stuck, tmp_path):
    with fl.Loader(stuck, 2, executor, prefetch=4) as loader:
        dealer = loader._scheduler.executor
        until(lambda: dealer.collect(False) or all(worker.ready for worker in dealer.workers))
        next(loader.iterate(stuck.init(), steps=2))  # The hung worker has room for another job.
        until((tmp_path / "stuck").exists)
        later = loader.iterate(stuck.skip(stuck.init(seed=1), 7), steps=30)
        assert [batch[0] for batch, _ in later] == list(range(28, 148, 4))


def test_close_ends_workers_that_are_hung_stopped_or_starting(tmp_path):
    def init(info):
        (tmp_path / str(info.id)).touch()
        hold_the_gil() if info.id == 2 else None

    pipeline = numbers(lambda n: n if n < 1 else hold_the_gil(), size=1)
    loader = fl.Loader(pipeline, 3, worker_init=init)
    loader.step(pipeline.init())
    until((tmp_path / "2").exists)
    workers()[0].suspend()
    loader.close()
    assert processes() == []
    loader.close()
    with pytest.raises(fl.LoaderError, match="closed"):
        loader.step(pipeline.init())


def test_close_from_another_thread_wakes_a_waiting_step(executor, stuck, tmp_path):
    loader = fl.Loader(stuck, 1, executor)
    with ThreadPoolExecutor(1) as thread:
        epoch = thread.submit(rows, loader, stuck)
        until((tmp_path / "stuck").exists)
        loader.close()
        assert processes() == []
        with pytest.raises(fl.LoaderError, match="closed"):
            epoch.result(60)
