"""Joins what the parts of a node have gathered into one sample of columns."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from functional_loader.pipeline.core.load import LoadContext
from functional_loader.pipeline.core.sample import Sample
from functional_loader.sources.adapters.arrays import stacks
from functional_loader.sources.adapters.columns import from_parts, from_records
from functional_loader.tensors import Array


def join_parts(
    owners: Array,
    gather: Callable[[int, Array], Iterator[Sample]],
    epoch: int,
    position: int,
    load: LoadContext,
) -> Sample | None:
    """From `gather(part, its rows)` for each part in `owners`. None if it takes single samples."""
    value = from_parts(owners, lambda *own: columns_in(gather(*own)), load.workspace.empty)
    return None if value is None else Sample(value, (), epoch, position, rows=len(owners))


def columns_in(gathered: Iterator[Sample]) -> Any:
    """The columns of what a node gathered, even if it gave rows. None if one of those failed."""
    samples = list(gathered)
    if any(sample.error for sample in samples):
        return None
    return samples[0].value if samples[0].rows else from_records([s.value for s in samples])


def are_collated(columns: list[Any]) -> bool:
    """Whether these are what collating their rows would give."""
    return all(type(column) is np.ndarray and stacks(column) for column in columns)
