import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def command(example, *arguments):
    return [sys.executable, EXAMPLES / example, *map(str, arguments)]


def run(folder, *arguments):
    done = subprocess.run(command(*arguments), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def leaves_in(path):
    with np.load(path) as saved:
        return [leaf.tobytes() for leaf in saved.values()]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return run(folder, "train_jax.py"), leaves_in(folder / "checkpoints" / "digits.npz")


def test_digits_reach_95_percent_with_each_held_out_record_counted_once(unbroken):
    right, seen = map(int, re.search(r"\((\d+) of (\d+)\)", unbroken[0]).groups())
    assert seen == round(1797 * 0.2)
    assert right >= 0.95 * seen


def test_an_interrupted_run_ends_with_the_same_bits_on_other_workers(unbroken, tmp_path):
    saved = tmp_path / "checkpoints" / "digits.npz"
    endless = command("train_jax.py", "--workers", 1, "--steps", 10**6)
    with subprocess.Popen(endless, cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
        try:
            while not saved.exists() and process.poll() is None:
                time.sleep(0.002)
            process.send_signal(signal.SIGINT)
            assert process.wait() == 1
        finally:
            process.kill()
    output = run(tmp_path, "train_jax.py", "--workers", 3)
    assert 100 <= int(re.search(r"after step (\d+)", output)[1]) < 600
    assert leaves_in(saved) == unbroken[1]


def test_an_image_folder_trains(tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / "photos" / colour).mkdir(parents=True)
        for n in range(10):
            Image.new("RGB", (50 + n, 40), colour).save(tmp_path / "photos" / colour / f"{n}.jpg")
    assert "(4 of 4)" in run(tmp_path, "train_jax.py", "--data", "photos", "--steps", 20)


WORDS = ["one", "two", "three", "four", "five", "six", "seven"]


def texts(folder):
    paths = folder / "up.txt", folder / "down.txt"
    for path, words in zip(paths, (WORDS, WORDS[::-1]), strict=True):
        path.write_text("\n\n".join(" ".join(words[: 2 + n % 6]) for n in range(60)))
    return paths


@pytest.mark.parametrize("options", [[], ["--tokenizer", "words.json"]], ids=["bytes", "tokenizer"])
def test_the_language_model_learns(tmp_path, options):
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "one"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    output = run(tmp_path, "train_lm.py", *texts(tmp_path), "--steps", 40, *options)
    first, last = map(float, re.findall(r"\d+\.\d+", output))
    assert last < first / 2


def test_the_language_model_is_saved_on_two_hosts_and_goes_on_with_one(tmp_path):
    train = "train_lm.py", *texts(tmp_path), "--workers", 0, "--checkpoint"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        several = "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--hosts", 2, "--host"
    with subprocess.Popen(
        command(*train, "broken.npz", "--steps", 4, *several, 1), cwd=tmp_path
    ) as other:
        try:
            run(tmp_path, *train, "broken.npz", "--steps", 4, *several, 0)
            assert other.wait() == 0
        finally:
            other.kill()
    run(tmp_path, *train, "broken.npz", "--steps", 3)
    run(tmp_path, *train, "whole.npz", "--steps", 7)

    with np.load(tmp_path / "broken.npz") as broken, np.load(tmp_path / "whole.npz") as whole:
        (state, *model), (expected, *unbroken) = broken.values(), whole.values()
    assert state == expected
    for leaf, same in zip(model, unbroken, strict=True):
        np.testing.assert_allclose(leaf, same, atol=1e-3)


def test_files_of_short_and_long_documents_get_equal_shares_of_tokens(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "train_lm.py"))
    (short := tmp_path / "short.txt").write_text("aaaa\n\n" * 64)
    (long := tmp_path / "long.txt").write_text(f"{'b' * 99}\n\n" * 64)
    pipeline = example["packed_batches"]([short, long], example["tokenizer"](None)[0])
    given = pipeline.progress(pipeline.skip(pipeline.init(), 100))
    assert given[str(short)].tokens / given[""].tokens == pytest.approx(0.5, abs=0.03)


def test_a_packed_document_is_predicted_as_it_would_be_alone(tmp_path):
    example = runpy.run_path(str(EXAMPLES / "train_lm.py"))
    pipeline = example["packed_batches"](texts(tmp_path), example["tokenizer"](None)[0])
    batch, _ = pipeline.step(pipeline.init())
    params, predict = example["initial_params"](jax.random.key(0), 256), jax.jit(example["predict"])
    packed, third = predict(params, batch), batch["segment_ids"][0] == 3

    alone = {key: rows[:1, third] for key, rows in batch.items()}
    np.testing.assert_allclose(packed[0, third], predict(params, alone)[0], atol=1e-5)
    unmasked = predict(params, {**batch, "segment_ids": np.ones_like(batch["segment_ids"])})
    assert np.abs(unmasked[0, third] - packed[0, third]).max() > 1e-2


def test_the_forecaster_learns_and_resumes_with_the_same_bits(tmp_path):
    output = run(tmp_path, "train_forecaster.py", "--workers", 0, "--checkpoint", "whole.npz")
    assert float(re.search(r"error: (\S+)", output)[1]) < 0.5
    run(tmp_path, "train_forecaster.py", "--workers", 0, "--steps", 170)
    assert "after step 170" in run(tmp_path, "train_forecaster.py", "--workers", 1)
    assert leaves_in(tmp_path / "forecaster.npz") == leaves_in(tmp_path / "whole.npz")
