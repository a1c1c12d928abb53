"""The template process's whole life: import the pipeline's libraries once, then fork the workers.

The workers share its memory, and a replacement starts at once. It runs none of the pipeline, and
keeps no import that starts a thread or leaves a file open, so forking it is always safe.
It imports only the standard library by itself, since even NumPy may be told to start threads.
"""

import faulthandler
import gc
import os
import pickle
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import NamedTuple

from functional_loader.runtime import environment
from functional_loader.runtime.process import signals

FATE, FATE_AT = struct.Struct("qqq"), 32
"""In a worker's notes: its process id, its exit code, and whether it has ended."""

_WORKER = f"{__package__}.worker"


class Files(NamedTuple):
    """The descriptors that the template is started with."""

    notes: int
    lifeline: int
    requests: int
    setup: int
    """The snapshot and the trainer's arguments, then a zero byte and the libraries' names."""
    shipment: int
    arena: int


class WorkerFiles(NamedTuple):
    """The descriptors that come with a request for a worker."""

    notes: int
    lifeline: int
    channel: int


def run() -> None:
    """The template's main function.

    Its arguments are the descriptors in `Files`, and then the packages that it must not import.
    """
    files = Files(*map(int, sys.argv[1].split(",")))
    serve(files, lambda: _prepare(files, refused=sys.argv[2].split(",")))


def serve(files: Files, prepare: Callable[[], None]) -> None:
    """Calls `prepare`, and then forks workers. Returns only in a worker whose work has ended."""
    faulthandler.enable(files.notes, all_threads=False)
    with signals.last_words_in(files.notes):
        prepare()
        own = _fork_on_request(files)
    with signals.last_words_in(own.notes):
        signals.settle(own.notes, own.lifeline)
        for file in files.notes, files.lifeline, files.setup:
            os.close(file)
        server = import_module(_WORKER).start(own, files.shipment, files.arena)
    server.serve()


def _prepare(files: Files, refused: list[str]) -> None:
    """Imports the worker's code and the pipeline's libraries, for all workers to share."""
    command = [sys.executable, *sys.orig_argv[1:]]
    place, variables = 2 - len(sys.argv), dict(os.environ)

    def share(name: str) -> None:
        if (package := name.partition(".")[0]) not in refused and not _imports_cleanly(name):
            # An import cannot be undone, so start again without it. Requests wait meanwhile.
            command[place] += f",{package}"
            os.execve(sys.executable, command, variables)

    snapshot, sys.argv[:] = pickle.loads(_read(files.setup))
    snapshot.install()
    environment.unpacking = True
    share(_WORKER)  # Meanwhile the trainer pickles the pipeline. Then it sends the first request.
    share("numpy.random")  # Or each worker would import it, to watch its global generator.
    _await(files.requests)
    for name in _read(files.setup).rpartition(b"\0")[2].decode().split():
        share(name)
    environment.unpacking = False
    gc.freeze()  # Or a worker's collector would write to every page, and so get its own copy.


def _read(file: int) -> bytes:
    return os.pread(file, os.fstat(file).st_size, 0)


def _imports_cleanly(name: str) -> bool:
    """Imports a module, and tells whether that left no thread and no open file behind."""
    if not os.path.isdir("/proc/self/task"):
        return True  # Threads cannot be counted here, so nothing is imported.
    before = _unshareable()
    try:
        import_module(name)
    except BaseException:
        return False  # A worker that needs it will meet the error, and report it.
    return _unshareable() <= before


def _unshareable() -> set[str]:
    """Threads, which a fork would lose, and open files, whose offsets the forks would share."""
    found = {f"thread {number}" for number in os.listdir("/proc/self/task")}
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):  # That of the listing itself is closed by now.
            if (path := os.readlink(f"/proc/self/fd/{number}")) not in (os.devnull, "/dev/urandom"):
                found.add(f"{number} {path}")
    return found


def _await(*files: int) -> list[int]:
    poll = select.poll()
    for file in files:
        poll.register(file, select.POLLIN)
    return [file for file, _ in poll.poll()]


def _fork_on_request(files: Files) -> WorkerFiles:
    """Forks a worker for each request, and reaps those that end. Returns only in a worker."""
    workers: dict[int, WorkerFiles] = {}
    bell, ringer = socket.socketpair()
    with socket.socket(fileno=files.requests) as requests, bell, ringer:
        ringer.setblocking(False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(ringer.fileno())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        while True:
            if bell.fileno() in _await(files.requests, bell.fileno()):
                bell.recv(4096)
                _reap(workers)
                continue
            if not (received := socket.recv_fds(requests, 1, len(WorkerFiles._fields))[1]):
                os._exit(0)
            own = WorkerFiles(*received)
            if pid := _fork(own):
                workers[pid] = own
                os.close(own.lifeline)
            elif pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for other in workers.values():
                    os.close(other.notes)
                    os.close(other.channel)
                return own


def _fork(own: WorkerFiles) -> int | None:
    """As `os.fork`, but a failure is reported to the trainer and gives `None`."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()  # Or each worker would print again what an import has printed.
    try:
        pid = os.fork()
    except OSError as error:
        advice = "Raise the limit on processes (ulimit -u, or pids.max), or use fewer workers."
        os.write(own.notes, f"Cannot get a process: {error.strerror}. {advice}".encode())
        os.close(own.lifeline)
        _announce_end(own, 0, signals.CANNOT_START)
        return None
    if pid == 0:
        os.setsid()
        signals.tie(own.lifeline, os.getpid())
        os.pwrite(own.notes, FATE.pack(os.getpid(), 0, False), FATE_AT)
    return pid


def _reap(workers: dict[int, WorkerFiles]) -> None:
    for pid in list(workers):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            signals.send(-pid, signal.SIGKILL)  # Any process that user code started.
            _announce_end(workers.pop(pid), pid, os.waitstatus_to_exitcode(status))


def _announce_end(worker: WorkerFiles, pid: int, code: int) -> None:
    """Ends the channel, even where a process that the worker started still holds it open."""
    os.pwrite(worker.notes, FATE.pack(pid, code, True), FATE_AT)
    os.close(worker.notes)
    with socket.socket(fileno=worker.channel) as channel, suppress(OSError):
        channel.shutdown(socket.SHUT_RDWR)
