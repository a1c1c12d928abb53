import base64
import functools
import pickle
import sys
import threading
from http.server import SimpleHTTPRequestHandler
from urllib.parse import quote

import numpy as np
import pytest

from functional_loader.errors import MissingExtra, SourceError
from functional_loader.sources import Files, ImageFolder, JsonLines, Tar, Tokens, read_json_lines
from functional_loader.storage import remote
from tests.sources import formats
from tests.sources.formats import plain
from tests.sources.http_server import as_s3, serve
from tests.sources.writers import COMPRESSORS, chain, is_skippable, tar_bytes, write

DATA = np.random.default_rng(0).bytes(2**20)


@pytest.fixture
def server(tmp_path):
    write(tmp_path / "a.bin", DATA)
    with serve(tmp_path) as server:
        yield server


def open_tokens(server, url=None):
    source = Tokens(url or f"{server.url}/a.bin", 1024, "u1")
    server.requests.clear()
    return source


@pytest.mark.parametrize("make", formats.WITHOUT_LISTING)
@pytest.mark.parametrize("query", ["", "X-Amz-Signature=a%2Fb"])
def test_a_remote_source_equals_the_local_one(server, tmp_path, make, query):
    example, server.query = make(tmp_path / "data"), query
    source = example.open([f"{server.url}/data/{quote(name)}?{query}" for name in example.names])
    assert source.remote
    assert plain(pickle.loads(pickle.dumps(source)).__getitems__(range(5))) == example.records
    assert source.identity == example.open([tmp_path / "data" / n for n in example.names]).identity
    assert "Signature" not in repr(source) + source.record_name(0)


@pytest.mark.parametrize("kind", ["gzip", "zstd"])
def test_a_stream_reads_a_url_and_reports_its_failures(server, tmp_path, kind):
    write(tmp_path / "a", COMPRESSORS[kind](b"1\n2\n"))
    assert list(read_json_lines(f"{server.url}/a")) == [1, 2]
    server.faults = [None, 404]
    with pytest.raises(SourceError) as caught:
        list(read_json_lines(f"{server.url}/a"))
    assert not is_skippable(caught.value)


def test_a_batch_waits_for_all_its_ranges_at_once(server):
    source, indices = open_tokens(server), range(0, 1024, 32)
    server.barrier = threading.Barrier(len(indices))
    assert source.__getitems__(indices).tobytes() == b"".join(
        DATA[1024 * index :][:1024] for index in indices
    )
    assert len(server.requests) == len(indices)


def test_neighbours_share_a_request_and_long_ranges_are_split(server, monkeypatch):
    source = open_tokens(server)
    monkeypatch.setattr(remote, "LONGEST_REQUEST", 3000)
    rows = source.__getitems__([3, 0, 1, 0, 900])
    assert list(map(bytes, rows)) == [DATA[1024 * index :][:1024] for index in (3, 0, 1, 0, 900)]
    ranges = sorted(wanted for _, _, wanted in server.requests)
    assert ranges == ["bytes=0-2999", "bytes=3000-4095", "bytes=921600-922623"]


def test_reopening_downloads_nothing_until_the_file_changes(server, tmp_path):
    write(tmp_path / "a", b"1\n234\n")
    JsonLines(f"{server.url}/a?Signature=old")
    server.requests.clear()
    assert len(JsonLines(f"{server.url}/a?Signature=new")) == 2
    assert server.requests == [("GET", "/a", "bytes=0-0")]
    write(tmp_path / "a", b"1\n2\n3\n")
    assert list(JsonLines(f"{server.url}/a")) == [1, 2, 3]


@pytest.mark.parametrize("tags", [True, False])
@pytest.mark.parametrize("faults", [[500, 503], [429], ["drop"], ["cut"], ["cut", "cut"]])
def test_passing_faults_are_retried(server, faults, tags):
    server.tags = tags
    source = open_tokens(server)
    server.faults, server.delay = list(faults), 0.01
    assert bytes(source[1]) == DATA[1024:2048]
    assert len(server.requests) == len(faults) + 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "answered 503"),
        (403, "answered 403.*signature may have expired"),
        (404, "does not exist"),
        ("drop", "connection broke"),
        ("cut", "connection broke"),
        ("whole", "does not support range requests"),
    ],
)
def test_a_lasting_fault_names_its_cause_and_no_secret(server, fault, message):
    source = open_tokens(server, server.url.replace("//", "//me:SECRET@") + "/a.bin?sig=SECRET")
    server.faults = [fault] * 200
    with pytest.raises(SourceError, match=f"{server.url}/a.bin: .*{message}") as caught:
        source[1]
    assert not is_skippable(caught.value)
    assert "SECRET" not in repr(chain(caught.value))


