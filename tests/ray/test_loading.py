import logging
import os
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import ray

import functional_loader as fl
from tests.ray.nodes import ON_SECOND


def taken(runner, pipeline, **limits):
    return [(b.tolist(), after) for b, after in runner.iterate(pipeline.init(seed=3), **limits)]


def test_actors_go_on_with_another_pipeline(cluster):
    prompts = fl.source(range(64)).shuffle().filter(bool).batch(4)
    with fl.Loader(prompts, workers=2, executor="ray") as loader:
        for stop in 0, 20, 40:
            pool = prompts.exclude(range(stop), skip=True)
            loader.switch(pool)
            assert taken(loader, pool, steps=3) == taken(pool, pool, steps=3)


def test_workers_on_both_nodes_give_the_inline_batches(cluster):
    def noisy(n, rng):
        import ray

        return {"x": n + rng.random(), "node": ray.get_runtime_context().get_node_id()}

    numbers = fl.source(range(64)).shuffle()
    pipeline = numbers.random_map(noisy).batch(8)
    plain = numbers.random_map(lambda n, rng: n + rng.random()).batch(8)
    with fl.Loader(pipeline, executor="ray") as loader:
        assert loader.stats()["workers"] == 4
        nodes, state = set(), pipeline.init()
        while len(nodes) < 2:
            expected, _ = plain.step(state)
            batch, state = loader.step(state)
            assert batch["x"].tolist() == expected.tolist()
            nodes.update(batch["node"])
    assert nodes == {node["NodeID"] for node in ray.nodes() if node["Alive"]}


def test_more_batches_than_the_store_holds_can_be_kept_and_written_to(cluster):
    pipeline = fl.source(range(120)).map(lambda n: np.full(2 << 20, n, np.uint8)).batch(2)
    with fl.Loader(pipeline, 2, "ray", ray_options=ON_SECOND) as loader:
        kept = [batch for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
        for batch in kept:
            batch[:, 1:] += 1
        assert loader.step(pipeline.init())[0][:, -1].tolist() == [0, 1]
    assert [(row[0], row[1:].min(), row[1:].max()) for batch in kept for row in batch] == [
        (n, n + 1, n + 1) for n in range(120)
    ]


def test_a_collator_may_use_one_large_scratch_array_for_every_batch(cluster):
    scratch = np.zeros(1 << 16, np.uint8)

    def collate(samples):
        scratch[:] = samples[0]
        return scratch

    pipeline = fl.source(range(200)).batch(1, collate=collate)
    with fl.Loader(pipeline, 1, "ray") as loader:
        found = [int(batch[-1]) for batch, _ in loader.iterate(pipeline.init(), epochs=1)]
    assert found == list(range(200))


def test_a_large_array_travels_once_and_a_memmap_not_at_all(cluster, tmp_path, monkeypatch):
    mapped = np.memmap(tmp_path / "rows", np.int64, "w+", shape=(1024, 1024))
    mapped[:] = table = np.arange(1 << 20).reshape(1024, 1024)
    pipeline = fl.source((table, mapped)).shuffle().map(lambda row: row[0][0] + row[1][1]).batch(8)
    sizes, put = [], ray.put
    monkeypatch.setattr(ray, "put", lambda sent: sizes.append(len(pickle.dumps(sent))) or put(sent))
    with fl.Loader(pipeline, 2, "ray") as loader:
        assert taken(loader, pipeline, steps=20) == taken(pipeline, pipeline, steps=20)
    assert [size // table.nbytes for size in sizes] == [1]


def test_windows_never_reach_the_trainers_node(cluster):
    pipeline = (
        fl.source(range(64))
        .map(lambda n: np.full(1 << 16, n, np.uint8))
        .filter(lambda row: row[0] % 2, window=16)
        .map(lambda row: row[0])
        .batch(4)
    )
    with fl.Loader(pipeline, 2, "ray", ray_options=ON_SECOND) as loader:
        assert taken(loader, pipeline, steps=5) == taken(pipeline, pipeline, steps=5)
        windows = [each.reference for each in loader._scheduler.executor._stored.values()]
        places = ray.experimental.get_object_locations(windows).values()
        assert {node for place in places for node in place["node_ids"]} == {cluster.second.node_id}
        assert loader.stats()["buffer_bytes"] > 8 << 16


def test_a_block_is_decoded_once_and_edits_to_its_rows_change_nothing(cluster, tmp_path):
    class Compressed:
        blocks = 16

        def __len__(self):
            return 128

        def __getitem__(self, index):
            return self.read_block(index, index + 1)[0]

        def read_block(self, start, stop):
            with open(tmp_path / "reads", "a") as file:
                print(start, file=file)
            return np.arange(start, stop).repeat(4096).reshape(-1, 4096)

    def negate(row):
        row *= -1
        return row[0]

    pipeline = fl.source(Compressed()).shuffle(blocks=2).repeat_each(2).map(negate).batch(8)
    with fl.Loader(pipeline, 3, "ray", prefetch=3) as loader:
        found = taken(loader, pipeline, steps=16)
        reads = (tmp_path / "reads").read_text().split()
    assert found == taken(pipeline, pipeline, steps=16)
    assert len(reads) == len(set(reads)) >= 4


def test_init_environment_logs_and_classes_work_as_with_processes(cluster, caplog):
    @dataclass
    class Seen:
        n: int
        variables: str

    def init(info):
        os.environ["FROM_INIT"] = f"{info.id}/{info.count}/{info.shard.index}"
        logging.getLogger("mine").info("starting")

    def look(n):
        logging.getLogger("mine").info("at %d", n)
        logging.getLogger("mine").debug("unwanted")
        names = "FROM_INIT", "ASKED", "IN_RUNTIME", "HOME", "OMP_NUM_THREADS", "JAX_PLATFORMS"
        return Seen(n, " ".join(os.environ.get(name, "-") for name in names))

    caplog.set_level(logging.INFO, "mine")
    pipeline = fl.source(range(2)).map(look).batch(2).shard(1, 2)
    with fl.Loader(
        pipeline,
        1,
        "ray",
        worker_init=init,
        worker_env={"ASKED": "a", "HOME": None},
        ray_options={"num_cpus": 2, "runtime_env": {"env_vars": {"IN_RUNTIME": "r"}}},
    ) as loader:
        [(batch, _)] = loader.iterate(pipeline.init(), steps=1)
    assert type(batch) is Seen
    assert batch.variables == ["0/1/1 a r - 1 cpu"]
    assert [r.getMessage() for r in caplog.records if r.name == "mine"] == ["starting", "at 1"]


def test_a_failed_record_is_named_and_the_loader_goes_on(cluster):
    pipeline = fl.source(range(8)).map(lambda n: 12 // (n - 1), name="divide").batch(2)
    with fl.Loader(pipeline, 1, "ray") as loader:
        with pytest.raises(fl.SampleError, match="'divide' failed on record 1") as caught:
            loader.step(pipeline.init())
        assert isinstance(caught.value.__cause__, ZeroDivisionError)
        assert loader.step(pipeline.skip(pipeline.init(), 1))[0].tolist() == [12, 6]
