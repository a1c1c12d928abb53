"""Pipelines whose batches say which records and draws they hold."""

import numpy as np

import functional_loader as fl

SEED = 7


def records(start, stop):
    def tokens(number, rng):
        ids = np.array([number, rng.integers(64), rng.integers(64)])
        return {"input_ids": ids, "labels": ids}

    return fl.source(range(start, stop)).shuffle().random_map(tokens)


def odd_draw(sample):
    return sample["input_ids"][1] % 2


# Each has three steps in an epoch.
PIPELINES = {
    "indexed": (records(0, 14).batch(4, "drop"), {}),
    "filtered": (records(0, 20).filter(odd_draw).batch(4, "drop"), {"steps_per_epoch": 3}),
    "endless": (
        fl.mix({"a": records(0, 9), "b": records(30, 37)}, {"a": 1, "b": 1}).batch(4),
        {"steps_per_epoch": 3},
    ),
}


def stream(pipeline, steps):
    batches = pipeline.iterate(pipeline.init(SEED), steps=steps)
    return [batch["input_ids"].tolist() for batch, _ in batches]


def rows_of(pipeline, **until):
    """Each batch's rows without its filler, for `epochs=` or `steps=`."""
    batches = [batch for batch, _ in pipeline.iterate(pipeline.init(SEED), **until)]
    return [real_rows(batch).tolist() for batch in batches]


def real_rows(batch):
    return batch.data["input_ids"][batch.valid] if type(batch) is fl.Padded else batch["input_ids"]


def document(number, rng):
    return {"input_ids": np.array([number, *rng.integers(64, size=1 + number % 5)])}


def with_labels(sample):
    return {**sample, "labels": sample["input_ids"]}


def documents(count, lanes=1):
    return fl.source(range(count)).shuffle(lanes=lanes).random_map(document)


# Under SEED, the epochs have 3, 2 and 3 steps, and end on batches of 1, 3 and 2 rows.
UNEVEN = records(0, 14).filter(lambda sample: sample["input_ids"][1] % 3).batch(4)
PACKED = documents(19).pack(8).batch(4).map(fl.causal_lm)
BUCKETED = documents(11).map(with_labels).bucket({3: 4, 6: 4}, pad={"labels": -100})


GROUPED = records(0, 11).group(lambda sample: sample["input_ids"][0] % 2, 4).batch()
MIXED = fl.mix({"a": BUCKETED, "b": records(0, 9).batch(2, "drop")}, {"a": 2, "b": 1}, length=5)


def with_lanes():
    kept = documents(40, lanes=4).filter(lambda sample: sample["input_ids"][1] % 3)
    return kept.pack(8, window=4).batch(4).map(fl.causal_lm)
