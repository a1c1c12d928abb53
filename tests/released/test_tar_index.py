"""The first release left some members out of a tar's index, and a later run must not trust it."""

import tarfile

import pytest

import functional_loader as fl
from functional_loader import sources
from tests.released.release import python
from tests.sources.writers import tar_bytes, write

OPEN = "from functional_loader import sources; print(sources.Tar('a.tar').identity)"


@pytest.fixture
def indexed(release, tmp_path, monkeypatch):
    """Writes an archive, and returns it with the identity that the release gave it."""
    monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / "home"))

    def index(names):
        path = write(tmp_path / "a.tar", tar_bytes([(n, b"x") for n in names], tarfile.GNU_FORMAT))
        return path, python("-c", OPEN, folder=tmp_path, package=release).strip()

    return index


@pytest.mark.parametrize("names", [[".cache/a.txt", "b.txt"], ["a.txt", "a.crc"]])
def test_an_index_that_hides_members_is_refused_and_both_ways_out_work(indexed, tmp_path, names):
    path, identity = indexed(names)
    with pytest.raises(fl.SourceError, match=r"version 0\.1.*delete the files tar-\*.*'old index'"):
        sources.Tar(path)
    assert sources.Tar(sources.allow(path, "old index")).identity == identity
    for index in (tmp_path / "home/indexes").glob("tar-*"):
        index.unlink()
    assert sum(len(sample) - 1 for sample in sources.Tar(path)) == 2


def test_an_index_with_gaps_that_hide_nothing_is_used(indexed):
    path, identity = indexed(["README", "a" * 200 + ".txt", "b.txt"])
    assert sources.Tar(path).identity == identity
