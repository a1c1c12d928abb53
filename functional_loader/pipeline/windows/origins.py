"""Tells the planner which records a window's outputs are made of.

Only some pipelines need that: those with `exclude(skip=True)`, and those that cut windows from a
mix, whose parts are counted by it.
"""

import numpy as np

from functional_loader.pipeline.plan import Origins
from functional_loader.pipeline.windows.outputs import Outputs, Store


def origins_of(stored: Outputs, samples: Store) -> Origins:
    """The origins of a window's outputs. `samples` has the samples that its layout numbers."""
    if stored.arrangement is None:
        outputs = numbers = np.arange(stored.size)
        tokens = np.zeros(stored.size, np.int64)
    else:
        pieces, edges = stored.arrangement
        offsets = np.arange(stored.size) if stored.order is None else stored.order.argsort()
        outputs = offsets.repeat(np.diff(edges))
        by_output = outputs.argsort(kind="stable")
        outputs, pieces = outputs[by_output], pieces[by_output]
        numbers, tokens = pieces[:, 0], pieces[:, 2] - pieces[:, 1]
    made_of = [samples[number] for number in numbers.tolist()]
    positions = np.array([sample.position for sample in made_of], np.int64)
    records = [address for sample in made_of for address in sample.records]
    sources, indices = np.array(records, np.int64).reshape(-1, 2).T
    # A zipped sample has several records, and its tokens count for the first.
    owners = np.arange(len(made_of)).repeat([len(sample.records) for sample in made_of])
    is_first = np.diff(owners, prepend=-1) > 0
    is_new = np.zeros(len(owners), bool)
    is_new[np.unique(positions[owners], return_index=True)[1]] = True
    own_tokens = tokens[owners] * is_first
    return Origins(outputs[owners], positions[owners], sources, indices, own_tokens, is_new)
