"""What worker processes and Ray actors share: unpacking the pipeline, and answering jobs."""

import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from functional_loader._util.tensors import Array
from functional_loader.errors import LoaderError, SampleError, WorkerError
from functional_loader.pipeline import Tally, hand_over
from functional_loader.runtime import results, shipping
from functional_loader.runtime.jobs import Outcome, Report, WorkerWorkspace, perform

INPUTS_KEPT = 8
"""How many windows and blocks a worker keeps open, beyond those of the job in hand."""


class Answer(NamedTuple):
    """A `Report` on its way to the trainer."""

    results: list[Any]
    details: list[bytes | None]
    """Each item's summary and error. They are pickled apart, so a bad one fails only its item."""
    seconds: float
    tally: Tally | None

    def report(self, definitions: Sequence[Any], hold: Callable[[Any], Any], size: int) -> Report:
        """In the trainer. `hold` puts a result in the executor's form."""
        outcomes = []
        for result, details in zip(self.results, self.details, strict=True):
            try:
                summary, error = results.unpack(details, definitions) if details else (None, None)
            except LoaderError as failure:
                summary, error = None, failure
            outcomes.append(Outcome(hold(result) if error is None else None, summary, error))
        return Report(outcomes, self.seconds, size, self.tally)


class Server:
    """A worker's loop body. A subclass says how inputs are opened, and where results are kept."""

    def __init__(self, parts: Sequence[Array], info: Any, workspace: WorkerWorkspace) -> None:
        self._workspace, self._pid = workspace, os.getpid()
        self._program, init, definitions = shipping.unpack(parts[0], parts[1:])
        self._packer = results.Packer(definitions)
        self._shipped = self._program, definitions
        self._update: shipping.Update | None = None
        """The latest that has arrived, until it has been unpacked."""
        self._updates = 0
        if init:
            init(info)

    def _switch(self, update: shipping.Update) -> None:
        """Goes on with the update's program, and with the open streams that are still the same."""
        try:
            program, definitions = shipping.unpack_update(update, *self._shipped)
        except Exception as error:
            raise WorkerError(
                "A worker cannot unpickle the pipeline that its loader has switched to:\n\n"
                + traceback.format_exc().rstrip()
            ) from error
        kept = frozenset(id for id, since in update.since.items() if since <= self._updates)
        hand_over(self._program, program, kept)
        self._program, self._packer = program, results.Packer(definitions)
        self._update, self._updates = None, update.number

    def _open(self, inputs: Any) -> dict[Any, Any]:
        """The results of a job's input tasks, by key."""
        raise NotImplementedError

    def _answer(
        self,
        items: list[Any],
        inputs: Any,
        update: shipping.Update | None,
        keep: Callable[[Any], Any],
    ) -> Answer:
        """Performs a job. `keep` stores each result where the trainer can get it."""
        self._update = update or self._update
        try:
            if self._update:
                self._switch(self._update)
            report = perform(self._program, items, self._open(inputs), self._workspace, keep)
        except LoaderError as error:
            self._workspace.begin(None)
            report = Report([Outcome(error=error)] * len(items))
        if os.getpid() != self._pid:
            os._exit(0)  # User code forked, and the child came back this way.
        details = [self._details(summary, error) for _, summary, error in report.outcomes]
        return Answer([o.result for o in report.outcomes], details, report.seconds, report.tally)

    def _details(self, summary: Any, error: BaseException | None) -> bytes | None:
        """Pickles an item's summary and error. An error that cannot be pickled goes as text."""
        if summary is None and error is None:
            return None
        try:
            return self._packer.pack((summary, error)).data.tobytes()
        except LoaderError as failure:
            plain = SampleError(f"{type(error).__name__}: {error}") if error else failure
            return self._packer.pack((None, plain)).data.tobytes()
