"""What a process forked from the trainer inherits.

It keeps no worker alive, and its batches are its own: they stay as they are when the trainer goes
on and uses their buffers again, and what it writes to them stays with it.
"""

import os
import threading
from collections.abc import Callable

from functional_loader.runtime.executors.process.arena import Arena
from functional_loader.runtime.system import memory
from functional_loader.tensors import Array

running: dict[Arena, Callable[[], None]] = {}
"""Each open arena, with what closes its pool's descriptors in a forked child."""
_FORKING = threading.local()


def _before() -> None:
    views = [view for arena in list(running) for view in arena.lent()]
    _FORKING.batches = [(view, view.copy()) for view in views]


def _taken() -> list[tuple[Array, Array]]:
    return list(vars(_FORKING).pop("batches", ()))


def _in_child() -> None:
    while running:
        running.popitem()[1]()
    for view, content in _taken():
        memory.make_private(view, content)


os.register_at_fork(before=_before, after_in_parent=_taken, after_in_child=_in_child)
