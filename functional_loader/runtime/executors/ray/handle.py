"""One actor, as the trainer holds it. Its jobs stay here until it is ready, so they can move."""

import pickle
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

import ray

from functional_loader.runtime.executors.base import Worker
from functional_loader.runtime.executors.ray.cluster import Cluster
from functional_loader.runtime.executors.ray.progress import ProgressActor
from functional_loader.runtime.executors.ray.worker import Note
from functional_loader.runtime.work.jobs import STEPS, Job, Progress, progress_of
from functional_loader.runtime.work.server import INPUTS_KEPT


@dataclass(eq=False)
class InStore:
    """A window or a block in the object store, where it stays while this refers to it."""

    serial: int
    reference: Any
    size: int


class Actor(Worker):
    """
    Attributes:
        calls: For each call that is still open, the references to its answer and its parcels.
        node: Its node's name, once it has one.
        answered: How many jobs it has finished.
    """

    def __init__(self, number: int, serial: int, cluster: Cluster, progress: ProgressActor) -> None:
        super().__init__(number)
        self.serial, self._cluster, self._progress = serial, cluster, progress
        self.node, self.answered = "", 0
        self._held: OrderedDict[int, None] = OrderedDict()
        self._actor = cluster.actor()
        self.calls: deque[list[Any]] = deque([[self._actor.settle.remote(cluster.variables)]])

    def greet(self, shipment: Any, greeting: tuple[Any, ...], progress: Any) -> None:
        message = pickle.dumps((self.serial, *greeting))
        self.calls.append([self._actor.start.remote(shipment, message, progress)])

    def send(self, job: Job) -> None:
        if not self.ready:
            return
        # Sending a reference is slow, so the trainer tracks which ones the actor holds already.
        held, serials, new = self._held, {}, {}
        for key, stored in job.inputs.items():
            serials[key] = stored.serial
            if stored.serial not in held:
                held[stored.serial], new[stored.serial] = None, stored.reference
            held.move_to_end(stored.serial)
        dropped = [held.popitem(False)[0] for _ in range(len(held) - len(serials) - INPUTS_KEPT)]
        message = pickle.dumps((job.items, serials, dropped), 5)
        progress = self._progress.handle() if job.accidents else None
        if job.track == STEPS:
            self.calls.append([self._actor.do.remote(message, new, progress)])
        else:
            do = self._actor.do.options(num_returns=1 + len(job.items))
            self.calls.append(do.remote(message, new, progress))

    def progress(self) -> Progress:
        job, words, stack = self._progress.notes.get(self.serial, Note())
        ticks, item, address = progress_of(words)
        ticks += self.answered
        if not (self.ready and self.jobs):
            return Progress(ticks, None, None)
        careful = bool(self.jobs[0].accidents)
        # Any other note may be older than the record in hand.
        if job == self.answered and (careful or stack):
            return Progress(ticks, item or 0, address)
        return Progress(ticks, None if careful else 0, None)

    def stack(self) -> str:
        stack = self._progress.notes.get(self.serial, Note()).stack
        return stack or "(It does not answer: it is stopped, or in a call that holds the GIL.)"

    def stop(self) -> None:
        self.calls.clear()
        if self._cluster.connected:
            ray.kill(self._actor)
