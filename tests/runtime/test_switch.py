"""`Loader.switch` and new weights: the same workers go on, and compute nothing twice."""

import os
import signal
from collections import Counter
from functools import partial
from itertools import count

import numpy as np
import pytest

import functional_loader as fl
from tests.laws.compare import through_json

EXECUTORS = [{"workers": 0}, {"workers": 2, "executor": "thread"}, {"workers": 2}]
NUMBERS = list(range(20_000))


def note(log, number):
    with open(log, "a") as file:
        file.write(f"{number}\n")


def tokenize(log, number):
    note(log, number)
    return np.arange(number % 23 + 1) + 100 * (number + 1)


def read(log, first):
    for number in count(first):
        note(log, number)
        yield number


def most_often(log):
    return max(Counter(log.read_text().split()).values())


def same(batch, other):
    return all((batch[name] == other[name]).all() for name in other)


@pytest.mark.parametrize("options", EXECUTORS)
@pytest.mark.parametrize("source", ["index", "stream", "mix"])
def test_a_ramp_tokenises_no_document_twice(tmp_path, source, options):
    def rows(length, size, log=tmp_path / "log"):
        samples = fl.source(NUMBERS)
        if source == "stream":
            samples = fl.stream([0, 10**6, 2 * 10**6, 3 * 10**6], partial(read, f"{log}.read"))
        if source == "mix":
            samples = fl.mix({"a": samples[:9000], "b": samples[9000:]}, {"a": 1, "b": 2})
        documents = samples.shuffle(lanes=4).map(lambda number: tokenize(log, number))
        return documents.pack(length, split=True, window=40).batch(size)

    # The inline steps come first. They seed the global generators for a moment, and a worker
    # thread that saw those move would do its job again.
    inline = partial(rows, log=tmp_path / "inline")
    state = after = inline(32, 4).init()
    expected = {}
    for sizes in (32, 4), (32, 8), (48, 8), (24, 4), (64, 12):
        start = inline(*sizes).adopt(through_json(after))
        expected[sizes] = list(inline(*sizes).iterate(start, steps=7))
        _, after = expected[sizes][-1]
    with fl.Loader(rows(32, 4), **options) as loader:
        for sizes, steps in expected.items():
            state = loader.switch(rows(*sizes), state)
            for reference, after in steps:
                batch, state = loader.step(state)
                assert same(batch, reference) and state == after
        assert loader.stats()["restarts"] == 0
    assert most_often(tmp_path / "log") == 1
    assert source != "stream" or most_often(tmp_path / "log.read") == 1


@pytest.mark.parametrize("too_long", ["skip", "truncate"])
def test_longer_rows_get_what_the_shorter_ones_left_out(tmp_path, too_long):
    documents = fl.source(NUMBERS).map(partial(tokenize, tmp_path / "log"))
    short, long = (documents.pack(n, too_long=too_long, window=60).batch(2) for n in (12, 24))
    with fl.Loader(short, workers=0) as loader:
        state = loader.switch(long, loader.step(short.init())[1])
        batches = [batch for batch, _ in loader.iterate(state, steps=9)]
    assert most_often(tmp_path / "log") == 1
    assert all(map(same, batches, (batch for batch, _ in long.iterate(state, steps=9))))


def test_a_mix_with_other_weights_keeps_its_open_window(tmp_path):
    documents = fl.source(NUMBERS).map(partial(tokenize, tmp_path / "log"))

    def rows(weight):
        parts = {"a": documents[:9000], "b": documents[9000:]}
        return fl.mix(parts, {"a": 1, "b": weight}).pack(32, window=60).batch(2)

    with fl.Loader(rows(1), workers=0) as loader:
        _, state = loader.step(rows(1).init())
        loader.step(loader.switch(rows(3), state))
    assert most_often(tmp_path / "log") == 1


def with_pid(number):
    return np.array([number, os.getpid()])


def test_a_new_list_at_every_step_needs_no_new_worker_and_a_replacement_gets_it():
    prompts = fl.source(NUMBERS).shuffle().map(with_pid).repeat_each(2).batch(8, "wrap")
    state, rng, pids = prompts.init(), np.random.default_rng(0), set()
    with fl.Loader(prompts, workers=2) as loader:
        for step in range(30):
            pool = prompts.exclude(rng.random(20_000) < 0.99, skip=step % 5 > 0)
            loader.switch(pool)
            expected, after = pool.step(state)
            batch, state = loader.step(state)
            assert (batch[:, 0] == expected[:, 0]).all() and state == after
            pids.update(batch[:, 1].tolist())
            if step == 20:
                assert len(pids) <= 2
                os.kill(batch[0, 1], signal.SIGKILL)
        assert len(pids) <= 3


