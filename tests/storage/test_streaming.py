"""Streams from object stores. Chunks are made tiny here, so that small files take many."""

import functools
import json
import os
import threading
import weakref
from http.server import SimpleHTTPRequestHandler

import numpy as np
import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.errors import SourceError
from functional_loader.storage import fetching, io_threads, retry, streaming
from tests.runtime.accidents import until
from tests.runtime.support import output_of
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import COMPRESSORS, is_skippable, tar_bytes, tfrecord_bytes, write

CHUNK = 1024
WRITERS = {
    sources.read_json_lines: lambda texts: "".join(json.dumps(t) + "\n" for t in texts).encode(),
    sources.read_text_lines: lambda texts: "\n".join(texts).encode(),
    sources.read_tar: lambda texts: tar_bytes((f"{t[:9]}.txt", t.encode()) for t in texts),
    sources.read_tfrecord: lambda texts: tfrecord_bytes(t.encode() for t in texts),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_SMALLEST_CHUNK", CHUNK // 4)
    monkeypatch.setattr(streaming, "_LARGEST_CHUNK", CHUNK)
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server
        settle()


@pytest.fixture(params=["listed", "s3", "http"])
def parts_of(request, server):
    """Gives the `parts` of a stream of these files: their folder, or a list of their URLs."""
    root = f"{server.url}/bucket" if request.param == "http" else "s3://bucket"
    if request.param == "listed":
        return lambda paths: f"{root}/"
    return lambda paths: [f"{root}/{path.name}" for path in paths]


def settle():
    """Waits until no request is queued or in flight."""
    until(lambda: not io_threads._pool(os.getpid())._unfinished)


def texts(part, count):
    random = np.random.default_rng(part)
    return [f"{part:03}-{n:05}{random.bytes(60).hex()}" for n in range(count)]


def write_parts(folder, counts, read=sources.read_text_lines, compress=bytes):
    contents = (compress(WRITERS[read](texts(*each))) for each in enumerate(counts))
    return [write(folder / f"bucket/{n:03}.x", data) for n, data in enumerate(contents)]


def epoch(pipeline, state=None):
    batches = pipeline.batch(4, collate=list).iterate(state or pipeline.batch(4).init(), epochs=1)
    return [sample for batch, _ in batches for sample in batch]


def begun(pipeline, server):
    """The first state, with the requests that it took forgotten."""
    state = pipeline.init()
    settle()
    server.requests.clear()
    return state


@pytest.mark.parametrize("kind", [None, *COMPRESSORS])
@pytest.mark.parametrize("read", WRITERS)
def test_every_reader_gives_what_it_gives_from_a_disk(server, tmp_path, read, kind):
    paths = write_parts(tmp_path, [20, 1, 30], read, COMPRESSORS.get(kind, bytes))
    remote = epoch(fl.stream("s3://bucket/", read, 2, window=8).shuffle())
    assert remote == epoch(fl.stream(paths, read, 2, window=8).shuffle())
    assert len(remote) == 51


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_resume_goes_on_as_from_a_disk(server, tmp_path, parts_of, lanes):
    write_parts(tmp_path, [30, 0, 2, 25, 1, 40, 3])
    paths = sorted(tmp_path.glob("bucket/*"))

    def from_step_six(parts):
        stream = fl.stream(parts, sources.read_text_lines, 3, window=8)
        pipeline = stream.shuffle(lanes=lanes).batch(4, collate=list)
        state = pipeline.skip(pipeline.init(1), 6)
        resumed = stream.shuffle(lanes=lanes).batch(4, collate=list)
        return [batch for batch, _ in resumed.iterate(state, steps=30)]

    assert from_step_six(parts_of(paths)) == from_step_six(paths)


def test_a_file_is_read_on_many_connections_and_each_byte_once(server, tmp_path):
    (path,) = write_parts(tmp_path, [800])
    lines = sources.read_text_lines("s3://bucket/000.x")
    assert next(lines) == texts(0, 1)[0]
    settle()
    assert sum(method == "GET" for method, _, _ in server.requests) == 5
    for _ in range(160):
        next(lines)
    settle()
    asked = [wanted for method, _, wanted in server.requests if method == "GET"]
    assert len(asked) > 160 * 130 // CHUNK + 32
    assert list(lines) == texts(0, 800)[161:]
    asked = [wanted for method, _, wanted in server.requests if method == "GET"]
    assert len(asked) == len(set(asked)) == -(-path.stat().st_size // CHUNK)


def test_prefetched_requests_are_in_flight_together(server, tmp_path):
    write_parts(tmp_path, [39])
    pipeline = fl.stream("s3://bucket/", sources.read_text_lines, window=64).batch(39)
    state = begun(pipeline, server)
    server.barrier = threading.Barrier(5)
    assert list(pipeline.step(state)[0]) == texts(0, 39)
    assert len(server.requests) == 5


@pytest.mark.parametrize("wrapped", [False, True])
def test_small_files_are_fetched_before_their_turn(server, tmp_path, parts_of, wrapped):
    parts = parts_of(write_parts(tmp_path, [1] * 140))
    read = (lambda url: sources.read_text_lines(url)) if wrapped else sources.read_text_lines
    pipeline = fl.stream(parts, read, window=10).batch(9)
    state = begun(pipeline, server)
    for _ in range(4):
        _, state = pipeline.step(state)
        settle()
    fetched = [
        path for method, path, wanted in server.requests if (method, wanted) == ("GET", None)
    ]
    assert 80 <= len(fetched) == len(set(fetched)) <= 105
    if isinstance(parts, str):  # The listing has told their sizes.
        assert len(server.requests) == len(fetched)


def test_nothing_is_fetched_for_a_reader_that_takes_urls_elsewhere(server, tmp_path):
    write_parts(tmp_path, [1] * 9)
    pipeline = fl.stream("s3://bucket/", lambda url: [url], window=4).batch(9)
    state = begun(pipeline, server)
    assert len(pipeline.step(state)[0]) == 9
    settle()
    assert server.requests == []


def test_a_later_part_may_be_a_folder_or_a_glob(server, tmp_path):
    for name in ("a.txt", "b/1.txt", "b/2.txt", "c1.txt", "c2.txt"):
        write(tmp_path / "bucket" / name, name.encode())
    parts = [f"s3://bucket/{name}" for name in ("a.txt", "b", "c*.txt", "c{1,2}.txt", "b/")]
    names = "a.txt b/1.txt b/2.txt c1.txt c2.txt c1.txt c2.txt b/1.txt b/2.txt"
    read = functools.partial(sources.read_text_lines)
    assert epoch(fl.stream(parts, read)) == names.split()


@pytest.mark.parametrize("fault", [503, "drop", "cut"])
def test_transient_faults_change_nothing(server, tmp_path, parts_of, fault):
    paths = write_parts(tmp_path, [60, 2, 60])
    pipeline = fl.stream(parts_of(paths), sources.read_text_lines, window=16).batch(122)
    state = begun(pipeline, server)
    server.faults = [None, None, None, fault] * 4
    assert list(pipeline.step(state)[0]) == texts(0, 60) + texts(1, 2) + texts(2, 60)
    assert not server.faults


@pytest.mark.parametrize("fault", [503, "short", "shifted"])
def test_a_failed_request_costs_no_other(server, tmp_path, fault):
    (path,) = write_parts(tmp_path, [200])
    pipeline = fl.stream("s3://bucket/", sources.read_text_lines, window=256).batch(200)
    state = begun(pipeline, server)
    server.faults = [*[None] * 8, fault]
    pipeline.step(state)
    assert len(server.requests) == -(-path.stat().st_size // CHUNK) + 1


def test_an_outage_is_outlasted_only_once_the_bytes_are_needed(server, tmp_path, pauses):
    write_parts(tmp_path, [200])
    lines = sources.read_text_lines("s3://bucket/000.x")
    read = [next(lines)]
    settle()
    server.faults = [503] * 1000
    read += [next(lines) for _ in range(30)]
    settle()
    assert 0 < 1000 - len(server.faults) < 20 and not pauses
    server.faults = [503] * 20
    assert read + list(lines) == texts(0, 200)
    assert pauses


def test_an_outage_that_lasts_fails_the_step_and_a_retry_goes_on(server, tmp_path, monkeypatch):
    write_parts(tmp_path, [100, 100])
    pipeline = fl.stream("s3://bucket/", sources.read_text_lines, window=10).batch(10)
    _, state = pipeline.step(begun(pipeline, server))
    monkeypatch.setenv(retry.SETTING, "1")
    server.faults = [503] * 1000
    with pytest.raises(SourceError, match=r"000\.x: the server answered 503.*Gave up") as caught:
        pipeline.skip(state, 9)
    assert not is_skippable(caught.value)
    settle()
    server.faults = []
    assert epoch(fl.stream("s3://bucket/", sources.read_text_lines, window=10), state) == [
        *texts(0, 100)[10:],
        *texts(1, 100),
    ]


def test_a_file_that_is_rewritten_while_it_is_read_is_refused(server, tmp_path, parts_of):
    (path,) = paths = write_parts(tmp_path, [200])
    pipeline = fl.stream(parts_of(paths), sources.read_text_lines, window=4).batch(4)
    steps = pipeline.iterate(begun(pipeline, server), epochs=1)
    next(steps)
    settle()
    write(path, path.read_bytes().upper())
    read = []
    with pytest.raises(SourceError, match=r"000\.x has changed"):
        read.extend(text for batch, _ in steps for text in batch)
    assert read == texts(0, 200)[4:][: len(read)]


def test_a_missing_part_fails_only_in_its_turn(server, tmp_path, parts_of):
    paths = write_parts(tmp_path, [4] * 4)
    pipeline = fl.stream(parts_of(paths), sources.read_text_lines, window=4).batch(7)
    state = begun(pipeline, server)
    paths[2].unlink()
    batch, state = pipeline.step(state)
    assert list(batch) == texts(0, 4) + texts(1, 3)
    with pytest.raises(SourceError, match=r"002\.x"):
        pipeline.step(state)


def test_a_server_without_ranges_serves_parts_of_several_chunks(server, tmp_path):
    paths = write_parts(tmp_path, [30, 1, 30, 30])
    server.RequestHandlerClass = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    urls = [f"{server.url}/bucket/{path.name}" for path in paths]
    remote = epoch(fl.stream(urls, sources.read_text_lines, 2))
    assert remote == epoch(fl.stream(paths, sources.read_text_lines, 2))


def test_a_remote_lfs_pointer_is_named(server, tmp_path):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64
    write(tmp_path / "bucket/a.txt", pointer)
    with pytest.raises(SourceError, match="Git LFS pointer"):
        list(sources.read_text_lines("s3://bucket/a.txt"))


def bytes_asked(server):
    ranges = [wanted[len("bytes=") :].split("-") for _, _, wanted in server.requests]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


@pytest.mark.parametrize(
    ("executor", "lanes", "interleave"),
    [(None, 1, 1), (None, 1, 8), (None, 4, 2), ("thread", 1, 8)],
)
def test_streams_prefetch_an_eighth_of_the_memory_limit(
    server, tmp_path, executor, lanes, interleave
):
    write_parts(tmp_path, [400] * 8)
    stream = fl.stream("s3://bucket/", sources.read_text_lines, interleave, window=80)
    pipeline = stream.shuffle(lanes=lanes).batch(300)
    state, limit = begun(pipeline, server), 8 * 16 * CHUNK
    workers = 1 if executor else 0
    with fl.Loader(pipeline, workers, executor, prefetch=0, memory_limit=limit) as loader:
        loader.step(state)
        settle()
        assert limit / 32 < bytes_asked(server) - 320 * 130 <= limit / 8


def test_a_worker_process_knows_the_memory_limit(server, tmp_path):
    write(tmp_path / "bucket/a.txt", b"%1023d\n" % 0 * 2**13)
    pipeline = fl.stream("s3://bucket/", sources.read_text_lines, window=8).batch(4)
    state = begun(pipeline, server)
    with fl.Loader(pipeline, 1, prefetch=0, memory_limit=2**23) as loader:
        loader.step(state)
    assert 0 < bytes_asked(server) <= 2**20


@pytest.mark.parametrize("executor", [None, "thread"])
def test_closing_or_rewinding_drops_what_was_prefetched(server, tmp_path, monkeypatch, executor):
    write_parts(tmp_path, [800])
    pipeline = fl.stream("s3://bucket/", sources.read_text_lines, window=80).batch(70)
    first = begun(pipeline, server)
    alive, prefetch = set(), fetching.prefetch

    def watched(request):
        attempt = prefetch(request)
        alive.add(id(attempt))
        weakref.finalize(attempt, alive.discard, id(attempt))
        return attempt

    monkeypatch.setattr(fetching, "prefetch", watched)
    with fl.Loader(pipeline, 1 if executor else 0, executor, prefetch=0) as loader:
        for _ in loader.iterate(first, steps=4):
            settle()
        before = len(alive)
        loader.step(first)
        settle()
        assert 0 < len(alive) < before
    settle()
    assert not alive


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_is_closed_as_python_ends_says_nothing(tmp_path, workers):
    code = f"""
    import functional_loader as fl
    def batches():
        pipeline = fl.stream([9], range).batch(2)
        with fl.Loader(pipeline, {workers}, "thread") as loader:
            yield from loader.iterate(pipeline.init())
    fl.kept = batches()
    print(next(fl.kept)[0])
    """
    assert output_of(tmp_path, code) == "[0 1]"


def test_a_server_without_ranges_is_not_asked_for_them_ahead_again(server, tmp_path, monkeypatch):
    paths = write_parts(tmp_path, [60] * 6)
    server.RequestHandlerClass = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    pipeline = fl.stream([f"{server.url}/bucket/{p.name}" for p in paths], sources.read_text_lines)
    state, prefetch, asked = pipeline.batch(4).init(), fetching.prefetch, []
    monkeypatch.setattr(fetching, "prefetch", lambda r: asked.append(r) or prefetch(r))
    assert len(epoch(pipeline, state)) == 360
    assert not any(request.url.endswith("005.x") for request in asked)


def test_a_closed_file_is_forgotten_and_a_folder_is_not_asked_for_its_size(server, tmp_path):
    (path,) = write_parts(tmp_path, [30])
    url, prefetcher = f"s3://bucket/{path.name}", streaming.Prefetcher(slots=1)
    prefetcher.expect([url, "s3://bucket/later/"], [None, None])
    with prefetcher.open(url, fetching.stat(url)) as file:
        assert file.read(9) == path.read_bytes()[:9]
        download = weakref.ref(file._download)
    del file
    settle()
    assert download() is None
    assert not any("later" in path for _, path, _ in server.requests)
