"""Estimates the mean length of a part's samples, for `mix(by="tokens")`.

The estimate depends on the data alone, so every host finds the same one. `init` writes it into the
state.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any

import numpy as np

from functional_loader._util import trees
from functional_loader._util.hashing import digest, key_of
from functional_loader._util.tensors import Array
from functional_loader.errors import EmptyEpoch, PipelineError
from functional_loader.order.permutation import permute
from functional_loader.pipeline.choosing import choose
from functional_loader.pipeline.indexed import IndexedNode
from functional_loader.pipeline.inline import Inline
from functional_loader.pipeline.node import Node
from functional_loader.pipeline.program import Program
from functional_loader.pipeline.readers import SourceReader
from functional_loader.pipeline.sample import bytes_in
from functional_loader.pipeline.sequences import length_of, shapes_in
from functional_loader.pipeline.stages.base import Stages, build, without
from functional_loader.pipeline.stages.exclude import Exclude
from functional_loader.pipeline.stages.ordering import First, Partition
from functional_loader.pipeline.stages.pack import Pack
from functional_loader.pipeline.stages.shuffle import Shuffle, in_one_lane
from functional_loader.pipeline.stages.sources import FromStream
from functional_loader.sources.adapters.description import yielding_failures

_MOST_STATED = 2**20
"""Of the lengths that a source states, at most this many are averaged, evenly spaced."""
_READ_AT_ONCE, _MOST_READ = 256, 8192
_RELATIVE_ERROR = 0.02
"""Reading stops once the standard error of the mean is this share of the mean."""
_MOST_PARTS, _MOST_COUNTED, _MOST_BYTES = 32, 2**17, 2**25
"""A stream's parts that are opened, and the samples and bytes that are read from them all."""
_MOST_OF_STREAM = 4096
"""How many of those samples go through the stages downstream, which cost more than reading."""


def mean_tokens(stages: Stages, name: str) -> float:
    """The mean length of the samples of the part `name`, which has these stages."""
    stages = _whole(stages)
    node = build(stages)
    if node.gives_batches:
        raise PipelineError(f'mix(by="tokens") takes parts without batch, and {name!r} has one.')
    first = stages[0]
    if isinstance(first, FromStream) and not any(isinstance(s, Pack | First) for s in stages):
        mean = _of_stream(first, in_one_lane(stages[1:]), name)
    elif (stated := _stated(node)) is not None:
        mean = float(np.mean(stated))
    else:
        leaves = (leaf for reader in _readers(node) for leaf in reader.offers.leaves)
        by_blocks = any(leaf.is_compressed or leaf.fetches_blocks for leaf in leaves)
        program = Program(_shuffled(in_one_lane(stages), by_blocks))
        mean = float(np.mean(_read(program.with_choices(choose(program)), name)))
    if not mean:
        raise PipelineError(f'mix(by="tokens") finds no tokens in the part {name!r}. Leave it out.')
    return mean


def fixed_means(parts: Mapping[str, Stages]) -> list[float]:
    """The parts' means for a state that holds none. Stored states depend on every detail of this.

    It sees only the start of a stream, and reads other records from a URL than from a disk.
    """
    means = []
    for name, part in parts.items():
        stages = _whole(part)
        node = build(stages)
        lengths: Any = _stated(node)
        if lengths is None:
            by_blocks = any(reader.has_block_tasks for reader in _readers(node))
            lengths = _read(Program(_shuffled(in_one_lane(stages), by_blocks)), name)
        means.append(float(np.mean(lengths)))
    return means