@pytest.mark.parametrize("options", EXECUTORS)
def test_windows_of_another_function_are_not_kept(options):
    def multiples(of):
        return fl.source(NUMBERS).map(lambda n: n * of).filter(lambda n: True).batch(2)

    with fl.Loader(multiples(2), **options) as loader:
        _, state = loader.step(multiples(2).init())
        loader.switch(multiples(3))
        assert loader.step(state)[0].tolist() == [6, 9]


def test_a_partitions_windows_of_another_function_are_not_kept():
    def multiples(of):
        mixed = fl.mix({"a": fl.source(NUMBERS)}, {"a": 1})
        return mixed.map(lambda n: n * of).partition(0, 2).batch(2)

    with fl.Loader(multiples(2), workers=0) as loader:
        _, state = loader.step(multiples(2).init())
        loader.switch(multiples(3))
        assert loader.step(state)[0].tolist() == [12, 18]


def test_a_lambda_whose_global_variable_has_changed_is_sent_again():
    script = {"fl": fl, "NUMBERS": NUMBERS, "__name__": "__main__", "factor": 2}
    code = compile("fl.source(NUMBERS).map(lambda n: n * factor).filter(bool).batch(2)", "", "eval")
    first = eval(code, script)
    with fl.Loader(first, workers=1) as loader:
        _, state = loader.step(first.init())
        script["factor"] = 3
        loader.switch(eval(code, script))
        assert loader.step(state)[0].tolist() == [9, 12]


def test_a_class_that_comes_with_a_switch_returns_as_itself():
    class Late(int):
        pass

    plain = fl.source(NUMBERS).map(int)
    with fl.Loader(plain, workers=1) as loader:
        loader.switch(plain.map(Late))
        assert type(loader.step(plain.init())[0]) is Late


def test_much_new_data_gets_new_workers_which_share_it():
    small, large = (fl.source(np.arange(n)).map(with_pid) for n in (4, 3 * 10**6))
    with fl.Loader(small, workers=1) as loader:
        before, _ = loader.step(small.init())
        loader.switch(large)
        after, _ = loader.step(large.skip(large.init(), 10**6))
    assert after[0] == 10**6 and after[1] != before[1]


def test_automatic_workers_start_when_a_switch_brings_user_code():
    bare = fl.source(np.arange(4))
    with fl.Loader(bare, executor="thread") as loader:
        assert loader.stats()["workers"] == 0
        loader.switch(bare.map(int))
        assert loader.step(bare.init())[0] == 0 and loader.stats()["workers"] > 0


def test_after_a_refused_switch_the_loader_goes_on():
    pipeline = fl.source(NUMBERS).map(int).batch(2)
    with fl.Loader(pipeline, workers=1) as loader:
        _, state = loader.step(pipeline.init())
        with pytest.raises(fl.StateMismatch, match="cannot be exact"):
            loader.switch(fl.source(NUMBERS).shuffle().map(int).batch(2), state)
        with pytest.raises(fl.PipelineError, match="cannot be sent"):
            loader.switch(pipeline.map(partial(next, (n for n in NUMBERS))))
        assert loader.step(state)[0].tolist() == [2, 3]


@pytest.mark.parametrize("options", EXECUTORS[1:])
@pytest.mark.parametrize("packs", [False, True])
def test_new_weights_make_no_stream_read_anything_again(tmp_path, packs, options):
    def mixed(log):
        parts = {"a": [0], "b": [10**6]}
        streams = {
            name: fl.stream(own, partial(read, log), window=16) for name, own in parts.items()
        }
        samples = fl.mix(streams, {"a": 1, "b": 1}).map(lambda n: {"tokens": np.full(n % 9 + 1, n)})
        return (samples.pack(4, split=True, window=64) if packs else samples.map(len)).batch(8)

    inline, rng = mixed(tmp_path / "inline"), np.random.default_rng(0)
    state = inline.init()
    with fl.Loader(mixed(tmp_path / "log"), **options) as loader:
        for interval in rng.integers(1, 15, 15).tolist():
            state = loader.reweigh(state, {"a": rng.random() ** 3, "b": rng.random() ** 3})
            for expected, after in inline.iterate(state, steps=interval):
                batch, state = loader.step(state)
                assert state == after and (not packs or same(batch, expected))
    assert most_often(tmp_path / "log") == 1


def test_workers_with_a_worker_init_stay_for_a_switch_that_brings_no_function():
    pipeline = fl.source(range(8)).map(lambda _: os.getpid())
    with fl.Loader(pipeline.batch(2), 1, worker_init=lambda _: None) as loader:
        before, state = loader.step(pipeline.batch(2).init())
        state = loader.switch(pipeline.batch(3), state)
        assert loader.step(state)[0][0] == before[0]
