"""What signals and exit statuses mean to a worker."""

import ctypes
import faulthandler
import fcntl
import os
import signal
import threading

TRAINERS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
"""Slurm sends these to every process of a job. The trainer decides what they mean."""

SHOW_STACK = signal.SIGURG
CANNOT_START = 86


def settle(notes: int, lifeline: int) -> None:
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
