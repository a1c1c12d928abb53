import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

import functional_loader as fl
from tests.runtime.accidents import image

ROOT = Path(__file__).parents[2]

PRELUDE = """\
import os, signal, sys, threading, time
from pathlib import Path
import numpy as np
import functional_loader as fl
from tests.runtime.accidents import *
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
"""


def numbers(fn, count=40, size=4):
    return fl.source(range(count)).map(fn, name="work").batch(size)


def images(count=40, size=4):
    return numbers(image, count, size)


def rows(runner, pipeline, **horizon):
    """One number for each row of an epoch, or of `steps=`, after a check that the row is whole."""
    found = []
    for batch, _ in runner.iterate(pipeline.init(), **horizon or {"epochs": 1}):
        flat = np.reshape(batch, (len(batch), -1))
        assert (flat == flat[:, :1]).all()
        found += flat[:, 0].tolist()
    return found


def templates():
    """This process's children that are templates, or were and have not been reaped."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if is_gone(child) or os.getsid(child.pid) == child.pid:
                found.append(child)
    return [child for child in found if child.pid not in OTHERS]


def workers():
    """The templates' children, and those that have outlived their template."""
    for template in templates():
        with suppress(psutil.NoSuchProcess):
            _SEEN.update(dict.fromkeys(template.children()))
    return [worker for worker in _SEEN if not is_gone(worker)]


def processes():
    return templates() + workers()


_SEEN = {}

OTHERS = set()
"""Processes that were there before the test began."""


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(folder, **more):
    path = os.pathsep.join([str(folder), str(ROOT)])
    return {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "", **more}


@contextmanager
def trainer(folder, code, before=(), **variables):
    """A script with no main guard, running in a process group of its own."""
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(code))
    with subprocess.Popen(
        [*before, sys.executable, "-u", "-W", "error", "train.py"],
        cwd=folder,
        env=environment(folder, **variables),
        text=True,
        start_new_session=True,
        **dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(folder, code, before=(), **variables):
    """What a script prints. It must succeed, and say nothing on stderr."""
    with trainer(folder, code, before, **variables) as process:
        out, errors = process.communicate(timeout=200)
    assert (process.returncode, errors) == (0, ""), out + errors
    return out.strip()
