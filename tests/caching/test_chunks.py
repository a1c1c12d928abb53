import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import functional_loader as fl
from functional_loader.pipeline.load import Workspace
from functional_loader.sources import Cache
from tests.caching.support import (
    accepted,
    calls,
    contents,
    inline,
    logging_calls,
    samples,
    texts,
    tokenize,
    typed,
    write_texts,
)

# Dies just before its nth change to the folder, for each n in turn, until a build gets through.
KILLED = """
import itertools, os, signal, sys
from functional_loader.caching import build as building, recipe
from tests.caching.support import inline, texts

recipe.RUN, pipeline = 50, texts(sys.argv[1])
for n in itertools.count():
    if not os.fork():
        path, changes = f"{sys.argv[2]}/{n}", itertools.count()
        def hook(event, arguments):
            writes = event == "open" and arguments[2] & os.O_CREAT
            if (writes or event in ("os.rename", "os.remove")) and path in str(arguments[0]):
                if next(changes) == n:
                    os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        inline(pipeline, path)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""


@pytest.fixture
def data(tmp_path):
    return write_texts(tmp_path / "data", [70, 30])


@pytest.fixture
def whole(data, tmp_path):
    """The files of a build that nothing disturbed."""
    inline(texts(data), tmp_path / "whole")
    return contents(tmp_path / "whole")


@pytest.mark.slow
def test_a_build_that_is_killed_at_any_moment_is_finished_by_the_next(data, whole, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, data, tmp_path / "killed"], check=True)
    paths = list((tmp_path / "killed").iterdir())
    assert len(paths) > 30
    for path in paths:
        if not (path / "manifest.json").exists():
            with pytest.raises(fl.SourceError, match="no finished cache"):
                Cache(path)
        inline(texts(data), path)
        assert contents(path) == whole


def test_a_worker_that_is_killed_costs_nothing_but_its_chunk(data, whole, tmp_path):
    def dying(line):
        if line["n"] == 61 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return tokenize(line)

    fl.cache(texts(data, dying), tmp_path / "cache", version="1", workers=1)
    assert (tmp_path / "died").exists() and contents(tmp_path / "cache") == whole


def test_a_crash_names_its_chunk_and_the_way_to_the_record(tmp_path):
    pipeline = fl.source(range(200)).map(lambda n: os._exit(9) if n == 120 else n)
    with pytest.raises(fl.WorkerError, match=r"on the chunk of positions 100 to 149, .* check`"):
        fl.cache(pipeline, tmp_path, version="1", workers=1)


def test_timeout_counts_from_the_last_sample_and_not_from_the_start_of_a_part(
    tmp_path, monkeypatch
):
    marks = []
    monkeypatch.setattr(Workspace, "mark", lambda self, address: marks.append(self))
    inline(fl.stream([3000], range).filter(lambda n: n % 10 == 7), tmp_path)
    assert max(Counter(marks).values()) >= 3000  # No chunk's own workspace sees so many.


def test_a_full_disk_is_an_error_that_loses_no_finished_chunk(tmp_path):
    pipeline = fl.source(range(200)).map(lambda n: bytes(4000 if n == 120 else 10))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(fl.SourceError, match=r"write .*2-000000.msgpack: File too large"):
            inline(pipeline, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = {path: path.stat().st_ino for path in tmp_path.glob("chunks/*")}
    assert all(path.suffix == ".msgpack" for path in kept)
    assert samples(inline(pipeline, tmp_path)) == samples(pipeline)
    assert kept == {path: path.stat().st_ino for path in kept}


@pytest.mark.parametrize("kind", ["indexed", "stream"])
def test_builders_that_start_together_share_the_work(kind, tmp_path):
    meeting, builders, met = threading.Barrier(3), {}, threading.local()

    def noting(n):
        if n % 50 == 30:  # Once in each chunk, and in no probe.
            builders.setdefault(n, []).append(threading.get_ident())
            if not vars(met):
                met.done = meeting.wait(60)
        return n

    parts = [range(start, start + 200) for start in range(0, 1200, 200)]
    top = fl.source(range(1200)) if kind == "indexed" else fl.stream(parts, iter)
    with ThreadPoolExecutor(3) as hosts:
        results = list(hosts.map(lambda _: inline(top.map(noting), tmp_path), range(3)))
    assert all(samples(stored) == list(range(1200)) for stored in results)
    assert len({ids[0] for ids in builders.values()}) == 3
    assert sum(map(len, builders.values())) <= 24 + 3  # The last chunks in hand may be done twice.
    assert len({stored.init().fingerprint for stored in results}) == 1


def test_of_two_pipelines_that_race_for_a_path_neither_gets_the_others_samples(tmp_path):
    meeting = threading.Barrier(2)

    def build(kind):
        def convert(n):
            if n == 299 and not next(seen):  # In the last probe, before either stores its recipe.
                meeting.wait(60)
            return kind(n)

        seen = itertools.count()
        try:
            return set(map(type, samples(inline(fl.source(range(300)).map(convert), tmp_path))))
        except (fl.PipelineError, fl.SourceError):
            return None

    with ThreadPoolExecutor(2) as hosts:
        assert list(hosts.map(build, [str, float])) in ([{str}, None], [None, {float}], [None] * 2)


def test_a_failure_names_its_record_and_the_build_resumes_once_it_is_mended(data, whole, tmp_path):
    log = tmp_path / "log"
    with pytest.raises(fl.SampleError, match=r"record 11 \(0\.jsonl, counted from its sample 50\)"):
        inline(texts(data, lambda line: tokenize(line if line["n"] != 61 else {})), tmp_path / "c")
    accepted(texts(data, logging_calls(log)), tmp_path / "c", "has changed")
    assert contents(tmp_path / "c") == whole
    assert not calls(log).keys() & range(16, 50)


def test_the_advice_to_skip_a_bad_record_lets_the_build_go_on(tmp_path):
    pipeline = fl.source(range(200)).map(lambda n: n // (n != 120))
    with pytest.raises(fl.SampleError, match=r'add .on_error\("skip"\)'):
        inline(pipeline, tmp_path)
    assert samples(inline(pipeline.on_error("skip"), tmp_path)) == [*range(120), *range(121, 200)]


def test_a_failed_read_is_never_skipped(tmp_path):
    def read(part):
        yield from range(70)
        raise ValueError("a bad line")

    with pytest.raises(fl.SourceError, match=r"read failed on part 5: ValueError: a bad line"):
        inline(fl.stream([5], read).on_error("skip"), tmp_path)


def test_any_changed_byte_is_named_and_never_read_as_data(tmp_path):
    stored = inline(fl.source([{"n": n, "text": "abc"} for n in range(8)]), tmp_path)
    expected = samples(stored)
    for name in "chunks/000002-000000.msgpack", "index.bin":
        sound = (tmp_path / name).read_bytes()
        for at in range(len(sound)):
            (tmp_path / name).write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
            with pytest.raises(fl.SourceError, match=f"{name} is corrupt"):
                samples(fl.source(Cache(tmp_path)).batch(8))
        (tmp_path / name).write_bytes(sound)
    assert samples(stored) == expected


@pytest.mark.parametrize("name", ["chunks/000000-000001.msgpack", "index.bin", "manifest.json"])
def test_a_file_that_is_cut_off_is_named_and_its_advice_mends_it(name, data, whole, tmp_path):
    path, log = tmp_path / "whole", tmp_path / "log"
    os.truncate(path / name, 20)
    with pytest.raises(fl.SourceError, match=f"{name} is corrupt.* Delete it, and"):
        inline(texts(data), path)
    (path / name).unlink()
    stored = inline(texts(data, logging_calls(log)), path, allow_change=True)
    assert contents(path) == whole and typed(samples(stored)) == typed(samples(texts(data)))
    assert not calls(log).keys() & range(16, 50)


@pytest.mark.parametrize("name", ["000000-000001.msgpack.rows", "000000.end"])
def test_a_corrupt_note_of_an_unfinished_build_is_named(name, data, whole, tmp_path):
    path = tmp_path / "whole"
    (path / "manifest.json").unlink()
    (path / "build" / name).write_bytes(b"\x01" + (path / "build" / name).read_bytes()[1:])
    with pytest.raises(fl.SourceError, match=f"{name} is corrupt.* Delete it"):
        inline(texts(data), path)
    (path / "build" / name).unlink()
    inline(texts(data), path)
    assert contents(path) == whole
