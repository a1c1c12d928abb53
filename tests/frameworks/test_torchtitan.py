"""torchtitan's trainer on the example, on the CPU, with one or two ranks."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests.frameworks import corpus
from tests.frameworks.torchtitan_rank import (
    DOCUMENTS_PER_ROW,
    LENGTH,
    ROWS_PER_MICROBATCH,
    ROWS_PER_STEP,
    STEPS,
)

pytestmark = pytest.mark.timeout(900)

STOPPED_AT = 3


def train(folder, name, ranks, steps):
    """Trains, or resumes, the run called `name`. Returns each step's fields, and the losses."""
    env = {"PYTHONPATH": str(corpus.EXAMPLES.parents[1]), "WANDB_MODE": "disabled"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    command += ["--master_addr=127.0.0.1", "-m", "tests.frameworks.torchtitan_rank"]
    done = subprocess.run(
        [*command, name, str(steps)], cwd=folder, env=os.environ | env, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()[-5000:]
    seen = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    fields = {
        key: np.hstack([[step[key] for step in taken] for taken, _ in seen])
        for key in ("input", "labels", "positions", "padding_mask")
    }
    return fields, np.sum([losses for _, losses in seen], axis=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchtitan")
    corpus.write(folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    return train(folder, "unbroken", ranks=1, steps=STEPS)


def test_a_tiny_model_learns_the_next_tokens_of_mixed_text(unbroken):
    fields, losses = unbroken
    assert fields["input"].shape == (STEPS, ROWS_PER_STEP * LENGTH)
    assert losses[-1] < losses[0] - 0.3
    counted = fields["labels"] != -100
    corpus.assert_are_next_tokens(fields["input"][counted], fields["labels"][counted])
    # torchtitan keeps documents apart wherever the position is 0.
    begins = (fields["input"] == corpus.FIRST) & ~fields["padding_mask"]
    assert (fields["positions"][begins] == 0).all()


def test_no_microbatch_has_more_documents_than_the_limit(unbroken):
    fields, _ = unbroken
    begins = (fields["positions"] == 0) & ~fields["padding_mask"]
    counts = begins.reshape(-1, ROWS_PER_MICROBATCH * LENGTH).sum(axis=1)
    assert counts.max() == ROWS_PER_MICROBATCH * DOCUMENTS_PER_ROW
    assert fields["padding_mask"].any()
    assert (fields["labels"][fields["padding_mask"]] == -100).all()


def test_a_run_of_two_ranks_resumes_on_one_with_the_same_steps_and_losses(folder, unbroken):
    before, first_losses = train(folder, "stopped", ranks=2, steps=STOPPED_AT)
    after, last_losses = train(folder, "stopped", ranks=1, steps=STEPS)
    fields, losses = unbroken
    assert len(first_losses) == STOPPED_AT
    for key, expected in fields.items():
        np.testing.assert_array_equal(np.vstack([before[key], after[key]]), expected)
    np.testing.assert_allclose([*first_losses, *last_losses], losses, rtol=1e-3)


def test_the_command_in_the_example_finds_its_recipe(tmp_path):
    (tmp_path / "assets/hf/Llama-3.1-8B").mkdir(parents=True)
    command = [sys.executable, "-m", "torchtitan.train", "--module", "train_torchtitan"]
    command += ["--config", "llama3_8b", "--print-config"]
    paths = {"PYTHONPATH": f"{corpus.EXAMPLES}:{corpus.EXAMPLES.parents[1]}"}
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ | paths, text=True)
    assert "max_num_documents=256" in printed and "'web': 3" in printed
