"""A TCP proxy on loopback that breaks long replies off, between a real client and a real server."""

import contextlib
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


@contextlib.contextmanager
def cutting_proxy(url, after, times):
    """Yields its URL and a list of cuts. The first `times` long replies end after `after` bytes."""
    cuts, stopping = [], threading.Event()

    def relay(client, address, proxy):
        with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server:
            sent = 0
            while not stopping.is_set():
                for ready in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := ready.recv(1024)):
                        return
                    (server if ready is client else client).sendall(data)
                    sent = 0 if ready is client else sent + len(data)
                    if sent > after and len(cuts) < times:
                        cuts.append(sent)
                        return

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), relay) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", cuts
        finally:
            stopping.set()
            proxy.shutdown()
