"""Documents a second that are tokenised and stored, with the workers' start: medians of 7 rounds.

All read one saved Hugging Face data set, and run one BPE tokeniser on one thread in each worker.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import functional_loader as fl
from bench import data
from bench.contenders import CORES

DOCUMENTS, WORDS = 24_000, 250


def prepare(folder, documents):
    import datasets
    from tokenizers import ByteLevelBPETokenizer

    rng = np.random.default_rng(0)
    letters = [rng.integers(97, 123, size, np.uint8) for size in rng.integers(2, 9, 2**16)]
    words = np.array([word.tobytes().decode() for word in letters], object)
    texts = list(map(" ".join, words[data.tokens(documents * WORDS)].reshape(documents, WORDS)))
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(folder / "texts")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[:2000], 8000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))


def contenders(folder):
    import datasets
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(texts):
        return [np.array(each.ids, np.uint16) for each in tokenizer.encode_batch_fast(texts)]

    def pipeline():
        return fl.source(fl.sources.Arrow(folder / "texts")).map(encode, field="text", batched=True)

    def loading():
        batches = pipeline().batch(256, collate=list)
        with fl.Loader(batches, CORES) as loader:
            for _ in loader.iterate(batches.init(), epochs=1):
                pass

    def mapping():
        datasets.load_from_disk(folder / "texts").map(
            lambda rows: {"text": encode(rows["text"])},
            batched=True,
            num_proc=CORES,
            cache_file_name=str(folder / "out/mapped.arrow"),
        )

    return {
        "fl.cache": lambda: fl.cache(pipeline(), folder / "out", version="1", workers=CORES),
        "the loader, storing nothing": loading,
        "datasets.map(batched=True, num_proc=)": mapping,
    }


def run(documents=DOCUMENTS, rounds=7):
    quiet = {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), documents)
        rates = {who: [] for who in contenders(folder)}
        for who in list(rates) * rounds:
            (folder / "out").mkdir()
            command = [sys.executable, "-m", __name__, name, who]
            seconds = float(subprocess.check_output(command, env=os.environ | quiet))
            rates[who].append(documents / seconds)
            shutil.rmtree(folder / "out")
    medians = {who: statistics.median(found) for who, found in rates.items()}
    ours = medians["fl.cache"]
    return {
        who: {"documents/s": rate, "fl.cache ÷ this": ours / rate} for who, rate in medians.items()
    }


if __name__ == "__main__":
    contender = contenders(Path(sys.argv[1]))[sys.argv[2]]
    started = time.perf_counter()
    contender()
    print(time.perf_counter() - started)
