"""What signals and exit statuses mean to a worker and its template."""

import ctypes
import faulthandler
import fcntl
import os
import select
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

TRAINERS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a job. The trainer decides what they mean."""

SHOW_STACK = signal.SIGURG
CANNOT_START = 86


@contextmanager
def last_words_in(notes: int) -> Iterator[None]:
    """A failure to start ends the process, with its traceback where the trainer will find it."""
    try:
        yield
    except BaseException:
        os.write(notes, traceback.format_exc()[-60000:].encode(errors="replace"))
        os._exit(CANNOT_START)


def send(pid: int, number: int) -> None:
    """To a process that may have ended. A negative `pid` stands for its whole group."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def tie(lifeline: int, group: int) -> None:
    """Has the kernel kill the process group when the `lifeline` pipe closes.

    Unlike a Python handler or thread, that works while the process is inside a long C call.
    """
    with suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        if hasattr(fcntl, "F_SETSIG"):
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    if poll.poll(0):  # It has closed already.
        send(-group, signal.SIGKILL)


def settle(notes: int, lifeline: int) -> None:
    """Sets up a new worker: it ignores the trainer's signals, and logs crashes to its notes."""
    libc = ctypes.CDLL(None)
    for number in TRAINERS:
        # Handlers, since programs that user code starts would inherit SIG_IGN.
        signal.signal(number, lambda *_: None)
        # Python's own would run on faulthandler's small stack, which a few at once overflow.
        libc.signal(number, libc.getpid)
    os.register_at_fork(after_in_child=_restore)
    faulthandler.enable(notes, all_threads=False)
    faulthandler.register(SHOW_STACK, notes, all_threads=False)
    if not hasattr(fcntl, "F_SETSIG"):  # Otherwise no thread, so that user code may fork safely.
        # macOS ignores the lifeline's SIGIO, and a Python handler would wait for the GIL.
        libc.signal(signal.SIGIO, libc._exit)
        # Started while the signals are still blocked, so that they all go to the main thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, [SHOW_STACK])
        threading.Thread(target=_watch, args=[lifeline], daemon=True).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _restore() -> None:
    for number in TRAINERS:
        signal.signal(number, signal.SIG_DFL)


def _watch(lifeline: int) -> None:
    """For systems whose pipes send no signal."""
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)
