"""The process executor's side in the trainer.

`Processes` starts the template, asks it for workers, and talks to each through a `Child`. Results
arrive in the slots of an `Arena`.

If the trainer forks, as torch's own loader does, the fork must not keep our workers alive, nor see
its batches change when we reuse their slots. The fork hooks here see to both.
"""

import os
import pickle
import select
import signal
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic, sleep
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.runtime import environment, results, shared_memory
from functional_loader.runtime.executor import Executor, Worker
from functional_loader.runtime.jobs import STEPS, Job, Progress, Report, progress_of
from functional_loader.runtime.process import channel, signals
from functional_loader.runtime.process.arena import Arena, Held, Slot
from functional_loader.runtime.process.launcher import Launch, Launcher
from functional_loader.runtime.process.notes import Notes
from functional_loader.runtime.process.signals import CANNOT_START
from functional_loader.runtime.process.slots import whole_grains
from functional_loader.runtime.process.template import WorkerFiles
from functional_loader.runtime.process.worker import Assignment, Reply
from functional_loader.runtime.server import Answer


class Child(Worker):
    """The trainer's handle on one worker process.

    The worker has a session of its own, so a signal to the trainer's process group misses it. It
    also has a lifeline: a pipe whose closing makes the kernel kill the worker's whole group.
    """

    def __init__(self, number: int, launcher: Launcher, arena: Arena, poll: "select.poll") -> None:
        super().__init__(number)
        self._launcher, self._arena, self._poll = launcher, arena, poll
        self.slots: deque[Slot] = deque()
        with ExitStack() as theirs, ExitStack() as ours:
            theirs.callback(os.close, notes := shared_memory.nameless_file())
            self.notes = Notes(notes)
            own_end, self._their_end = map(ours.enter_context, channel.pair())
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            launcher.request(WorkerFiles(notes, watched, self._their_end.fileno()))
            self.channel, self.descriptor = channel.Channel(own_end, False), own_end.fileno()
            poll.register(self.descriptor, select.POLLIN)
            ours.callback(poll.unregister, self.descriptor)
            self._descriptors = ours.pop_all()

    def welcome(self) -> None:
        """Marks the worker as ready, once it has unpacked the pipeline."""
        self.ready = True
        self._their_end.close()  # No sooner: macOS may drop a socket that only a message holds.

    def send(self, job: Job) -> None:
        self.slots.append(slot := self._arena.take(self.number, job.track == STEPS))
        inputs = {key: (held.serial, held.placed) for key, held in job.inputs.items()}
        careful = bool(job.accidents)
        update = self.unsent_update()
        self.tell(Assignment(job.items, inputs, update, slot.number, slot.size, careful, job.fatal))

    def tell(self, message: Any) -> None:
        self.channel.send(message)
        self.flush()

    def flush(self) -> None:
        self.channel.flush()
        writing = select.POLLOUT if self.channel.unsent else 0
        self._poll.modify(self.descriptor, select.POLLIN | writing)

    def is_stranded(self) -> bool:
        """Whether the template died before this worker was ready."""
        return not self.ready and not self._launcher.is_alive()

    def progress(self) -> Progress:
        return progress_of(self.notes.words)

    def stack(self) -> str:
        """Signals the worker to write its stack into its notes, and waits a second for it."""
        text, deadline = (before := self.notes.text()), monotonic() + 1
        signals.send(self.notes.pid, signals.SHOW_STACK)
        while monotonic() < deadline:
            sleep(0.05)
            earlier, text = text, self.notes.text()
            if text == earlier != before:
                return text[len(before) :]
        return "(It does not answer: it is stopped, or waits in the kernel, as for a disk.)"

    def ending(self) -> tuple[int | None, str]:
        """The exit code and last output of the worker or, if that never ran, of its template."""
        if self.notes.exit_code is None and self.is_stranded():
            return self._launcher.process.returncode, self._launcher.notes.text()
        return self.notes.exit_code, self.notes.text()

    def ask_to_end(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_RDWR)

    def await_exit(self, deadline: float) -> None:
        notes, template = self.notes, self._launcher
        while notes.pid and notes.exit_code is None and template.is_alive():
            if monotonic() > deadline:
                return
            sleep(0.001)

    def kill(self) -> None:
        if self.notes.pid and self.notes.exit_code is None:
            signals.send(-self.notes.pid, signal.SIGKILL)  # With any that user code started.
        self.disown()  # If it is yet to be forked, it finds its lifeline closed.

    def stop(self) -> None:
        self.kill()
        self.await_exit(monotonic() + 1)
        # One that is stuck in the kernel may yet write, so its slots are never used again.
        while self.slots and (self.notes.exit_code is not None or not self.notes.pid):
            self._arena.discard(self.slots.pop())

    def disown(self) -> None:
        """Closes our ends of its channel and lifeline."""
        self._descriptors.close()


