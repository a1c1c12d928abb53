"""The mean length of a part's samples, for `mix(by="tokens")`. It depends on the data alone."""

from contextlib import suppress
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.tensors import Array
from functional_loader.errors import PipelineError
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.stages.base import Stages, build
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.ordering import Partition
from functional_loader.pipeline.stages.shuffle import Shuffle, in_one_lane
from functional_loader.state import State

_MOST_STATED, _LEAST_READ, _MOST_READ = 2**20, 256, 8192
_ERROR = 0.02
"""Reading stops once the mean's standard error is this part of the mean."""


def mean_tokens(stages: Stages, name: str) -> float:
    node = build(stages := _whole(stages))
    if node.gives_batches:
        raise PipelineError(f'mix(by="tokens") takes parts without batch, and {name!r} has one.')
    lengths = _stated(node) if isinstance(node, IndexedNode) and node.length else None
    if mean := float(np.mean(_read(stages, name) if lengths is None else lengths)):
        return mean
    raise PipelineError(f'mix(by="tokens") finds no tokens in the part {name!r}. Leave it out.')


def _whole(stages: Stages) -> Stages:
    """Every host must find the same mean, and find it again after records have been excluded."""
    return tuple(s.with_parts(_whole) for s in stages if not isinstance(s, Partition | Exclude))


def _stated(node: IndexedNode) -> Array | None:
    """`None` below a map, which may change the lengths."""
    lengths = None if any(leaf.ops for leaf in node.leaves) else node.offered_lengths()
    positions = np.arange(0, node.length, -(-node.length // _MOST_STATED))
    return None if lengths is None else np.asarray(lengths)[node.locate(0, 0, positions)]


def _read(stages: Stages, name: str) -> list[int]:
    """Random samples, until the mean's standard error is small or the epoch ends."""
    stages = in_one_lane(stages)
    is_compressed = any(
        isinstance(m, SourceReader) and m.has_tasks for m in build(stages).members()
    )
    for shuffle in [Shuffle(blocks=32)] * is_compressed + [Shuffle()]:
        with suppress(PipelineError):
            build((*stages, shuffle))
            stages += (shuffle,)
            break
    program, lengths = Program(stages), list[int]()
    state, inline = program.adopt(State(0)), Inline(program)
    while not state.epoch and len(lengths) < _MOST_READ:
        value, step = inline.step(state)
        lengths.append(_tokens(value, name))
        state, count = step.after, len(lengths)
        if not count % _LEAST_READ and np.std(lengths) <= _ERROR * np.mean(lengths) * count**0.5:
            break
    return lengths


def _tokens(value: Any, name: str) -> int:
    leaves = dict(trees.leaves(value))
    if "segment_ids" in leaves:
        return int(np.count_nonzero(leaves["segment_ids"]))
    sequences = [v for v in leaves.values() if isinstance(v, list) or getattr(v, "ndim", 0) > 0]
    if not (sequences := [value] if isinstance(value, bytes) else sequences):
        raise PipelineError(
            f'mix(by="tokens") finds no array or list in the samples of the part {name!r}. '
            "Tokenise in each part, above the mix."
        )
    return max(map(len, sequences))
