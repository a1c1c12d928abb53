"""A web server on loopback that serves a folder by range, and misbehaves on request."""

import contextlib
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


class Server(ThreadingHTTPServer):
    """Each request takes the next of `faults`: a status, "cut", "drop", "whole" or None."""

    request_queue_size = 256
    daemon_threads = False

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.faults = []
        self.delay = 0
        self.tags = True
        self.range_status = 206
        self.query = None  # When set, a request with any other query is refused.
        self.barrier = None  # When set, a request waits there for the others.
        self.connections = []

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
        try:
            fault = server.faults.pop(0)
        except IndexError:
            fault = None
        time.sleep(server.delay)
        if server.barrier:
            server.barrier.wait(20)
        path = server.folder / unquote(url.path).lstrip("/")
        if fault == "drop":
            self.close_connection = True
        elif isinstance(fault, int):
            self.reply(fault, f"failed: {self.path}".encode())
        elif server.query not in (None, url.query):
            self.reply(403, f"bad signature: {url.query}".encode())
        elif not path.is_file():
            self.reply(404, b"")
        else:
            self.send_file(path, None if fault == "whole" else wanted, cut=fault == "cut")

    do_HEAD = do_GET

    def send_file(self, path, wanted, cut):
        stat = path.stat()
        headers = {"Accept-Ranges": "bytes"}
        if self.server.tags:
            headers["ETag"] = f'"{stat.st_mtime_ns}-{stat.st_size}"'
        start, stop = 0, stat.st_size
        if wanted:
            first, last = re.fullmatch(r"bytes=(\d*)-(\d*)", wanted).groups()
            start = int(first) if first else max(stop - int(last), 0)
            stop = min(int(last) + 1, stop) if first and last else stop
            if start >= stop:
                self.reply(416, b"", {"Content-Range": f"bytes */{stat.st_size}"})
                return
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        with path.open("rb") as file:
            file.seek(start)
            self.reply(
                self.server.range_status if wanted else 200, file.read(stop - start), headers, cut
            )

    def reply(self, status, body, headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        self.close_connection = cut


@contextlib.contextmanager
def serve(folder):
    with Server(folder) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
            for connection in server.connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
