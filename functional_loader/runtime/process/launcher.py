"""The template process, as the trainer holds it.

It is a fresh interpreter in a session of its own, so a signal to the trainer's group misses it.
When the trainer ends, however it does, the lifeline closes and the kernel ends the template.
"""

import os
import signal
import socket
import subprocess
import sys
from array import array
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from functional_loader.runtime import shared_memory
from functional_loader.runtime.process import channel, signals
from functional_loader.runtime.process.notes import Notes
from functional_loader.runtime.process.template import Files, WorkerFiles

_BOOTSTRAP = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.template import run; run()"
)


class Launch(NamedTuple):
    """The trainer's surroundings when the workers started. Replacements get the same."""

    path: Sequence[str]
    folder: str | None
    variables: Mapping[str, str]
    setup: int
    shipment: int
    arena: int


class Launcher:
    """Starts the template, and passes requests for workers on to it."""

    def __init__(self, launch: Launch) -> None:
        with ExitStack() as theirs, ExitStack() as ours, ExitStack() as failure:
            theirs.callback(os.close, notes := shared_memory.nameless_file())
            self.notes = Notes(notes)
            self._requests, requests = channel.pair()
            ours.callback(self._requests.close)
            theirs.callback(requests.close)
            watched, lifeline = os.pipe()
            ours.callback(os.close, lifeline)
            theirs.callback(os.close, watched)
            shared = launch.setup, launch.shipment, launch.arena
            # The template keeps this mask, and so does a worker until it has handlers of its own.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, signals.TRAINERS)
                files = Files(notes, watched, requests.fileno(), *shared)
                self.process = self._begin(launch, files, ours)
                failure.callback(self._end)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)  # A Ctrl-C meanwhile lands here.
            signals.tie(watched, self.process.pid)
            self._descriptors = ours.pop_all()
            failure.pop_all()

    def _begin(self, launch: Launch, files: Files, ours: ExitStack) -> Any:
        """Starts the template's process. `ours` closes the descriptors that it must not hold."""
        return _spawn(launch, files)

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def request(self, files: WorkerFiles) -> None:
        """Asks for a worker, and does not wait for it."""
        with suppress(ConnectionError):  # The template has died, as `is_alive` will find.
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", files)
            self._requests.sendmsg([b"."], [rights], channel.NO_SIGPIPE)  # `send_fds` drops flags.

    def close(self) -> None:
        self._descriptors.close()
        self._end()

    def _end(self) -> None:
        if self.is_alive():
            signals.send(-self.process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)

    def disown(self) -> None:
        """In a process forked from the trainer, which must not keep the lifeline open."""
        self._descriptors.close()
        self.process.returncode = 0


def _spawn(launch: Launch, files: Files) -> "subprocess.Popen[bytes]":
    flags: Any = getattr(subprocess, "_args_from_interpreter_flags", list)
    arguments = ",".join(map(str, files)), "", *launch.path
    return subprocess.Popen(
        [sys.executable, *flags(), "-c", _BOOTSTRAP, *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=files,
        cwd=launch.folder if launch.folder and os.path.isdir(launch.folder) else None,
        env=launch.variables,
        start_new_session=True,
    )
