"""How the trainer learns where a worker on another machine stands, even once it is dead or hung.

Workers leave notes with one small actor on the trainer's node. It exists only under a timeout or
after an accident: a note costs a round trip, so only a retried job leaves one for every record.
"""

from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from functional_loader.runtime.executors.ray import remote
from functional_loader.runtime.executors.ray.worker import Note

_PATIENCE = 2.0


class ProgressActor:
    def __init__(self, node: str) -> None:
        self._node = node
        self._actor: Any = None
        self.notes: dict[int, Note] = {}

    def handle(self) -> Any:
        if self._actor is None:
            here = NodeAffinitySchedulingStrategy(self._node, soft=True)
            options = {"num_cpus": 0, "max_restarts": -1, "enable_task_events": False}
            kind = remote.progress_class().options(scheduling_strategy=here, **options)
            self._actor = kind.remote()
        return self._actor

    def read(self) -> bool:
        """Brings `notes` up to date. False if that could not be done."""
        if self._actor is not None:
            with suppress(ray.exceptions.RayError):
                self.notes = ray.get(self._actor.read.remote(), timeout=_PATIENCE)
                return True
        return False

    def dismiss(self) -> None:
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None