class _Excerpt:
    """A stream's `read` that gives evenly spaced samples from the start of one part.

    Attributes:
        count: The samples that it has read, of which it has given `given`.
        bytes: About how much data those hold.
        is_whole: Whether they are all of the part.
    """

    def __init__(self, stream: FromStream, parts: int) -> None:
        self._stream, self._parts = stream, parts
        self.count = self.given = self.bytes = 0
        self.is_whole = False

    def __call__(self, part: int) -> Iterator[Any]:
        samples, self.bytes, self.is_whole = [], 0, True
        for sample in yielding_failures(self._stream.read)(trees.fresh(self._stream.inputs[part])):
            samples.append(trees.fresh(sample))
            self.bytes += bytes_in(sample) + 1
            if max(len(samples) / _MOST_COUNTED, self.bytes / _MOST_BYTES) * self._parts >= 1:
                self.is_whole = False
                break
        self.count = len(samples)
        self.given = min(self.count, _MOST_OF_STREAM // self._parts)
        # A stride would keep in step with samples that alternate in length.
        places = permute(key_of(part), self.count, np.arange(self.given)) if samples else []
        return (samples[place] for place in sorted(places))


def _of_stream(stream: FromStream, downstream: Stages, name: str) -> float:
    """The mean over excerpts of up to 32 parts, each weighted by the samples that it stands for."""
    parts = _spread(len(stream.inputs))
    excerpts, tokens, outputs = [], [], []
    for part in parts:
        excerpt, lengths = _Excerpt(stream, len(parts)), []
        names = [stream.name_of(part)]
        alone = replace(stream, inputs=[part], read=excerpt, names=names, files=None, sizes=None)
        with suppress(EmptyEpoch):
            lengths = list(_lengths(Program((alone, *downstream)), name))
        excerpts.append(excerpt)
        tokens.append(sum(lengths) / max(excerpt.given, 1))
        outputs.append(len(lengths) / max(excerpt.given, 1))
    sizes = None if stream.part_sizes is None else stream.part_sizes[parts]
    counts = _counts(excerpts, sizes)
    return float(counts @ tokens / (counts @ outputs or 1))


def _spread(count: int) -> list[int]:
    """The numbers of up to 32 parts: one at random from each of as many equal ranges."""
    ranges = min(count, _MOST_PARTS)
    edges = [number * count // ranges for number in range(ranges + 1)]
    return [start + digest(start) % (stop - start) for start, stop in pairwise(edges)]


def _counts(excerpts: list[_Excerpt], sizes: Array | None) -> Array:
    """About how many samples each part has. Without sizes, long parts count as equally large."""
    counts = np.array([excerpt.count for excerpt in excerpts], float)
    if sizes is None:
        return counts
    read = np.array([excerpt.bytes for excerpt in excerpts], float)
    is_whole = np.array([excerpt.is_whole for excerpt in excerpts])
    # The parts that were read whole tell how much a file grows when it is decoded.
    growth = read[is_whole].sum() / max(sizes[is_whole].sum(), 1)
    growth = max(growth, *(read / np.maximum(sizes, 1))[~is_whole], 0)
    return np.where(is_whole, counts, counts * sizes * growth / np.maximum(read, 1))


def _readers(node: Node) -> Iterator[SourceReader]:
    return (member for member in node.members() if isinstance(member, SourceReader))


def _whole(stages: Stages) -> Stages:
    """The stages without `partition` and `exclude`, neither of which may change the mean."""
    return without(stages, Partition, Exclude)


def _stated(node: Node) -> Array | None:
    """The lengths that the sources state. None if they state none, or a map may change them."""
    if not isinstance(node, IndexedNode) or not node.length:
        return None
    lengths = None if any(leaf.ops for leaf in node.leaves) else node.offered_lengths()
    positions = np.arange(0, node.length, -(-node.length // _MOST_STATED))
    return None if lengths is None else np.asarray(lengths)[node.locate(0, 0, positions)]


def _lengths(program: Program, name: str) -> Iterator[int]:
    """The length of each sample of the first epoch."""
    state, inline = program.first_state(0, program.choices), Inline(program)
    while not state.epoch:
        value, step = inline.step(state)
        yield _tokens(value, name)
        state = step.after


def _read(program: Program, name: str) -> list[int]:
    """The lengths of the first samples, until their mean is known well enough."""
    lengths: list[int] = []
    for length in islice(_lengths(program, name), _MOST_READ):
        lengths.append(length)
        if len(lengths) % _READ_AT_ONCE == 0:
            allowed_spread = _RELATIVE_ERROR * np.mean(lengths) * len(lengths) ** 0.5
            if np.std(lengths) <= allowed_spread:
                break
    return lengths


def _shuffled(stages: Stages, by_blocks: bool) -> Stages:
    """The stages with a shuffle after them, where one fits."""
    for shuffle in [Shuffle(blocks=32), Shuffle()] if by_blocks else [Shuffle()]:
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
