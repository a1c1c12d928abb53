"""`GrainIterator` in the checkpoint code of Grain and Orbax."""

import grain
import jax
import orbax.checkpoint as ocp
import pytest

import functional_loader as fl
from functional_loader.jax import Loader

PIPELINE = fl.source(range(40)).shuffle(lanes=2).filter(lambda n: n % 3, window=4).batch(4)
THIRD = PIPELINE.step(PIPELINE.skip(PIPELINE.init(seed=1), 2))[0].tolist()


def iterator(steps=0, pipeline=PIPELINE):
    batches = fl.GrainIterator(Loader(pipeline, workers=0), pipeline.init(seed=1))
    for _ in range(steps):
        next(batches)
    return batches


def test_grains_handler_saves_and_restores_it(tmp_path):
    restored = iterator()
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=grain.checkpoint.CheckpointSave(iterator(2)))
        manager.wait_until_finished()
        manager.restore(0, args=grain.checkpoint.CheckpointRestore(restored))
    assert next(restored).tolist() == THIRD


def test_orbax_saves_the_place_at_the_time_of_the_call(tmp_path):
    saved, restored = iterator(2), iterator()
    response = ocp.v1.save_checkpointables_async(tmp_path / "step", {"data": saved})
    next(saved)
    response.result()
    ocp.v1.load_checkpointables(tmp_path / "step", {"data": restored})
    assert next(restored).tolist() == THIRD


def test_orbax_loads_the_lanes_that_another_number_of_processes_saved(tmp_path):
    ocp.v1.save_checkpointables(tmp_path / "step", {"data": iterator()})
    folder = tmp_path / "step/data"
    (folder / "process_0-of-1.json").unlink()
    with pytest.raises(fl.StateError, match="holds no iterator's state"):
        ocp.v1.load_checkpointables(tmp_path / "step", {"data": iterator()})

    for index in range(2):
        state = iterator(2, PIPELINE.shard(index, 2)).get_state()
        (folder / f"process_{index}-of-2.json").write_bytes(state)
    restored = iterator()
    ocp.v1.load_checkpointables(tmp_path / "step", {"data": restored})
    batch = next(restored)
    assert isinstance(batch, jax.Array) and batch.tolist() == THIRD
