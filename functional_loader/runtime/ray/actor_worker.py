"""What runs in an actor: it unpacks the pipeline, and then does one job for each call.

A job's batches come back within its answer. Each window or block is an object of its own, which
belongs to the trainer and so outlives the actor, but which only actors fetch.
"""

import os
import pickle
import sys
import threading
import traceback
from contextlib import suppress
from time import monotonic, sleep
from typing import Any, NamedTuple

import ray

from functional_loader.errors import SourceError
from functional_loader.pipeline import Address, Task
from functional_loader.runtime import environment
from functional_loader.runtime.executor import PATIENCE
from functional_loader.runtime.jobs import ResultLost, WorkerWorkspace
from functional_loader.runtime.results import Parcel, aligned_copy
from functional_loader.runtime.server import Answer, Server

_LEAST_APART = 32 << 10
_LARGEST_PRIVATE = 1 << 20
"""User code may write to a scratch array of its own, but the object store is read-only."""


class Note(NamedTuple):
    job: int = -1
    """The number of the job in hand, among its worker's."""
    words: tuple[int, ...] = (0, 0, 0, 0)
    stack: str = ""
    """Given only once the worker has stood still."""


class ReportingWorkspace(WorkerWorkspace):
    """Leaves notes with the progress actor."""

    copies_batches = True

    def __init__(self, serial: int, progress: Any) -> None:
        super().__init__()
        self._serial, self._progress = serial, progress
        self._job, self._told = -1, list[int]()
        self._lock, self._thread, self._pid = threading.Lock(), threading.get_ident(), os.getpid()

    def take_up(self, progress: Any) -> None:
        """Begins the next job, which is careful if it comes with the progress actor."""
        was_careful, self.careful = self.careful, progress is not None
        self._progress = progress or self._progress
        self._job, self._told = self._job + 1, []
        self.begin(0)
        if was_careful:  # Or a crash now could be blamed on the last job's record.
            self._tell()

    def mark(self, address: Address | None) -> None:
        super().mark(address)
        if self.careful and self.words[1:] != self._told:
            self._told = self.words[1:]
            self._tell()

    def _tell(self, stack: str = "") -> None:
        if os.getpid() == self._pid:
            with self._lock, suppress(ray.exceptions.RayError):
                note = Note(self._job, tuple(self.words), stack)
                ray.get(self._progress.note.remote(self._serial, note))

    def keep_telling(self, timeout: float) -> None:
        self._tell()  # The worker is not ready until the progress actor is.
        threading.Thread(target=self._beat, args=[timeout], daemon=True).start()

    def _beat(self, timeout: float) -> None:
        ticks, since = 0, monotonic()
        while True:
            sleep(min(timeout / 4, 1.0))
            if ticks != self.words[0]:
                ticks, since = self.words[0], monotonic()
                self._tell()
            elif self.words[1] and monotonic() - since > timeout / 3:
                self._tell("".join(traceback.format_stack(sys._current_frames()[self._thread])))


class RayReply(NamedTuple):
    answer: Answer
    sizes: list[int]
    logs: list[Any]


class RayServer(Server):
    _workspace: ReportingWorkspace

    def __init__(
        self, node: str, shipment: Any, greeting: bytes, progress: Any, logs: list[Any]
    ) -> None:
        self._node, self._logs, self._loss = node, logs, ""
        self._references: dict[int, Any] = {}
        self._opened: dict[int, Any] = {}
        serial, info, levels, timeout, memory_limit = pickle.loads(greeting)
        environment.forward_logs(levels, logs.append)
        snapshot, parts = shipment
        pickle.loads(snapshot).install()
        parts = [aligned_copy(p) if len(p) <= _LARGEST_PRIVATE else p for p in parts]
        super().__init__(parts, info, ReportingWorkspace(serial, progress))
        self._workspace.memory_limit = memory_limit
        if timeout is not None:
            self._workspace.keep_telling(timeout)

    def logged(self) -> list[Any]:
        records = self._logs[:]
        del self._logs[: len(records)]  # User code's threads may be adding to it.
        return records

    def do(self, message: bytes, references: dict[int, Any], progress: Any) -> Any:
        """The answer and, where the items are tasks, each one's parcel after it."""
        items, serials, dropped, update = pickle.loads(message)
        self._workspace.take_up(progress)
        self._references.update(references)
        for serial in dropped:
            self._references.pop(serial, None)
            self._opened.pop(serial, None)

        def keep(result: Any) -> Parcel:
            self._workspace.mark(None)
            parcel = self._packer.pack(result, _LEAST_APART)
            # User code may use the same memory for the next item.
            return parcel.private() if len(items) > 1 else parcel

        answer = self._answer(items, serials, update, keep)
        made = answer.results
        sizes = [len(p.data) + sum(map(len, p.buffers)) if p else 0 for p in made]
        if not isinstance(items[0], Task):
            return RayReply(answer, sizes, self.logged())
        return RayReply(answer._replace(results=[]), sizes, self.logged()), *made

    def _open(self, serials: dict[Any, int]) -> dict[Any, Any]:
        if new := list(self._references.keys() & serials.values()):
            wanted = [self._references[serial] for serial in new]
            # Ray takes a while to give a node up, and that wait must not count as a hang.
            while ray.wait(wanted, num_returns=len(wanted), timeout=PATIENCE)[1]:
                self._workspace.mark(None)
            try:
                fetched = ray.get(wanted)
            except ray.exceptions.RayError as error:
                self._loss, fetched = str(error), [None] * len(new)
            for serial, parcel in zip(new, fetched, strict=True):
                if parcel:
                    self._opened[serial] = parcel.open(self._packer.definitions)
                del self._references[serial]  # Ray prints a page for each try at a lost object.
        if not all(serial in self._opened for serial in serials.values()):
            raise ResultLost(f"Ray has lost a window or a block:\n\n{self._loss}")
        return {key: self._opened[serial] for key, serial in serials.items()}

    def _details(self, summary: Any, error: BaseException | None) -> bytes | None:
        where = (
            f"\nThis was on the Ray node {self._node}. "
            "Every node must see the data at the same path or URL as the trainer."
        )
        for each in error, *getattr(summary, "failures", {}).values():
            if each and (isinstance(each, SourceError) or isinstance(each.__cause__, OSError)):
                each.args = (str(each).removesuffix(where) + where,)
        return super()._details(summary, error)
