"""A small file in which a worker leaves what must outlast it: its place, and its last words."""

import os

from functional_loader.runtime.system import memory

SIZE, TEXT = 1 << 16, 64


class Notes:
    """Whatever is written to `file` from now on becomes the text."""

    def __init__(self, file: int) -> None:
        memory.reserve(file, 0, SIZE)
        os.lseek(file, TEXT, os.SEEK_SET)
        self._pages = memory.mapped(file, 0, SIZE).data
        self.words = self._pages[:32].cast("Q")

    def text(self) -> str:
        return bytes(self._pages[TEXT:]).partition(b"\0")[0].decode(errors="replace")
