"""Real `jax.distributed` processes on loopback. Each run has four devices in all."""

import json
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import functional_loader as fl
from tests.jax import host


def launch(folder, count, *jobs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    log, processes = folder / f"{count}.log", []
    try:
        with log.open("w") as output:
            for index in range(count):
                command = [sys.executable, host.__file__, folder, port, index, count, *jobs]
                processes.append(subprocess.Popen(map(str, command), stdout=output, stderr=output))
        while None in (codes := [process.poll() for process in processes]) and not any(codes):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert not any(codes), log.read_text()
    return [json.loads((folder / f"{n}-of-{count}.json").read_text()) for n in range(count)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """What each process saw, by the number of processes. The first run writes the checkpoint."""
    folder = tmp_path_factory.mktemp("distributed")
    resumed = "train", "lanes", "recipes"
    found = {
        count: launch(folder, count, *resumed, "steered", "layouts", "cases") for count in (2, 4)
    }
    return {**found, 1: launch(folder, 1, *resumed)}


def epoch_of(pipeline, steps=None):
    taken = pipeline.iterate(pipeline.init(), None if steps else 1, steps)
    batches = [batch for batch, _ in taken]
    return json.loads(json.dumps(jax.tree.map(lambda leaf: np.asarray(leaf).tolist(), batches)))


@pytest.mark.parametrize("count", [2, 4])
def test_processes_with_their_own_lanes_switch_and_reweigh_together(runs, count):
    state, expected = host.ramp(4, 4).init(seed=5), []
    for length, size, weights in host.RAMP:
        pipeline = host.ramp(length, size)
        steps = list(pipeline.iterate(pipeline.reweigh(pipeline.adopt(state), weights), steps=2))
        expected += [batch["tokens"].tolist() for batch, _ in steps]
        state = steps[-1][1]
    for seen in runs[count]:
        assert seen["steered"]["tokens"] == expected
        assert fl.State.from_dict(seen["steered"]["state"]) == state


def test_a_signal_to_one_process_stops_all_on_the_same_step(runs):
    assert [len(seen["train"]["ids"]) for seen in runs[2]] == [host.SIGNALLED_AT] * 2


@pytest.mark.parametrize("count", [1, 4])
def test_a_run_of_two_processes_resumes_on_another_number(runs, count):
    pipeline, weights, ids = host.training_pipeline(), np.zeros(4, np.float32), []
    steps = list(pipeline.iterate(pipeline.init(seed=5), steps=host.STEPS))
    for batch, _ in steps:
        weights = host.update(weights, batch)
        ids.append(batch["id"].tolist())
    for seen in runs[count]:
        assert runs[2][0]["train"]["ids"] + seen["train"]["ids"] == ids
        assert fl.State.from_dict(seen["train"]["state"]) == steps[-1][1]
        np.testing.assert_allclose(seen["train"]["weights"], weights, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 4])
def test_orbax_saves_the_lanes_of_two_processes_for_another_number(runs, count):
    pipeline = host.with_lanes()
    steps = list(pipeline.iterate(pipeline.init(seed=5), steps=8))
    for seen in runs[count]:
        assert runs[2][0]["lanes"]["ids"] + seen["lanes"]["ids"] == [b.tolist() for b, _ in steps]
    assert fl.State.from_dict(runs[2][0]["lanes"]["alone"]) == steps[3][1]
    assert fl.State.from_dict(runs[count][0]["lanes"]["alone"]) == steps[7][1]


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", host.RECIPES)
def test_microbatches_and_padded_boxes_resume_on_another_number(runs, count, name):
    make, _ = host.RECIPES[name]
    for seen in runs[count]:
        assert runs[2][0]["recipes"][name] + seen["recipes"][name] == epoch_of(make(), steps=4)


def test_each_process_reads_only_its_columns_of_the_microbatches(runs):
    expected = epoch_of(fl.source(host.ROWS).batch(8, "pad", microbatches=2))
    for index, seen in enumerate(runs[4]):
        found = seen["layouts"]["microbatches"]
        assert found["batches"] == expected
        assert set(found["read"]) == {*range(index, 20, 4), 16}  # Filler repeats record 16.


# The rows of a batch of 8 that devices 0 to 3 hold.
HELD = {
    "data": ["01", "23", "45", "67"],
    "both axes": ["01", "23", "45", "67"],
    "data by model": ["0123", "0123", "4567", "4567"],
    "model by data": ["0123", "4567", "0123", "4567"],
    "interleaved": ["01", "67", "23", "45"],
    "data and sequence": ["0123", "0123", "4567", "4567"],
    "sequence": ["01234567"] * 4,
    "replicated": ["01234567"] * 4,
}


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("layout", host.LAYOUTS)
def test_each_process_reads_its_devices_rows_of_the_global_batch(runs, count, layout):
    devices = 4 // count
    for index, seen in enumerate(runs[count]):
        found = seen["layouts"][layout]
        assert found["batches"] == epoch_of(fl.source(host.ROWS).batch(8, "pad"))
        rows = sorted(set(map(int, "".join(HELD[layout][index * devices :][:devices]))))
        last = {16 + row if row < 4 else 16 for row in rows}
        assert sorted(found["read"]) == [*rows, *(8 + row for row in rows), *sorted(last)]


@pytest.mark.parametrize("count", [2, 4])
def test_other_pipelines_give_the_single_process_batches(runs, count):
    numbers = fl.source(range(16)).batch(8)
    for index, seen in enumerate(runs[count]):
        cases = seen["cases"]
        assert cases["bucket"] == epoch_of(host.bucketed())
        assert cases["map below batch"] == epoch_of(numbers.map(np.negative))
        assert cases["tree"] == [{"a": rows, "b": rows} for rows in epoch_of(numbers)]
        assert cases["stacked, all rows"] == epoch_of(fl.source(range(16)).batch(4).batch(2))
        assert cases["own shard"] == epoch_of(numbers)
        assert cases["local arrays"] == epoch_of(numbers.shard(index, count))
        assert cases["everything"] == epoch_of(host.ragged().batch(8, collate=fl.PadToLongest()))


@pytest.mark.parametrize(("case", "shift"), [("shifted", True), ("unshifted", False)])
def test_causal_lm_gives_the_single_process_batches(runs, case, shift):
    for seen in runs[2] + runs[4]:
        assert seen["cases"][case] == epoch_of(host.packed().map(fl.causal_lm(shift=shift)))


def test_partitions_are_joined_where_they_match_the_mesh(runs):
    joined = [[0, 2, 4, 6, 1, 3, 5, 7], [8, 10, 12, 14, 9, 11, 13, 15]]
    assert runs[2][1]["cases"]["partition"] == runs[2][0]["cases"]["shared partition"] == joined
    assert "Use partition(1, 2) here" in runs[4][2]["cases"]["shared partition"]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("nothing shards", "Nothing shards this pipeline"),
        ("wrong shard", "Leave out shard"),
        ("longest", "PadToLongest pads to the longest row that a process has"),
        ("own collator", "shapes that depend on the rows"),
        ("total", "field 'total' has the shape ()"),
        ("reshaped", "every row. Make the first axis with batch(size, microbatches=k)"),
        ("stacked", "every row. Make the first axis with batch(size, microbatches=k)"),
        ("divided microbatches", 'every row. Divide the second axis, as in P(None, "data")'),
        ("no batch", "Add .batch(size)"),
    ],
)
def test_every_process_refuses_what_would_give_wrong_arrays(runs, case, message):
    for seen in runs[2] + runs[4]:
        assert message in seen["cases"][case]
