"""A resume from every step, and a second one after it, each on other workers and shards."""

import itertools

import pytest

import functional_loader as fl
from tests.laws.compare import rows, through_json
from tests.laws.recipe import build, sharded
from tests.laws.suite import running, shard_counts
from tests.stored.catalogue import RECIPES

STEPS = 8
RUNNERS = [{}, {"workers": 1, "executor": "thread"}, {"workers": 3, "executor": "thread"}]


def leg(recipe, state, steps, count, options):
    """The rows of some steps on `count` new hosts, and the state that all of them reach."""
    hosts = []
    for index in range(count):
        with running(sharded(recipe, index, count) if count > 1 else recipe, **options) as loader:
            hosts.append(list(loader.iterate(through_json(state), steps=steps)))
    after = fl.State.merge(taken[-1][1] for taken in hosts)
    joined = [
        [row for batch, _ in step for row in rows(batch)] for step in zip(*hosts, strict=True)
    ]
    return joined, after


@pytest.mark.parametrize("name", RECIPES)
def test_two_resumes_from_every_step_give_the_unbroken_run(name):
    recipe = RECIPES[name]
    start = build(recipe).init(3)
    unbroken, end = leg(recipe, start, STEPS + 2, 1, {})
    counts = itertools.cycle([1, *shard_counts(recipe)[:2]])
    runners = itertools.cycle([{}] if name == "seed_globals" else [*RUNNERS, {}])
    for stop in range(1, STEPS + 1):
        found, state = [], start
        for steps in (stop, 1, STEPS + 1 - stop):
            more, state = leg(recipe, state, steps, next(counts), next(runners))
            found += more
        assert (found, state) == (unbroken, end)


@pytest.mark.parametrize("name", ["mix of packed parts", "pack below a mix"])
def test_a_run_moves_between_counts_of_worker_processes_and_shards(name):
    found, start = [], build(RECIPES[name]).init(3)
    state = start
    for count, workers in [(1, 3), (2, 1), (1, 2)]:
        more, state = leg(RECIPES[name], state, 3, count, {"workers": workers})
        found += more
    assert (found, state) == leg(RECIPES[name], start, 9, 1, {})
