import hashlib
import json
import os
import pickle
import zipfile

import pytest

import functional_loader as fl
from functional_loader.errors import PipelineError, SourceError
from functional_loader.sources import Files, ImageFolder, JsonLines, Tar, with_manifest
from functional_loader.storage import remote as bucket_listing
from tests.sources.block_formats import EVERY_FORMAT
from tests.sources.formats import plain
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import is_skippable, mutations, tar_bytes, touch_all, write


@pytest.fixture
def server(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        yield server


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    """Writes a manifest of `make`. Gives a function that opens it as a host with no cache does."""

    def written(make, path=tmp_path / "manifest"):
        with_manifest(path, make, write=True)
        monkeypatch.setenv("FUNCTIONAL_LOADER_CACHE", str(tmp_path / "another host"))
        return lambda: with_manifest(path, make)

    return written


@pytest.mark.parametrize("make", EVERY_FORMAT)
def test_every_reader_opens_with_no_request_for_its_files(server, tmp_path, elsewhere, make):
    example, server.query = make(tmp_path / "bucket"), "Signature=SECRET"

    def open_data():
        return example.open([f"{server.url}/bucket/{n}?{server.query}" for n in example.names])

    identity, reopen = open_data().identity, elsewhere(open_data)
    server.query, server.requests = "Signature=renewed", []
    source = reopen()
    assert server.requests == []
    assert source.identity == identity
    assert plain(pickle.loads(pickle.dumps(source)).__getitems__(range(5))) == example.records
    with zipfile.ZipFile(tmp_path / "manifest") as archive:
        assert not any(b"SECRET" in archive.read(name) for name in archive.namelist())


def test_a_hundred_archives_open_in_four_requests(server, tmp_path, elsewhere):
    for n in range(100):
        write(tmp_path / f"bucket/d/{n:03}.tar", tar_bytes([(f"{n}.txt", os.urandom(20_000))]))
    elsewhere(make := lambda: Tar("s3://bucket/d/*.tar"), tmp_path / "bucket/m")
    server.requests.clear()
    source = with_manifest("s3://bucket/m", make)
    assert len(server.requests) <= 4
    assert (tmp_path / "bucket/m").stat().st_size < 20_000
    assert list(source) == list(Tar(tmp_path / "bucket/d"))


def test_a_manifest_in_a_real_bucket_gives_workers_the_same_batches(bucket, s3, elsewhere):
    for n in range(3):
        write(bucket / f"d/{n}.jsonl", b"%d\n%d\n" % (n, n + 10))
    pipeline = elsewhere(lambda: fl.source(JsonLines(f"{s3}/d")).shuffle().batch(6), f"{s3}/m")()
    local = fl.source(JsonLines(bucket / "d")).shuffle().batch(6)
    with fl.Loader(pipeline, workers=1) as loader:
        batch, _ = loader.step(local.init(seed=0))
    assert batch.tolist() == local.step(local.init(seed=0))[0].tolist()


@pytest.mark.parametrize("remote", [True, False])
@pytest.mark.parametrize("change", ["add", "remove", "rewrite"])
def test_a_folder_that_has_changed_is_refused(server, tmp_path, elsewhere, remote, change):
    folder = tmp_path / "bucket/d"
    for name in "ab":
        os.utime(write(folder / name, b"1\n234\n"), (1000, 1000))
    make = lambda: JsonLines("s3://bucket/d/" if remote else folder)  # noqa: E731
    reopen = elsewhere(make)
    if change == "remove":
        (folder / "b").unlink()
    else:
        write(folder / ("c" if change == "add" else "b"), b"1\n2\n3\n")
    with pytest.raises(SourceError, match="Write it again"):
        reopen()
    assert list(elsewhere(make)()) == list(JsonLines(folder))


def test_a_large_folder_is_not_listed_and_says_so(server, tmp_path, elsewhere, monkeypatch, caplog):
    monkeypatch.setattr(bucket_listing, "_ALWAYS_LISTED", 2)
    touch_all(folder := tmp_path / "bucket/d", ["a/1.jpg", "a/2.jpg", "b/3.jpg"])
    reopen, identity = elsewhere(lambda: ImageFolder("s3://bucket/d")), ImageFolder(folder).identity
    write(folder / "b/3.jpg", b"another image")
    server.requests.clear()
    source = reopen()
    assert (server.requests, source.identity) == ([], identity)
    assert "Files added since then are left out" in caplog.text
    assert source[0] == {"image": b"a/1.jpg", "label": 0}
    with pytest.raises(SourceError, match=r"has changed.*manifest") as caught:
        source[2]
    assert not is_skippable(caught.value)


def test_a_corrupt_manifest_is_refused_or_still_right(tmp_path, elsewhere):
    data = write(tmp_path / "a", b"1\n23\n")
    reopen = elsewhere(lambda: JsonLines(data))
    refused = 0
    for content in mutations((tmp_path / "manifest").read_bytes(), 300):
        write(tmp_path / "manifest", content)
        try:
            assert list(reopen()) == [1, 23]
        except SourceError as error:
            refused += "write=True" in str(error)
    assert refused > 200


def test_the_stored_form_is_pinned(server, tmp_path):
    url = f"{server.url}/gone"
    question = hashlib.sha256(url.encode()).hexdigest()[:40]
    for version in (1, 2):
        with zipfile.ZipFile(tmp_path / f"v{version}", "w") as archive:
            archive.writestr("manifest.json", json.dumps({"version": version, "written": "2020"}))
            archive.writestr(f"stat/{question}", '[3, "tag x"]')
    assert len(with_manifest(tmp_path / "v1", lambda: Files(url))) == 1
    with pytest.raises(SourceError, match="of version 2"):
        with_manifest(tmp_path / "v2", lambda: Files(url))


def test_mistakes_say_what_to_do(tmp_path):
    with pytest.raises(SourceError, match=r"no manifest at .*write=True"):
        with_manifest(tmp_path / "missing", list)
    with pytest.raises(PipelineError, match="lambda"):
        with_manifest(tmp_path / "m", Files(write(tmp_path / "a", b"")), write=True)
