"""Users' checkpoints must go on as they did. If one of these fails, mend the code, not the file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import functional_loader as fl
from functional_loader.state import choices_in
from tests.laws.compare import expected_rows
from tests.laws.generator import Case
from tests.laws.recipe import build
from tests.stored.catalogue import FILE, FOLLOWING, RECIPES, SAVED_AFTER, SEED, as_stored

STORED = json.loads(FILE.read_text())

RESUME = """
import json, sys
import functional_loader as fl
from tests.stored.catalogue import FOLLOWING, RECIPES, as_stored, build

json.dump({
    name: as_stored(build(RECIPES[name]).iterate(fl.State.from_dict(state), steps=FOLLOWING))
    for name, state in json.load(sys.stdin).items()
}, sys.stdout)
"""


@pytest.mark.parametrize("name", sorted({*STORED, *RECIPES}))
def test_a_stored_state_gives_the_stored_batches(name):
    pipeline, state = build(RECIPES[name]), fl.State.from_dict(STORED[name]["state"])
    assert as_stored(pipeline.iterate(state, steps=FOLLOWING)) == STORED[name]["steps"]
    first = pipeline.adopt(fl.State(SEED, carry=choices_in(state.carry)))
    assert pipeline.skip(first, SAVED_AFTER) == state


@pytest.mark.parametrize("name", STORED)
def test_the_documented_format_gives_the_same(name):
    choices = choices_in(fl.State.from_dict(STORED[name]["state"]).carry)
    _, steps = Case(RECIPES[name], SEED, choices).expected(SAVED_AFTER + FOLLOWING)
    following = [{"rows": expected_rows(step), "after": step.after} for step in steps[SAVED_AFTER:]]
    assert steps[SAVED_AFTER - 1].after == STORED[name]["state"]
    assert json.loads(json.dumps(following)) == STORED[name]["steps"]


def test_a_new_process_resumes_every_kind_of_stage():
    child = subprocess.run(
        [sys.executable, "-c", RESUME],
        input=json.dumps({name: entry["state"] for name, entry in STORED.items()}),
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": "12345"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert json.loads(child.stdout) == {name: entry["steps"] for name, entry in STORED.items()}
