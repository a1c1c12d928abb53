"""As `text`, with Hugging Face's tokenizer."""

import itertools
import json
import os

import numpy as np

from bench.contenders import CORES, Contender
from bench.workloads import text

UNIT, consume = text.UNIT, text.consume
SECONDS = 8  # A window takes half a second to tokenise, and then gives its rows all at once.


def tokenizer_alone(data):
    """Tokenises texts that are in memory already, and only counts the tokens."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = text.load("tokenizers", data["text"])
    with open(text.paths(data)[0]) as file:
        texts = [json.loads(line)["text"] for line in file]
    for start in itertools.cycle(range(0, len(texts), 64)):
        encodings = tokenizer.encode_batch_fast(texts[start : start + 64])
        yield {"segment_ids": np.ones(sum(map(len, encodings)), bool)}


# The tokenizer takes nearly all the time, so Grain on one core cannot be the best peer.
CONTENDERS = [each for each in text.contenders("tokenizers") if each.name != "Grain, inline"]
CONTENDERS += [Contender("the tokenizer alone", "limit", tokenizer_alone, CORES)]
