"""MaxText's trainer on the example, with two CPU devices in one or two processes."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.frameworks import corpus

pytestmark = pytest.mark.timeout(900)

STEPS, STOPPED_AT = 12, 5
SETTINGS = f"""
    grain_train_files=web,3;books,1 tokenizer_path=tokenizer vocab_size=64 max_target_length=32
    base_num_decoder_layers=1 base_emb_dim=32 base_mlp_dim=32 head_dim=16 base_num_query_heads=2
    base_num_kv_heads=2 attention=dot_product dtype=float32 per_device_batch_size=4
    learning_rate=0.03 learning_rate_schedule_steps={STEPS} async_checkpointing=false
    max_segments_per_seq=3 hardware=cpu skip_jax_distributed_system=true enable_tensorboard=false
    enable_goodput_recording=false monitor_goodput=false monitor_step_time_deviation=false
    enable_gcp_goodput_metrics=false enable_gcp_step_deviation_metrics=false
"""


def train(folder, name, processes, steps):
    """Trains, or resumes, the run called `name`. Returns its batches and losses."""
    log = folder / f"{name}-{steps}.log"
    settings = [*SETTINGS.split(), f"run_name={name}", f"steps={steps}"]
    settings += [f"base_output_directory={folder}/runs", f"jax_cache_dir={folder}/compiled"]
    env = {"DECOUPLE_GCLOUD": "TRUE", "PYTHONPATH": str(corpus.EXAMPLES.parents[1])}
    hosts = []
    try:
        with log.open("w") as output:
            for index in range(processes):
                place = map(str, (12345, index, processes))  # The network is this run's own.
                command = [sys.executable, "-m", "tests.frameworks.maxtext_host", *place, *settings]
                metrics = log.with_suffix(f".{index}.metrics")
                command.append(f"metrics_file={metrics}")
                options = {"cwd": folder, "stdout": output, "stderr": output}
                hosts.append(subprocess.Popen(command, env=os.environ | env, **options))
        while None in (codes := [host.poll() for host in hosts]) and not any(codes):
            time.sleep(0.1)
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    assert not any(codes), log.read_text()[-5000:]
    batches = json.loads((folder / f"batches-{processes - 1}.json").read_text())
    return batches, [json.loads(line)["learning/loss"] for line in metrics.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maxtext")
    corpus.write(folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    return train(folder, "unbroken", processes=1, steps=STEPS)


def test_a_tiny_model_learns_the_next_tokens_of_mixed_text(unbroken):
    batches, losses = unbroken
    assert len(batches) == STEPS and losses[-1] < 0.8 * losses[0]
    fields = {name: np.array([batch[name] for batch in batches]) for name in batches[0]}
    counted = fields["targets_segmentation"] != 0
    corpus.assert_are_next_tokens(fields["inputs"][counted], fields["targets"][counted])
    assert fields["inputs_segmentation"].max() == 3


def test_a_run_of_two_processes_resumes_on_one_with_the_same_batches_and_losses(folder, unbroken):
    before = train(folder, "stopped", processes=2, steps=STOPPED_AT)
    after = train(folder, "stopped", processes=1, steps=STEPS)
    assert len(before[0]) == STOPPED_AT
    assert before[0] + after[0] == unbroken[0]
    np.testing.assert_allclose(before[1] + after[1], unbroken[1], rtol=1e-3)
