"""What the tests' user functions do in workers. It imports little, since each worker imports it."""

import ctypes
import os
import signal
import time


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return found


class Journal:
    """Integers that any process can note and any other can read. Each is one atomic append."""

    def __init__(self, path):
        self._path = path
        path.touch()

    def note(self, number):
        with self._path.open("a") as file:
            file.write(f"{int(number)}\n")
        return number

    def read(self):
        return [int(line) for line in self._path.read_text().split("\n")[:-1]]


def first_time(flag):
    try:
        flag.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die(how):
    if how == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "SIGSEGV":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    os._exit(7)


def hold_the_gil():
    """One C call that does not return, and lets no Python thread or handler run."""
    while True:
        ctypes.PyDLL(None).sleep(1000)


def image(n):
    import numpy as np

    return np.full((32, 32), n, np.int64)
