"""The loader's arguments, and the rule behind `workers="auto"`."""

import os
import pickle
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.runtime import capacity
from tests.runtime.support import images, output_of, processes, workers


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Makes this a machine of 64 cores, with the given mask, variables and cgroup files."""

    def describe(mask=64, variables=(), cgroup="0::/job/step", files=()):
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(mask)))
        for name in *capacity._RANKS, "SLURM_CPUS_ON_NODE", "LOCAL_RANK", "WORLD_SIZE":
            monkeypatch.delenv(name, raising=False)
        for name, value in dict(variables).items():
            monkeypatch.setenv(name, value)
        for name, text in {"own": cgroup, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        monkeypatch.setattr(capacity, "_CGROUPS", tmp_path)
        monkeypatch.setattr(capacity, "_OWN_CGROUPS", tmp_path / "own")

    return describe


def automatic(pipeline):
    with fl.Loader(pipeline, executor="thread") as loader:
        return loader.stats()["workers"]


SLURM = {"SLURM_STEP_TASKS_PER_NODE": "4"}
V1 = {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, 32),
        ({"mask": 6}, 6),
        ({"files": {"job/step/cpu.max": "max 100000", "job/cpu.max": "250000 100000"}}, 3),
        ({"cgroup": "4:cpu,cpuacct:/docker/1", "files": V1}, 3),
        ({"cgroup": "4:cpu,cpuacct:/", "files": V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}}, 32),
        ({"variables": {"LOCAL_WORLD_SIZE": "8"}}, 8),
        ({"mask": 16, "variables": {"LOCAL_WORLD_SIZE": "8"}}, 2),
        ({"mask": 2, "variables": {"LOCAL_WORLD_SIZE": "8"}}, 1),
        ({"variables": {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}}, 16),
        ({"mask": 8, "variables": {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}}, 8),
        ({"variables": {"LOCAL_WORLD_SIZE": "2"}, "files": {"cpu.max": "800000 100000"}}, 4),
        ({"mask": 16, "variables": {"LOCAL_RANK": "0", "WORLD_SIZE": "8"}}, 2),
        ({"mask": 16, "variables": {"WORLD_SIZE": "8"}}, 16),
        ({"mask": 8, "variables": SLURM | {"LOCAL_RANK": "1", "WORLD_SIZE": "8"}}, 8),
    ],
)
def test_auto_follows_the_mask_the_quota_and_the_ranks(machine, facts, expected):
    machine(**facts)
    assert automatic(images()) == expected


def test_auto_takes_a_job_of_several_machines_to_have_a_rank_on_each_gpu(machine, monkeypatch):
    machine(variables={"LOCAL_RANK": "2", "WORLD_SIZE": "32"})
    torch = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 4))
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert capacity.cores() == 16


def test_auto_counts_the_ranks_that_are_launched_before_the_first_step(machine, monkeypatch):
    machine(mask=4)
    with fl.Loader(images()) as loader:
        monkeypatch.setenv("LOCAL_RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "4")
        loader.step(images().init())
        assert loader.stats()["workers"] == len(workers()) == 1


def test_auto_follows_a_real_mask(tmp_path):
    code = """
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(fl.Loader(fl.source(range(4)).map(abs)))
    """
    assert output_of(tmp_path, code) == "Loader(workers=1, executor='process')"


def test_the_default_memory_limit_is_a_quarter_of_this_ranks_part(machine):
    machine(variables={"LOCAL_WORLD_SIZE": "2"}, files={"job/memory.max": str(800 << 20)})
    assert fl.Loader(images(), 0)._settings.memory_limit == 100 << 20


def test_auto_stays_inline_for_arrays_with_no_user_function(machine):
    machine(mask=4)
    arrays = fl.source({"x": np.zeros((9, 3)), "y": np.arange(9)}).shuffle()
    assert automatic(arrays.batch(3)) == automatic(fl.concat([arrays, arrays]).batch(3)) == 0
    assert automatic(arrays.map(dict).batch(3)) == automatic(arrays.batch(3, collate=list)) == 4
    with fl.Loader(arrays.batch(3)) as loader:
        assert loader.step(arrays.batch(3).init())[0]["x"].shape == (3, 3)
        assert processes() == []


def test_seeded_globals_run_inline_instead_of_in_threads():
    pipeline = fl.source([0]).map(lambda _: threading.get_ident(), seed_globals=True)
    with fl.Loader(pipeline, 2, "thread") as loader:
        assert loader.step(pipeline.init())[0] == threading.get_ident()


@pytest.mark.parametrize(
    "bad",
    [
        {"workers": -1},
        {"workers": "many"},
        {"workers": 1.5},
        {"executor": "fork"},
        {"prefetch": -1},
        {"memory_limit": "1GB"},
        {"memory_limit": 0},
        {"timeout": float("nan")},
        {"worker_init": 3},
        {"worker_env": {"THREADS": 4}},
        {"worker_env": ["A=1"]},
        {"worker_env": {"A": "1"}, "executor": "thread"},
        {"ray_options": {}},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(fl.PipelineError, match=next(iter(bad))):
        fl.Loader(images(), **bad)


def test_the_habits_of_other_loaders_get_advice():
    with pytest.raises(fl.PipelineError, match=r"fl\.source"):
        fl.Loader([1, 2])
    with pytest.raises(TypeError, match="iterate"):
        iter(fl.Loader(images(), 0))
    with pytest.raises(TypeError, match="Save its state"):
        pickle.dumps(fl.Loader(images(), 0))


def test_a_timeout_may_be_under_a_second():
    pipeline = fl.source(range(3))
    with fl.Loader(pipeline, 0, timeout=0.5) as loader:
        assert loader.step(pipeline.init())[0] == 0
