"""A worker has the trainer's surroundings, and takes no more of the machine than its core."""

import logging
import os
import sys
import threading

import numpy as np

import functional_loader as fl
from tests.runtime.accidents import die, first_time, until
from tests.runtime.support import numbers, output_of, rows


def in_a_worker(fn, **options):
    pipeline = fl.source([0]).map(lambda _: fn())
    with fl.Loader(pipeline, 1, prefetch=0, **options) as loader:
        return loader.step(pipeline.init())[0]


def test_a_worker_and_its_replacement_have_the_trainers_surroundings(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "on_the_path.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA_ROOT", "über")

    def look(n):
        if n and first_time(tmp_path / "f"):
            die("exit")
        return __import__("on_the_path").VALUE, os.getcwd(), os.environ["DATA_ROOT"], sys.argv

    pipeline = fl.source(range(2)).map(look)
    with fl.Loader(pipeline, 1) as loader:
        monkeypatch.chdir(tmp_path / "lib")
        monkeypatch.delenv("DATA_ROOT")
        found = [sample for sample, _ in loader.iterate(pipeline.init(), epochs=1)]
    assert found == [(7, str(tmp_path), "über", sys.argv)] * 2


def test_workers_stay_off_the_accelerators_and_have_one_thread(monkeypatch):
    for name in "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
        monkeypatch.setenv(name, "2")

    def look():
        np.ones((500, 500)) @ np.ones((500, 500))
        names = "CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "OMP_NUM_THREADS"
        return [*map(os.environ.get, names), len(os.listdir("/proc/self/task"))]

    assert in_a_worker(look) == ["", "cpu", "1", 1]
    asked = {"CUDA_VISIBLE_DEVICES": "3", "JAX_PLATFORMS": None, "OMP_NUM_THREADS": "4"}
    assert in_a_worker(look, worker_env=asked)[:3] == ["3", None, "4"]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "2"


def test_log_records_reach_the_trainers_handlers_at_its_levels(caplog):
    caplog.set_level(logging.ERROR, "quiet")
    caplog.set_level(logging.DEBUG, "chatty")

    def talk():
        logging.getLogger("quiet.below").warning("hidden")
        logging.getLogger("other").info("hidden")
        logging.getLogger("chatty").debug("%d%% %s", 5, "done", extra={"lock": threading.Lock()})
        try:
            raise KeyError("why")
        except KeyError:
            logging.getLogger("quiet").exception("failed")
        return os.getpid(), logging.getLogger("quiet.below").getEffectiveLevel()

    pid, level = in_a_worker(talk)
    assert (caplog.messages, level) == (["5% done", "failed"], logging.ERROR)
    assert {(record.process, record.funcName) for record in caplog.records} == {(pid, "talk")}
    assert "KeyError: 'why'" in caplog.text


def test_a_flood_of_log_records_loses_none_and_blocks_nobody(caplog):
    pipeline = numbers(lambda n: logging.warning("%d %s", n, "x" * 20_000) or n, count=400)
    with fl.Loader(pipeline, 2) as loader:
        assert rows(loader, pipeline) == list(range(400))
    assert sorted(int(message.split()[0]) for message in caplog.messages) == list(range(400))
    caplog.clear()


def test_user_code_may_print_and_start_processes(tmp_path):
    code = """
    import multiprocessing, subprocess

    def work(n):
        print("out")
        subprocess.run(["echo", "child"], check=True)
        sleeper = subprocess.Popen(["sleep", "600"])
        sleeper.terminate()
        found = [sleeper.wait(), len(sys.stdin.read())]
        for method in "fork", "spawn":
            with multiprocessing.get_context(method).Pool(1) as pool:
                found += pool.map(abs, [-3])
        return found

    pipeline = fl.source([0]).map(work)
    with fl.Loader(pipeline, 1, prefetch=0) as loader:
        print(loader.step(pipeline.init())[0])
    """
    assert output_of(tmp_path, code) == "out\nchild\n[-15, 0, 3, 3]"


def test_worker_init_is_told_who_it_is(executor, journal):
    told = journal()
    pipeline = numbers(abs).shard(1, 2)

    def init(info):
        told.note(f"1{info.id}{info.count}{info.shard.index}{info.shard.count}")

    with fl.Loader(pipeline, 3, executor, worker_init=init):
        until(lambda: len(told.read()) == 3)
    assert sorted(told.read()) == [10312, 11312, 12312]
