"""The recipes of docs/examples/recipes/combining.py, killed on two ranks and resumed on four."""

import json
import pickle
import signal
import subprocess
import sys
from itertools import chain

import jraph
import numpy as np
import pytest

import functional_loader as fl
from functional_loader._util import trees
from tests.docs import blocks
from tests.docs.blocks import ROOT

RECIPES = ["graphs", "contrastive", "pictures", "vision_language", "t5", "code"]
SAVED, STEPS = 3, 6

KILLED = """
import json, os, pickle, signal, sys
import functional_loader as fl
from tests.docs.test_combining import RECIPES, SAVED, recipes_of

rank = int(sys.argv[1])
page, taken, loaders = recipes_of(rank, 2), {}, []
for name in RECIPES:
    loaders.append(fl.Loader(page[name], workers=1))
    steps = loaders[-1].iterate(page[name].init(seed=1), steps=99)
    batches, states = zip(*(next(steps) for _ in range(SAVED)))
    taken[name] = batches, json.dumps(states[-1].to_dict())
with open(f"{rank}.pickle", "wb") as file:
    pickle.dump(taken, file)
os.kill(os.getpid(), signal.SIGKILL)
"""


def recipes_of(rank, world):
    """The script's variables on one rank. It writes its data to the working folder."""
    variables = {"__name__": "__main__"}
    code = (blocks.RECIPES / "combining.py").read_text()
    assert "rank, world = 0, 2" in code
    exec(code.replace("rank, world = 0, 2", f"rank, world = {rank}, {world}"), variables)
    return variables


def batches(pipeline, state, steps):
    return [batch for batch, _ in pipeline.iterate(state, steps=steps)]


def joined(shards):
    """The leaves of the batch that has all these shards' rows."""
    leaves = [dict(trees.leaves(shard)) for shard in shards]
    whole = {}
    for path, first in leaves[0].items():
        own = [each[path] for each in leaves]
        if isinstance(first, np.ndarray):
            whole[path] = np.concatenate(own, axis=1 if path == "position_ids" else 0)
        else:
            whole[path] = list(chain(*own)) if isinstance(first, list) else first
    return whole


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("recipes"))
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


@pytest.fixture(scope="module")
def page(folder):
    return recipes_of(0, 1)


def test_each_recipe_resumes_on_more_ranks_after_a_kill(page, tmp_path):
    before = []
    for rank in range(2):
        done = subprocess.run([sys.executable, "-c", KILLED, str(rank)], cwd=tmp_path)
        assert done.returncode == -signal.SIGKILL
        before.append(pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()))
    found = {name: list(zip(*(own[name][0] for own in before), strict=True)) for name in RECIPES}
    after = {name: [] for name in RECIPES}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        for rank in range(4):
            resumed = recipes_of(rank, 4)
            for name in RECIPES:
                saved = [fl.State.from_dict(json.loads(own[name][1])) for own in before]
                after[name].append(batches(resumed[name], fl.State.merge(saved), STEPS - SAVED))
    for name in RECIPES:
        steps = [*found[name], *zip(*after[name], strict=True)]
        unbroken = batches(page[name], page[name].init(seed=1), STEPS)
        np.testing.assert_equal(list(map(joined, steps)), [joined([b]) for b in unbroken], name)


def test_graphs_are_padded_as_by_jraph_and_need_no_more_rows(page):
    molecules, pipeline = page["molecules"], page["graphs"]
    state = pipeline.init(seed=0)
    batch, _ = pipeline.step(state)
    for row in range(8):
        own = [molecules[each.index] for each in pipeline.explain(state) if each.row == row]
        (expected,) = jraph.dynamically_batch(iter(own), 256, 512, 32)
        for field in ("nodes", "edges", "senders", "receivers", "n_node", "n_edge"):
            np.testing.assert_array_equal(getattr(batch, field)[row], getattr(expected, field))
    theirs = sum(1 for _ in jraph.dynamically_batch(iter(molecules), 256, 512, 32))
    assert pipeline.count_steps(state) <= theirs // 8


def test_no_contrastive_batch_repeats_a_text(page):
    pipeline = page["contrastive"]
    found = [batch for batch, _ in pipeline.iterate(pipeline.init(seed=0), epochs=1)]
    assert {len({*batch["query"], *batch["passage"]}) for batch in found} == {128}
    assert len(found) >= len(page["pairs"]) // 64 - 3
