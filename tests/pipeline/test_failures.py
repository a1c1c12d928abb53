"""Failures of user code: when they are raised, what they say, and which count as transient."""

import errno
import io
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import numpy as np
import pytest
import requests

import functional_loader as fl
from tests.pipeline.running import epoch, failing_on, first, flat, lists, numbers, take


@pytest.fixture
def urls():
    """A port that refuses connections, and one that never answers."""
    with socket.socket() as refusing, socket.create_server(("127.0.0.1", 0)) as silent:
        refusing.bind(("127.0.0.1", 0))
        yield [f"http://127.0.0.1:{each.getsockname()[1]}/" for each in (refusing, silent)]


def with_urllib(url):
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=0.05)


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, timeout=0.05)


def rewrapped(url):
    try:
        return with_urllib(url)
    except OSError:
        raise ValueError("no image") from None


@pytest.mark.parametrize("action", ["skip", "replace"])
@pytest.mark.parametrize("fetch", [with_urllib, with_requests, rewrapped])
def test_refusals_and_timeouts_of_http_clients_are_never_passed_over(fetch, action, urls):
    for url in urls:
        with pytest.raises(fl.SampleError, match="failed on record 0") as caught:
            first(fl.source([url, None]).map(lambda url: url and fetch(url)).on_error(action))
        assert "substitutes" not in str(caught.value)


def test_a_subprocess_that_times_out_is_not_passed_over():
    def convert(_):
        subprocess.run([sys.executable, "-c", "import time; time.sleep(9)"], timeout=0.01)

    with pytest.raises(fl.SampleError, match="TimeoutExpired"):
        first(numbers(2).map(convert).on_error("skip"))


def test_a_busy_server_is_raised_and_a_missing_page_is_skipped():
    def answer(status):
        def error(why):
            with urllib.error.HTTPError("url", status, why, {}, io.BytesIO()) as closed:
                return closed

        return error

    assert epoch(numbers(2).map(failing_on(0, error=answer(404))).on_error("skip")) == [1]
    with pytest.raises(fl.SampleError, match="503"):
        epoch(numbers(2).map(failing_on(0, error=answer(503))).on_error("skip"))


def test_a_bad_record_is_skipped_although_a_missing_file_was_handled_on_the_way():
    def decode(number):
        try:
            raise FileNotFoundError(errno.ENOENT, "no cached copy")
        except FileNotFoundError:
            return failing_on(0)(number)

    assert epoch(numbers(2).map(decode).on_error("skip")) == [1]


def test_control_codes_in_names_reach_neither_logs_nor_errors(caplog):
    class Source:
        __len__, __getitem__ = lambda _: 2, lambda _, index: index

        def record_name(self, index):
            return "a\x1b[2J\nb"

    def fail(number):
        raise ValueError("\x1b[2J")

    with pytest.raises(fl.SampleError) as caught:
        first(fl.source(Source()).map(fail).on_error("replace", limit=1))
    assert "record 0 (a\\x1b[2J\\nb)" in caplog.messages[0]
    assert "\x1b" not in "".join(caplog.messages) + str(caught.value)


def test_a_mistake_in_the_code_is_not_told_to_skip_records():
    with pytest.raises(fl.SampleError, match="AttributeError") as caught:
        first(numbers(3).map(lambda number: number.text))
    assert "on_error" not in str(caught.value).partition("Traceback")[0]
    with pytest.raises(fl.SampleError, match=r"If only a few.*on_error"):
        first(numbers(3).map(failing_on(0)))


