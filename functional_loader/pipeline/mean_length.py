"""Estimates the mean length of a part's samples, for `mix(by="tokens")`.

The estimate depends on the data alone, so every host and every resume finds the same one.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.sequences import length_of, shapes_in
from functional_loader.pipeline.stages.base import Stages, build
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.ordering import Partition
from functional_loader.pipeline.stages.shuffle import Shuffle, in_one_lane
from functional_loader.state import State

_MOST_STATED = 2**20
"""Of the lengths that a source states, at most this many are averaged, evenly spaced."""
_READ_AT_ONCE, _MOST_READ = 256, 8192
_RELATIVE_ERROR = 0.02
"""Reading stops once the standard error of the mean is this share of the mean."""


def mean_tokens(stages: Stages, name: str) -> float:
    """The mean length of the samples of the part `name`, which has these stages."""
    stages = _whole(stages)
    node = build(stages)
    if node.gives_batches:
        raise PipelineError(f'mix(by="tokens") takes parts without batch, and {name!r} has one.')
    lengths = _stated(node) if isinstance(node, IndexedNode) and node.length else None
    mean = float(np.mean(_read(stages, name) if lengths is None else lengths))
    if not mean:
        raise PipelineError(f'mix(by="tokens") finds no tokens in the part {name!r}. Leave it out.')
    return mean


def _whole(stages: Stages) -> Stages:
    """The stages without `partition` and `exclude`, neither of which may change the mean."""
    return tuple(s.with_parts(_whole) for s in stages if not isinstance(s, Partition | Exclude))


def _stated(node: IndexedNode) -> Array | None:
    """The lengths that the sources state. None if they state none, or a map may change them."""
    lengths = None if any(leaf.ops for leaf in node.leaves) else node.offered_lengths()
    positions = np.arange(0, node.length, -(-node.length // _MOST_STATED))
    return None if lengths is None else np.asarray(lengths)[node.locate(0, 0, positions)]


def _read(stages: Stages, name: str) -> list[int]:
    """The lengths of random samples, until their mean is known well enough or the epoch ends."""
    program = Program(_shuffled(in_one_lane(stages)))
    state, inline = program.adopt(State(0)), Inline(program)
    lengths: list[int] = []
    while not state.epoch and len(lengths) < _MOST_READ:
        value, step = inline.step(state)
        lengths.append(_tokens(value, name))
        state = step.after
        if len(lengths) % _READ_AT_ONCE == 0:
            allowed_spread = _RELATIVE_ERROR * np.mean(lengths) * len(lengths) ** 0.5
            if np.std(lengths) <= allowed_spread:
                break
    return lengths


def _shuffled(stages: Stages) -> Stages:
    """The stages with a shuffle after them, by blocks if they are compressed, where one fits."""
    members = build(stages).members()
    is_compressed = any(isinstance(m, SourceReader) and m.has_tasks for m in members)
    for shuffle in [Shuffle(blocks=32), Shuffle()] if is_compressed else [Shuffle()]:
        with suppress(PipelineError):
            build((*stages, shuffle))
            return (*stages, shuffle)
    return stages


def _tokens(sample: Any, name: str) -> int:
    """The sample's length. In a packed row, padding does not count."""
    if isinstance(sample, bytes):
        return len(sample)
    if isinstance(sample, Mapping) and "segment_ids" in sample:
        return int(np.count_nonzero(sample["segment_ids"]))
    shapes = shapes_in(sample)
    if not shapes:
        raise PipelineError(
            f'mix(by="tokens") finds no array or list of numbers in the samples of the part '
            f"{name!r}. Tokenise in each part, upstream of the mix."
        )
    return length_of(shapes)
