"""The process executor's side in the trainer."""

import os
import pickle
import select
import signal
import sys
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any

from functional_loader.runtime.executors.base import Executor, Worker
from functional_loader.runtime.executors.process import forks
from functional_loader.runtime.executors.process.arena import Arena, Held, Slot
from functional_loader.runtime.executors.process.child import Child
from functional_loader.runtime.executors.process.launcher import Launch, Launcher
from functional_loader.runtime.executors.process.signals import CANNOT_START
from functional_loader.runtime.executors.process.slots import whole_grains
from functional_loader.runtime.executors.process.worker import Reply
from functional_loader.runtime.system import environment, memory
from functional_loader.runtime.work import results
from functional_loader.runtime.work.jobs import Report
from functional_loader.runtime.work.server import Answer

_GRACE = 0.5
"""Seconds in which a worker may end by itself, and so flush what user code has open."""


class Processes(Executor):
    """Its results are `Held`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._children: dict[int, Child] = {}
        self._launcher: Launcher | None = None
        self._poll = select.poll()
        self._cleanup = ExitStack()

    def start(self) -> None:
        try:
            self._launch = self._open_files()
            self._cleanup.callback(forks.running.pop, self.arena, None)
            forks.running[self.arena] = self.disown
            self._template()  # It imports NumPy while the pipeline is pickled.
            places = self._ship()
        except OSError as error:
            raise memory.refusal("shared memory for the pipeline", error) from None
        self._greeting = environment.log_levels(), self.arena.maps.stride, places
        super().start()

    def _open_files(self) -> Launch:
        memory.occupy_standard_streams()
        self.arena = Arena(self.settings.workers, self.settings.memory_limit)
        self._cleanup.callback(self.arena.close)
        self._cleanup.callback(os.close, shipment := memory.nameless_file())
        self._cleanup.callback(os.close, setup := memory.nameless_file())
        snapshot, folder = self.shipper.snapshot, None
        memory.write(setup, 0, pickle.dumps((snapshot, sys.argv)))
        with suppress(OSError):
            folder = os.getcwd()
        variables = environment.variables(os.environ, self.settings.worker_env)
        return Launch(snapshot.path, folder, variables, setup, shipment, self.arena.file)

    def _ship(self) -> list[slice]:
        shipment, launch, places, start = self.shipper.shipment, self._launch, [], 0
        for data in shipment.parts:
            memory.write(launch.shipment, start, data)
            places.append(slice(start, start + len(data)))
            start += -(-len(data) // 64) * 64
        # The shipper keeps the parts for a restart. As views of this file, they cost no memory.
        whole = memory.mapped(launch.shipment, 0, places[-1].stop, writable=False)
        shipment.parts[:] = [whole[place] for place in places]
        names = " ".join(shipment.libraries).encode()
        memory.write(launch.setup, os.fstat(launch.setup).st_size, b"\0" + names)
        self._definitions = shipment.definitions
        return places

    def _template(self) -> Launcher:
        if self._launcher and self._launcher.is_alive():
            return self._launcher
        if self._launcher:
            self._launcher.close()
        try:
            self._launcher = Launcher(self._launch)
        except OSError as error:
            raise memory.refusal("a process for the workers", error) from None
        return self._launcher

    def _start(self, number: int) -> Worker:
        try:
            child = Child(number, self._template(), self.arena, self._poll)
        except OSError as error:
            raise memory.refusal(f"a process for worker {number}", error) from None
        others = [other for other in self._children.values() if other.number != number]
        self._children = {each.descriptor: each for each in (*others, child)}
        child.tell((self.settings.info(number), *self._greeting))
        return child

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
                child.welcome()
            else:
                environment.log_forwarded(message)

    def _unpacked(self, slot: Slot, answer: Answer, reserved: int, used: int) -> Report:
        hold = partial(Held, self.arena.lease(slot, reserved, used), slot)
        return answer.report(self._definitions, hold, whole_grains(used))

    def _watch(self, worker: Worker, seconds: float) -> None:
        if isinstance(worker, Child) and worker.is_stranded():
            self._bury(worker)
        else:
            super()._watch(worker, seconds)

    def _bury(self, child: Child) -> None:
        code, last_words = child.ending()
        if not child.ready and code == CANNOT_START:
            raise self._cannot_start(child, last_words)
        how = "has ended" if code is None else f"exited with status {code}"
        with suppress(ValueError):
            how = f"was killed by {signal.Signals(-(code or 0)).name}"
        self._died(child, how, last_words)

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
                child.ask_to_end()
            for child in children:
                if child.ready:
                    child.await_exit(deadline)
        finally:
            for child in children:
                child.kill()
            for child in children:
                child.await_exit(deadline + 2 * _GRACE)
            self.workers, self._children = [], {}
            if self._launcher:
                self._launcher.close()  # Last, since it reaps the workers.
            self._cleanup.close()

    def disown(self) -> None:
        for each in filter(None, [*self._children.values(), self._launcher]):
            each.disown()
        for file in self.arena.file, self._launch.shipment, self._launch.setup:
            os.close(file)