SHAPES = {
    "map": lambda check: numbers(8).map(check, name="check"),
    "above a window": lambda check: numbers(8).map(check, name="check").filter(lambda _: True),
    "filter": lambda check: numbers(8).filter(lambda n: check(n) >= 0, name="check"),
    "flat_map": lambda check: numbers(8).flat_map(lambda n: [check(n)], name="check"),
    "stream": lambda check: fl.stream([8], lambda n: (check(i) for i in range(n)), name="check"),
    "part": lambda check: fl.mix({"a": SHAPES["filter"](check)}, {"a": 1}),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("error", [ValueError, StopIteration, SystemExit])
def test_a_failure_is_raised_at_its_own_step_with_its_record_stage_and_traceback(shape, error):
    pipeline = SHAPES[shape](failing_on(4, error=error)).batch(2)
    batches, state = take(pipeline, 2)
    assert lists(batches) == [[0, 1], [2, 3]]
    with pytest.raises(fl.SampleError, match=r"(?s)'check' failed on record 4.*, in check\n") as e:
        pipeline.step(state)
    assert (e.value.stage, e.value.record) == ("check", 4)
    assert error in (type(e.value.__cause__), type(e.value.__cause__.__cause__))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_state_can_be_used_again_once_the_fault_is_gone(shape):
    bad = {5}
    pipeline = SHAPES[shape](lambda n: failing_on(*bad)(n)).batch(2)
    _, state = take(pipeline, 2)
    with pytest.raises(fl.SampleError):
        pipeline.step(state)
    bad.clear()
    assert flat(take(pipeline, 2, state)[0]) == [4, 5, 6, 7]


@pytest.mark.parametrize("shape", ["flat_map", "stream"])
def test_a_failure_in_a_dropped_tail_does_not_shorten_the_epoch_in_silence(shape):
    with pytest.raises(fl.SampleError, match="record 4"):
        pipeline = SHAPES[shape](failing_on(4)).flat_map(lambda n: [n] * (4 if n == 4 else n < 4))
        epoch(pipeline.batch(4, "drop"))


@pytest.mark.parametrize(
    "finish", [lambda p: p.flat_map(list).batch(4), lambda p: p.pack(4).batch(2)]
)
def test_a_new_failure_before_a_resumed_place_is_raised_and_shifts_nothing(finish):
    def pipeline(*bad):
        return finish(numbers(20).map(failing_on(*bad, error=TimeoutError)).map(lambda n: [n] * 2))

    _, state = take(pipeline(), 2)
    with pytest.raises(fl.SampleError, match="record 0"):
        pipeline(0).step(state)


def test_failures_in_and_below_collate_name_the_batch():
    for pipeline in (numbers(4).batch(2, collate=int), numbers(4).batch(2).map(float)):
        with pytest.raises(fl.SampleError, match="the batch at position 0 of epoch 0: TypeError"):
            first(pipeline)


def test_ctrl_c_passes_through():
    with pytest.raises(KeyboardInterrupt):
        first(numbers(2).map(failing_on(0, error=KeyboardInterrupt)).on_error("skip"))


@pytest.mark.parametrize("action", ["skip", "replace"])
@pytest.mark.parametrize(
    "error",
    [MemoryError, TimeoutError, ConnectionError, ImportError, lambda why: OSError(errno.EIO, why)],
)
def test_a_failure_that_another_try_might_not_repeat_is_never_passed_over(action, error):
    with pytest.raises(fl.SampleError, match="no use for 1"):
        epoch(numbers(3).map(failing_on(1, error=error)).on_error(action))
    assert 1 not in epoch(numbers(3).map(failing_on(1, error=OSError)).on_error(action))


@pytest.mark.parametrize(
    "arrange", [lambda p: p, lambda p: p.shuffle(), lambda p: p.partition(1, 2)]
)
def test_a_streams_reader_cannot_be_skipped_since_the_rest_of_its_part_would_go(arrange):
    with pytest.raises(fl.SampleError, match="no use for 4"):
        take(arrange(SHAPES["stream"](failing_on(4))).on_error("skip"), 8)


def test_a_corrupt_block_fails_only_the_steps_that_need_it():
    class Corrupt:
        blocks = 2

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return self.read_block(index, index + 1)[0]

        def read_block(self, start, stop):
            if start // 2 == 1:
                raise fl.SourceError("data.bin is corrupt")
            return np.arange(start, stop)

    pipeline = fl.source(Corrupt())
    samples, state = take(pipeline, 2)
    assert samples == [0, 1]
    with pytest.raises(fl.SourceError, match=r"data\.bin"):
        pipeline.step(state)
    assert flat(epoch(pipeline.on_error("skip").batch(3))) == [0, 1, 4, 5]


@pytest.mark.parametrize("status", [408, 425, 429, 500, 507, 520, 529])
def test_no_status_that_a_read_would_retry_is_skipped(status):
    reply = requests.Response()
    reply.status_code = status
    of_botocore = RuntimeError("failed")
    of_botocore.response = {"ResponseMetadata": {"HTTPStatusCode": status}}
    for error in requests.HTTPError("failed", response=reply), of_botocore:

        def fetch(n, error=error):
            if n == 0:
                raise error

        with pytest.raises(fl.SampleError, match="failed"):
            first(numbers(2).map(fetch).on_error("skip"))
