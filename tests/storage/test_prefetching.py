import threading

import numpy as np
import pytest

from functional_loader.errors import SourceError
from functional_loader.sources import Tokens
from functional_loader.storage import prefetching
from functional_loader.storage.held_bytes import holding
from tests.sources.http_server import serve
from tests.sources.writers import write

DATA = np.random.default_rng(0).bytes(4096)


@pytest.fixture
def ranges(tmp_path):
    """The ranges of two files' records, of 1,024 bytes each."""
    names = [write(tmp_path / name, DATA).name for name in ("a.bin", "b.bin")]
    with serve(tmp_path) as server:
        source = Tokens([f"{server.url}/{name}" for name in names], 1024, "u1")
        yield source._stored_ranges(np.arange(8))


def zeros(shape):
    return np.zeros(shape, np.uint8)


def test_runs_beyond_the_limit_are_left_out(ranges):
    (fetched,) = prefetching.fetch_runs([ranges], 5000, zeros, lambda: None)
    assert fetched.data.tobytes() == DATA


def test_a_late_reply_is_not_written_after_another_has_failed(ranges, monkeypatch):
    memory, fetch_into = zeros(8192), prefetching.fetch_into
    started, failed, ended = threading.Event(), threading.Event(), threading.Event()

    def first_fails_and_second_is_late(request, write):
        if request.url.endswith("a.bin"):
            started.wait()
            raise SourceError("gone")
        started.set()
        failed.wait()
        try:
            fetch_into(request, write)
        finally:
            ended.set()

    monkeypatch.setattr(prefetching, "fetch_into", first_fails_and_second_is_late)
    with pytest.raises(SourceError, match="gone"):
        prefetching.fetch_runs([ranges], 8192, lambda shape: memory, lambda: None)
    failed.set()
    ended.wait()
    assert not memory.any()


def test_a_range_beyond_its_file_is_left_for_the_reader_to_refuse(ranges):
    (sound,) = ranges
    with holding(()) as held:
        prefetching.fetch_scattered([iter([sound._replace(stops=sound.stops + 4096)])])
    assert not held
