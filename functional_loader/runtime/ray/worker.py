"""What runs in an actor: it unpacks the pipeline, and then does one job for each call.

A job's batches come back within its answer. Each window or block is an object of its own, which
belongs to the trainer and so outlives the actor, but which only actors fetch.
"""

import os
import pickle
from typing import Any

from functional_loader.errors import LoaderError, SampleError, SourceError
from functional_loader.extras import require
from functional_loader.pipeline.core.plan import Task
from functional_loader.runtime import environment, results, shipping
from functional_loader.runtime.executor import PATIENCE
from functional_loader.runtime.jobs import Report, ResultLost, perform
from functional_loader.runtime.ray import parcels
from functional_loader.runtime.ray.witness import WitnessedHost

_LARGEST_PRIVATE = 1 << 20
"""User code may write to a scratch array of its own, but the object store is read-only."""


class Server:
    def __init__(
        self, node: str, shipment: Any, greeting: bytes, witness: Any, logs: list[Any]
    ) -> None:
        self._ray = require("ray", "ray", 'executor="ray"')
        self._node, self._logs, self._pid = node, logs, os.getpid()
        self._references: dict[int, Any] = {}
        self._opened: dict[int, Any] = {}
        self._loss = ""
        serial, info, levels, timeout = pickle.loads(greeting)
        environment.forward_logs(levels, logs.append)
        data, *buffers = shipment
        buffers = [parcels.aligned_copy(b) if len(b) <= _LARGEST_PRIVATE else b for b in buffers]
        self._program, init, definitions = shipping.unpack(data, buffers)
        self._packer = results.Packer(definitions)
        self._host = WitnessedHost(self._ray, serial, witness)
        if init:
            init(info)
        if timeout is not None:
            self._host.keep_telling(timeout)

    def logged(self) -> list[Any]:
        records = self._logs[:]
        del self._logs[: len(records)]  # User code's threads may be adding to it.
        return records

    def do(self, message: bytes, references: dict[int, Any], witness: Any) -> Any:
        """The answer and, where the items are tasks, each one's parcel after it."""
        items, serials, dropped = pickle.loads(message)
        self._host.take_up(witness)
        self._references.update(references)
        for serial in dropped:
            self._references.pop(serial, None)
            self._opened.pop(serial, None)

        def keep(result: Any) -> parcels.Parcel:
            self._host.mark(None)
            parcel = parcels.wrap(self._packer, result)
            # User code may use the same memory for the next item.
            return parcels.private(parcel) if len(items) > 1 else parcel

        try:
            report = perform(self._program, items, self._open(serials), self._host, keep)
        except LoaderError as error:
            self._host.begin(None)
            report = Report([(None, None, error)] * len(items))
        if os.getpid() != self._pid:
            os._exit(0)  # User code forked, and the child came back this way.
        made = [parcel for parcel, _, _ in report.outcomes]
        sizes = [parcels.size(parcel) if parcel else 0 for parcel in made]
        rests = [self._rest(summary, error) for _, summary, error in report.outcomes]
        answer = sizes, rests, report.seconds, report.tally, self.logged()
        return ((*answer, None), *made) if isinstance(items[0], Task) else (*answer, made)

    def _open(self, serials: dict[Any, int]) -> dict[Any, Any]:
        ray, host = self._ray, self._host
        if new := list(self._references.keys() & serials.values()):
            wanted = [self._references[serial] for serial in new]
            # Ray takes a while to give a node up, and that wait must not count as a hang.
            while ray.wait(wanted, num_returns=len(wanted), timeout=PATIENCE)[1]:
                host.mark(None)
            try:
                fetched = ray.get(wanted)
            except ray.exceptions.RayError as error:
                self._loss, fetched = str(error), [None] * len(new)
            for serial, parcel in zip(new, fetched, strict=True):
                if parcel:
                    self._opened[serial] = parcels.unwrap(parcel, self._packer.definitions)
                del self._references[serial]  # Ray prints a page for each try at a lost object.
        if not all(serial in self._opened for serial in serials.values()):
            raise ResultLost(f"Ray has lost a window or a block:\n\n{self._loss}")
        return {key: self._opened[serial] for key, serial in serials.items()}

    def _rest(self, summary: Any, error: BaseException | None) -> bytes | None:
        if summary is None and error is None:
            return None
        for failure in error, *getattr(summary, "failures", {}).values():
            self._name_the_node(failure)
        try:
            return self._packer.pack((summary, error))[0]
        except LoaderError as failure:
            plain = SampleError(f"{type(error).__name__}: {error}") if error else failure
            return self._packer.pack((None, plain))[0]

    def _name_the_node(self, error: BaseException | None) -> None:
        if error and (isinstance(error, SourceError) or isinstance(error.__cause__, OSError)):
            where = (
                f"\nThis was on the Ray node {self._node}. "
                "Every node must see the data at the same path or URL as the trainer."
            )
            error.args = (str(error).removesuffix(where) + where,)
