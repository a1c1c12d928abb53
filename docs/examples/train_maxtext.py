"""Runs MaxText's own trainer on raw text, which it mixes, tokenises and packs as it goes.

It takes MaxText's arguments. `grain_train_files` names text files, in which blank lines separate
the documents, and `tokenizer_path` is a Hugging Face name or folder:

    python train_maxtext.py run_name=first base_output_directory=/runs model_name=llama3.1-8b \\
        tokenizer_path=meta-llama/Llama-3.1-8B grain_train_files='web/*.txt,3;books/*.txt,1'

A run resumes with the same batches on any number of processes, if the global batch size stays.
Evaluation keeps MaxText's own loader.

This is written for MaxText 0.2.7. Outside Google's cloud, set DECOUPLE_GCLOUD=TRUE. MaxText reports
an error of any loader as "Training stopped" and exits as if it had finished, so read the log. As it
ends, it may kill other programs' orphaned `multiprocessing` processes, so on a shared machine run
it in a container.
"""

import math
import sys

import grain
import jax
import transformers
from jax.sharding import NamedSharding, PartitionSpec
from maxtext.input_pipeline import input_pipeline_interface
from maxtext.trainers.pre_train import train

import functional_loader as fl
from functional_loader.jax import Loader
from functional_loader.sources import TextLines

MOST_LANES = 64
"""Up to this many hosts tokenise only their own documents. It is part of the order."""


def weighted_files(text):
    """The weight of each pattern in "pattern,weight;pattern,weight". A lone one needs none."""
    entries = [entry.partition(",") for entry in text.split(";")]
    return {pattern: float(weight or 1) for pattern, _, weight in entries}


def as_maxtext(batch):
    """MaxText leaves a target out of the loss where its segment is 0."""
    return {
        "inputs": batch["input_ids"],
        "inputs_position": batch["position_ids"],
        "inputs_segmentation": batch["segment_ids"],
        "targets": batch["targets"],
        "targets_position": batch["position_ids"],
        "targets_segmentation": batch["segment_ids"] * batch["loss_mask"],
    }


def packed_text(weights, tokenizer, rows, length, max_segments):
    lanes = math.gcd(rows, MOST_LANES)
    parts = {
        pattern: fl.source(TextLines(pattern, paragraphs=True)).shuffle(lanes=lanes)
        for pattern in weights
    }
    return (
        fl.mix(parts, weights)
        .map(fl.tokenize(tokenizer))
        .pack(length, split=True, max_segments=max_segments)
        .batch(rows)
        .map(fl.causal_lm(shift=True))
        .map(as_maxtext)
    )


class Batches(grain.experimental.ElasticIterator):
    """An iterator that MaxText restores on any number of processes.

    MaxText does that only where `local_iterator` is of Grain's class, so this derives from it and
    uses none of its code. Process 0 saves the state, which has the lanes of all processes.
    """

    def __init__(self, loader, state):
        self.loader, self.state = loader, state

    @property
    def local_iterator(self):
        return self

    def __next__(self):
        batch, self.state = self.loader.step(self.state)
        return batch

    def get_state(self):
        return self.state.to_dict()

    def set_state(self, state):
        self.state = fl.State.from_dict(state)

    def close(self):
        self.loader.close()


def make_train_iterator(config, mesh, process_indices):
    if len(process_indices) != jax.process_count():
        raise ValueError("Every process loads its own rows. Leave out expansion_factor_real_data.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(config.tokenizer_path)
    if len(tokenizer) > config.vocab_size:
        raise ValueError(f"The tokenizer needs vocab_size={len(tokenizer)} or more.")
    weights = weighted_files(config.grain_train_files)
    rows, length = config.global_batch_size_to_load, config.max_target_length
    # TransformerEngine's attention goes wrong in silence on a row with more documents.
    max_segments = config.max_segments_per_seq if config.max_segments_per_seq > 0 else None
    pipeline = packed_text(weights, tokenizer, rows, length, max_segments)
    sharding = NamedSharding(mesh, PartitionSpec(*config.data_sharding))
    return Batches(Loader(pipeline, sharding), pipeline.init(config.data_shuffle_seed))


def main(arguments):
    # MaxText has no registry of loaders, and saves a loader's state only under this type.
    input_pipeline_interface.make_grain_train_iterator = make_train_iterator
    train.main([*arguments, "dataset_type=grain"])


if __name__ == "__main__":
    main(sys.argv)
