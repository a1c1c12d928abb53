"""What is copied or derived from private data is private too."""

import gzip
import os
import tempfile
from pathlib import Path

import pytest

import functional_loader as fl
from functional_loader import sources
from functional_loader.sources.huggingface.copies import decompressed_copies
from functional_loader.storage.listing import list_files
from tests.sources.http_server import serve
from tests.sources.writers import write


@pytest.fixture
def folder():
    """One that everybody may enter, unlike `tmp_path`."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)
    os.umask(umask)


def modes(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != "used"]
    return {path.stat().st_mode & 0o777 for path in files if path.stat().st_size}


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [(0o600, 0o755, 0o600), (0o640, 0o755, 0o600), (0o644, 0o700, 0o600), (0o644, 0o755, 0o644)],
)
def test_an_index_and_a_cache_are_public_only_if_the_data_is(
    folder, index_folder, file_mode, folder_mode, expected
):
    path = write(folder / "data/a.jsonl", b"1\n2\n")
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    fl.cache(fl.source(sources.JsonLines(path)), folder / "cache", version="1", workers=0)
    assert modes(index_folder) == modes(folder / "cache") == {expected}


def test_what_a_signed_url_gives_is_private(folder, index_folder):
    write(folder / "a.jsonl", b"1\n2\n")
    with serve(folder) as server:

        def make():
            return sources.JsonLines(f"{server.url}/a.jsonl?sig=1", cache=folder / "ranges")

        assert list(sources.with_manifest(folder / "out/manifest", make, write=True)) == [1, 2]
    assert modes(index_folder) == modes(folder / "ranges") == modes(folder / "out") == {0o600}


def test_an_unpacked_copy_and_its_name_are_private(folder):
    path = write(folder / "a.jsonl.gz", gzip.compress(b"1\n"))
    path.chmod(0o600)
    (copy,) = map(Path, decompressed_copies(list_files(path)))
    assert copy.stat().st_mode & 0o077 == copy.parent.stat().st_mode & 0o077 == 0
