"""`switch` and `reweigh` on the torch loader, within its loops and on ranks that have lanes."""

import json

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.torch import DataLoader
from tests.torch.launch import on_ranks

PARTS = {
    name: fl.source([np.arange(1 + n % 5) + 10 * n for n in range(first, first + 400)])
    for name, first in [("a", 1), ("b", 1000)]
}
CHANGES = {2: (8, 8), 3: {"a": 0, "b": 1}, 5: (12, 4), 6: {"a": 1, "b": 0}, 8: (6, 8)}
SAVED_AFTER = 7


def rows(length, size):
    mixed = fl.mix(PARTS, {"a": 1, "b": 1}).shuffle(lanes=4)
    return mixed.pack(length, split=True, window=8).batch(size)


def train(loader, steps, rank, count):
    for step, batch in zip(steps, loader, strict=False):
        yield batch["tokens"].tolist()
        if isinstance(change := CHANGES.get(step), dict):
            loader.reweigh(change)
        elif change:
            loader.switch(rows(*change).shard(rank, count))


def begin(rank, count, folder):
    with DataLoader(rows(8, 4).shard(rank, count), workers=1) as loader:
        found = list(train(loader, range(SAVED_AFTER), rank, count))
        if rank == 0:
            (folder / "saved.json").write_text(json.dumps(loader.state_dict()))
    return found


def test_a_run_that_two_ranks_have_steered_resumes_on_one(tmp_path):
    pipeline, expected = rows(8, 4), []
    state = pipeline.init()
    for step in range(12):
        batch, state = pipeline.step(state)
        expected.append(batch["tokens"].tolist())
        if isinstance(change := CHANGES.get(step), dict):
            state = pipeline.reweigh(state, change)
        elif change:
            pipeline = rows(*change)
            state = pipeline.adopt(state)

    found = [
        left + right
        for left, right in zip(
            *on_ranks("tests.torch.test_steering", "begin", tmp_path), strict=True
        )
    ]
    loader = DataLoader(rows(12, 4), workers=0)
    loader.load_state_dict(json.loads((tmp_path / "saved.json").read_text()))
    assert found + list(train(loader, range(SAVED_AFTER, 12), 0, 1)) == expected


def growing(records):
    return fl.source(np.arange(records)).shuffle(lanes=4).filter(lambda n: n % 7, window=4).batch(8)


def take_a_delivery(rank, count, folder):
    with DataLoader(growing(100).shard(rank, count), workers=0, steps_per_epoch=2) as loader:
        found = [batch.tolist() for batch in loader]
        for batch in loader:
            found.append(batch.tolist())
            if len(found) == 3:
                loader.switch(growing(200).shard(rank, count))
        return found + [batch.tolist() for _ in range(4) for batch in loader]


def test_ranks_that_have_lanes_switch_to_data_that_has_grown(tmp_path):
    before = list(growing(100).iterate(growing(100).init(), steps=3))
    after = growing(200).iterate(growing(200).adopt(before[-1][1]), steps=9)
    expected = [batch.tolist() for batch, _ in [*before, *after]]

    halves = on_ranks("tests.torch.test_steering", "take_a_delivery", tmp_path)
    assert [left + right for left, right in zip(*halves, strict=True)] == expected
    assert max(map(max, expected)) >= 100


def test_a_switch_at_every_step_keeps_the_epochs():
    pool, solved, epochs = fl.source(range(12)).batch(2), np.zeros(12, bool), []
    loader = DataLoader(pool, workers=0)
    for _ in range(3):
        epochs.append([])
        for batch in loader:
            epochs[-1] += batch.tolist()
            solved[batch[0]] = True
            loader.switch(pool.exclude(solved, skip=True))
    assert epochs == [list(range(12)), [1, 3, 5, 7, 9, 11], [3, 7, 11]]


@pytest.mark.parametrize("length", [None, 8])
def test_new_weights_after_a_look_hold_from_the_start(length):
    parts = {"a": fl.source(range(9)), "b": fl.source(range(10, 19))}
    loader = DataLoader(fl.mix(parts, {"a": 1, "b": 0}, length).batch(2), workers=0)
    next(iter(loader))
    loader.reweigh({"a": 0, "b": 1})
    assert next(iter(loader)).tolist() == [10, 11]
