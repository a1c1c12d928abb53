"""The process executor's side in the trainer."""

import itertools
import os
import select
import sys
from contextlib import suppress
from time import monotonic
from typing import Any

from functional_loader.errors import LoaderError
from functional_loader.pipeline.run.program import Program
from functional_loader.runtime import environment, memory, results, shipping
from functional_loader.runtime.executor import Executor, Worker
from functional_loader.runtime.jobs import Outcome, Report
from functional_loader.runtime.process import forks
from functional_loader.runtime.process.arena import Arena
from functional_loader.runtime.process.child import Child, Launch
from functional_loader.runtime.process.signals import CANNOT_START
from functional_loader.runtime.process.slots import whole_grains
from functional_loader.runtime.settings import Settings
from functional_loader.runtime.stats import Meter

_GRACE = 0.5
"""Seconds in which a worker may end by itself, and so flush what user code has open."""


class Processes(Executor):
    """A result is `(view, slot, serial, slot's number, where it lies)`, and holds its slot."""

    def __init__(self, program: Program, settings: Settings, meter: Meter) -> None:
        super().__init__(program, settings, meter)
        self._children: dict[int, Child] = {}
        self._poll = select.poll()
        self._serials = itertools.count()
        self._files: list[int] = []
        self._greeting: tuple[Any, ...] | None = None
        self.arena: Arena
        self._open = False

    def start(self) -> None:
        folder = None
        with suppress(OSError):
            folder = os.getcwd()
        path = [os.fspath(entry) for entry in sys.path if isinstance(entry, str | os.PathLike)]
        variables = environment.variables(os.environ, self.settings.worker_env)
        try:
            memory.occupy_standard_streams()
            self.arena, self._open = Arena(self.settings.workers, self.settings.memory_limit), True
            forks.running.add(self)
            self._files.append(memory.nameless_file())
            self._launch = Launch(path, folder, variables, self._files[0])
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
        for data in shipment.pickled, *shipment.buffers:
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
            if type(message) is tuple:
                self._report(child, self._unpacked(child, *message))
            elif message is None:
                child.ready = True
            else:
                environment.log_forwarded(message)

    def _unpacked(
        self, child: Child, packed: list[Any], seconds: float, size: int, used: int, tally: Any
    ) -> Report:
        view = self.arena.lease(slot := child.slots.popleft(), size, used)
        outcomes: list[Outcome] = []
        for place, rest in packed:
            try:
                summary, error = results.unpack(rest, self._definitions) if rest else (None, None)
            except LoaderError as failure:  # It belongs to the step that needs this result.
                summary, error = None, failure
            result = place and (view, slot, next(self._serials), slot.number, place)
            outcomes.append((result, summary, error))
        return Report(outcomes, seconds, whole_grains(used), tally)

    def _watch(self, worker: Worker, seconds: float) -> None:
        if isinstance(worker, Child) and worker.is_alive():
            super()._watch(worker, seconds)

    def _bury(self, child: Child) -> None:
        how = child.ending()
        if not child.ready and child.process.returncode == CANNOT_START:
            raise self._cannot_start(child, child.notes.text())
        self._died(child, how, child.notes.text())

    def open(self, result: Any) -> Any:
        view, slot, _, _, (data, places, refers) = result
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
            if self._open:
                self._open = False
                forks.running.discard(self)
                self.arena.close()
            while self._files:
                os.close(self._files.pop())

    def disown(self) -> None:
        for child in self._children.values():
            child.disown()
        for file in self.arena.file, *self._files:
            os.close(file)
