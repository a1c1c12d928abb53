"""A worker process's whole life: unpack the pipeline, then do jobs until the channel closes."""

import gc
import logging
import math
import os
import socket
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from functional_loader._util.pickling import Written
from functional_loader._util.tensors import Array
from functional_loader.errors import WorkerError
from functional_loader.runtime import environment, results, shared_memory
from functional_loader.runtime.jobs import WorkerWorkspace
from functional_loader.runtime.process.channel import Channel
from functional_loader.runtime.process.notes import Notes
from functional_loader.runtime.process.slots import Placed, SlotMaps, Writer
from functional_loader.runtime.process.template import WorkerFiles
from functional_loader.runtime.server import INPUTS_KEPT, Answer, Server
from functional_loader.runtime.shipping import Update

_LEAST_SHARED = 2048
"""Smaller arrays are cheaper within the pickle, and then keep no buffer taken."""


class Assignment(NamedTuple):
    """A job, with the slot in which its results are to be written."""

    items: list[Any]
    inputs: dict[Any, tuple[int, Placed]]
    """By task: the serial number of its result, and where that lies."""
    update: Update | None
    slot: int
    reserved: int
    careful: bool
    fatal: tuple[Any, ...]


class Reply(NamedTuple):
    """A job's answer, with the bytes of its slot that are now allocated and in use."""

    answer: Answer
    reserved: int
    used: int


class _SlotWorkspace(WorkerWorkspace):
    """Allocates a batch's arrays in the job's slot, so that they need no copy."""

    writer: Writer
    copies_batches = True

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        if (size := math.prod(shape) * dtype.itemsize) >= _LEAST_SHARED and not dtype.hasobject:
            with suppress(WorkerError):  # A shortage is reported when the result is packed.
                return np.ndarray(shape, dtype, self.writer.empty(size))
        return np.empty(shape, dtype)


class ProcessServer(Server):
    """Reads jobs from the channel, and writes their results to shared memory."""

    _workspace: _SlotWorkspace

    def __init__(self, channel: Channel, notes: Notes, shipment: int, arena: int) -> None:
        self._channel, self._sending, self._pid = channel, threading.RLock(), os.getpid()
        self._messages = self._receive()
        workspace = _SlotWorkspace()
        workspace.words = notes.words
        self._inputs: OrderedDict[int, Any] = OrderedDict()

        if (greeting := next(self._messages, None)) is None:
            os._exit(0)
        info, workspace.memory_limit, levels, stride, places = greeting
        logging.root.handlers.clear()  # A library may have added one in the template.
        environment.forward_logs(levels, self._log)
        self._maps = SlotMaps(arena, stride)
        whole = shared_memory.mapped(shipment, 0, os.fstat(shipment).st_size, shared=False)
        os.close(shipment)
        super().__init__([whole[place] for place in places], info, workspace)
        gc.freeze()  # Or each full collection would walk all that was imported and unpacked.
        self._send(None)

    def _receive(self) -> Iterator[Any]:
        while not self._channel.ended:
            yield from self._channel.receive()

    def _send(self, message: Any) -> None:
        with self._sending:
            self._channel.send(message)

    def _log(self, fields: dict[str, Any]) -> None:
        if os.getpid() == self._pid:
            self._send(fields)
        else:
            print(fields["msg"], file=sys.stderr)

    def serve(self) -> None:
        workspace = self._workspace
        for items, inputs, update, slot, reserved, careful, fatal in self._messages:
            workspace.careful, workspace.fatal = careful, fatal
            writer = workspace.writer = Writer(self._maps, slot, reserved)
            answer = self._answer(items, inputs, update, self._keep)
            self._send(Reply(answer, writer.reserved, writer.used))

    def _open(self, inputs: dict[Any, Any]) -> dict[Any, Any]:
        opened, kept = {}, self._inputs
        for key, (serial, (slot, data, places, _)) in inputs.items():
            if serial not in kept:
                view = self._maps.view(slot, data.stop)
                buffers = [view[place] for place in places]
                kept[serial] = results.unpack(view[data], self._packer.definitions, buffers)
            kept.move_to_end(serial)
            opened[key] = kept[serial]
        while len(kept) > len(opened) + INPUTS_KEPT:
            kept.popitem(last=False)
        return opened

    def _keep(self, result: Any) -> Placed:
        self._workspace.mark(None)
        data = Written()
        buffers, refers = self._packer.dump(result, data, _LEAST_SHARED)
        return self._workspace.writer.place(data, buffers, refers)


def start(own: WorkerFiles, shipment: int, arena: int) -> ProcessServer:
    """Readies a newly forked worker, and unpacks the pipeline."""
    for file in *own, shipment, arena:
        os.set_inheritable(file, False)
    # Or all forks would draw the same numbers. Python's own generator sees to that itself.
    if "numpy.random" in sys.modules:
        np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    with suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with suppress(AttributeError, OSError):
        # A worker that wakes then waits its turn, instead of taking the trainer's core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    connection = socket.socket(fileno=own.channel)
    os.register_at_fork(after_in_child=connection.close)
    return ProcessServer(Channel(connection, blocking=True), Notes(own.notes), shipment, arena)
