"""Windows of data-dependent stages: what they read, keep and report."""

import errno
import tracemalloc

import pytest

import functional_loader as fl
from tests.pipeline.running import epoch, failing_on, first, flat, numbers, take


def test_a_passing_failure_in_an_open_window_is_not_taken_for_an_edit():
    failing = set()

    def read(number):
        if number in failing:
            raise ConnectionError
        return number

    def pipeline():
        return numbers(20).map(read).filter(bool).batch(2)

    _, state = take(pipeline(), 2)
    failing.add(15)
    with pytest.raises(fl.SampleError, match="ConnectionError"):
        take(pipeline(), 8, state)


def test_passing_over_empty_windows_again_keeps_the_counts():
    pipeline = numbers(64).filter(lambda n: n < 4 or n > 40, window=4).batch(3)
    _, state = take(pipeline, 1)
    pipeline.step(state)
    stored = state.to_dict()
    stored["carry"]["~offset"][3] += 1000
    _, after = pipeline.step(fl.State.from_dict(stored))
    assert pipeline.progress(after)[""].samples == 1006


@pytest.mark.parametrize("error", [TimeoutError, fl.WorkerError])
def test_a_passing_failure_in_the_look_ahead_gives_no_other_state(error):
    def pipeline(*bad):
        return numbers(4).map(failing_on(*bad, error=error)).filter(lambda n: n < 2, window=2)

    assert take(pipeline().batch(2), 1)[1].epoch == 1
    with pytest.raises(fl.SampleError, match="no use for 3"):
        first(pipeline(3).batch(2))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda fail: numbers(999).map(fail).filter(bool),
        lambda fail: numbers(999).filter(fail),
        lambda fail: numbers(999).map(fail).on_error("skip").pack(4),
        lambda fail: numbers(999).map(fail).pack(999, lengths=[1] * 999),
        lambda fail: fl.stream(range(999), fail, interleave=9).on_error("skip"),
    ],
)
def test_a_window_ends_at_the_first_failure_that_nothing_can_skip(arrange):
    def forbidden(number):
        tried.append(number)
        raise PermissionError(errno.EACCES, "403")

    tried = []
    with pytest.raises(fl.SampleError, match="403"):
        arrange(forbidden).step(fl.State(0))
    assert tried == [0]


@pytest.mark.slow
@pytest.mark.parametrize("remainder", ["keep", "drop"])
def test_a_rare_filter_keeps_nothing_of_the_windows_that_gave_nothing(remainder):
    def is_rare(number):
        calls[0] += 1
        return number % 1000 == 0

    calls, pipeline = [0], numbers(6000).filter(is_rare, window=2).batch(3, remainder)
    pipeline.init()
    tracemalloc.start()
    try:
        assert flat(epoch(pipeline)) == list(range(0, 6000, 1000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert calls == [6000]
    assert peak < 1_000_000
