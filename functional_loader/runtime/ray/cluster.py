"""The user's Ray connection, and how many workers its cluster has room for.

Nothing here connects or disconnects. Ray starts a cluster of its own when it is called without a
connection, so the executor asks `Cluster.check` before it calls Ray.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import ray

from functional_loader.errors import PipelineError, WorkerError
from functional_loader.runtime import environment
from functional_loader.runtime.ray import actor_classes

# A worker is one of many, does its jobs in order, ends with its loader and is replaced by it.
_RESERVED = (
    "allow_out_of_order_execution",
    "concurrency_groups",
    "get_if_exists",
    "lifetime",
    "max_concurrency",
    "max_pending_calls",
    "max_restarts",
    "max_task_retries",
    "name",
)

_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "JAX_PLATFORMS", "PJRT_DEVICE")

_OWNERS: dict[tuple[str, str], int] = {}
"""The process that first used each connection."""


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise PipelineError(f"Ray refuses ray_options: {error}") from error


class Cluster:
    """The connection that a loader started on, and the settings of its actors.

    Attributes:
        options: What each actor is made with.
        variables: What each actor sets in its environment, or with `None` unsets.
        node: The id of the trainer's node.
    """

    def __init__(self, options: Mapping[str, Any], worker_env: Mapping[str, str | None]) -> None:
        if (connection := self._connection()) is None:
            raise WorkerError(
                'executor="ray" needs a connection to a Ray cluster. Call ray.init() first.'
            )
        self._own, self.node = connection, connection[0]
        if _OWNERS.setdefault(connection, os.getpid()) != os.getpid():
            raise WorkerError("A Ray connection does not survive a fork. Load in the parent.")
        if taken := [name for name in _RESERVED if name in options]:
            raise PipelineError(f"ray_options cannot set {taken[0]!r}: the loader manages that.")

        self.options = {"num_cpus": 1, "enable_task_events": False, **options}
        if "placement_group" not in options:
            self.options.setdefault("scheduling_strategy", "SPREAD")
        with _refusals():
            actor_classes.worker_class().options(**self.options)
        runtime_env = dict(options.get("runtime_env") or {})
        defaults = environment.variables({}, {})
        for name in _DEVICES if options.get("num_gpus") else ():
            defaults.pop(name, None)
        stated = runtime_env.get("env_vars") or {}
        self.variables = {**{n: v for n, v in defaults.items() if n not in stated}, **worker_env}
        # Set twice: here for what Ray imports, and in the actor since Ray overwrites some.
        early = {name: value for name, value in self.variables.items() if value is not None}
        self.options["runtime_env"] = {**runtime_env, "env_vars": {**stated, **early}}

    def actor(self) -> Any:
        with _refusals():
            return actor_classes.worker_class().options(**self.options).remote()

    def _connection(self) -> tuple[str, str] | None:
        if not ray.is_initialized():
            return None
        context = ray.get_runtime_context()
        return context.get_node_id(), context.get_job_id()

    @property
    def connected(self) -> bool:
        return self._connection() == self._own

    def check(self) -> None:
        if not self.connected:
            raise WorkerError(
                "The Ray connection that this loader started on has ended. "
                "Call ray.shutdown() only after the last step, or call ray.init() again."
            )

    @property
    def demand(self) -> dict[str, float]:
        named = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}
        asked = {name: self.options.get(option) for name, option in named.items()}
        asked.update(self.options.get("resources") or {})
        return {name: amount for name, amount in asked.items() if amount}

    def room(self) -> int | None:
        """How many actors the living nodes would hold if idle. `None` if they ask for nothing."""
        if not (demand := self.demand):
            return None
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return sum(
            int(min(node.get(name, 0) / amount for name, amount in demand.items()) + 1e-6)
            for node in nodes
        )

    def shortage(self) -> str:
        """The figures that explain why an actor has no node, and what to do."""
        total, free = ray.cluster_resources(), ray.available_resources()
        figures = [
            f"{amount:g} {name} ({free.get(name, 0):g} of {total.get(name, 0):g} free)"
            for name, amount in self.demand.items()
        ]
        return (
            f"Each needs {', '.join(figures) or 'no resource'}. "
            "If that is too little, add nodes, or lower workers= or the resources in ray_options=."
        )
