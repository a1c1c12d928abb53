"""`fl.tokenize` with a bare `tokenizers.Tokenizer`. This runs under versions 0 and 1."""

import json

import tokenizers

import functional_loader as fl

CUTS_AND_PADS = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 6},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "?",
    },
    "added_tokens": [],
    "pre_tokenizer": {"type": "WhitespaceSplit"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2, ".": 3}, "unk_token": "?"},
}


def test_whole_texts_get_an_end_token_on_a_worker():
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(CUTS_AND_PADS))
    pipeline = fl.source(["a b b a", "b"]).map(fl.tokenize(tokenizer, end="."))
    with fl.Loader(pipeline, workers=1) as loader:
        found = [tokens.tolist() for tokens, _ in loader.iterate(pipeline.init(), epochs=1)]
    assert found == [[1, 2, 2, 1, 3], [2, 3]]
