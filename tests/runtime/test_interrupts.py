"""Signals reach the trainer at any point of a step, and the loader stays right."""

import gc
import inspect
import os
import random
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import psutil
import pytest

import functional_loader as fl
from tests.runtime.accidents import image, until
from tests.runtime.support import images, numbers, processes, rows, trainer, workers


@contextmanager
def at_point(number, action):
    """Acts where a signal handler can run: as a function begins, or after a C function."""
    left = [number]

    def profile(frame, event, _):
        if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
            return  # It may be closing as it is freed, and Python drops what is raised there.
        if event in ("call", "c_return") and "functional_loader" in frame.f_code.co_filename:
            left[0] -= 1
            if left[0] == 0:
                action()

    gc.disable()
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        gc.enable()


def interrupt():
    raise KeyboardInterrupt


def windowed():
    return fl.source(range(400)).shuffle().filter(lambda n: n % 3, window=16).map(image).batch(4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "points"),
    [("thread", range(1, 600, 2)), ("process", random.Random(0).sample(range(1, 500), 16))],
    ids=["thread", "process"],
)
@pytest.mark.parametrize("make", [lambda: images(400), windowed], ids=["indexed", "windowed"])
def test_ctrl_c_at_any_point_of_a_step_changes_no_batch(executor, points, make):
    pipeline, kept = make(), []
    state = pipeline.init()
    with fl.Loader(pipeline, 1, executor, prefetch=3) as loader:
        for point in points:
            with suppress(KeyboardInterrupt), at_point(point, interrupt):
                for _ in range(point):
                    batch, after = loader.step(state)
                    kept.append((state, batch))
                    state = after
                pytest.fail("the interrupt was swallowed")
            batch, after = loader.step(state)
            kept.append((state, batch))
            state = after
            assert executor == "thread" or len(workers()) == 1
    for state, batch in kept:
        assert (batch == pipeline.step(state)[0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("executor", "points"),
    [("thread", range(1, 300, 3)), ("process", range(3, 200, 19))],
    ids=["thread", "process"],
)
def test_close_from_a_handler_at_any_point_of_a_step_leaves_nothing(executor, points):
    pipeline = images(4000)
    for point in points:
        loader = fl.Loader(pipeline, 1, executor, prefetch=2)
        kept = [loader.step(pipeline.init())]
        with pytest.raises(fl.LoaderError, match="closed"), at_point(point, loader.close):
            for _ in range(point + 1):
                kept.append(loader.step(kept[-1][1]))
        assert processes() == []
        assert [n for batch, _ in kept for n in batch[:, 0, 0]] == list(range(4 * len(kept)))


@contextmanager
def handled_once(condition, handler):
    """Sends this process's main thread a real signal once the condition holds."""
    earlier, main = signal.signal(signal.SIGUSR2, lambda *_: handler()), threading.get_ident()
    sender = threading.Thread(
        target=lambda: until(condition) and signal.pthread_kill(main, signal.SIGUSR2)
    )
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR2, earlier)


@pytest.mark.parametrize("verb", ["close", "step"])
def test_a_real_handler_may_close_a_waiting_loader_but_not_step_it(verb, tmp_path):
    pipeline = numbers(lambda n: (tmp_path / "in").touch() or until(lambda: False))
    with fl.Loader(pipeline, 1) as loader:
        handler = loader.close if verb == "close" else lambda: loader.step(pipeline.init())
        message = "closed" if verb == "close" else "signal handler"
        raises = pytest.raises(fl.LoaderError, match=message)
        with handled_once((tmp_path / "in").exists, handler), raises:
            loader.step(pipeline.init())
        assert len(workers()) == (verb == "step")


def test_ctrl_c_while_a_worker_is_being_started_leaves_nothing(monkeypatch):
    def start(*arguments, real=subprocess.Popen, **options):
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        return real(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", start)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fl.Loader(images(), 2)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert processes() == []


class SwallowsCtrlC:
    """As modules built with Cython do while they are imported."""

    def __call__(self, sample):
        return sample

    def __reduce__(self):
        with suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return SwallowsCtrlC, ()


def test_ctrl_c_is_not_lost_in_a_library_while_a_loader_starts():
    pipeline = numbers(SwallowsCtrlC())
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fl.Loader(pipeline, 1)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert processes() == []


WAITS = """
    def work(n):
        if n == 5:
            Path("waiting").touch()
            until(Path("go").exists)
        return n

    pipeline = fl.source(range(40)).map(work).batch(4)
"""


def test_ctrl_c_gives_one_traceback(tmp_path):
    code = WAITS + "    list(fl.Loader(pipeline, 2).iterate(pipeline.init()))"
    with trainer(tmp_path, code) as process:
        until((tmp_path / "waiting").exists)
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert errors.count("Traceback") == 1
    assert errors.endswith("KeyboardInterrupt\n")


def test_the_loader_works_after_ctrl_c(tmp_path):
    code = f"""{WAITS}
    with fl.Loader(pipeline, 2) as loader:
        state = pipeline.skip(pipeline.init(), 1)
        try:
            loader.step(state)
        except KeyboardInterrupt:
            Path("go").touch()
        print(loader.step(state)[0], loader.stats()["restarts"])
    """
    with trainer(tmp_path, code) as process:
        until((tmp_path / "waiting").exists)
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=60) == ("[4 5 6 7] 0\n", "")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_stay_up_while_a_preempted_trainer_finishes_its_step(number, tmp_path):
    code = f"""{WAITS}
    with fl.Preemption() as stop, fl.Loader(pipeline, 2) as loader:
        state = pipeline.skip(pipeline.init(), 1)
        while not stop.requested:
            batch, state = loader.step(state)
        print(batch, state.cursor, loader.stats()["restarts"])
    """
    with trainer(tmp_path, code) as process:
        until((tmp_path / "waiting").exists)
        os.killpg(process.pid, number)
        for worker in psutil.Process(process.pid).children(recursive=True):  # As Slurm does.
            worker.send_signal(number)
        (tmp_path / "go").touch()
        assert process.communicate(timeout=60) == ("[4 5 6 7] 8 0\n", "")


def test_workers_outlast_the_trainers_signals_from_their_first_moment():
    pipeline = images()
    with fl.Loader(pipeline, 2) as loader:
        for _ in range(2):
            for worker in processes():
                for name in "INT", "TERM", "HUP", "USR1", "USR2":
                    worker.send_signal(signal.Signals[f"SIG{name}"])
            assert rows(loader, pipeline) == list(range(40))
        assert loader.stats()["restarts"] == 0
