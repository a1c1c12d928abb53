"""Two gloo ranks train until one is signalled, save, and are continued by one process."""

import itertools
import signal
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.functional import cross_entropy

import functional_loader as fl
from functional_loader.torch import DataLoader, should_stop
from tests.torch.launch import on_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)",
    "ignore:You are using `torch.load`:FutureWarning",  # torch 2.4 warns of its own call.
)

FEATURES = np.random.default_rng(0).normal(size=(45, 4))
RECORDS = fl.source({"id": np.arange(45), "x": FEATURES, "y": FEATURES[:, :3].argmax(1)})
TRAIN = (
    RECORDS.shuffle()
    .random_map(lambda x, rng: x + rng.normal(0, 0.1, 4), field="x")
    .batch(8, "drop")
)
SIGNALLED_AT, EPOCHS = 7, 3


def new_model():
    torch.manual_seed(0)
    return torch.nn.Linear(4, 3, dtype=torch.float64)


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            cross_entropy(model(batch["x"]), batch["y"]).backward()
            optimizer.step()
            yield batch["id"].tolist()


def two_ranks(rank, count, folder):
    result = {"ids": []}
    model = new_model()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    with DataLoader(TRAIN.shard(rank, count), seed=1, workers=1) as loader, fl.Preemption() as stop:
        for step, ids in enumerate(train(parallel, loader), 1):
            result["ids"].append(ids)
            if (rank, step) == (1, SIGNALLED_AT):
                signal.raise_signal(signal.SIGTERM)
            if should_stop(stop):
                break
        result["signalled"] = stop.requested
        alone = [dist.new_group([member]) for member in range(count)][rank]
        result["asking alone"] = should_stop(stop, alone)
        dcp.save({"model": model, "loader": loader}, checkpoint_id=folder / "checkpoint")

    totals, result["evaluation steps"] = torch.zeros(3, dtype=torch.int64), 0
    for batch, valid in DataLoader(RECORDS.batch(22, "pad").shard(rank, count), workers=0):
        right = model(batch["x"]).argmax(1) == batch["y"]
        totals += torch.stack([right[valid].sum(), valid.sum(), batch["id"][valid].sum()])
        result["evaluation steps"] += 1
    dist.all_reduce(totals)
    result["totals"] = totals.tolist()

    with pytest.raises(fl.PipelineError) as refusal:
        DataLoader(TRAIN, workers=0)
    result["refusal"] = str(refusal.value)
    result["everything"] = next(iter(DataLoader(TRAIN.shard(0, 1), workers=0)))["id"].tolist()

    own = RECORDS.partition(rank, count).filter(lambda record: record["id"] % 3).batch(2)
    first, second = (DataLoader(own, workers=0, steps_per_epoch=5) for _ in range(2))
    next(iter(first))
    dcp.save({f"loader{rank}": first}, checkpoint_id=folder / "partitions")
    dcp.load({f"loader{rank}": second}, checkpoint_id=folder / "partitions")
    result["partition"] = [batch["id"].tolist() for batch in second]
    result["partition, expected"] = [b["id"].tolist() for b, _ in own.iterate(own.init(), steps=5)]
    for name, (counts, sets_epoch) in PREVIEWS.items():
        result[name] = after_preview(rank, count, counts[rank], sets_epoch)
    return result


PREVIEWS = {
    "one looks": ([[1], []], False),
    "both break": ([[3], [3]], False),
    "one breaks": ([[3], []], False),
    "the other breaks": ([[], [3]], False),
    "one looks twice": ([[1, 1], []], False),
    "one breaks, with set_epoch": ([[3], []], True),
}


def after_preview(rank, count, counts, sets_epoch):
    """The epoch that follows these short loops, or the error. Rank 0 runs all of it first."""
    loader = DataLoader(TRAIN.shard(rank, count), workers=0)
    if rank:
        dist.barrier()
    try:
        for batches in counts:
            list(itertools.islice(loader, batches))
        if sets_epoch:
            loader.set_epoch(0)
        list(loader)
        return loader.epoch - 1
    except fl.PipelineError as error:
        return str(error)
    finally:
        if not rank:
            dist.barrier()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return on_ranks("tests.torch.test_ranks", "two_ranks", folder)


def test_one_ranks_signal_stops_both_on_the_same_step(ranks):
    assert [rank["signalled"] for rank in ranks] == [False, True]
    assert [len(rank["ids"]) for rank in ranks] == [SIGNALLED_AT] * 2
    assert [rank["asking alone"] for rank in ranks] == [False, True]


def test_one_process_continues_what_two_began(ranks, folder):
    straight, resumed = new_model(), new_model()
    expected = list(train(straight, DataLoader(TRAIN, seed=1, workers=0)))
    loader = DataLoader(TRAIN, workers=0)
    dcp.load({"model": resumed, "loader": loader}, checkpoint_id=folder / "checkpoint")
    joined = [a + b for a, b in zip(ranks[0]["ids"], ranks[1]["ids"], strict=True)]
    assert joined + list(train(resumed, loader)) == expected
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), rtol=0, atol=1e-12)


def test_padded_evaluation_counts_each_record_once(ranks, folder):
    model = new_model()
    dcp.load({"model": model}, checkpoint_id=folder / "checkpoint")
    right = model(torch.tensor(FEATURES)).argmax(1).numpy() == FEATURES[:, :3].argmax(1)
    for rank in ranks:
        assert rank["totals"] == [right.sum(), 45, sum(range(45))]
        assert rank["evaluation steps"] == 3


def test_ranks_refuse_a_pipeline_that_nothing_shards(ranks):
    assert ".shard(rank, 2)" in ranks[0]["refusal"]
    whole = TRAIN.step(TRAIN.init())[0]["id"].tolist()
    assert [rank["everything"] for rank in ranks] == [whole, whole]


@pytest.mark.parametrize(
    ("name", "epoch"), [("one looks", 0), ("both break", 1), ("one breaks, with set_epoch", 0)]
)
def test_ranks_agree_on_the_epoch_after_short_loops(ranks, name, epoch):
    assert [rank[name] for rank in ranks] == [epoch, epoch]


@pytest.mark.parametrize("name", ["one breaks", "the other breaks", "one looks twice"])
def test_ranks_whose_epochs_would_differ_are_stopped(ranks, name):
    assert "call loader.set_epoch(epoch) on all ranks" in ranks[1][name]


def test_partitions_are_saved_under_a_key_each(ranks):
    assert ranks[0]["partition"] != ranks[1]["partition"]
    for rank in ranks:
        assert rank["partition"] == rank["partition, expected"][1:]


def test_a_distributed_checkpoint_lets_a_mix_gain_a_part(tmp_path):
    parts = {"a": fl.source(range(5)), "b": fl.source(range(10, 15))}
    before = DataLoader(fl.mix({"a": parts["a"]}, {"a": 1}).batch(3), workers=0)
    next(iter(before))
    dcp.save({"loader": before}, checkpoint_id=tmp_path)
    after = DataLoader(fl.mix(parts, {"a": 1, "b": 1}).batch(2), workers=0)
    dcp.load({"loader": after}, checkpoint_id=tmp_path)
    drawn = torch.cat(list(itertools.islice(after, 6)))
    assert (drawn[drawn < 10][:3].tolist(), drawn[drawn >= 10][:2].tolist()) == (
        [3, 4, 0],
        [10, 11],
    )


@pytest.mark.parametrize("requested", [False, True])
def test_a_lone_process_gets_its_own_answer(requested):
    assert should_stop(types.SimpleNamespace(requested=requested)) is requested
