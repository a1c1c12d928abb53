"""A read-only object store on loopback that is as slow as a real one, and costs little CPU.

It answers after 30 ms, and sends 80 MB/s on each connection. A URL's path is a file's path in the
served folder, so each subfolder is a bucket. It speaks plain HTTP with ranges, and enough of S3 to
list a bucket. It checks no signatures.
"""

import contextlib
import http.client
import json
import os
import re
import socket
import socketserver
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import parse_qsl, unquote
from xml.sax.saxutils import escape

DELAY, BYTES_A_SECOND = 0.030, 80e6
_BURST = 2**20  # The bytes sent between two pauses.
_RANGE = re.compile(rb"\r\nrange: bytes=(\d+)-(\d*)", re.IGNORECASE)
_MODIFIED = "last-modified: Mon, 01 Jan 2024 00:00:00 GMT\r\n"
_COUNTS = "/.counts"


@contextlib.contextmanager
def serving(folder: str | Path, port: int = 0) -> Iterator[str]:
    """Serves a folder from another process, and gives its address. It ends with this process."""
    command = [sys.executable, __file__, str(folder), str(port)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def counts(address: str) -> dict[str, float]:
    """The server's `requests`, `bytes` and `seconds` so far. Requests add up their seconds."""
    with contextlib.closing(http.client.HTTPConnection(address.removeprefix("http://"))) as client:
        client.request("GET", _COUNTS)
        return json.load(client.getresponse())


class _Server(socketserver.ThreadingTCPServer):
    """It lists the folder once, so a request opens no file."""

    daemon_threads = allow_reuse_address = True
    request_queue_size = 4096

    def __init__(self, folder: Path, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Connection)
        self.counts = {"requests": 0, "bytes": 0, "seconds": 0.0}
        self.files: dict[str, tuple[Path, int, str]] = {}
        self._descriptors: dict[str, int] = {}
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            stat = path.stat()
            tag = f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}"'
            self.files[f"/{path.relative_to(folder).as_posix()}"] = path, stat.st_size, tag

    def descriptor(self, path: Path, tag: str) -> int:
        """Hard links to one file share a descriptor."""
        if tag not in self._descriptors:
            self._descriptors[tag] = os.open(path, os.O_RDONLY)
        return self._descriptors[tag]

    def listing(self, bucket: str, prefix: str, delimiter: str) -> str:
        """S3's ListObjectsV2, in one page."""
        objects, folders = [], set()
        for path, (_, size, tag) in self.files.items():
            if not path.startswith(f"{bucket}/{prefix}"):
                continue
            key = path[len(bucket) + 1 :]
            end = key.find(delimiter, len(prefix)) if delimiter else -1
            if end >= 0:
                folders.add(escape(key[: end + 1]))
                continue
            objects.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{size}</Size><ETag>{tag}</ETag>"
                "<LastModified>2024-01-01T00:00:00.000Z</LastModified></Contents>"
            )
        common = [f"<CommonPrefixes><Prefix>{f}</Prefix></CommonPrefixes>" for f in sorted(folders)]
        return f"<ListBucketResult>{''.join(objects + common)}</ListBucketResult>"


class _Connection(socketserver.BaseRequestHandler):
    server: _Server

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        received = b""
        with contextlib.suppress(ConnectionError):
            while data := self.request.recv(65536):
                received += data
                if received.endswith(b"\r\n\r\n"):
                    self._answer(received)
                    received = b""

    def _answer(self, request: bytes) -> None:
        method, target, _ = request.split(b" ", 2)
        path, _, query = target.decode().partition("?")
        server, started = self.server, time.monotonic()
        if path == _COUNTS:
            self._send_text("200 OK", json.dumps(server.counts))
            return
        server.counts["requests"] += 1
        time.sleep(DELAY)
        file = server.files.get(unquote(path))
        if file:
            self._send_file(*file, _RANGE.search(request), method == b"HEAD")
        elif "list-type=2" in query:
            asked = dict(parse_qsl(query))
            prefix, delimiter = asked.get("prefix", ""), asked.get("delimiter", "")
            self._send_text("200 OK", server.listing(path.rstrip("/"), prefix, delimiter))
        else:
            self._send_text("404 Not Found", "")
        server.counts["seconds"] += time.monotonic() - started

    def _send_text(self, status: str, text: str) -> None:
        body = text.encode()
        head = f"HTTP/1.1 {status}\r\ncontent-length: {len(body)}\r\n\r\n"
        self.request.sendall(head.encode() + body)

    def _send_file(
        self, path: Path, size: int, tag: str, asked: re.Match | None, only_head: bool
    ) -> None:
        start, stop, status = 0, size, "200 OK"
        if asked:
            start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
            status = f"206 Partial Content\r\ncontent-range: bytes {start}-{stop - 1}/{size}"
        if asked and start >= stop:
            self._send_text("416 Range Not Satisfiable", "")
            return
        head = f"HTTP/1.1 {status}\r\ncontent-length: {stop - start}\r\netag: {tag}\r\n"
        self.request.sendall(f"{head}{_MODIFIED}\r\n".encode())
        if only_head:
            return
        source, due = self.server.descriptor(path, tag), time.monotonic()
        while start < stop:
            # A client that has stopped reading for a while gets no burst to make up for it.
            due = max(due, time.monotonic() - _BURST / BYTES_A_SECOND)
            count = min(stop - start, _BURST)
            due += count / BYTES_A_SECOND
            if due > time.monotonic() + 0.002:
                time.sleep(max(due - time.monotonic(), 0))
            sent = os.sendfile(self.request.fileno(), source, start, count)
            self.server.counts["bytes"] += sent
            start += sent


if __name__ == "__main__":
    store = _Server(Path(sys.argv[1]), int(sys.argv[2]))
    threading.Thread(target=store.serve_forever, daemon=True).start()
    print(store.server_address[1], flush=True)
    sys.stdin.read()
