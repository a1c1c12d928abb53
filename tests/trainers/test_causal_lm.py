"""Packed batches in real models: the loss must be that of each document alone."""

import functools
import itertools

import numpy as np
import pytest
import torch
import transformers

import functional_loader as fl
from functional_loader.torch import DataLoader

TEXTS = [
    ("What is the capital of France?", " Paris."),
    ("Name a colour.", " Green, like the grass in spring."),
    ("Two and two make", " four"),
    ("Who wrote Hamlet?", " William Shakespeare wrote it, in about 1600."),
    ("Hello", " there!"),
]


def alone(model, documents):
    """The mean loss over all learnt tokens, with one document in each call."""
    total = count = 0
    for document in documents:
        ids, learnt = torch.tensor(document["input_ids"]), torch.tensor(document["loss_mask"]) > 0
        logits = model(ids[None]).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[
            learnt[1:]
        ].sum()
        count += learnt[1:].sum()
    return (total / count).item()


def packed(documents, length, finish=fl.causal_lm):
    pipeline = fl.source(documents).pack(length).batch(8).map(finish)
    (batch,) = DataLoader(pipeline, workers=0)
    assert 1 < len(batch["input_ids"]) < len(documents)
    return batch


@torch.no_grad()
def test_a_pretrained_model_has_the_same_loss_packed_as_unpacked():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    pairs = [[tokenizer(text)["input_ids"] for text in pair] for pair in TEXTS]
    for on_prompt in (0, 1):
        documents = [
            {"input_ids": a + b, "loss_mask": [on_prompt] * len(a) + [1] * len(b)} for a, b in pairs
        ]
        batch, expected = packed(documents, 24), alone(model, documents)
        assert model(**batch).loss.item() == pytest.approx(expected, abs=1e-4)
    del batch["use_cache"]
    assert model(**batch).loss.item() != pytest.approx(expected, abs=0.01)


@torch.no_grad()
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "mistral", "gemma3_text", "gpt_neox"])
def test_other_families_keep_documents_apart(family, attention):
    rng = np.random.default_rng(0)
    documents = [
        {"input_ids": rng.integers(32, size=n), "loss_mask": rng.integers(2, size=n)}
        for n in (7, 1, 4, 9, 3)
    ]
    sizes = {"hidden_size": 16, "intermediate_size": 8, "head_dim": 16, "vocab_size": 32}
    counts = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
    config = transformers.AutoConfig.for_model(family, **sizes, **counts, initializer_range=0.5)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    batch = packed(documents, 13, functools.partial(fl.causal_lm, cu_seqlens=True))
    assert model(**batch).loss.item() == pytest.approx(alone(model, documents), abs=1e-4)


def test_the_edges_are_those_of_hugging_faces_own_collator():
    documents = [{"input_ids": [1] * n} for n in (4, 2, 3, 3)]
    batch = packed(documents, 6, functools.partial(fl.causal_lm, cu_seqlens=True))
    expected = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    for name in map("_".join, itertools.product(["cu_seq_lens", "max_length"], "qk")):
        torch.testing.assert_close(batch[name], expected[name])
