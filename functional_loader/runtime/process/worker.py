"""A worker process's whole life: unpack the pipeline, then do jobs until the channel closes."""

import gc
import math
import os
import pickle
import socket
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from functional_loader.errors import LoaderError, SampleError, WorkerError
from functional_loader.runtime import environment, memory, results, shipping
from functional_loader.runtime.jobs import Outcome, Report, WorkerWorkspace, perform
from functional_loader.runtime.process import signals
from functional_loader.runtime.process.channel import Channel
from functional_loader.runtime.process.notes import Notes
from functional_loader.runtime.process.slots import Maps, Packed, Writer
from functional_loader.tensors import Array

_LEAST_SHARED = 2048
"""Smaller arrays are cheaper within the pickle, and then keep no buffer taken."""

_INPUTS_KEPT = 8


class _Host(WorkerWorkspace):
    writer: Writer
    copies_batches = True

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        dtype = np.dtype(dtype)
        if (size := math.prod(shape) * dtype.itemsize) >= _LEAST_SHARED and not dtype.hasobject:
            with suppress(WorkerError):  # It comes again when the result is packed.
                return np.ndarray(shape, dtype, self.writer.empty(size))
        return np.empty(shape, dtype)


class Server:
    def __init__(self, channel: Channel, notes: Notes, shipment: int, arena: int) -> None:
        self._channel, self._sending, self._pid = channel, threading.RLock(), os.getpid()
        self._messages = self._receive()
        self._host = _Host()
        self._host.words = notes.words
        self._inputs: OrderedDict[int, Any] = OrderedDict()

        if (greeting := next(self._messages, None)) is None:
            os._exit(0)
        info, sys.argv[:], levels, stride, (data, *buffers) = greeting
        environment.forward_logs(levels, self._log)
        self._maps = Maps(arena, stride)
        whole = memory.mapped(shipment, 0, os.fstat(shipment).st_size, shared=False)
        os.close(shipment)
        self._program, init, definitions = shipping.unpack(whole[data], [whole[b] for b in buffers])
        self._packer = results.Packer(definitions)
        if init:
            init(info)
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
        host = self._host
        for items, inputs, slot, reserved, host.careful in self._messages:
            writer = host.writer = Writer(self._maps, slot, reserved)
            try:
                report = perform(self._program, items, self._open(inputs or {}), host, self._keep)
            except LoaderError as error:
                report = Report([(None, None, error)] * len(items))
            if os.getpid() != self._pid:
                os._exit(0)  # User code forked, and the child came back this way.
            outcomes = list(map(self._pack, report.outcomes))
            self._send((outcomes, report.seconds, writer.reserved, writer.used, report.tally))

    def _pack(self, outcome: Outcome) -> tuple[Packed | None, bytes | None]:
        result, summary, error = outcome
        if summary is None and error is None:
            return result, None
        try:
            return result, self._packer.pack((summary, error))[0]
        except LoaderError as failure:
            plain = SampleError(f"{type(error).__name__}: {error}") if error else failure
            return None, self._packer.pack((None, plain))[0]

    def _open(self, inputs: dict[Any, Any]) -> dict[Any, Any]:
        opened, kept = {}, self._inputs
        for key, (serial, slot, packed) in inputs.items():
            if serial not in kept:
                view = self._maps.view(slot, packed[0].stop)
                buffers = [view[place] for place in packed[1]]
                kept[serial] = results.unpack(view[packed[0]], self._packer.definitions, buffers)
            kept.move_to_end(serial)
            opened[key] = kept[serial]
        while len(kept) > len(opened) + _INPUTS_KEPT:
            kept.popitem(last=False)
        return opened

    def _keep(self, result: Any) -> Packed:
        writer, places = self._host.writer, []

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LEAST_SHARED:
                places.append(writer.place(raw))
            return raw.nbytes < _LEAST_SHARED

        self._host.mark(None)
        data, refers = self._packer.pack(result, in_band)
        writer.seal()
        return writer.place(data), places, refers


def start(notes: int, end: int, lifeline: int, shipment: int, arena: int) -> Server:
    for file in notes, end, lifeline, shipment, arena:
        os.set_inheritable(file, False)
    signals.settle(notes, lifeline)
    with suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with suppress(AttributeError, OSError):
        # A worker that wakes then waits its turn, instead of taking the trainer's core.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    connection = socket.socket(fileno=end)
    os.register_at_fork(after_in_child=connection.close)
    return Server(Channel(connection, blocking=True), Notes(notes), shipment, arena)
