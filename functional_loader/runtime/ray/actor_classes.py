"""The two actor classes. They travel by value, so a node needs no package in order to run them.

That is why they are defined within functions, and import the package only when called.
"""

import os
import socket
import traceback
from functools import cache
from typing import Any

import ray


@cache
def worker_class() -> Any:
    class LoaderWorker:
        def settle(self, variables: dict[str, str | None]) -> str:
            """Answers as soon as the actor has a node, with that node's name."""
            for name, value in variables.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value
            self.node = f"{socket.gethostname()} ({ray.util.get_node_ip_address()})"
            return self.node

        def start(self, shipment: Any, greeting: bytes, progress: Any) -> tuple[str, list[Any]]:
            """Why it cannot start, if it cannot, and its log records."""
            logs: list[Any] = []
            try:
                from functional_loader.runtime.ray.actor_worker import RayServer

                self.server = RayServer(self.node, shipment, greeting, progress, logs)
            except BaseException as error:
                why = f"{traceback.format_exc()}\nThis was on the Ray node {self.node}."
                if isinstance(error, ImportError):
                    why += (
                        " Every node needs functional_loader, in the trainer's version, and the "
                        "modules that the pipeline uses. Install them there, or send them with "
                        'ray.init(runtime_env={"py_modules": [...]}).'
                    )
                return why, logs
            return "", self.server.logged()

        def do(self, message: bytes, inputs: Any, progress: Any) -> Any:
            return self.server.do(message, inputs, progress)

    return ray.remote(LoaderWorker)


@cache
def progress_class() -> Any:
    class LoaderProgress:
        def __init__(self) -> None:
            self.notes: dict[int, Any] = {}

        def note(self, worker: int, note: Any) -> None:
            self.notes[worker] = note

        def read(self) -> dict[int, Any]:
            return self.notes

    return ray.remote(LoaderProgress)
