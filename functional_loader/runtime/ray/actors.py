"""The Ray executor's side in the trainer.

A job counts as finished once its batches have been copied into the trainer's own memory. So a
batch cannot be lost, is writable, and holds no part of the object store however long it is kept.
"""

import itertools
import math
import pickle
import weakref
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, sleep
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from functional_loader.errors import WorkerError
from functional_loader.pipeline import Address, log
from functional_loader.runtime import environment
from functional_loader.runtime.executor import PATIENCE, Executor, Worker
from functional_loader.runtime.jobs import STEPS, Job, Progress, Report, progress_of
from functional_loader.runtime.ray import actor_classes
from functional_loader.runtime.ray.actor_worker import Note, RayReply
from functional_loader.runtime.ray.cluster import Cluster
from functional_loader.runtime.results import Parcel
from functional_loader.runtime.server import INPUTS_KEPT

_PATIENCE = 2.0


class ProgressActor:
    """Tells the trainer where a worker on another machine stands, even once it is dead or hung.

    Workers leave notes with one small actor on the trainer's node. That actor exists only under a
    timeout or after a lost worker. A note costs a round trip, so only a retried job leaves one for
    every record.
    """

    def __init__(self, node: str) -> None:
        self._node = node
        self._actor: Any = None
        self.notes: dict[int, Note] = {}

    def handle(self) -> Any:
        if self._actor is None:
            here = NodeAffinitySchedulingStrategy(self._node, soft=True)
            options = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
            kind = actor_classes.progress_class().options(scheduling_strategy=here, **options)
            self._actor = kind.remote()
        return self._actor

    def read(self) -> bool:
        """Brings `notes` up to date. False if that could not be done."""
        if self._actor is not None:
            with suppress(ray.exceptions.RayError):
                self.notes = ray.get(self._actor.read.remote(), timeout=_PATIENCE)
                return True
        return False

    def dismiss(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


@dataclass(eq=False)
class InStore:
    """A window or a block in the object store, where it stays while this refers to it."""

    serial: int
    reference: Any
    size: int


class Actor(Worker):
    """The trainer's handle on one actor. Its jobs wait here until it is ready, so they can move.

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
        message = pickle.dumps((job.items, serials, dropped, self.unsent_update()), 5)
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


_UNPLACED = 10.0
"""Seconds after which an actor that has no node may never get one."""

_REMIND = 60.0


class Actors(Executor):
    """Workers that are Ray actors. A step gives a private `Parcel`, and a task an `InStore`."""

    workers: list[Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._cluster = Cluster(self.settings.ray_options, self.settings.worker_env)
        self._progress = ProgressActor(self._cluster.node)
        self._serials = itertools.count()
        self._stored: weakref.WeakValueDictionary[int, InStore] = weakref.WeakValueDictionary()
        self._shipment: Any = None
        self._levels = environment.log_levels()
        self._read_at = self._remind_at = 0.0
        self._informed = False

    def start(self) -> None:
        super().start()  # Ray finds them nodes while the pipeline is pickled.
        shipment = self.shipper.shipment
        self._definitions = shipment.definitions
        self._shipment = ray.put((pickle.dumps(self.shipper.snapshot), shipment.parts))
        for actor in self.workers:
            self._greet(actor)
        room, asked = self._cluster.room(), self.settings.workers
        if room is not None and room < asked:  # Not an error, since the cluster may grow.
            short = "The Ray cluster has room for %d of %d workers. %s"
            log.warning(short, room, asked, self._cluster.shortage())

    def _start(self, number: int) -> Worker:
        actor = Actor(number, next(self._serials), self._cluster, self._progress)
        if self._shipment is not None:
            self._greet(actor)
        return actor

    def _greet(self, actor: Actor) -> None:
        timeout = self.settings.timeout
        info = self.settings.info(actor.number)
        greeting = info, self._levels, timeout, self.settings.memory_limit
        actor.greet(self._shipment, greeting, self._progress.handle() if timeout else None)

    def wait(self, seconds: float) -> None:
        self._cluster.check()
        if oldest := [actor.calls[0][0] for actor in self.workers if actor.calls]:
            ray.wait(oldest, timeout=seconds)
        else:
            sleep(seconds)

    def _receive(self) -> None:
        self._cluster.check()
        # Asking for an answer also has Ray bring it to this node, in the background.
        if answers := [call[0] for actor in self.workers for call in actor.calls]:
            arrived = set(ray.wait(answers, num_returns=len(answers), timeout=0)[0])
            for actor in list(self.workers):
                while actor.calls and actor.calls[0][0] in arrived and self._read(actor):
                    pass
        if starting := [actor for actor in self.workers if actor.jobs and not actor.ready]:
            self._relieve(starting)

    def _read(self, actor: Actor) -> bool:
        """Takes in the actor's oldest answer. False if this node has evicted it meanwhile."""
        try:
            answer = ray.get(actor.calls[0][0], timeout=PATIENCE)
        except ray.exceptions.GetTimeoutError:
            return False
        except ray.exceptions.RayError as error:
            self._bury(actor, error)
            return False
        _, *references = actor.calls.popleft()
        if actor.ready:
            actor.answered += 1
            self._report(actor, self._unpacked(references, answer))
        elif actor.node:
            self._welcome(actor, *answer)
        else:
            actor.node = answer
        return True

    def _welcome(self, actor: Actor, failure: str, logs: list[Any]) -> None:
        environment.log_forwarded(*logs)
        if failure:
            raise self._cannot_start(actor, failure)
        actor.ready = True
        for job in actor.jobs:
            actor.send(job)

    def _unpacked(self, references: list[Any], reply: RayReply) -> Report:
        answer, sizes, logs = reply
        environment.log_forwarded(*logs)
        if not references:
            return answer.report(self._definitions, Parcel.private, sum(sizes))
        stored = list(map(InStore, self._serials, references, sizes))
        self._stored.update({each.serial: each for each in stored})
        return answer._replace(results=stored).report(self._definitions, lambda r: r, sum(sizes))

    def _relieve(self, starting: list[Actor]) -> None:
        """Moves jobs from actors that may never get a node to those that have one."""
        ready = [actor.number for actor in self.workers if actor.ready]
        for actor in starting if ready else ():
            # A stream is worth a short wait: it would otherwise share a worker for good.
            unplaced = not actor.node and monotonic() - actor.born > _UNPLACED
            for job in [job for job in actor.jobs if unplaced or not job.pinned]:
                actor.jobs.remove(job)
                if not job.pinned:
                    self._again.append(job)
                    continue
                if self._pins[job.track] == actor.number:
                    self._pins[job.track] = min(ready, key=list(self._pins.values()).count)
                self.submit(job, None)
            actor.stale = actor.stale and bool(actor.jobs)

    def _bury(self, actor: Actor, error: Exception) -> None:
        """Handles an actor that Ray reports as dead, or as impossible to start."""
        errors = ray.exceptions
        if isinstance(error, errors.RuntimeEnvSetupError | errors.ActorUnschedulableError):
            raise self._cannot_start(actor, str(error))
        how = f"at {actor.node} was lost" if actor.node else "was lost"
        if isinstance(error, errors.OutOfMemoryError):
            how = f"at {actor.node} got SIGKILL from Ray's memory monitor"
        if actor.jobs and actor.jobs[0].accidents:
            self._progress.read()
        self._died(actor, how, str(error))

    def _watch(self, worker: Any, seconds: float) -> None:
        now = monotonic()
        if not worker.node:
            if now - worker.born > _UNPLACED and now > self._remind_at:
                self._remind_at = now + _REMIND
                log.warning(
                    "%d of %d workers still wait for Ray to place and start them. %s",
                    sum(not actor.node for actor in self.workers),
                    len(self.workers),
                    self._cluster.shortage(),
                )
            return
        if self.settings.timeout and worker.ready:
            if self._read_at != self._watched:  # Once for all the workers.
                self._read_at, self._informed = self._watched, self._progress.read()
            seconds *= self._informed
        super()._watch(worker, seconds)

    def _replace(
        self, worker: Worker, item: int | None, address: Address | None, error: WorkerError | None
    ) -> Worker:
        timed_out = worker.stalled >= (self.settings.timeout or math.inf)
        if timed_out and worker.progress().item is None:  # It never began: its node is to blame.
            item = error = None
        return super()._replace(worker, item, address, error)

    def open(self, result: Any) -> Any:
        return result.open(self._definitions)

    @property
    def buffer_bytes(self) -> int:
        return sum(stored.size for each in self._stored.valuerefs() if (stored := each()))

    def close(self) -> None:
        super().close()
        if self._cluster.connected:
            self._progress.dismiss()
        self._shipment = None
