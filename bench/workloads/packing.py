"""Shuffled documents, tokenised beforehand, packed into rows of 512, 8 a batch."""

from functools import partial

import numpy as np

from bench.contenders import Contender, in_processes, ours

BATCH = 8
UNIT = "tokens"


def consume(batch):
    segments = batch["segment_ids" if "segment_ids" in batch else "tokens_segment_ids"]
    return int(np.count_nonzero(segments)), segments.size


def documents(data):
    with np.load(data["documents"]) as stored:
        pieces = np.split(stored["tokens"], stored["lengths"].cumsum()[:-1])
    return [{"tokens": piece} for piece in pieces]


def with_ours(data, length, split=False):
    import functional_loader as fl

    rule = {"split": True} if split else {"too_long": "truncate"}
    return ours(fl.source(documents(data)).shuffle().pack(length, **rule).batch(BATCH, "wrap"))


def with_grain(data, length, bins, processes=False):
    import grain

    cut = [{"tokens": document["tokens"][:length]} for document in documents(data)]
    shuffled = grain.MapDataset.source(cut).seed(0).shuffle().repeat()
    rows = grain.experimental.FirstFitPackIterDataset(
        shuffled.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)),
        length_struct={"tokens": length},
        num_packing_bins=bins,
    )
    return in_processes(rows.batch(BATCH), processes)


def contenders(length):
    first_fit = partial(with_grain, length=length)
    return [
        Contender("functional_loader", "ours", partial(with_ours, length=length)),
        Contender("with split=True", "ours", partial(with_ours, length=length, split=True)),
        Contender("Grain, 32 bins, inline", "peer", partial(first_fit, bins=32)),
        Contender("Grain, 32 bins, processes", "peer", partial(first_fit, bins=32, processes=True)),
        Contender(
            "Grain, 256 bins, processes", "peer", partial(first_fit, bins=256, processes=True)
        ),
    ]


CONTENDERS = contenders(512)
