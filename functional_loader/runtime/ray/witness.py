"""How the trainer learns where a worker on another machine stands, even once it is dead or hung.

Workers leave notes with one small actor on the trainer's node. It exists only under a timeout or
after an accident: a note costs a round trip, so only a careful job leaves one for every record.
"""

import os
import sys
import threading
import traceback
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from functional_loader.pipeline.core.load import Address
from functional_loader.runtime.jobs import WorkerWorkspace
from functional_loader.runtime.ray import remote
from functional_loader.runtime.ray.cluster import Cluster

Note = tuple[int, list[int], str]
"""The job's number among its worker's, the host's words, and the stack if it has stood still."""

NO_NOTE: Note = -1, [0, 0, 0, 0], ""

_PATIENCE = 2.0


class Witness:
    """The trainer's side."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._actor: Any = None
        self.notes: dict[int, Note] = {}

    def summon(self) -> Any:
        if self._actor is None:
            ray = self._cluster.ray
            strategies = ray.util.scheduling_strategies
            here = strategies.NodeAffinitySchedulingStrategy(self._cluster.node, soft=True)
            options = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
            kind = remote.witness_class(ray).options(scheduling_strategy=here, **options)
            self._actor = kind.remote()
        return self._actor

    def read(self) -> bool:
        """Brings `notes` up to date. False if that could not be done."""
        ray = self._cluster.ray
        if self._actor is not None:
            with suppress(ray.exceptions.RayError):
                self.notes = ray.get(self._actor.read.remote(), timeout=_PATIENCE)
                return True
        return False

    def dismiss(self) -> None:
        if self._actor is not None:
            self._cluster.ray.kill(self._actor)
            self._actor = None


class WitnessedHost(WorkerWorkspace):
    """The worker's side."""

    copies_batches = True

    def __init__(self, ray: Any, serial: int, witness: Any) -> None:
        super().__init__()
        self._ray, self._serial, self._witness = ray, serial, witness
        self._job, self._told = -1, list[int]()
        self._lock, self._thread, self._pid = threading.Lock(), threading.get_ident(), os.getpid()

    def take_up(self, witness: Any) -> None:
        """Begins the next job, which is careful if it comes with a witness."""
        was_careful, self.careful = self.careful, witness is not None
        self._witness = witness or self._witness
        self._job, self._told = self._job + 1, []
        self.begin(0)
        if was_careful:  # Or a crash that overtook the last job's answer would be held against it.
            self._tell()

    def mark(self, address: Address | None) -> None:
        super().mark(address)
        if self.careful and self.words[1:] != self._told:
            self._told = self.words[1:]
            self._tell()

    def _tell(self, stack: str = "") -> None:
        if os.getpid() == self._pid:
            with self._lock, suppress(self._ray.exceptions.RayError):
                note = self._job, list(self.words), stack
                self._ray.get(self._witness.note.remote(self._serial, note))

    def keep_telling(self, timeout: float) -> None:
        self._tell()  # The worker is not ready until the witness is.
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