running: dict[Arena, Callable[[], None]] = {}
"""Each open arena, with what closes its pool's descriptors in a forked child."""
_FORKING = threading.local()


def _before() -> None:
    """Before a fork: copies the batches that the caller holds, for the child to keep."""
    views = [view for arena in list(running) for view in arena.lent()]
    _FORKING.batches = [(view, view.copy()) for view in views]


def _taken() -> list[tuple[Array, Array]]:
    return list(vars(_FORKING).pop("batches", ()))


def _in_child() -> None:
    """After a fork: lets go of the parent's workers, and makes the held batches private."""
    while running:
        running.popitem()[1]()
    for view, content in _taken():
        shared_memory.make_private(view, content)


os.register_at_fork(before=_before, after_in_parent=_taken, after_in_child=_in_child)


_LARGEST_COUNTED_BLOCK = 31 << 20
_GRACE = 0.5
"""Seconds in which a worker may end by itself, and so flush what user code has open."""


class Processes(Executor):
    """Workers that are processes. A job's results are `Held` in shared memory."""

    _launcher_class: type[Launcher] = Launcher

    def __post_init__(self) -> None:
        super().__post_init__()
        self._children: dict[int, Child] = {}
        self._launcher: Launcher | None = None
        self._poll = select.poll()
        self._heap_kept = 0
        self._cleanup = ExitStack()

    def start(self) -> None:
        try:
            self._launch = self._open_files()
            self._cleanup.callback(running.pop, self.arena, None)
            running[self.arena] = self.disown
            self._template()  # It imports NumPy while the pipeline is pickled.
            places = self._ship()
        except OSError as error:
            raise shared_memory.refusal("shared memory for the pipeline", error) from None
        self._greeting = environment.log_levels(), self.arena.maps.stride, places
        super().start()

    def _open_files(self) -> Launch:
        """Creates the shared files, and records the surroundings that every worker gets."""
        shared_memory.occupy_standard_streams()
        self.arena = Arena(self.settings.workers, self.settings.memory_limit)
        self._cleanup.callback(self.arena.close)
        self._cleanup.callback(os.close, shipment := shared_memory.nameless_file())
        self._cleanup.callback(os.close, setup := shared_memory.nameless_file())
        snapshot, folder = self.shipper.snapshot, None
        shared_memory.write(setup, 0, pickle.dumps((snapshot, sys.argv)))
        with suppress(OSError):
            folder = os.getcwd()
        variables = environment.variables(os.environ, self.settings.worker_env)
        return Launch(snapshot.path, folder, variables, setup, shipment, self.arena.file)

    def _ship(self) -> list[slice]:
        """Writes the pickled pipeline to shared memory. Returns where each of its parts lies."""
        shipment, launch, places, start = self.shipper.shipment, self._launch, [], 0
        for data in shipment.parts:
            shared_memory.write(launch.shipment, start, data)
            places.append(slice(start, start + len(data)))
            start += -(-len(data) // 64) * 64
        # The shipper keeps the parts for a restart. As views of this file, they cost no memory.
        whole = shared_memory.mapped(launch.shipment, 0, places[-1].stop, writable=False)
        shipment.parts[:] = [whole[place] for place in places]
        names = " ".join(shipment.libraries).encode()
        shared_memory.write(launch.setup, os.fstat(launch.setup).st_size, b"\0" + names)
        self._definitions = shipment.definitions
        return places

    def _template(self) -> Launcher:
        """The running template, which is started again if it has died."""
        if self._launcher and self._launcher.is_alive():
            return self._launcher
        if self._launcher:
            self._launcher.close()
        try:
            self._launcher = self._launcher_class(self._launch)
        except OSError as error:
            raise shared_memory.refusal("a process for the workers", error) from None
        return self._launcher

    def _start(self, number: int) -> Worker:
        try:
            child = Child(number, self._template(), self.arena, self._poll)
        except OSError as error:
            raise shared_memory.refusal(f"a process for worker {number}", error) from None
        others = [other for other in self._children.values() if other.number != number]
        self._children = {each.descriptor: each for each in (*others, child)}
        child.tell((self.settings.info(number), self.settings.memory_limit, *self._greeting))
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
        """Handles a worker whose process has ended."""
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
        if data.stop - data.start > self._heap_kept / 4:
            self._keep_heap(4 * (data.stop - data.start))
        return results.unpack(view[data], self._definitions if refers else (), buffers)

    def _keep_heap(self, size: int) -> None:
        """Keeps glibc from giving a batch's `bytes` back to the system, to fault in the next's.

        glibc keeps twice the largest block that it has freed, so one is allocated and left unused.
        """
        self._heap_kept = 2 * size
        np.empty(min(size, _LARGEST_COUNTED_BLOCK), np.uint8)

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
        """In a forked child: closes the descriptors that belong to the parent's workers."""
        for each in filter(None, [*self._children.values(), self._launcher]):
            each.disown()
        for file in self.arena.file, self._launch.shipment, self._launch.setup:
            os.close(file)
