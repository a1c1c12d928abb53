"""The buffers: far-apart stretches of one sparse file, so that any number cost one descriptor.

The trainer lends a slot to each job, and the worker grows it as the results need.
"""

import errno
import os
import resource
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.pickling import Written
from functional_loader._util.tensors import Array
from functional_loader.runtime import shared_memory

GRAIN, _ALIGNMENT = 1 << 16, 64


class Placed(NamedTuple):
    """A `Parcel` that lies in a slot."""

    slot: int
    data: slice
    buffers: list[slice]
    refers: bool


def whole_grains(size: int) -> int:
    return -(-size // GRAIN) * GRAIN


def spacing_of(file: int) -> tuple[int, int]:
    """How far apart slots lie, which is the most that one can hold, and how many there can be."""
    stride, end = 1 << 33, (1 << 44) - 1  # A file on ext4 ends at 16 TB.
    with suppress(OSError):
        if "memfd:" in os.readlink(f"/proc/self/fd/{file}"):
            stride, end = 1 << 38, 1 << 62
    if 0 <= (limit := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) < end:
        stride, end = min(stride, max(limit // 256 // GRAIN, 1) * GRAIN), limit
    return stride, end // stride


class SlotMaps:
    """One process's view of the slots."""

    def __init__(self, file: int, stride: int) -> None:
        self.file, self.stride = file, stride
        self._pages: dict[int, Any] = {}

    def view(self, slot: int, size: int) -> Array:
        """A new array each time. Its views keep it alive, so its death shows that none is left."""
        pages = self._pages.get(slot)
        if pages is None or len(pages) < size:
            room = max(1 << (size - 1).bit_length(), GRAIN)
            try:
                pages = shared_memory.mapped(self.file, slot * self.stride, room).data
            except OSError as error:
                raise shared_memory.refusal(f"a buffer of {size:,} bytes", error) from None
            self._pages[slot] = pages
        return np.frombuffer(pages, np.uint8, size)

    def forget(self, slot: int) -> None:
        self._pages.pop(slot, None)


class Writer:
    """Fills one slot from its start."""

    def __init__(self, maps: SlotMaps, slot: int, reserved: int) -> None:
        self._maps, self._slot, self.reserved, self.used = maps, slot, reserved, 0
        self._given: list[tuple[int, Array, int]] = []

    def empty(self, size: int) -> Array:
        """The next `size` bytes of the slot, which grows if it must."""
        start = -(-self.used // _ALIGNMENT) * _ALIGNMENT
        if start + size > self.reserved:
            self._grow(whole_grains(start + size))
        memory = self._maps.view(self._slot, start + size)[start:]
        self.used = start + size
        self._given.append((_address(memory), memory, start))
        return memory

    def _grow(self, size: int) -> None:
        maps = self._maps
        try:
            if size > maps.stride:
                raise OSError(errno.EFBIG, f"one buffer holds {maps.stride:,} bytes at most")
            shared_memory.reserve(
                maps.file, self._slot * maps.stride + self.reserved, size - self.reserved
            )
        except OSError as error:
            raise shared_memory.refusal(f"a buffer of {size:,} bytes", error) from None
        self.reserved = size

    def place(self, data: Written, buffers: list[Array], refers: bool) -> Placed:
        """Puts the fields of a `Parcel` in the slot, and says where they lie."""
        places = list(map(self._place, buffers))
        data.copy_to(self.empty(data.size))
        self._given.clear()  # If the next result refers to this one's memory, it gets a copy.
        return Placed(self._slot, slice(self.used - data.size, self.used), places, refers)

    def _place(self, raw: Array) -> slice:
        """Where `raw` lies in the slot. It is copied there unless it came from `empty`."""
        address = _address(raw)
        for first, memory, start in self._given:
            if first <= address and address + len(raw) <= first + len(memory):
                return slice(start + address - first, start + address - first + len(raw))
        self.empty(len(raw))[:] = raw
        self._given.pop()
        return slice(self.used - len(raw), self.used)


def _address(array: Array) -> int:
    return array.__array_interface__["data"][0]  # type: ignore[no-any-return]
