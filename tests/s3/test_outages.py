"""A bad network costs time, never a wrong byte. The `pauses` fixture takes the time away too."""

import email.utils
import os
import pickle
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import tensorstore as ts

import functional_loader as fl
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import Files, TensorStore, Tokens
from functional_loader.storage import io_threads, retry
from tests.sources.block_formats import EVERY_FORMAT
from tests.sources.formats import plain
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import is_skippable, write

DATA = np.random.default_rng(0).bytes(2**20)
SETTING = "FUNCTIONAL_LOADER_OUTAGE_SECONDS"


@pytest.fixture
def server(tmp_path, monkeypatch):
    write(tmp_path / "bucket/a.bin", DATA)
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server


@pytest.fixture(params=["http", "s3"])
def root(request, server):
    return f"{server.url}/bucket" if request.param == "http" else "s3://bucket"


def tokens(root, **options):
    return Tokens(f"{root}/a.bin", 1024, "u1", **options)


@pytest.mark.parametrize("status", [206, 200])
@pytest.mark.parametrize("fault", ["cut", "short", "drop"])
def test_a_broken_reply_is_neither_used_nor_cached(server, root, tmp_path, fault, status):
    server.range_status = status
    source = tokens(root, cache=tmp_path / "cache")
    server.faults = [fault] * 4
    assert bytes(source[50]) == DATA[51200:52224]
    server.faults = [404] * 9
    assert bytes(source[50]) == DATA[51200:52224]
    assert {wanted for _, _, wanted in server.requests[-4:]} == {"bytes=51200-52223"}


@pytest.mark.parametrize("fault", ["short", "shifted"])
def test_a_server_that_keeps_sending_other_bytes_is_refused_soon(server, root, fault, pauses):
    source = tokens(root)
    server.faults = [fault] * 100
    with pytest.raises(SourceError, match="the server sent") as caught:
        source[50]
    assert not is_skippable(caught.value) and sum(pauses) < 2


@pytest.mark.parametrize("tags", [True, False])
def test_bytes_of_a_new_version_are_neither_used_nor_cached(server, root, tmp_path, tags):
    server.tags, path = tags, tmp_path / "bucket/a.bin"
    os.utime(path, (1000, 1000))
    source = tokens(root, cache=tmp_path / "cache")
    write(path, DATA[::-1])
    with pytest.raises(SourceError, match="has changed") as caught:
        source[50]
    assert not is_skippable(caught.value)
    os.utime(write(path, DATA), (1000, 1000))
    assert bytes(source[50]) == DATA[51200:52224]


@pytest.mark.parametrize("make", EVERY_FORMAT)
def test_every_reader_outlasts_minutes_of_faults(server, root, tmp_path, make, pauses):
    example = make(tmp_path / "bucket")
    server.faults = [503] * 20
    source = example.open([f"{root}/{name}" for name in example.names])
    server.faults, pauses[:] = [500, "drop", 429, "cut"] * 10, []
    assert plain([source[4]]) == example.records[4:]
    assert sum(pauses) > 150


def test_a_server_that_restarts_is_waited_for_with_a_warning(tmp_path, monkeypatch, caplog):
    write(tmp_path / "a.bin", DATA)
    with serve(tmp_path) as server:
        source = tokens(server.url)
    waited, restarted = [], serve(tmp_path, server.server_port)

    def pause(seconds):
        waited.append(seconds)
        if sum(waited) > 200 >= sum(waited[:-1]):
            restarted.__enter__()

    monkeypatch.setattr(io_threads, "pause", pause)
    assert bytes(source[1]) == DATA[1024:2048]
    restarted.__exit__(None, None, None)
    assert "a.bin: no connection could be made. Trying again for up to" in caplog.text


@pytest.mark.parametrize(("setting", "seconds"), [("", 600), ("1000", 1000), ("0", 0)])
def test_the_wait_ends_when_the_setting_says(server, root, monkeypatch, pauses, setting, seconds):
    source = tokens(root)
    monkeypatch.setenv(SETTING, setting)
    server.faults = [503] * 1000
    with pytest.raises(SourceError, match=f"503.*set {SETTING}") as caught:
        source[1]
    assert 0.9 * seconds <= sum(pauses) <= seconds
    assert not is_skippable(caught.value)


@pytest.mark.parametrize("setting", ["10m", "-1", "nan"])
def test_a_bad_setting_is_refused(server, monkeypatch, setting):
    monkeypatch.setenv(SETTING, setting)
    with pytest.raises(PipelineError, match=SETTING):
        tokens(server.url)


def test_retry_after_is_obeyed(server, pauses):
    source = tokens(f"{server.url}/bucket")
    for value in (120, email.utils.formatdate(time.time() + 500, usegmt=True), "soon"):
        server.faults, server.headers = [429], {"Retry-After": value}
        source[1]
    assert 120 <= pauses[0] < 121 and 300 < pauses[1] < 501 and pauses[2] < 1
    server.faults, server.headers = [503], {"Retry-After": 3600}
    with pytest.raises(SourceError, match="a wait of 3600 seconds"):
        source[1]


