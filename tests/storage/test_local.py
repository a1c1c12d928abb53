"""A local file that changes under an open source is an error, in every reader."""

import os
import pickle
import socket

import pytest

from functional_loader import sources
from functional_loader.errors import SourceError
from tests.sources.block_formats import EVERY_FORMAT
from tests.sources.formats import plain
from tests.sources.writers import is_skippable, write


@pytest.fixture(params=EVERY_FORMAT)
def opened(request, tmp_path):
    """A source that has been read from, its records, and its files."""
    example = request.param(tmp_path)
    paths = [tmp_path / name for name in example.names]
    for path in paths:
        os.utime(path, (1000, 1000))
    source = example.open(paths)
    source[0]
    return source, example.records, paths


@pytest.mark.parametrize("edit", [lambda data: data[:-1], lambda data: data + b"\n", bytes])
def test_a_shorter_a_longer_and_a_rewritten_file_are_noticed(opened, edit):
    source, _, paths = opened
    for path in paths:
        write(path, edit(path.read_bytes()))
    with pytest.raises(SourceError, match="has changed since") as caught:
        source[4]
    assert not is_skippable(caught.value)


def test_new_permissions_and_links_are_no_change(opened):
    source, records, paths = opened
    for path in paths:
        path.chmod(0o400)
        os.link(path, f"{path}.backup")
    assert plain([source[4]]) == records[4:]


def test_another_machine_may_have_its_own_copy(opened, monkeypatch):
    source, records, paths = opened
    shipped = pickle.dumps(source)
    for path in paths:
        os.utime(path, (2000, 2000))
    with pytest.raises(SourceError, match="has changed since"):
        pickle.loads(shipped)[4]
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    assert plain([pickle.loads(shipped)[4]]) == records[4:]


def test_a_stream_notices_a_rewrite_of_the_part_that_it_reads(tmp_path):
    path = write(tmp_path / "a", b"1\n" * 100_000)
    os.utime(path, (1000, 1000))
    lines = sources.read_json_lines(path)
    next(lines)
    write(path, b"2\n" * 100_000)
    with pytest.raises(SourceError, match="has changed since"):
        list(lines)
