"""The process executor's side in the trainer."""

import os
import select
import sys
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any

from functional_loader.runtime.executors.base import Executor, Worker
from functional_loader.runtime.executors.process import forks
from functional_loader.runtime.executors.process.arena import Arena, Held, Slot
from functional_loader.runtime.executors.process.child import Child, Launch
from functional_loader.runtime.executors.process.signals import CANNOT_START
from functional_loader.runtime.executors.process.slots import whole_grains
from functional_loader.runtime.executors.process.worker import Reply
from functional_loader.runtime.system import environment, memory
from functional_loader.runtime.work import results, shipping
from functional_loader.runtime.work.jobs import Report
from functional_loader.runtime.work.server import Answer

_GRACE = 0.5
"""Seconds in which a worker may end by itself, and so flush what user code has open."""


class Processes(Executor):
    """Its results are `Held`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._children: dict[int, Child] = {}
        self._poll = select.poll()
        self._cleanup = ExitStack()
        self._greeting: tuple[Any, ...] | None = None

    def start(self) -> None:
        folder = None
        with suppress(OSError):
            folder = os.getcwd()
        path = [os.fspath(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]
        variables = environment.variables(os.environ, self.settings.worker_env)
        try:
            memory.occupy_standard_streams()
            self.arena = Arena(self.settings.workers, self.settings.memory_limit)
            self._cleanup.callback(self.arena.close)
            self._cleanup.callback(os.close, shipment := memory.nameless_file())
            self._launch = Launch(path, folder, variables, shipment)
            self._cleanup.callback(forks.running.pop, self.arena, None)
            forks.running[self.arena] = self.disown
            super().start()  # They import NumPy while the pipeline is pickled.
            places = self._ship()
        except OSError as error:
            raise memory.refusal("shared memory for the pipeline", error) from None
        self._greeting = sys.argv, environment.log_levels(), self.arena.maps.stride, places
        for child in self._children.values():
            self._greet(child)

    def _ship(self) -> list[slice]:
        shipment = shipping.pack(self.program, self.settings.worker_init)
        self._definitions, places, start = shipment.definitions, [], 0
        for data in shipment.parts:
            memory.write(self._launch.shipment, start, data)
            places.append(slice(start, start + len(data)))
            start += -(-len(data) // 64) * 64
        return places

    def _start(self, number: int) -> Worker:
        try:
            child = Child(number, self._launch, self.arena, self._poll)
        except OSError as error:
            raise memory.refusal(f"a process for worker {number}", error) from None
        others = [other for other in self._children.values() if other.number != number]
        self._children = {each.descriptor: each for each in (*others, child)}
        self._greet(child)
        return child

    def _greet(self, child: Child) -> None:
        if self._greeting:
            child.tell((self.settings.info(child.number), *self._greeting))

    def wait(self, seconds: float) -> None:
        self._poll.poll(seconds * 1000)

    def _receive(self) -> None:
        for descriptor, events in self._poll.poll(0):
            child = self._children[descriptor]
            if events & select.POLLOUT:
                child.flush()
            self._read(child)
            if child.channel.ended:
                self._bury(child)

    def _read(self, child: Child) -> None:
        for message in child.channel.receive():
            if type(message) is Reply:
                self._report(child, self._unpacked(child.slots.popleft(), *message))
            elif message is None:
                child.ready = True
            else:
                environment.log_forwarded(message)

    def _unpacked(self, slot: Slot, answer: Answer, reserved: int, used: int) -> Report:
        hold = partial(Held, self.arena.lease(slot, reserved, used), slot)
        return answer.report(self._definitions, hold, whole_grains(used))

    def _watch(self, worker: Worker, seconds: float) -> None:
        if isinstance(worker, Child) and worker.is_alive():
            super()._watch(worker, seconds)

    def _bury(self, child: Child) -> None:
        how = child.ending()
        if not child.ready and child.process.returncode == CANNOT_START:
            raise self._cannot_start(child, child.notes.text())
        self._died(child, how, child.notes.text())

    def open(self, result: Held) -> Any:
        view, slot, (_, data, places, refers) = result.view, result.slot, result.placed
        buffers = [view[place] for place in places]
        if buffers and not self.arena.lend(slot):
            buffers = [buffer.copy() for buffer in buffers]
        return results.unpack(view[data], self._definitions if refers else (), buffers)

    @property
    def buffer_bytes(self) -> int:
        return self.arena.size

    def close(self) -> None:
        children, deadline = list(self._children.values()), monotonic() + _GRACE
        try:
            for child in children:
                child.channel.socket.close()
            for child in children:
                if child.ready:
                    child.await_exit(deadline)
        finally:
            for child in children:
                child.kill()
            for child in children:
                child.await_exit(deadline + 2 * _GRACE)
            self.workers, self._children = [], {}
            self._cleanup.close()

    def disown(self) -> None:
        for child in self._children.values():
            child.disown()
        for file in self.arena.file, self._launch.shipment:
            os.close(file)
