"""Text files and a tokenizer for the examples. Each word is one token, so rows can be read."""

import json
from pathlib import Path

import numpy as np
import tokenizers

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
WORDS = ["<s>", "</s>", *(f"w{n}" for n in range(2, 63)), "<unk>"]
FIRST, END = 0, 1


def write(folder):
    """Documents count upwards: from 2 to 31 in `web`, and from 32 to 62 in `books`."""
    rng = np.random.default_rng(0)
    for name, low, high in [("web", 2, 32), ("books", 32, 63)]:
        spans = np.sort(rng.integers(low, high, (200, 2)))
        documents = [" ".join(WORDS[first : last + 1]) for first, last in spans]
        (folder / name).mkdir()
        (folder / name / "all.txt").write_text("\n\n".join(documents))
    ids = {word: number for number, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", FIRST)]
    )
    (folder / "tokenizer").mkdir()
    words.save(str(folder / "tokenizer/tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))


def assert_are_next_tokens(inputs, targets):
    """For the pairs that count in the loss: none leaves its document, and both parts are there."""
    inputs, targets = np.asarray(inputs), np.asarray(targets)
    assert END not in inputs and FIRST not in targets
    within = (inputs != FIRST) & (targets != END)
    assert (targets[within] == inputs[within] + 1).all()
    assert 0 < (inputs >= 32).sum() < len(inputs) / 2
