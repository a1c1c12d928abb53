"""Ranks that each run their own lanes save a state that other numbers of ranks resume from."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import functional_loader as fl
from functional_loader.pipeline import exchange
from functional_loader.torch import DataLoader
from tests.torch.launch import on_ranks

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)",
    "ignore:You are using `torch.load`:FutureWarning",  # torch 2.4 warns of its own call.
)

MODULE = "tests.torch.test_lanes"


def rows(keep=lambda document: len(document) % 4):
    documents = fl.source([[n] * (1 + n % 5) for n in range(64)]).shuffle(lanes=4)
    return documents.filter(keep).pack(6, window=4).batch(4)


TWIN = rows(lambda document: len(document) > 1)


def taken(loader, steps):
    return [batch["tokens"].tolist() for batch in itertools.islice(loader, steps)]


def expected(pipeline, steps):
    return list(pipeline.iterate(pipeline.init(3), steps=steps))


def begin(rank, count, folder):
    if rank == 0:
        look = DataLoader(rows().shard(rank, count), seed=3, workers=0)
        taken(look, 2)
    loader = DataLoader(rows().shard(rank, count), seed=3, workers=1)
    twin = DataLoader(TWIN.shard(rank, count), seed=3, workers=0)
    found = {"rows": taken(loader, 5)}
    taken(twin, 5)
    dcp.save({"loader": loader, "twin": twin}, checkpoint_id=folder / "checkpoint")

    parts = {
        name: fl.source(range(n, n + 50)).shuffle(lanes=2) for name, n in [("a", 0), ("b", 50)]
    }
    mix = fl.mix(parts, {"a": 1, "b": 1}).batch(4).shard(rank, count)
    mixed = DataLoader(mix, workers=0)
    list(itertools.islice(mixed, 2))
    for turn in range(count):  # The last rank merges after the others have their new weights.
        if turn == rank:
            mixed.load_state_dict(mix.reweigh(mixed.state, {"a": 0, "b": 1}))
        dist.barrier()
    assert min(batch.min() for batch in itertools.islice(mixed, 2)) >= 50
    assert mixed.state.cursor == 16

    taken(loader, 3 if rank else 1)  # The first saves alone, while the others are ahead.
    dist.barrier()
    if rank == 0:
        torch.save(loader.state_dict(), folder / "alone.pt")
        taken(loader, 3)
        exchange.PATIENCE_SECONDS = 0
        with pytest.raises(fl.StateError, match="take the same steps"):
            loader.state_dict()
    return found


def go_on(rank, count, folder):
    loader = DataLoader(rows().shard(rank, count), workers=0)
    dcp.load({"loader": loader}, checkpoint_id=folder.parent / "checkpoint")
    return {"rows": taken(loader, 3), "state": loader.state.to_dict()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lanes")
    return folder, on_ranks(MODULE, "begin", folder)


def joined(ranks):
    steps = zip(*(rank["rows"] for rank in ranks), strict=True)
    return [list(itertools.chain(*shards)) for shards in steps]


@pytest.mark.parametrize("count", [1, 4])
def test_a_distributed_checkpoint_of_two_ranks_resumes_on_another_number(saved, count):
    folder, before = saved
    (own := folder / str(count)).mkdir()
    after = on_ranks(MODULE, "go_on", own, count) if count > 1 else [go_on(0, 1, own)]
    steps = expected(rows(), 8)
    assert joined(before) + joined(after) == [batch["tokens"].tolist() for batch, _ in steps]
    assert [rank["state"] for rank in after] == [steps[-1][1].to_dict()] * count


def test_the_first_rank_can_save_alone(saved):
    state = torch.load(saved[0] / "alone.pt", weights_only=True)
    assert fl.State.from_dict(state) == expected(rows(), 6)[-1][1]


def test_loaders_that_differ_only_in_a_function_keep_their_lanes_apart(saved):
    twin = DataLoader(TWIN, workers=0)
    dcp.load({"twin": twin}, checkpoint_id=saved[0] / "checkpoint")
    assert twin.state == expected(TWIN, 5)[-1][1]
