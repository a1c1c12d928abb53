"""Workers whose template is a fork of the trainer, as programs written for torch's loader expect.

They see the trainer's memory as it was when they were started, so nothing is pickled or imported.
A replacement is forked from the same template, and so sees the same. All else is as in `pool.py`.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import sys
from contextlib import ExitStack
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from functional_loader.pipeline import Program
from functional_loader.runtime.process import template
from functional_loader.runtime.process.launcher import Launch, Launcher
from functional_loader.runtime.process.pool import Processes
from functional_loader.runtime.process.template import Files
from functional_loader.runtime.shipping import Shipment, Shipper

_shippers: "WeakValueDictionary[int, Inheritance]" = WeakValueDictionary()


class Inheritance(Shipper):
    """Ships only a reference to the pipeline, which a forked worker finds in its own memory."""

    def __init__(self, program: Program, worker_init: Any) -> None:
        super().__init__(program, worker_init)
        _shippers[id(self)] = self
        # Results would otherwise bring back copies of the script's classes.
        values = list(vars(sys.modules["__main__"]).values())
        definitions = [each for each in values if issubclass(type(each), type | FunctionType)]
        reference = np.frombuffer(pickle.dumps(self), np.uint8)
        self._shipment = Shipment([reference], definitions, [])

    @property
    def snapshot(self) -> Any:
        return SimpleNamespace(path=())

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (id(self),)


def _inherited(number: int) -> tuple[Any, ...]:
    """In a worker: what `shipping.unpack` gives."""
    shipper = _shippers[number]
    return shipper._program, shipper._worker_init, shipper.shipment.definitions


class _ForkingLauncher(Launcher):
    def _begin(self, launch: Launch, files: Files, ours: ExitStack) -> Any:
        with ExitStack() as copies:
            # The fork hooks close the originals in every child of the trainer.
            for name in "setup", "shipment", "arena":
                copy = os.dup(getattr(files, name))
                copies.callback(os.close, copy)
                files = files._replace(**{name: copy})
            return _Fork(partial(template.serve, files, partial(_leave_trainer, ours)))


class ForkedProcesses(Processes):
    """The process executor for an `Inheritance`."""

    _launcher_class = _ForkingLauncher


class _Fork:
    """A forked process with the part of `Popen`'s interface that a `Launcher` uses.

    It is started by `multiprocessing`, so that a dataset's locks, queues and proxies work in it.
    """

    def __init__(self, target: Any) -> None:
        self._process = multiprocessing.get_context("fork").Process(target=target, daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None:
            self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, seconds: float) -> None:
        if self.poll() is None:
            self._process.join(seconds)


def _leave_trainer(trainers_files: ExitStack) -> None:
    """Makes a new fork of the trainer fit to be a template."""
    gc.freeze()
    os.setsid()
    trainers_files.close()
    # `multiprocessing` ends its children with SIGTERM at exit, and then waits for them.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    for logger in logging.root.manager.loggerDict.values():
        if isinstance(logger, logging.Logger) and logger.propagate:
            logger.handlers.clear()  # Its records are forwarded to the trainer's handlers.
