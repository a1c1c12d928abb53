"""Texts for sitecustomize.py that take from Linux what another system lacks, in every process."""

LIKE_MACOS = """
import ctypes, fcntl, os, signal, socket
del os.memfd_create, os.posix_fallocate, os.sched_getaffinity, os.sched_setscheduler
del fcntl.F_SETSIG, socket.MSG_NOSIGNAL
signal.signal(signal.SIGIO, signal.SIG_IGN)

def without_fallocate(self, name, find=ctypes.CDLL.__getattr__):
    if name == "fallocate":
        raise AttributeError(name)
    return find(self, name)

ctypes.CDLL.__getattr__ = without_fallocate
"""

LIKE_WINDOWS = """
import mmap, os, select, signal, socket, sys
import concurrent.futures.thread, logging, random, subprocess  # These look for themselves.
for name in '''fork register_at_fork setsid killpg memfd_create posix_fallocate pread pwrite
        sysconf sched_getaffinity getuid'''.split():
    delattr(os, name)
for name in "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGURG pthread_sigmask".split():
    delattr(signal, name)
del select.poll, socket.AF_UNIX, mmap.MAP_SHARED, mmap.MAP_PRIVATE, mmap.PROT_READ
sys.modules.update(fcntl=None, resource=None)
"""
