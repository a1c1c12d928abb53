"""Serves a folder's files by range on loopback, 30 ms late, for as little CPU as Python allows."""

import asyncio
import re
import sys
from pathlib import Path

DELAY = 0.030
_REQUEST = re.compile(rb"GET /(\S+) .*?range: bytes=(\d+)-(\d+)", re.IGNORECASE | re.DOTALL)


class Connection(asyncio.Protocol):
    def __init__(self, files: dict[bytes, memoryview]) -> None:
        self.files, self.received = files, b""

    def connection_made(self, transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            asyncio.get_running_loop().call_later(DELAY, self.reply, self.received)
            self.received = b""

    def reply(self, request: bytes) -> None:
        content = self.files[request.split()[1][1:]]
        head = f"200 OK\r\ncontent-length: {len(content)}"
        if asked := _REQUEST.match(request):
            start, whole = int(asked[2]), len(content)
            content = content[start : int(asked[3]) + 1]
            head = f"206 Partial Content\r\ncontent-length: {len(content)}\r\n"
            head += f"content-range: bytes {start}-{start + len(content) - 1}/{whole}"
        self.transport.write(f'HTTP/1.1 {head}\r\netag: "1"\r\n\r\n'.encode() + content)


async def serve(folder: Path) -> None:
    files = {path.name.encode(): memoryview(path.read_bytes()) for path in folder.iterdir()}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Connection(files), "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, sys.stdin.read)  # It ends with whoever started it.


if __name__ == "__main__":
    asyncio.run(serve(Path(sys.argv[1])))
