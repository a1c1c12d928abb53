"""What a process forked from the trainer inherits.

It keeps no worker alive, and its batches are its own: they stay as they are when the trainer goes
on and uses their buffers again, and what it writes to them stays with it.
"""

import os
import threading
from typing import Protocol

from functional_loader.runtime import memory
from functional_loader.runtime.process.arena import Arena
from functional_loader.tensors import Array


class Pool(Protocol):
    arena: Arena

    def disown(self) -> None: ...


running: set[Pool] = set()
_FORKING = threading.local()


def _before() -> None:
    views = [view for pool in list(running) for view in pool.arena.lent()]
    _FORKING.batches = [(view, view.copy()) for view in views]


def _taken() -> list[tuple[Array, Array]]:
    batches: list[tuple[Array, Array]] = vars(_FORKING).pop("batches", [])
    return batches


def _in_child() -> None:
    while running:
        running.pop().disown()
    for view, content in _taken():
        memory.make_private(view, content)


os.register_at_fork(before=_before, after_in_parent=_taken, after_in_child=_in_child)
