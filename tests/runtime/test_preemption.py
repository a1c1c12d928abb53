import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import functional_loader as fl
from tests.runtime.support import images, rows


def handlers():
    return {number: signal.getsignal(number) for number in signal.Signals}


@pytest.mark.parametrize(
    ("signals", "expected"),
    [
        (None, {signal.SIGTERM, signal.SIGUSR1}),
        ([signal.SIGHUP, signal.SIGHUP], {signal.SIGHUP}),
        (signal.SIGINT, {signal.SIGINT}),
    ],
)
def test_it_handles_just_its_signals_and_restores_the_earlier_handlers(signals, expected):
    before = handlers()
    for number in expected:
        with pytest.raises(KeyError), fl.Preemption(signals=signals) as stop:
            assert {n for n, handler in handlers().items() if handler != before[n]} == expected
            assert not stop.requested
            signal.raise_signal(number)
            assert stop.requested
            raise KeyError
        assert handlers() == before


def test_an_inner_one_gives_the_signal_back_to_the_outer():
    with fl.Preemption() as outer:
        with fl.Preemption() as inner:
            pass
        signal.raise_signal(signal.SIGTERM)
    assert (outer.requested, inner.requested) == (True, False)


@pytest.mark.parametrize("bad", [signal.SIGKILL, "SIGHUP", 1000])
def test_a_signal_that_cannot_be_handled_is_refused_and_changes_nothing(bad):
    before = handlers()
    with pytest.raises(fl.LoaderError, match="cannot handle"), fl.Preemption([signal.SIGTERM, bad]):
        pass
    assert handlers() == before


def test_it_is_refused_outside_the_main_thread():
    with ThreadPoolExecutor(1) as thread, pytest.raises(fl.LoaderError, match="main thread"):
        thread.submit(fl.Preemption().__enter__).result()


def test_a_loader_installs_no_handler_and_leaves_no_signal_blocked():
    before = handlers(), signal.pthread_sigmask(signal.SIG_BLOCK, ())
    with fl.Loader(images(), 1) as loader:
        rows(loader, images())
        assert (handlers(), signal.pthread_sigmask(signal.SIG_BLOCK, ())) == before
