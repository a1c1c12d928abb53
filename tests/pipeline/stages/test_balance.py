"""`batch(balance=)`. `tests/laws` checks its order, with every other stage."""

import itertools
from collections import UserList

import numpy as np
import pytest

import functional_loader as fl
from functional_loader.pipeline.stages.balance import balanced
from tests.laws.compare import through_json
from tests.pipeline.running import even_mix, first, numbers, odd, take

ROW = 512
LENGTHS = np.random.default_rng(0).lognormal(3.7, 1.3, 20_000).clip(1, ROW).astype(int)


def cost(lengths):
    return (lengths + lengths**2 / 375).sum()


def document(number):
    return np.full(LENGTHS[number], number + 1, np.int32)


def packed(lanes=1, read=document):
    documents = numbers(len(LENGTHS)).shuffle(lanes=lanes).map(read)
    return documents.pack(ROW, lengths=LENGTHS, window=4096 // lanes)


def costs(batch):
    rows = batch["segment_ids"].reshape(-1, ROW)
    found = [cost(np.bincount(row)[1:]) for row in rows]
    return np.reshape(found, batch["segment_ids"].shape[:-1])


def slowest(batches, ranks):
    """The slowest rank's cost over the mean, where ranks wait for each other at each microbatch."""
    by_row = np.stack([costs(batch) for batch in batches])
    by_rank = by_row.reshape(-1, ranks, by_row.shape[-1] // ranks).sum(2)
    return by_rank.max(1).sum() / by_rank.mean(1).sum()


def test_the_slowest_rank_is_near_the_mean_for_every_power_of_two():
    plain, state = take(packed().batch(256, "drop"), 3)
    balanced, after = take(packed().batch(256, "drop", balance=cost), 3)
    assert slowest(plain, 64) > 1.25
    assert max(slowest(balanced, 2**power) for power in range(7)) < 1.05
    assert after == state
    for one, other in zip(plain, balanced, strict=True):
        assert sorted(one["tokens"].tolist()) == sorted(other["tokens"].tolist())


def test_each_microbatch_is_balanced_even_with_one_row_on_a_rank():
    plain, balanced = (
        take(packed().batch(256, "drop", microbatches=8, balance=balance), 2)[0]
        for balance in (None, cost)
    )
    assert slowest(plain, 32) > 1.4
    assert slowest(balanced, 32) < 1.1


def test_ranks_that_share_a_lane_are_balanced():
    plain, balanced = (take(packed(2).batch(256, balance=b), 2)[0] for b in (None, cost))
    assert slowest(balanced, 2) == pytest.approx(slowest(plain, 2))
    assert slowest(balanced, 64) < 1.08


@pytest.mark.parametrize("lanes", [1, 4])
def test_a_rank_reads_only_its_own_documents_and_resumes_on_another_count(lanes):
    read = []
    rows = packed(lanes, lambda number: read.append(number) or document(number))
    pipeline = rows.batch(16, "drop", balance=cost)
    whole, _ = take(pipeline, 2)
    states = [pipeline.shard(rank, 2).step(pipeline.init())[1] for rank in range(2)]
    saved = through_json(fl.State.merge(states))
    for rank in range(8):
        read.clear()
        tokens = pipeline.shard(rank, 8).step(saved)[0]["tokens"]
        assert tokens.tolist() == whole[1]["tokens"][2 * rank : 2 * rank + 2].tolist()
        assert sorted(read) == sorted(np.unique(tokens[tokens > 0]) - 1)


class Sized(UserList):
    @property
    def lengths(self):
        return list(self)


def test_single_samples_are_balanced_by_their_sources_lengths():
    batch = first(fl.source(Sized([9, 8, 7, 6, 4, 3, 2, 1])).batch(8, balance=sum))
    assert batch.reshape(4, 2).sum(1).tolist() == [10] * 4


def test_named_measures_come_as_a_list_of_dicts_also_through_a_mix():
    graphs = numbers(8).combine(lambda n: {"nodes": n + 1, "edges": 1}, {"nodes": 8, "edges": 1})
    mixed = even_mix(graphs).map(sum)
    batch = first(mixed.batch(8, balance=lambda row: sum(each["nodes"] for each in row)))
    assert batch.reshape(4, 2).sum(1).tolist() == [7] * 4


def test_skip_computes_no_cost():
    pipeline = packed().batch(16, balance=lambda _: 1 / 0)
    assert pipeline.skip(pipeline.init(), 3).cursor == 48


@pytest.mark.parametrize(
    "rows", [numbers(8), packed().batch(2, "drop"), numbers(8).combine(odd, 2).filter(len)]
)
def test_rows_that_the_plan_cannot_measure_are_refused_at_once(rows):
    with pytest.raises(fl.PipelineError, match="must come from pack or combine"):
        rows.batch(4, balance=cost)


@pytest.mark.parametrize(
    ("balance", "message"),
    [
        (np.square, "Add up the costs"),
        (lambda _: float("nan"), "one number from 0 up"),
        (lambda lengths: lengths["a"], r"failed on a row that has the measures \[\d"),
        (lambda _, calls=itertools.count(): next(calls), "two costs for one row"),  # noqa: B008
    ],
)
def test_a_bad_cost_is_an_error(balance, message):
    with pytest.raises(fl.PipelineError, match=message):
        first(packed().batch(4, balance=balance))


def test_the_cheapest_shard_takes_the_costliest_row_that_is_left():
    costs = np.array([9.0, 5, 4, 3, 2, 1])
    assert costs[balanced(costs)].reshape(2, 3).sum(axis=1).tolist() in ([13, 11], [11, 13])
