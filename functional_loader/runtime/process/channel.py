"""Messages over a socket. The trainer's end never waits, so neither side can block the other."""

import pickle
import socket
import struct
from collections import deque
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CHUNK = 1 << 16


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        with suppress(OSError):  # macOS starts with 8 kB.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    return ends


class Channel:
    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket, self.ended = end, False
        self.unsent: deque[Any] = deque()
        self._partial = bytearray()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, 5)
        self.unsent.append(_LENGTH.pack(len(data)) + data)
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                if (sent := self.socket.send(unsent[0], _NO_SIGPIPE)) < len(unsent[0]):
                    unsent[0] = memoryview(unsent[0])[sent:]
                else:
                    unsent.popleft()
        except BlockingIOError:
            pass
        except ConnectionError:
            unsent.clear()  # The other end is gone, as `receive` will find.

    def receive(self) -> list[Any]:
        """The messages that one read completes. Sets `ended` once the other end has closed."""
        try:
            data: Any = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        self.ended = not data
        if self._partial:
            self._partial += data
            data = self._partial
        messages, start = [], 0
        while len(data) - start >= 8:
            if (stop := start + 8 + _LENGTH.unpack_from(data, start)[0]) > len(data):
                break
            messages.append(pickle.loads(data[start + 8 : stop]))
            start = stop
        if start or data is not self._partial:
            self._partial = bytearray(data[start:])
        return messages
