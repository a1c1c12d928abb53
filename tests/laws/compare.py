"""Batches and the reference's steps, in one plain form: a list of (sample, valid) rows."""

import json

import numpy as np

import functional_loader as fl
from tests.laws.reference import Step


def plain(sample):
    """A sample as lists. A row that is a batch itself becomes its own rows."""
    if isinstance(sample, Step):
        return expected_rows(sample)
    if not isinstance(sample, dict) or np.ndim(sample["tokens"]) > 1:
        return rows(sample)
    return {name: np.asarray(value).tolist() for name, value in sample.items()}


def rows(batch):
    data, valid = batch if isinstance(batch, fl.Padded) else (batch, None)
    if isinstance(data, dict) and data["tokens"].ndim == 1:
        data = [data]
    elif isinstance(data, dict):
        data = [{name: data[name][row] for name in data} for row in range(len(data["tokens"]))]
    valid = [None] * len(data) if valid is None else valid.tolist()
    return list(zip(map(plain, data), valid, strict=True))


def expected_rows(step):
    valid = step.valid or [None] * len(step.items)
    found = [(plain(item.value), flag) for item, flag in zip(step.items, valid, strict=True)]
    width = len(found) // step.microbatches  # `by_column` has followed any microbatches.
    return [row for column in range(width) for row in found[column::width]]


def arrays(batch):
    if isinstance(batch, dict | list | tuple):
        values = batch.values() if isinstance(batch, dict) else batch
        return [array for value in values for array in arrays(value)]
    return [batch] if isinstance(batch, np.ndarray) else []


def exact(batch):
    return rows(batch), [(array.dtype, array.shape, array.tobytes()) for array in arrays(batch)]


def stored(state):
    """Its stored form, without the checks and counts, which decide no order."""
    data = state.to_dict()
    return {**data, "carry": {n: own for n, own in data["carry"].items() if n[0] != "~"}}


def through_json(state):
    return fl.State.from_dict(json.loads(json.dumps(state.to_dict())))
