import subprocess
import sys

import pytest
import ray

import functional_loader as fl
from tests.ray.nodes import eventually

SCRIPT = """
import os, signal, sys, time
import ray
import functional_loader as fl

ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1")
pipeline = fl.source(range(8)).map(lambda n: time.sleep(3 * (n == 2)) or n).batch(2)
loader = fl.Loader(pipeline, 1, "ray")
batch, state = loader.step(pipeline.init())

signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.2)
try:
    loader.step(state)
    time.sleep(1)
except KeyboardInterrupt:
    print("interrupted")
print(loader.step(state)[0].tolist(), flush=True)

if os.fork() == 0:
    try:
        loader.step(state)
    except fl.WorkerError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
print(loader.step(pipeline.init())[0].tolist())
"""


def free():
    return ray.available_resources().get("CPU", 0)


def test_a_script_may_be_interrupted_fork_and_end_without_closing(cluster):
    command = [sys.executable, "-c", SCRIPT, cluster.cluster.address]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr
    assert ended.stdout.splitlines() == [
        "interrupted",
        "[2, 3]",
        "A Ray connection does not survive a fork. Load in the parent.",
        "[0, 1]",
    ]
    eventually(lambda: free() == 4)


def test_the_trainer_may_itself_be_a_ray_task(cluster):
    @ray.remote
    def train():
        pipeline = fl.source(range(6)).map(lambda n: n * n).batch(3)
        with fl.Loader(pipeline, 1, "ray") as loader:
            return [batch.tolist() for batch, _ in loader.iterate(pipeline.init(), epochs=1)]

    assert ray.get(train.remote()) == [[0, 1, 4], [9, 16, 25]]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_an_ended_loader_frees_its_actors_and_keeps_the_connection(cluster, ending):
    pipeline = fl.source(range(8)).map(lambda n: n).batch(2)
    eventually(lambda: free() == 4)
    loader = fl.Loader(pipeline, 2, "ray", timeout=100)
    loader.step(pipeline.init())
    eventually(lambda: free() == 2)
    if ending == "close":
        loader.close()
    else:
        del loader
    eventually(lambda: free() == 4)
    eventually(lambda: all(a["State"] == "DEAD" for a in ray._private.state.actors().values()))
    assert ray.get(ray.put(5)) == 5


def test_a_loader_neither_makes_a_connection_nor_outlives_one_in_silence(cluster):
    pipeline = fl.source(range(8)).map(lambda n: n).batch(2)
    with fl.Loader(pipeline, 1, "ray") as loader:
        _, state = loader.step(pipeline.init())
        cluster.disconnect()
        with pytest.raises(fl.WorkerError, match=r"connection .* has ended"):
            list(loader.iterate(state, steps=1000))
        for workers in 1, "auto":
            with pytest.raises(fl.WorkerError, match=r"Call ray\.init\(\) first"):
                fl.Loader(pipeline, workers, "ray")
        assert not ray.is_initialized()
        cluster.connect()
        assert loader.step(state)[0].tolist() == [2, 3]


def test_a_missing_ray_names_its_extra():
    script = (
        "import sys; sys.modules['ray'] = None\n"
        "import functional_loader as fl\n"
        "fl.Loader(fl.source(range(4)).batch(2), 1, 'ray')"
    )
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "functional-loader[ray]"' in ended.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_cpu": 1}, "Ray refuses ray_options.*num_cpu"),
        ({"num_cpus": -1}, "Ray refuses ray_options"),
        ({"num_cpus": "2"}, "Ray refuses ray_options"),
        ({"runtime_env": "env.yaml"}, "runtime_env"),
        ({"max_restarts": 3}, "cannot set 'max_restarts'"),
        ([("num_cpus", 1)], "must be a dict"),
    ],
)
@pytest.mark.parametrize("workers", [1, "auto"])
def test_bad_options_are_refused_at_once(cluster, options, message, workers):
    with pytest.raises(fl.PipelineError, match=message):
        fl.Loader(fl.source(range(4)).map(abs).batch(2), workers, "ray", ray_options=options)