@pytest.mark.parametrize("faults", [[503] * 9, [None, "cut"], [None, "drop", None, 500]])
def test_a_listing_is_retried_and_whole(server, tmp_path, faults):
    names = [write(tmp_path / f"bucket/d/{number}", b"x").name for number in range(7)]
    server.faults, server.page = list(faults), 2
    source = Files("s3://bucket/d/")
    assert [source.record_name(index) for index in range(len(source))] == names


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_wrong_url_or_key_fails_at_once(server, root, status, pauses):
    source = tokens(root)
    server.faults = [status]
    with pytest.raises(SourceError, match=str(status)):
        source[1]
    assert pauses == []


@pytest.mark.parametrize("reader", [Files, TensorStore])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_server_that_has_never_answered_is_not_waited_for(
    tmp_path, monkeypatch, pauses, scheme, reader
):
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        monkeypatch.setenv("AWS_REGION", "us-east-1")
    with pytest.raises(SourceError, match="no connection could be made"):
        reader(f"{server.url}/a" if scheme == "http" else "s3://bucket/a")
    assert sum(pauses) < 2


def test_a_new_worker_waits_for_a_server_that_its_parent_has_listed(tmp_path, pauses):
    write(tmp_path / "a", b"")
    with serve(tmp_path) as server:
        shipped = pickle.dumps(Files(f"{server.url}/a"))
    retry._reached.clear()
    pickle.loads(shipped)
    with pytest.raises(SourceError, match="Gave up after 600 seconds"):
        Files(f"{server.url}/a")


def test_a_stalled_request_is_tried_again(server, root, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", 0.5)
    source = tokens(root)
    server.faults = ["stall"]
    assert bytes(source[1]) == DATA[1024:2048]


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (503, 12)])
def test_a_window_stops_at_its_first_failure(server, root, monkeypatch, tmp_path, status, tries):
    os.truncate(tmp_path / "bucket/a.bin", 2**27)
    source = Tokens(f"{root}/a.bin", 1, "u1", stride=2**15)  # Too far apart to share requests.
    pipeline = fl.source(source).filter(len, window=len(source)).batch(4)
    monkeypatch.setenv(SETTING, "10")
    server.faults, server.requests = [status] * 10**5, []
    with pytest.raises(SourceError, match=str(status)):
        pipeline.step(pipeline.init(seed=0))
    while io_threads._pool(os.getpid())._unfinished:
        time.sleep(0.01)
    assert len(server.requests) <= (64 + 1) * tries < len(source)


@pytest.fixture
def zarr(server, tmp_path):
    """The URL of a sharded array, which is read by ranges. Record `n` is `n + 1`."""
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/a.zarr"}
    layout = ts.ChunkLayout(read_chunk_shape=[100], write_chunk_shape=[400])
    store = ts.open(spec, create=True, dtype="int32", shape=[400], chunk_layout=layout).result()
    store[...] = range(1, 401)
    return f"{server.url}/a.zarr"


@pytest.mark.parametrize(
    "faults", [[503] * 8, ["cut"] * 8, ["drop"] * 12, [None, "short"], [None, "shifted"]]
)
def test_tensorstore_outlasts_faults(server, zarr, pauses, faults):
    source = TensorStore(zarr)
    server.faults = list(faults)
    assert source.__getitems__([251, 250]).tolist() == [252, 251]
    assert pauses


def test_workers_outlast_an_outage_and_on_error_takes_nothing(server, root):
    pipeline = fl.source(tokens(root)).on_error("skip").batch(4)
    server.faults = [503, "cut", "drop"]
    with fl.Loader(pipeline, workers=1) as loader:
        batch, _ = loader.step(pipeline.init(seed=0))
    assert batch.tobytes() == DATA[:4096]


@pytest.mark.parametrize(
    ("source", "indices"),
    [
        ('Tokens("{url}/bucket/a.bin", 1024, "u1")', [1]),
        ('Tokens("{url}/bucket/a.bin", 1024, "u1")', [100, 200]),
        ('Tokens("s3://bucket/a.bin", 1024, "u1")', [1]),
        ('TensorStore("{url}/a.zarr")', [1]),
    ],
)
def test_ctrl_c_ends_a_stalled_read_and_the_process(server, zarr, monkeypatch, source, indices):
    monkeypatch.setenv("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "3600")
    script = f"""
import signal
from functional_loader.sources import TensorStore, Tokens
from functional_loader.storage import retry as outages
signal.signal(signal.SIGINT, signal.default_int_handler)
outages.TIMEOUT = 3600
source = {source.format(url=server.url)}
input("open\\n")
source.__getitems__({indices})
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            server.faults = ["stall"] * 2
            os.write(process.stdin.fileno(), b"\n")
            assert server.stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert b"KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
