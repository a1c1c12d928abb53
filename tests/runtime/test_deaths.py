"""A worker that dies is replaced, and the stream does not show it."""

import os
import subprocess
import sys
import threading

import pytest

import functional_loader as fl
from tests.runtime.accidents import die, first_time, image, until
from tests.runtime.support import images, is_gone, numbers, rows, templates, workers

WAYS = {
    "SIGKILL": "was killed by SIGKILL",
    "SIGSEGV": "was killed by SIGSEGV",
    "exit": "exited with status 7",
}


@pytest.mark.parametrize("how", WAYS)
def test_a_death_halfway_through_a_batch_changes_nothing(how, tmp_path, caplog):
    pipeline = numbers(lambda n: die(how) if n == 18 and first_time(tmp_path / "f") else image(n))
    with fl.Loader(pipeline, 2) as loader:
        assert rows(loader, pipeline) == list(range(40))
        assert loader.stats()["restarts"] == 1
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert f"{WAYS[how]} on record 18" in record.message


@pytest.mark.parametrize("how", WAYS)
def test_a_death_at_start_up_changes_nothing(how, tmp_path, caplog):
    pipeline = images()
    with fl.Loader(
        pipeline, 1, worker_init=lambda _: first_time(tmp_path / "f") and die(how)
    ) as it:
        assert rows(it, pipeline) == list(range(40))
    assert WAYS[how] in caplog.text


def test_a_template_killed_before_it_imports_anything_is_replaced():
    pipeline = images()
    with fl.Loader(pipeline, 2) as loader:
        [template] = templates()
        template.kill()
        assert rows(loader, pipeline) == list(range(40))


def test_idle_workers_may_be_killed_again_and_again(caplog):
    pipeline = images()
    with fl.Loader(pipeline, 1) as loader:
        for _ in range(6):
            assert rows(loader, pipeline) == list(range(40))
            [worker] = workers()
            worker.kill()
            until(lambda worker=worker: is_gone(worker))
    assert len(caplog.records) == 5
    assert "record" not in caplog.text


@pytest.mark.parametrize("how", WAYS)
def test_a_record_that_kills_three_workers_is_named_at_its_own_step(how, journal):
    tries = journal()
    pipeline = numbers(lambda n: (tries.note(n), die(how)) if n == 9 else n, count=16)
    with fl.Loader(pipeline, 2) as loader:
        steps = loader.iterate(pipeline.init(), epochs=1)
        _, (batch, state) = next(steps), next(steps)
        assert batch.tolist() == [4, 5, 6, 7]
        with pytest.raises(fl.WorkerError, match=f"{WAYS[how]} on record 9") as caught:
            next(steps)
        assert tries.read() == [9, 9, 9]
        assert loader.step(pipeline.skip(state, 1))[0].tolist() == [12, 13, 14, 15]
    assert ("in die" in str(caught.value)) == (how == "SIGSEGV")


def test_a_death_in_a_batched_read_is_traced_to_its_record():
    class Source:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return die("SIGKILL") if index == 6 else index

        def __getitems__(self, indices):
            return [self[index] for index in indices]

        def record_name(self, index):
            return f"{index}.jpg"

    pipeline = fl.source(Source()).batch(4)
    with fl.Loader(pipeline, 1) as loader, pytest.raises(fl.WorkerError, match=r"6 \(6.jpg\)"):
        rows(loader, pipeline)


def test_a_block_that_kills_three_workers_fails_the_steps_that_need_it():
    class Source:
        blocks = 4

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index

        def read_block(self, start, stop):
            return die("exit") if start == 4 else list(range(start, stop))

    pipeline = fl.source(Source()).batch(4)
    with fl.Loader(pipeline, 1) as loader:
        _, state = loader.step(pipeline.init())
        blamed = "block of 4 records that begins with record 4, which has now cost 3 .* them out"
        with pytest.raises(fl.WorkerError, match=blamed):
            loader.step(state)
    others = fl.source(Source())[[0, 1, 2, 3, 8, 9, 10, 11]].shuffle(blocks=2).batch(8)
    with fl.Loader(others, 1) as loader:
        assert sorted(loader.step(others.init())[0]) == [0, 1, 2, 3, 8, 9, 10, 11]
        assert loader.stats()["restarts"] == 0


