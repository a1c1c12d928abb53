"""One worker process, as the trainer holds it.

It is a fresh interpreter in a session of its own, so a signal to the trainer's group misses it.
When the trainer ends, however it does, the lifeline closes and the kernel ends its whole group.
"""

import fcntl
import os
import select
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from time import monotonic, sleep
from typing import Any, NamedTuple

from functional_loader.runtime.executors.base import Worker
from functional_loader.runtime.executors.process import channel, notes
from functional_loader.runtime.executors.process.arena import Arena, Slot
from functional_loader.runtime.executors.process.signals import CANNOT_START, SHOW_STACK, TRAINERS
from functional_loader.runtime.executors.process.worker import Request
from functional_loader.runtime.system import memory
from functional_loader.runtime.work.jobs import Job, Progress, progress_of

_BOOTSTRAP = f"""\
import os, sys
files, sys.path[:] = [*map(int, sys.argv[1:6])], sys.argv[6:]
try:
    from functional_loader.runtime.executors.process.worker import start
    worker = start(*files)
except BaseException:
    import traceback
    os.write(files[0], traceback.format_exc()[-60000:].encode(errors="replace"))
    os._exit({CANNOT_START})
worker.serve()
"""


class Launch(NamedTuple):
    """The trainer's surroundings when the loader was made. Replacements get the same."""

    path: Sequence[str]
    folder: str | None
    variables: Mapping[str, str]
    shipment: int


class Child(Worker):
    def __init__(self, number: int, launch: Launch, arena: Arena, poll: "select.poll") -> None:
        super().__init__(number)
        self._arena, self._poll = arena, poll
        self.slots: deque[Slot] = deque()
        with ExitStack() as theirs, ExitStack() as ours, ExitStack() as failure:
            theirs.callback(os.close, notes_file := memory.nameless_file())
            self.notes = notes.Notes(notes_file)
            own_end, their_end = channel.pair()
            ours.callback(own_end.close)
            theirs.callback(their_end.close)
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            files = notes_file, their_end.fileno(), watched, launch.shipment, arena.file
            # The worker inherits this mask, which shields it until it has handlers of its own.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, TRAINERS)
                self.process = _spawn(launch, files)
                failure.callback(self.await_exit, monotonic() + 1)
                failure.callback(self.process.kill)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)  # A Ctrl-C meanwhile lands here.
            self.channel, self.descriptor = channel.Channel(own_end, False), own_end.fileno()
            _tie(watched, self.process.pid)
            poll.register(self.descriptor, select.POLLIN)
            ours.callback(poll.unregister, self.descriptor)
            self._descriptors = ours.pop_all()
            failure.pop_all()

    def send(self, job: Job) -> None:
        self.slots.append(slot := self._arena.take(self.number))
        inputs = {key: (held.serial, held.placed) for key, held in job.inputs.items()}
        self.tell(Request(job.items, inputs, slot.number, slot.size, bool(job.accidents)))

    def tell(self, message: Any) -> None:
        self.channel.send(message)
        self.flush()

    def flush(self) -> None:
        self.channel.flush()
        writing = select.POLLOUT if self.channel.unsent else 0
        self._poll.modify(self.descriptor, select.POLLIN | writing)

    def is_alive(self) -> bool:
        """If it is not, its channel ends, even where a process that it forked holds that open."""
        if self.process.poll() is not None:
            with suppress(OSError):
                self.channel.socket.shutdown(socket.SHUT_RDWR)
        return self.process.returncode is None

    def progress(self) -> Progress:
        return progress_of(self.notes.words)

    def stack(self) -> str:
        text, deadline = (before := self.notes.text()), monotonic() + 1
        self.process.send_signal(SHOW_STACK)
        while monotonic() < deadline:
            sleep(0.05)
            earlier, text = text, self.notes.text()
            if text == earlier != before:
                return text[len(before) :]
        return "(It does not answer: it is stopped, or waits in the kernel, as for a disk.)"

    def ending(self) -> str:
        """How it ended, for one that has closed its channel."""
        self.await_exit(monotonic() + 1)
        if (code := self.process.returncode) is None:
            return "closed its connection"
        with suppress(ValueError):
            return f"was killed by {signal.Signals(-code).name}"
        return f"exited with status {code}"

    def await_exit(self, deadline: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(max(deadline - monotonic(), 0))

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # With any process that user code started.
        self._descriptors.close()

    def stop(self) -> None:
        self.kill()
        self.await_exit(monotonic() + 1)
        # One that is stuck in the kernel may yet write, so its slots are never used again.
        while self.slots and self.process.returncode is not None:
            self._arena.discard(self.slots.pop())

    def disown(self) -> None:
        """In a process forked from the trainer, which must not keep the lifeline open."""
        self._descriptors.close()
        self.process.returncode = 0


def _spawn(launch: Launch, files: Sequence[int]) -> "subprocess.Popen[bytes]":
    flags: Any = getattr(subprocess, "_args_from_interpreter_flags", list)
    command = [sys.executable, *flags(), "-c", _BOOTSTRAP, *map(str, files), *launch.path]
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        pass_fds=files,
        cwd=launch.folder if launch.folder and os.path.isdir(launch.folder) else None,
        env=launch.variables,
        start_new_session=True,
    )


def _tie(watched: int, group: int) -> None:
    """Has the kernel signal the group when the pipe closes: that works during any C call too."""
    with suppress(OSError):
        fcntl.fcntl(watched, fcntl.F_SETOWN, -group)
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(watched, fcntl.F_SETFL, os.O_ASYNC)
