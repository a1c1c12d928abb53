"""A data loader for torchtitan that mixes, tokenises and packs raw text, and a recipe that uses it.

Blank lines separate the documents of a text file. From a folder that has this file, `web/`,
`books/` and the tokenizer in `assets/hf/Llama-3.1-8B`:

    torchrun --nproc_per_node=8 -m torchtitan.train --module train_torchtitan --config llama3_8b

A run resumes with the same rows in each optimiser step on any data-parallel degree that divides
them. torchtitan makes up for fewer ranks by accumulating more microbatches.
This is written for torchtitan 0.4.0, which needs `tokenizers<1`.
"""

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.collators import TextCollator
from torchtitan.components.data.dataset import TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import DatasetBuildContext
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan_recipes.models import llama3

import functional_loader as fl
from functional_loader.sources import TextLines
from functional_loader.torch import DataLoader

MOST_LANES = 64
"""Up to this many ranks tokenise only their own documents. It is part of the order."""


def packed_text(weights, tokenizer, rows, length, max_segments):
    """`tokenizer` is torchtitan's. A document gets the tokens that its file adds, and an end."""
    lanes = math.gcd(rows, MOST_LANES)
    parts = {
        pattern: fl.source(TextLines(pattern, paragraphs=True)).shuffle(lanes=lanes)
        for pattern in weights
    }
    return (
        fl.mix(parts, weights)
        .map(fl.tokenize(tokenizer.tokenizer, end=tokenizer.eos_id))
        .pack(length, split=True, max_segments=max_segments)
        .batch(rows)
    )


def sequences(batch):
    """Each row without its padding, which torchtitan's collator adds in its own way."""
    rows = {name: tensor.numpy() for name, tensor in batch.items()}
    labels = np.where(rows["loss_mask"], rows["targets"], IGNORE_INDEX)
    return [
        TextSequence(
            input_ids=rows["input_ids"][row, real],
            labels=labels[row, real],
            positions=rows["position_ids"][row, real],
        )
        for row, real in enumerate(rows["segment_ids"] != 0)
    ]


class TextLoader(BaseDataLoader):
    """Loads this rank's rows of a whole optimiser step, and hands them out as microbatches."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        weights: dict[str, float]
        """Each pattern of text files, and its share of the documents."""
        num_tokens_per_train_step: int
        """The same as in the training config."""
        seed: int = 0

    def __init__(
        self,
        config,
        *,
        dp_world_size,
        dp_rank,
        tokenizer,
        max_context_length,
        num_tokens_per_microbatch,
    ):
        if num_tokens_per_microbatch % max_context_length:
            raise ValueError("A microbatch's tokens must be a multiple of max_context_length.")
        self.rows_per_microbatch = num_tokens_per_microbatch // max_context_length
        rows = config.num_tokens_per_train_step // max_context_length
        limit = config.max_num_documents
        per_row = None if limit is None else limit // self.rows_per_microbatch
        pipeline = packed_text(config.weights, tokenizer, rows, max_context_length, per_row)
        pipeline = pipeline.shard(dp_rank, dp_world_size).map(fl.causal_lm(shift=True))
        self.loader = DataLoader(pipeline, seed=config.seed)
        self.unused_rows = deque()
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self.collate = TextCollator.Config().build(context=context)

    def __iter__(self):
        for batch in self.loader:
            self.unused_rows = deque(sequences(batch))
            while self.unused_rows:
                rows = [self.unused_rows.popleft() for _ in range(self.rows_per_microbatch)]
                yield self.collate(rows)

    def state_dict(self):
        """The same on every rank, with the lanes of all, so any of them may save it."""
        if self.unused_rows:
            raise ValueError("Give the loader the trainer's num_tokens_per_train_step.")
        return self.loader.state_dict()

    def load_state_dict(self, state_dict):
        self.loader.load_state_dict(state_dict)

    def close(self):
        self.loader.close()


def on_raw_text(config, weights, rows_per_step, documents_per_row=256):
    """Changes a recipe of torchtitan's to load these text files, and to save checkpoints.

    CUDA graphs need a limit on the documents in a row. A row that reaches it is padded.
    """
    training = config.training
    rows = training.num_tokens_per_microbatch_per_dp_rank // training.max_context_length
    training.num_tokens_per_train_step = rows_per_step * training.max_context_length
    config.dataloader = TextLoader.Config(
        weights=weights,
        num_tokens_per_train_step=training.num_tokens_per_train_step,
        max_num_documents=rows * documents_per_row,
    )
    config.checkpointer = CheckpointManager.Config(last_save_model_only=False)
    return config


def llama3_8b():
    return on_raw_text(llama3.llama3_8b(seq_len=8192), {"web": 3, "books": 1}, rows_per_step=64)