def test_deaths_on_different_records_of_a_batch_are_not_held_against_it(tmp_path):
    pipeline = numbers(lambda n: die("exit") if first_time(tmp_path / str(n)) else n, count=4)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline) == [0, 1, 2, 3]
        assert loader.stats()["restarts"] == 4


def test_a_worker_that_always_dies_between_records_ends_in_an_error():
    def die_after_each_job(_):
        from functional_loader.runtime.server import Server

        Server._details = lambda *_: die("exit")

    pipeline = images(count=4)
    loader = fl.Loader(pipeline, 1, worker_init=die_after_each_job)
    with loader, pytest.raises(fl.WorkerError, match="status 7 between records"):
        rows(loader, pipeline)


@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_worker_that_can_never_start_shows_its_traceback(executor, kind):
    def connect(_):
        raise kind("no database")

    with fl.Loader(images(), 2, executor, worker_init=connect) as loader:
        for _ in range(2):
            with pytest.raises(fl.WorkerError, match=r"(?s)cannot start.*in connect.*no database"):
                loader.step(images().init())
        assert loader.stats()["restarts"] == 0


def test_a_worker_that_always_crashes_as_it_starts_shows_where():
    loader = fl.Loader(images(), 1, worker_init=lambda _: die("SIGSEGV"))
    with loader, pytest.raises(fl.WorkerError, match=r"(?s)cannot start.*SIGSEGV.*in die"):
        loader.step(images().init())


def test_a_module_that_workers_cannot_import_is_named(monkeypatch):
    module = type(sys)("only_in_the_trainer")
    exec("def same(n): return n", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    pipeline = numbers(module.same)
    with fl.Loader(pipeline, 1) as loader, pytest.raises(fl.WorkerError, match=module.__name__):
        loader.step(pipeline.init())


def test_worker_init_runs_in_replacements_too(tmp_path, journal):
    started = journal()
    pipeline = numbers(lambda n: die("exit") if first_time(tmp_path / "f") else n)
    with fl.Loader(pipeline, 1, worker_init=lambda info: started.note(info.id)) as loader:
        rows(loader, pipeline)
    assert started.read() == [0, 0]


@pytest.mark.parametrize("filtered", [False, True])
def test_a_stream_goes_on_when_its_readers_worker_dies(filtered, tmp_path, journal):
    opened = journal()

    def read(part):
        opened.note(part)
        for n in range(100 * part, 100 * part + 30):
            if n in (13, 221) and first_time(tmp_path / str(n)):
                die("SIGKILL")
            yield n

    pipeline = fl.stream(range(3), read, interleave=2, window=8).shuffle()
    pipeline = (pipeline.filter(lambda n: n % 3) if filtered else pipeline).map(image).batch(5)
    with fl.Loader(pipeline, 2) as loader:
        found = rows(loader, pipeline)
        assert loader.stats()["restarts"] == 2
    assert len(opened.read()) <= 3 + 2 * 3
    assert found == rows(pipeline, pipeline)


def test_a_stream_sample_that_always_kills_is_named():
    def read(part):
        yield from range(11)
        die("SIGKILL")

    pipeline = fl.stream(["a.bin"], read, window=4).batch(2)
    with fl.Loader(pipeline, 1) as loader, pytest.raises(fl.WorkerError, match=r"11 \(a.bin\)"):
        rows(loader, pipeline)


def test_a_death_in_a_window_changes_nothing(tmp_path):
    def keep(n):
        return die("SIGKILL") if n == 50 and first_time(tmp_path / "f") else n % 2

    pipeline = fl.source(range(100)).filter(keep, window=16).map(image).batch(5)
    with fl.Loader(pipeline, 2) as loader:
        assert rows(loader, pipeline) == list(range(1, 100, 2))
        assert loader.stats()["restarts"] == 1


def test_a_death_is_noticed_while_a_process_that_the_worker_started_holds_its_channel(tmp_path):
    def work(n):
        if first_time(tmp_path / "f"):
            held = [int(name) for name in os.listdir("/proc/self/fd")]
            held = [file for file in held if os.path.exists(f"/proc/self/fd/{file}")]
            threading.kept = subprocess.Popen(["sleep", "600"], pass_fds=held)
            die("SIGKILL")
        return n

    pipeline = numbers(work)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline) == list(range(40))
