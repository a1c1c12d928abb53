"""However a loader or its trainer ends, nothing is left; while they last, nothing is shared."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import functional_loader as fl
from tests.runtime.accidents import until
from tests.runtime.support import (
    images,
    is_gone,
    numbers,
    output_of,
    processes,
    rows,
    trainer,
)
from tests.runtime.systems import LIKE_MACOS

IN_A_C_CALL = """
    import subprocess

    def work(n):
        if n >= 4:
            helper = subprocess.Popen(["sleep", "600"])
            Journal(Path("pids")).note(helper.pid)
            hold_the_gil()
        return image(n)

    pipeline = fl.source(range(40)).map(work).batch(4)
    loader = fl.Loader(pipeline, 2)
    kept = loader.step(pipeline.init())
    until(lambda: len(Journal(Path("pids")).read()) == 2)
    if os.environ.get("FORKS") and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print("ready")
    time.sleep(600)
"""


@pytest.mark.parametrize("case", ["plain", "with a forked child", "like macOS"])
def test_a_killed_trainer_takes_its_workers_with_it_within_three_seconds(case, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    if case == "like macOS":
        (tmp_path / "sitecustomize.py").write_text(LIKE_MACOS)
    variables = {"TMPDIR": str(temporary), "FORKS": "1" if "forked" in case else ""}
    with trainer(tmp_path, IN_A_C_CALL, **variables) as process:
        assert process.stdout.readline() == "ready\n"
        family = psutil.Process(process.pid).children(recursive=True)
        family = [each for each in family if os.getsid(each.pid) != process.pid]
        helpers = [each for each in family if each.name() == "sleep"]
        assert (len(family), len(helpers)) == (5, 2)
        try:
            paths = [m.path for each in family for m in each.memory_maps()]
            shared = [path for path in paths if path.startswith(("/dev/shm", str(temporary)))]
            assert not any(map(os.path.exists, shared))
            process.kill()
            ending = set(family) - set(helpers if case == "like macOS" else ())
            until(lambda: all(map(is_gone, ending)), seconds=3)
        finally:
            for each in family:
                is_gone(each) or each.kill()
    assert list(temporary.iterdir()) == []


def test_a_trainer_killed_while_its_workers_start_takes_them_with_it(tmp_path):
    code = """
    loader = fl.Loader(fl.source(range(4)), 2, worker_init=lambda _: hold_the_gil())
    print("ready")
    time.sleep(600)
    """
    with trainer(tmp_path, code) as process:
        process.stdout.readline()
        until(lambda: len(psutil.Process(process.pid).children(recursive=True)) == 3)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        until(lambda: all(map(is_gone, family)), seconds=3)


def test_a_dropped_loader_ends_its_workers_and_its_batch_stays(executor):
    pipeline, threads = images(), set(threading.enumerate())
    loader = fl.Loader(pipeline, 2, executor)
    batch, _ = loader.step(pipeline.init())
    del loader
    assert processes() == []
    until(lambda: set(threading.enumerate()) <= threads)
    assert batch[:, 5, 5].tolist() == [0, 1, 2, 3]


def test_an_iterator_keeps_its_loader_alive():
    pipeline = images()
    steps = fl.Loader(pipeline, 1).iterate(pipeline.init(), steps=2)
    assert [batch[0, 0, 0] for batch, _ in steps] == [0, 4]


def test_loaders_that_are_never_closed_end_in_silence(executor, tmp_path):
    code = f"""
    import atexit
    atexit.register(lambda: time.sleep(0.3) or print(batch.sum()))
    pipeline = fl.source(range(40)).map(image).batch(4)
    loader, unused, fed = (fl.Loader(pipeline, 1, {executor!r}) for _ in range(3))
    batch, _ = loader.step(pipeline.init())

    def feed():
        for _ in fed.iterate(pipeline.init()):
            pass

    threading.Thread(target=feed, daemon=True).start()
    until(lambda: fed.stats()["steps"])
    """
    assert output_of(tmp_path, code) == str(6 * 32 * 32)


def test_closing_lets_workers_flush_what_user_code_has_open(tmp_path):
    def init(_):
        import atexit

        atexit.register((tmp_path / "flushed").touch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("functional_loader.runtime.process.pool._GRACE", 60)
        with fl.Loader(images(), 1, worker_init=init) as loader:
            rows(loader, images())
    assert (tmp_path / "flushed").exists()


def test_a_loader_outlives_the_thread_that_started_it():
    pipeline = images()

    def start():
        loader = fl.Loader(pipeline, 2)
        loader.step(pipeline.init())
        return loader

    with ThreadPoolExecutor(1) as thread:
        loader = thread.submit(start).result()
    with loader:
        assert rows(loader, pipeline, epochs=3) == list(range(40)) * 3
        assert loader.stats()["restarts"] == 0


def test_several_loaders_run_side_by_side_from_several_threads(executor):
    def run(factor):
        pipeline = numbers(lambda n: n * factor, count=400)
        with fl.Loader(pipeline, 1, executor) as loader:
            return rows(loader, pipeline)

    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(run, [1, 2, 3]))
    assert found == [list(range(0, 400 * factor, factor)) for factor in (1, 2, 3)]


def test_several_threads_may_share_one_loader(executor):
    pipeline = images(200)
    with fl.Loader(pipeline, 2, executor) as loader, ThreadPoolExecutor(3) as threads:
        assert list(threads.map(rows, [loader] * 3, [pipeline] * 3)) == [list(range(200))] * 3


def test_an_idle_loader_has_no_thread_and_its_workers_never_wake():
    def wakes():
        return [sum(worker.num_ctx_switches()) for worker in processes()]

    def still():
        before = wakes()
        time.sleep(0.5)
        return wakes() == before and all(w.status() == psutil.STATUS_SLEEPING for w in processes())

    threads = set(threading.enumerate())
    with fl.Loader(images(), 2, timeout=5) as loader:
        loader.step(images().init())
        assert set(threading.enumerate()) <= threads
        assert until(still)


def test_a_forked_child_does_not_disturb_the_loader_and_may_use_it(tmp_path):
    code = """
    import gc
    pipeline = fl.source(range(40)).map(image).batch(4)
    loader = fl.Loader(pipeline, 1)
    _, state = loader.step(pipeline.init())
    for act in "exit", "close", "drop", "step":
        if not os.fork():
            if act == "close":
                loader.close()
            elif act == "drop":
                del loader
                gc.collect()
            elif act == "step":
                print([int(batch[0, 0, 0]) for batch, _ in loader.iterate(state, steps=2)])
            sys.exit()
        assert os.wait()[1] == 0
        batch, state = loader.step(state)
        print(batch[0, 0, 0], loader.stats()["restarts"])
    """
    found = output_of(tmp_path, code, OPENBLAS_NUM_THREADS="1")
    assert found.splitlines() == ["4 0", "8 0", "12 0", "[16, 20]", "16 0"]
