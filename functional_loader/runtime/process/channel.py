"""Messages over a socket. The trainer's end never waits, so neither side can block the other."""

import pickle
import socket
import struct
from contextlib import suppress
from typing import Any

_LENGTH = struct.Struct("<Q")
NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_CHUNK = 1 << 16


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        with suppress(OSError):  # macOS starts with 8 kB.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
    return ends


class Channel:
    """Pickled messages, each behind its length. What the socket cannot take waits in `unsent`."""

    def __init__(self, end: socket.socket, blocking: bool) -> None:
        end.setblocking(blocking)
        self.socket, self.ended = end, False
        self.unsent, self._received = bytearray(), bytearray()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, 5)
        self.unsent += _LENGTH.pack(len(data)) + data
        self.flush()

    def flush(self) -> None:
        unsent = self.unsent
        try:
            while unsent:
                del unsent[: self.socket.send(unsent, NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except ConnectionError:
            unsent.clear()  # The other end is gone, as `receive` will find.

    def receive(self) -> list[Any]:
        """The messages that one read completes. Sets `ended` once the other end has closed."""
        try:
            chunk = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except ConnectionError:
            chunk = b""
        self.ended = not chunk
        data, messages = self._received, []
        data += chunk
        while len(data) >= 8 and (stop := 8 + _LENGTH.unpack_from(data)[0]) <= len(data):
            messages.append(pickle.loads(data[8:stop]))
            del data[:stop]
        return messages
