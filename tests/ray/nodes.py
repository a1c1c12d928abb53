"""Starts, disrupts and stops the tests' cluster. It ends only the processes that it started."""

import socket
import tempfile
import time
import warnings
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import ray
from ray import init
from ray.cluster_utils import Cluster

ROOT = Path(__file__).parents[2]
ON_SECOND = {"resources": {"second": 1}}

_NODE = {"node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20, "num_gpus": 0}
_SYSTEM = {
    "worker_niceness": 0,  # Or a busy machine would starve the workers.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}


def isolated():
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        pytest.fail(
            f"Ray must not start where it can reach a network, and here is {others}. "
            "Run: unshare -rn sh -c 'ip link set lo up && pytest tests/ray'",
            pytrace=False,
        )


@contextmanager
def careless():
    """Ray leaves files open and warns of its own plans when it starts and stops a node."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Nodes:
    """The trainer's node has two CPUs. The second has two more, and the resource "second"."""

    def __init__(self):
        self.cluster, self.second = Cluster(shutdown_at_exit=True), None

    @careless()
    def start(self, folder):
        self.cluster.add_node(
            num_cpus=2,
            include_dashboard=False,
            temp_dir=f"{folder}/ray",
            _system_config=_SYSTEM,
            **_NODE,
        )

    @careless()
    def connect(self):
        if ray.is_initialized():
            return
        if self.second:  # Of two nodes with one address, an older Ray may attach to either.
            self.kill_second()
        table = self.cluster.global_state.node_table
        eventually(lambda: sum(node["Alive"] for node in table()) == 1)
        init(address=self.cluster.address, _node_ip_address="127.0.0.1")
        self.mend()

    @careless()
    def disconnect(self):
        ray.shutdown()

    @careless()
    def mend(self):
        if self.second is None:
            self.second = self.cluster.add_node(num_cpus=2, resources={"second": 2}, **_NODE)

    @careless()
    def kill_second(self):
        """As a power cut would: the node's store and its workers go together, without a word."""
        raylet = psutil.Process(self.second.all_processes["raylet"][0].process.pid)
        for process in raylet, *raylet.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(self.second, allow_graceful=False)
        self.second = None

    @careless()
    def stop(self):
        self.disconnect()
        self.cluster.shutdown()


@contextmanager
def two_nodes():
    isolated()
    # Not pytest's folder, which is too deep for a socket's path.
    folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
    with folder, pytest.MonkeyPatch.context() as patch:
        for name in "RAY_ADDRESS", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY":
            patch.delenv(name, raising=False)
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Ray otherwise asks for the route to a public DNS host, whatever address it was given.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)
        patch.setenv("RAY_TMPDIR", folder.name)
        patch.setenv("HOME", folder.name)  # Ray would leave a token in the user's.
        patch.setenv("PYTHONPATH", str(ROOT), prepend=":")
        nodes = Nodes()
        try:
            nodes.start(folder.name)
            yield nodes
        finally:
            nodes.stop()
