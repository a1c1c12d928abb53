"""What a long run meets: failures that pass, files that change, and objects that resist copying."""

import errno
import io
import socket
import subprocess
import sys
import threading
import tracemalloc
import urllib.error
import urllib.request
from dataclasses import replace

import numpy as np
import pytest
import requests
from PIL import Image

import functional_loader as fl
from functional_loader import sources
from tests.pipeline.running import epoch, failing_on, first, flat, numbers, take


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


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("action", ["skip", "replace"])
def test_on_error_takes_the_errors_that_it_is_told_to(action, workers, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name)
    texts = fl.source(["a", "gone", "b", "c"]).map(lambda name: (tmp_path / name).read_text())
    with pytest.raises(fl.SampleError, match="FileNotFoundError"):
        epoch(texts.on_error(action, errors=[PermissionError]))
    pipeline = texts.on_error(action, errors=FileNotFoundError).batch(4)
    with fl.Loader(pipeline, workers) as loader:
        batch, _ = loader.step(pipeline.init())
    assert (set(batch), len(batch)) == ({"a", "b", "c"}, 3 if action == "skip" else 4)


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
        first(arrange(forbidden))
    assert tried == [0]


def test_an_outage_that_a_reader_has_given_up_on_is_not_met_again_for_a_record():
    class Remote:
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return self.__getitems__([index])

        def __getitems__(self, indices):
            tried.append(indices)
            raise fl.SourceError("no answer") from TimeoutError()

    tried = []
    with pytest.raises(fl.SourceError, match="no answer"):
        first(fl.source(Remote()).batch(4))
    assert len(tried) == 1


@pytest.mark.parametrize("listed", [False, True])
def test_a_stream_notices_a_file_of_another_size_at_a_resume(listed, tmp_path):
    def pipeline(lines):
        (path := tmp_path / "rows.jsonl").write_text("".join(f"{n}\n" for n in lines))
        return fl.stream([path] if listed else tmp_path, sources.read_json_lines, window=2)

    _, state = take(pipeline(range(9)), 3)
    with pytest.raises(fl.StateMismatch, match=r"another size.*adopt"):
        pipeline(range(1, 9)).step(state)
    with pytest.warns(UserWarning, match="adopt is not exact"):
        assert (shorter := pipeline(range(6))).step(shorter.adopt(state))[0] == 3
    released = replace(state, carry=tuple(entry for entry in state.carry if entry[0] != "~files"))
    assert pipeline(range(9)).step(released) == pipeline(range(9)).step(state)


@pytest.mark.parametrize("finish", [lambda p: p, lambda p: p.filter(lambda _: True)])
def test_an_adopted_stream_state_gives_one_batch_whatever_was_stepped_before(finish):
    def pipeline(window):
        return finish(fl.stream([99], range, window=window)).batch(2)

    with pytest.warns(UserWarning, match="adopt is not exact"):
        adopted = pipeline(4).adopt(take(pipeline(8), 4)[1])
    used = pipeline(4)
    state = used.init()
    for _ in range(3):
        _, state = used.step(state)
    assert used.step(adopted)[0].tolist() == pipeline(4).step(adopted)[0].tolist() == [8, 9]


@pytest.mark.parametrize(
    "arrange",
    [
        lambda p: p.on_error("replace"),
        lambda p: fl.concat([p[:20].on_error("replace"), p[20:].on_error("replace")]),
        lambda p: fl.concat([p[:20], p[20:]]).on_error("replace"),
    ],
)
def test_a_substitute_never_has_the_weight_0(arrange):
    weights = np.isin(np.arange(40), [3, 4, 25, 26]).astype(float)
    samples = epoch(arrange(numbers(40).map(failing_on(3, 25))).sample(weights, 200))
    assert (len(samples), set(samples)) == (200, {4, 26})


def test_pack_refuses_a_tuple_of_sequences_and_its_advice_works():
    pairs = fl.source([([1, 2, 3], [4, 5, 6])])
    with pytest.raises(fl.SampleError, match="tuple of 2 sequences"):
        first(pairs.pack(3))
    named = pairs.map(lambda pair: {"tokens": pair[0], "labels": pair[1]})
    assert first(named.pack(3))["labels"].tolist() == [4, 5, 6]
    assert first(fl.source([(1, 2, 3)]).pack(3))["tokens"].tolist() == [1, 2, 3]


class Decoder:
    def __init__(self):
        self.handle = memoryview(b"a pointer")

    def __reduce_ex__(self, protocol):
        raise SystemExit("a crash")


class Annotation:
    def __init__(self):
        self.boxes = [np.zeros(4)]


def test_only_what_is_safe_to_copy_is_copied():
    def edit(sample):
        sample["annotation"].boxes[0] += 1
        sample["loaded"].putpixel((0, 0), 9)
        return sample

    Image.new("L", (2, 2)).save(file := io.BytesIO(), "PNG")
    others = {"decoder": Decoder(), "lazy": Image.open(file), "lock": threading.Lock()}
    record = {**others, "annotation": Annotation(), "loaded": Image.new("L", (2, 2))}
    found = first(fl.source([record]).map(edit))
    assert all(found[name] is value for name, value in others.items())
    assert record["lazy"].tile
    assert (record["annotation"].boxes[0][0], record["loaded"].getpixel((0, 0))) == (0, 0)
    assert (found["annotation"].boxes[0][0], found["loaded"].getpixel((0, 0))) == (1, 9)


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


def test_a_loop_that_can_yield_nothing_warns_and_its_advice_works():
    _, state = take(numbers(10).batch(2), 4)
    larger = numbers(10).batch(5, "drop")
    with pytest.warns(UserWarning, match=r"yields nothing.*epochs=total - state.epoch"):
        assert list(larger.iterate(state, epochs=1)) == []
    assert [after.epoch for _, after in larger.iterate(state, epochs=2 - state.epoch)] == [1, 2]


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


def test_a_null_in_a_list_is_named():
    with pytest.raises(fl.SampleError, match=r"a null \(None\) in it in record 1"):
        first(fl.source([[1, 2], [1, None]]).batch(2))
