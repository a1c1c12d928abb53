"""A failure reaches the step that it belongs to, and only that one."""

import sys
import threading

import pytest

import functional_loader as fl
from tests.runtime.accidents import die, first_time, until
from tests.runtime.support import numbers, rows


def outcomes(loader, pipeline, steps):
    found = []
    for step in range(steps):
        try:
            found.append(loader.step(pipeline.skip(pipeline.init(), step))[0])
        except fl.LoaderError as error:
            found.append(error)
    assert loader.stats()["restarts"] == 0
    return found


def test_every_kind_of_exception_is_a_sample_error_with_its_traceback(executor):
    class NeedsTwo(Exception):
        def __init__(self, first, second):
            super().__init__(first)

    class Halt(BaseException):
        pass

    def explode(n):
        raise [
            ValueError("plain"),
            StopIteration(),
            SystemExit(3),
            KeyError(threading.Lock()),
            NeedsTwo(1, 2),
            KeyboardInterrupt(),
            Halt(),
        ][n]

    pipeline = numbers(explode, count=7, size=1)
    with fl.Loader(pipeline, 1, executor) as loader:
        errors = outcomes(loader, pipeline, 7)
    names = "ValueError StopIteration SystemExit KeyError NeedsTwo KeyboardInterrupt Halt"
    for n, (error, name) in enumerate(zip(errors, names.split(), strict=True)):
        assert type(error) is fl.SampleError
        assert all(text in str(error) for text in (f"record {n}", name, "in explode"))
        assert n > 4 or (error.record, error.stage) == (n, "work")
    assert repr(errors[0].__cause__) == "ValueError('plain')"


def test_what_cannot_travel_back_is_a_sample_error_and_costs_no_worker(journal):
    started = journal()

    def only_here():
        module = sys.modules["only_here"] = type(sys)("only_here")
        exec("class Thing(Exception): pass", vars(module))
        return module.Thing("from afar")

    def work(n):
        if n == 2:
            raise only_here()
        if n == 3:
            raise fl.SourceError("corrupt", threading.Lock())
        return [threading.Lock, only_here, None, None, str][n]()

    pipeline = numbers(work, count=5, size=1)
    with fl.Loader(pipeline, 1, worker_init=lambda _: started.note(0)) as loader:
        *errors, last = outcomes(loader, pipeline, 5)
    texts = "cannot be sent back.*lock", "cannot be unpickled", "record 2.*from afar", "corrupt"
    for error, text in zip(errors, texts, strict=True):
        with pytest.raises(fl.SampleError, match=text):
            raise error
    assert (last, started.read()) == ([""], [0])


def test_a_window_that_cannot_be_pickled_is_a_sample_error():
    pipeline = fl.source(range(8)).map(lambda _: threading.Lock()).filter(bool).map(bool).batch(2)
    with fl.Loader(pipeline, 1) as loader, pytest.raises(fl.SampleError, match="lock"):
        loader.step(pipeline.init())


@pytest.mark.parametrize("windowed", [False, True])
def test_the_state_stays_usable_and_a_retry_is_real(executor, windowed, tmp_path):
    def flaky(n):
        if n == 21 and not (tmp_path / "mended").exists():
            raise ConnectionError("the server is away")
        return n

    pipeline = fl.source(range(40)).map(flaky)
    pipeline = (pipeline.filter(lambda _: True, window=8) if windowed else pipeline).batch(4)
    with fl.Loader(pipeline, 2, executor) as loader:
        state = pipeline.init()
        for _ in range(5):
            _, state = loader.step(state)
        for _ in range(2):
            with pytest.raises(fl.SampleError, match="record 21"):
                loader.step(state)
        (tmp_path / "mended").touch()
        assert loader.step(state)[0].tolist() == [20, 21, 22, 23]


@pytest.mark.parametrize("fault", ["error", "death"])
def test_a_failure_that_nobody_asks_for_is_never_raised(fault, journal):
    tries = journal()

    def work(n):
        if n == 9:
            tries.note(n)
            return die("exit") if fault == "death" else 1 / 0
        return n

    pipeline = numbers(work)
    with fl.Loader(pipeline, 1, prefetch=4) as loader:
        while len(tries.read()) < (4 if fault == "death" else 2):
            _, state = loader.step(pipeline.init())
            assert loader.step(state)[0].tolist() == [4, 5, 6, 7]
            until(tries.read)


def test_a_bad_state_is_a_state_error_and_the_loader_goes_on(executor, journal):
    pipeline, started = numbers(abs), journal()
    with fl.Loader(pipeline, 1, executor, worker_init=lambda _: started.note(0)) as loader:
        _, state = loader.step(pipeline.init())
        with pytest.raises(fl.StateMismatch):
            loader.step(numbers(abs, count=41).init())
        with pytest.raises(fl.StateError, match="not a dict"):
            loader.step(state.to_dict())
        with pytest.raises(fl.StateError, match="not a NoneType"):
            loader.step(None)
        assert loader.step(state)[0].tolist() == [4, 5, 6, 7]
    assert started.read() == [0]


def test_a_record_whose_name_fails_is_still_reported(tmp_path):
    class Nameless:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return die("exit") if first_time(tmp_path / "f") else index

        def record_name(self, index):
            raise KeyError(index)

    pipeline = fl.source(Nameless()).batch(4)
    with fl.Loader(pipeline, 1) as loader:
        assert rows(loader, pipeline) == [0, 1, 2, 3]
