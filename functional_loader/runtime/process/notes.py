"""A small file in which a worker leaves what must outlast it: its place, and its last words."""

import os

from functional_loader.runtime import memory

SIZE, TEXT = 1 << 16, 64


def create() -> int:
    """The file, positioned so that whatever is written to it becomes the text."""
    file = memory.nameless_file()
    try:
        memory.reserve(file, 0, SIZE)
        os.lseek(file, TEXT, os.SEEK_SET)
    except OSError:
        os.close(file)
        raise
    return file


class Notes:
    def __init__(self, file: int) -> None:
        self._pages = memory.mapped(file, 0, SIZE).data
        self.words = self._pages[:32].cast("Q")

    def text(self) -> str:
        return bytes(self._pages[TEXT:]).partition(b"\0")[0].decode(errors="replace")
