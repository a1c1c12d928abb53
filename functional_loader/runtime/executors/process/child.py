"""One worker process, as the trainer holds it.

Like the template that forks it, it has a session and a lifeline of its own: a signal to the
trainer's group misses it, and the trainer's end takes its whole group along.
"""

import os
import select
import signal
import socket
from collections import deque
from contextlib import ExitStack, suppress
from time import monotonic, sleep
from typing import Any

from functional_loader.runtime.executors.base import Worker
from functional_loader.runtime.executors.process import channel, signals
from functional_loader.runtime.executors.process.arena import Arena, Slot
from functional_loader.runtime.executors.process.launcher import Launcher
from functional_loader.runtime.executors.process.notes import Notes
from functional_loader.runtime.executors.process.template import WorkerFiles
from functional_loader.runtime.executors.process.worker import Request
from functional_loader.runtime.system import memory
from functional_loader.runtime.work.jobs import Job, Progress, progress_of


class Child(Worker):
    def __init__(self, number: int, launcher: Launcher, arena: Arena, poll: "select.poll") -> None:
        super().__init__(number)
        self._launcher, self._arena, self._poll = launcher, arena, poll
        self.slots: deque[Slot] = deque()
        with ExitStack() as theirs, ExitStack() as ours:
            theirs.callback(os.close, notes := memory.nameless_file())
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
        self.ready = True
        self._their_end.close()  # No sooner: macOS may drop a socket that only a message holds.

    def send(self, job: Job) -> None:
        self.slots.append(slot := self._arena.take(self.number))
        inputs = {key: (held.serial, held.placed) for key, held in job.inputs.items()}
        careful = bool(job.accidents)
        self.tell(Request(job.items, inputs, slot.number, slot.size, careful, job.fatal))

    def tell(self, message: Any) -> None:
        self.channel.send(message)
        self.flush()

    def flush(self) -> None:
        self.channel.flush()
        writing = select.POLLOUT if self.channel.unsent else 0
        self._poll.modify(self.descriptor, select.POLLIN | writing)

    def is_stranded(self) -> bool:
        """Whether its template died before it was ready. One that is ready needs no template."""
        return not self.ready and not self._launcher.is_alive()

    def progress(self) -> Progress:
        return progress_of(self.notes.words)

    def stack(self) -> str:
        text, deadline = (before := self.notes.text()), monotonic() + 1
        signals.send(self.notes.pid, signals.SHOW_STACK)
        while monotonic() < deadline:
            sleep(0.05)
            earlier, text = text, self.notes.text()
            if text == earlier != before:
                return text[len(before) :]
        return "(It does not answer: it is stopped, or waits in the kernel, as for a disk.)"

    def ending(self) -> tuple[int | None, str]:
        """The exit code and last words, its own or its template's, once its channel has ended."""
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
        self._descriptors.close()
