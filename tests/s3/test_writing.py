"""A cache is built on servers that lack a feature, and with keys that lack a permission."""

from urllib.parse import unquote

import pytest

import functional_loader as fl
from tests.caching.conftest import _small_chunks  # noqa: F401
from tests.caching.support import inline, samples
from tests.sources.http_server import Handler, as_s3, serve
from tests.sources.writers import write


class Writable(Handler):
    """The server's `refusal(handler)` gives a status and an error code, or None to comply."""

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"] or 0))
        path = self.server.folder / unquote(self.path).lstrip("/")
        refusal = self.server.refusal(self)
        if refusal:
            self.server.refused += 1
            self.reply(refusal[0], f"<Error><Code>{refusal[1]}</Code></Error>".encode())
        elif self.command == "DELETE":
            path.unlink(missing_ok=True)
            self.reply(204, b"")
        elif self.command == "POST":  # Deleting in bulk.
            key = data.decode().partition("<Key>")[2].partition("</Key>")[0]
            (self.server.folder / "bucket" / key).unlink(missing_ok=True)
            result = f"<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>"
            self.reply(200, result.encode())
        else:
            write(path, data)
            self.reply(200, b"", {"ETag": '"1"'})

    do_DELETE = do_POST = do_PUT


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve(tmp_path) as server:
        as_s3(server, monkeypatch)
        server.RequestHandlerClass, server.refusal, server.refused = Writable, lambda _: None, 0
        yield server


def check_build():
    for _ in range(2):
        assert samples(inline(fl.source(range(9)), "s3://bucket/cache")) == list(range(9))


@pytest.mark.parametrize(
    "refusal",
    [
        lambda request: request.server.refused < 5 and (400, "RequestTimeout"),
        lambda request: request.headers["If-None-Match"] and (501, "NotImplemented"),
        lambda request: request.headers["If-None-Match"] and (400, "InvalidArgument"),
        lambda request: request.command != "PUT" and (403, "AccessDenied"),
    ],
    ids=["slow upload", "no conditions", "conditions are invalid", "no deleting"],
)
def test_a_build_needs_only_plain_puts(server, refusal):
    server.refusal = refusal
    check_build()
    assert server.refused


def test_a_missing_key_may_be_forbidden(server):
    server.absent = 403
    check_build()


def test_a_forbidden_put_is_named(server):
    server.refusal = lambda _: (403, "AccessDenied")
    with pytest.raises(fl.SourceError, match=r"Cannot write s3://bucket/cache/.* 403 AccessDenied"):
        check_build()
