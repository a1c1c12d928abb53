"""A web server on loopback that serves a folder by range, and misbehaves on request.

It also lists as S3 does, with each subfolder as a bucket.
"""

import contextlib
import email.utils
import os
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape


class Server(ThreadingHTTPServer):
    """Each request takes the next of `faults`, which is None, a status, or one of these:

    drop: no reply. stall: none until the server stops. cut: the body breaks off. whole: the range
    is ignored. short: the body is shorter than its range. shifted: another range is sent.
    """

    request_queue_size = 256
    daemon_threads = False

    def __init__(self, folder, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = []
        self.delay = 0
        self.tags = True
        self.range_status = 206
        self.absent = 404
        self.query = None  # When set, a request with any other query is refused.
        self.barrier = None  # When set, a request waits there for the others.
        self.connections = []
        self.times = False
        self.headers = {}  # Sent with each fault's status.
        self.logins = []  # Each request's Authorization header.
        self.keys = {}  # Keys that no disk can hold, such as "bucket/a//b", and their files.
        self.page = 1000
        self.stalled, self.stopping = threading.Event(), threading.Event()

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        server, url, wanted = self.server, urlsplit(self.path), self.headers["Range"]
        server.requests.append((self.command, unquote(url.path), wanted))
        server.logins.append(self.headers["Authorization"])
        try:
            fault = server.faults.pop(0)
        except IndexError:
            fault = None
        time.sleep(server.delay)
        if server.barrier:
            server.barrier.wait(20)
        key, query = unquote(url.path).lstrip("/"), dict(parse_qsl(url.query))
        path = server.keys.get(key, server.folder / key)
        if fault == "stall":
            server.stalled.set()
            server.stopping.wait()
        if fault in ("drop", "stall"):
            self.close_connection = True
        elif isinstance(fault, int):
            self.reply(fault, f"failed: {self.path}".encode(), server.headers)
        elif server.query not in (None, url.query):
            self.reply(403, f"bad signature: {url.query}".encode())
        elif "list-type" in query:
            self.reply(200, self.listing(key.strip("/"), query), cut=fault == "cut")
        elif not path.is_file():
            self.reply(server.absent, b"")
        else:
            self.send_file(path, None if fault == "whole" else wanted, fault)

    do_HEAD = do_GET

    def listing(self, bucket, query):
        folder, prefix, entries = self.server.folder, query.get("prefix", ""), {}
        files = {
            str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()
        }
        for key, path in (files | self.server.keys).items():
            if key.startswith(f"{bucket}/{prefix}"):
                rest = key[len(f"{bucket}/{prefix}") :]
                if "delimiter" in query and "/" in rest:
                    key = prefix + rest.partition("/")[0] + "/"
                    entries[key] = (
                        f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>"
                    )
                else:
                    entries[prefix + rest] = (
                        f"<Contents><Key>{escape(prefix + rest)}</Key><ETag>{tag(path)}</ETag>"
                        f"<Size>{path.stat().st_size}</Size>"
                        "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
                    )
        start = int(query.get("continuation-token", 0))
        stop = start + self.server.page
        body = [entries[key] for key in sorted(entries)[start:stop]]
        if stop < len(entries):
            body += [f"<NextContinuationToken>{stop}</NextContinuationToken>"]
            body += ["<IsTruncated>true</IsTruncated>"]
        return f"<ListBucketResult>{''.join(body)}</ListBucketResult>".encode()

    def send_file(self, path, wanted, fault):
        stat = path.stat()
        headers = {"Accept-Ranges": "bytes"}
        if self.server.tags:
            headers["ETag"] = tag(path)
        if self.server.times:
            headers["Last-Modified"] = email.utils.formatdate(stat.st_mtime, usegmt=True)
        start, stop = 0, stat.st_size
        if wanted:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
            start = int(first) if first else max(stop - int(last), 0)
            stop = min(int(last) + 1, stop) if first and last else stop
            if start >= stop:
                self.reply(416, b"", {"Content-Range": f"bytes */{stat.st_size}"})
                return
            if fault == "shifted":
                start, stop = start - 1, stop - 1
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        with path.open("rb") as file:
            file.seek(start)
            body = file.read((stop - start) // (2 if fault == "short" else 1))
        self.reply(self.server.range_status if wanted else 200, body, headers, fault == "cut")

    def reply(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut


def tag(path):
    return f'"{path.stat().st_mtime_ns}-{path.stat().st_size}"'


def as_s3(server, monkeypatch):
    """Makes s3:// URLs mean this server, with dummy keys and none of the machine's own."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZUR"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(server.folder / ".aws/config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(server.folder / ".aws/credentials"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", server.url)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, server.url.removeprefix("http://"))
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "TESTKEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "TESTSECRET")
    server.times = True


@contextlib.contextmanager
def serve(folder, port=0):
    with Server(folder, port) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.stopping.set()
            server.shutdown()
            thread.join()
            for connection in server.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