@pytest.mark.parametrize("index", [0, 1000])
def test_a_file_that_shrinks_under_an_open_source_is_noticed(server, tmp_path, index):
    source = open_tokens(server)
    write(tmp_path / "a.bin", DATA[:5000])
    with pytest.raises(SourceError, match="has changed"):
        source[index]


def test_a_web_server_cannot_be_listed(server):
    for reader, path in ((Files, "/"), (Files, "/*.bin"), (ImageFolder, "/train")):
        with pytest.raises(SourceError, match="Pass a list of URLs"):
            reader(server.url + path)


def test_a_batch_of_tar_samples_takes_one_request_each(server, tmp_path):
    members = [(f"{n}.{field}", DATA[:20_000]) for n in range(6) for field in ("jpg", "cls")]
    write(tmp_path / "a.tar", tar_bytes(members))
    source = Tar(f"{server.url}/a.tar")
    server.requests.clear()
    assert [sample["__key__"] for sample in source.__getitems__([4, 0, 2])] == ["4", "0", "2"]
    assert len(server.requests) == 3


def test_keys_in_a_buckets_url_are_refused_and_not_shown():
    with pytest.raises(SourceError, match="environment") as caught:
        Files("s3://KEY:SEC/RET@bucket/a")
    assert "RET" not in repr(chain(caught.value))


def test_a_missing_extra_is_named(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "urllib3", None)
    with pytest.raises(MissingExtra, match=r"functional-loader\[remote\]"):
        Files(f"{server.url}/a.bin?unseen")


def test_whole_files_and_streams_of_any_size_need_no_ranges(tmp_path):
    lines = [f'"{number:01000}"' for number in range(9000)]
    data = write(tmp_path / "a.jsonl", "\n".join(lines).encode()).read_bytes()
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with serve(tmp_path) as server:
        server.RequestHandlerClass = handler  # That of `python -m http.server`.
        assert len(data) > 2**23
        assert Files(f"{server.url}/a.jsonl")[0]["data"] == data
        assert list(read_json_lines(f"{server.url}/a.jsonl")) == [line[1:-1] for line in lines]


def test_a_password_reaches_its_server_and_no_other(server, tmp_path):
    source = open_tokens(server, server.url.replace("//", "//me:p%40ss%C3%A9@") + "/a.bin")
    with serve(tmp_path) as other:
        server.faults, server.headers = [302], {"Location": f"{other.url}/a.bin"}
        assert bytes(source[1]) == DATA[1024:2048]
    assert set(server.logins) == {"Basic " + base64.b64encode("me:p@ssé".encode()).decode()}
    assert other.logins == [None]


def test_a_redirect_keeps_the_range_and_a_login_for_the_same_server(server, caplog):
    source = open_tokens(server, server.url.replace("//", "//me:pass@") + "/a.bin")
    server.faults, server.headers = [307], {"Location": "/a.bin?sig=SECRET"}
    with caplog.at_level("INFO"):
        assert bytes(source[1]) == DATA[1024:2048]
    assert server.requests[-1][2] == "bytes=1024-2047" and server.logins[-1] is not None
    assert "Redirecting" in caplog.text and "SECRET" not in caplog.text


def test_a_redirect_takes_the_proxy_of_its_target(server, tmp_path, monkeypatch):
    with serve(tmp_path / "empty") as first, serve(tmp_path / "empty") as target:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", first.url.removeprefix("http://"))
        first.faults, first.headers = [302] * 9, {"Location": f"{target.url}/a.bin"}
        assert Files(f"{first.url}/a.bin")[0]["data"] == DATA
    assert target.requests == []


def test_endless_redirects_are_refused(server):
    server.faults, server.headers = [302] * 100, {"Location": "/a.bin"}
    with pytest.raises(SourceError, match="redirects more than"):
        open_tokens(server)


def test_the_environments_proxy_is_used(server, tmp_path, monkeypatch):
    with serve(tmp_path / "empty") as origin:
        monkeypatch.setenv("http_proxy", server.url)
        monkeypatch.setenv("no_proxy", "")
        assert Files(f"{origin.url}/a.bin")[0]["data"] == DATA
    assert origin.requests == []


def test_any_number_of_signed_urls_share_their_connections(server, tmp_path):
    write(tmp_path / "a", b"data")
    source = Files([f"{server.url}/a?Signature={number}" for number in range(300)])
    before = len(server.connections)
    assert [record["data"] for record in source] == [b"data"] * 300
    assert len(server.connections) == before <= 64


def test_a_folder_in_a_bucket_may_have_a_dot_in_its_name_or_stand_in_a_list(tmp_path, monkeypatch):
    for folder in "v1.0", "a", "b":
        write(tmp_path / f"bucket/{folder}/0.jsonl", b"1\n")
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        assert len(JsonLines("s3://bucket/v1.0")) == 1
        assert len(JsonLines(["s3://bucket/a", "s3://bucket/b"])) == 2
