"""Texts for sitecustomize.py that take from Linux what another system lacks, in every process."""

LIKE_CONDA = """
import os
for name in "memfd_create", "MFD_CLOEXEC", "pidfd_open":
    vars(os).pop(name, None)
"""

LIKE_MACOS = f"""{LIKE_CONDA}
import ctypes, fcntl, signal, socket
del os.posix_fallocate, os.sched_getaffinity, os.sched_setscheduler
del fcntl.F_SETSIG, socket.MSG_NOSIGNAL
signal.signal(signal.SIGIO, signal.SIG_IGN)

def without_linux(self, name, find=ctypes.CDLL.__getattr__):
    if name in ("fallocate", "memfd_create"):
        raise AttributeError(name)
    return find(self, name)

ctypes.CDLL.__getattr__ = without_linux
"""

LIKE_WINDOWS = f"""{LIKE_CONDA}
import mmap, select, signal, socket, sys
import concurrent.futures.thread, logging, random, subprocess  # These look for themselves.
for name in '''fork register_at_fork setsid killpg posix_fallocate pread preadv pwrite
        sysconf sched_getaffinity getuid'''.split():
    delattr(os, name)
for name in "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGURG pthread_sigmask".split():
    delattr(signal, name)
del select.poll, socket.AF_UNIX, mmap.MAP_SHARED, mmap.MAP_PRIVATE, mmap.PROT_READ
sys.modules.update(fcntl=None, resource=None)
"""
