"""A small shared file that outlasts a worker: its current record, its exit code and its last
output.
"""

import os

from functional_loader.runtime import shared_memory
from functional_loader.runtime.process.template import FATE, FATE_AT

SIZE, TEXT = 1 << 16, 64


class Notes:
    """A view of that file. Whatever the worker writes to its descriptor becomes the `text`."""

    def __init__(self, file: int) -> None:
        shared_memory.reserve(file, 0, SIZE)
        os.lseek(file, TEXT, os.SEEK_SET)
        self._pages = shared_memory.mapped(file, 0, SIZE).data
        self.words = self._pages[:FATE_AT].cast("Q")

    @property
    def pid(self) -> int:
        """0 until the worker has been forked."""
        return int(FATE.unpack_from(self._pages, FATE_AT)[0])

    @property
    def exit_code(self) -> int | None:
        _, code, ended = FATE.unpack_from(self._pages, FATE_AT)
        return code if ended else None

    def text(self) -> str:
        return bytes(self._pages[TEXT:]).partition(b"\0")[0].decode(errors="replace")
