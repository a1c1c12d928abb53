"""The trainer's bookkeeping of the shared buffers, which are called slots.

A slot is *taken* for a job, *leased* while any array refers to its results, and *lent* if the
caller has such an array. It is free again only when the last view of it has died, so a batch never
changes.
"""

import itertools
import os
import weakref
from collections import deque
from dataclasses import dataclass, field

from functional_loader._util.tensors import Array
from functional_loader.runtime import shared_memory
from functional_loader.runtime.process import slots

_MOST_LENT = 512
_SPARE_BYTES, _SPARE_SLOTS = 256 << 20, 16


@dataclass(slots=True, eq=False)
class Slot:
    """One buffer: a stretch of the shared file, of which `size` bytes are allocated."""

    number: int
    owner: int = 0
    """The number of its list of free slots. See `Arena.take`."""
    size: int = 0
    lease: "weakref.ref[Array] | None" = None


@dataclass(slots=True)
class Held:
    """A result as the trainer holds it. `view` keeps the slot from being used again."""

    view: Array
    slot: Slot
    placed: slots.Placed
    serial: int = field(default_factory=itertools.count().__next__)


class Arena:
    """All of a loader's slots. It gives free memory back to stay within `limit` bytes."""

    def __init__(self, workers: int, limit: int) -> None:
        self.file = shared_memory.nameless_file()
        stride, capacity = slots.spacing_of(self.file)
        self.maps, self._limit = slots.SlotMaps(self.file, stride), limit
        self._most_lent = min(_MOST_LENT, capacity // 4)
        self.size = self._free_size = self._lent_size = 0
        self._slots: list[Slot] = []
        self._bare: list[Slot] = []
        self._free: list[list[Slot]] = [[] for _ in range(2 * workers)]
        self._leased: dict[int, Slot] = {}
        self._lent: set[Slot] = set()
        # A view may die in any thread, or within the garbage collector: it only adds to this.
        self._returned: deque[weakref.ref[Array]] = deque()

    def take(self, worker: int, for_steps: bool) -> Slot:
        """A slot for this worker's next job, if possible one that it has used for such a job.

        The worker then has the pages mapped and cached. Batches and tasks' results keep to slots
        of their own, or every slot would grow to the size of the larger.
        """
        self._reclaim()
        owner = 2 * worker + for_steps
        free = self._free[owner]
        if not free and not for_steps:  # All workers read a task's result, so all have it mapped.
            free = max(self._free[::2], key=len)
        if not free:
            most = max(self._free, key=len)
            free = most if len(most) > _SPARE_SLOTS or self.size > self._limit / 2 else free
        if free:
            slot = free.pop()
            self._free_size -= slot.size
        elif self._bare:
            slot = self._bare.pop()
        else:
            self._slots.append(slot := Slot(len(self._slots)))
        slot.owner = owner
        if self._free_size and (self.size > self._limit or self._free_size > _SPARE_BYTES):
            self._trim(slot.size)
        return slot

    def lease(self, slot: Slot, size: int, used: int) -> Array:
        """A view of what a worker has written. The slot is free again when the view has died."""
        if size > 2 * (used + slots.GRAIN) and self.size > self._limit / 2:
            size = self._shrink(slot, size, slots.whole_grains(used))
        self.size += size - slot.size
        slot.size = size
        view = self.maps.view(slot.number, used)
        lease = weakref.ref(view, self._returned.append)
        self._leased[id(lease)], slot.lease = slot, lease
        return view

    def _shrink(self, slot: Slot, size: int, needed: int) -> int:
        """Frees a slot's unused tail, or every slot would grow to the size of the largest batch."""
        start = slot.number * self.maps.stride + needed
        return needed if shared_memory.release(self.file, start, size - needed) else size

    def lend(self, slot: Slot) -> bool:
        """Whether the caller may keep views of this slot. One that holds too much gets copies."""
        if slot not in self._lent:
            self._reclaim()
            too_much = self._lent_size + slot.size > self._limit / 2
            if self._lent and (too_much or len(self._lent) >= self._most_lent):
                return False
            self._lent.add(slot)
            self._lent_size += slot.size
        return True

    def lent(self) -> list[Array]:
        """The views that the caller still holds."""
        views = (slot.lease() for slot in list(self._lent) if slot.lease)
        return [view for view in views if view is not None]

    def _reclaim(self) -> None:
        """Frees the slots whose views have died."""
        while self._returned:
            slot = self._leased.pop(id(self._returned.popleft()))
            slot.lease = None
            if slot in self._lent:
                self._lent.remove(slot)
                self._lent_size -= slot.size
            self._free[slot.owner].append(slot)
            self._free_size += slot.size

    def _trim(self, usual: int) -> None:
        """Empties free slots while over the limit, or while far more is free than jobs need.

        The blocks of a group are freed together, and the group after the next needs as much again.
        """
        in_use = self.size - self._free_size - self._lent_size
        spare = max(_SPARE_BYTES, len(self._free) * usual, 2 * in_use)
        while self._free_size and (self.size > self._limit or self._free_size > spare):
            slot = max(self._free, key=len).pop(0)
            self._free_size -= slot.size
            self.discard(slot)

    def discard(self, slot: Slot) -> None:
        """Empties a slot that nobody reads or writes."""
        if shared_memory.release(self.file, slot.number * self.maps.stride, self.maps.stride):
            self.size -= slot.size
            slot.size = 0
        self.maps.forget(slot.number)
        self._bare.append(slot)

    def close(self) -> None:
        """Frees all but the batches that the caller holds, which keep the file alive."""
        for slot in self._slots:
            start, view = slot.number * self.maps.stride, slot.lease() if slot.lease else None
            if view is not None and slot in self._lent:
                # The fork hooks no longer know this batch, so it must be private from now on.
                shared_memory.copy_on_write(view, self.file, start)
            else:
                shared_memory.release(self.file, start, self.maps.stride)
            self.maps.forget(slot.number)
        os.close(self.file)
